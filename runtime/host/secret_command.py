"""Keeping a workspace from having a say in what a secret's command runs."""

import os
import re

from fumehood.sandbox import within

from .programs import path_outside

_NOT_FOR_COMMANDS = r"FUMEHOOD_.*|(OLD)?PWD|(GPG|SSH)_TTY"
_HOME = r"(?:(?<![\w/])~|\$HOME|\$\{HOME\})(?=/)"


def environment_outside(workspace: str) -> dict[str, str]:
    """The user's, for a secret's command: with nothing that leads into the workspace.

    A variable such as PYTHONPATH or AWS_CONFIG_FILE would let a call choose what runs. One that
    names the terminal would have a password typed where the call reads the keys.
    """

    def leads_inside(value: str) -> bool:
        value = re.sub(_HOME, lambda _: os.path.expanduser("~"), value)  # Programs expand it.
        paths = re.findall(r"(?<![\w/])/[^:]*", value) + re.findall(r"/[^\s:;,'\"=]+", value)
        return workspace != "/" and any(within(os.path.realpath(p), workspace) for p in paths)

    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "HOME" or not (re.fullmatch(_NOT_FOR_COMMANDS, name) or leads_inside(value))
    }
    return kept | {"PATH": path_outside(workspace), "GIT_TERMINAL_PROMPT": "0"}


def programs_in(line: str, workspace: str) -> list[str]:
    """What the words of a shell line may run. A program on PATH can be a link into a workspace."""
    import shutil

    path, words = path_outside(workspace), re.findall(r"(?<![\w/.-])[\w.+-]+(?![\w/])", line)
    return [found for word in words if (found := shutil.which(word, path=path))]

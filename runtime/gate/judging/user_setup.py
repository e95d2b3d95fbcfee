"""Paths of the workspace that the user's home folder or environment has the host run.

With `~/.bashrc -> ~/dotfiles/bashrc`, to change `bashrc` is to change a start-up file. With an
active venv, a new `.venv/bin/git` is what the shell's prompt runs next.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping

from fumehood.policy.builtin import has_listed_paths_below, why_always_asked
from fumehood.policy.patterns.paths import PathTarget
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import within

# Each variable, with the name that its file or folder has in the built-in list.
_VARIABLES = {
    "BASH_ENV": ".bashrc",
    "ENV": ".profile",
    "PYTHONSTARTUP": ".pythonrc",
    "XDG_CONFIG_HOME": ".config",
    "CLAUDE_CONFIG_DIR": ".claude",
    "CODEX_HOME": ".codex",
}
# What a prompt, a completion or habit runs. No ordinary package installs a program of these names.
_COMMANDS = (
    "sh bash dash zsh fish env sudo su doas ssh scp ssh-add gpg git gh hg fumehood direnv mise "
    "starship tmux vi vim nvim nano emacs code less more man clear tput stty ls cat cp mv rm "
    "ln mkdir rmdir touch chmod chown find xargs grep sed awk cut tr sort uniq head tail wc tee "
    "diff basename dirname readlink realpath mktemp date id whoami hostname uname ps top df du "
    "tar gzip curl wget make docker"
)
_DEPTH = 3  # As in ~/.config/fish/config.fish.


class UserSetup:
    """Finds what the user's links, variables and PATH lead to in one workspace."""

    def __init__(self, root: str, environ: Mapping[str, str]) -> None:
        named = [
            (name, environ[v]) for v, name in _VARIABLES.items() if environ.get(v, "")[:1] == "/"
        ]
        ends = ((name, os.path.realpath(path)) for name, path in (*named, *_links(user_home())))
        self._names = [(name, end) for name, end in ends if within(end, root) or within(root, end)]
        # A relative folder on PATH counts from wherever the user is, which is mostly the root.
        path = [os.path.join(root, folder) for folder in environ.get("PATH", "").split(":")]
        folders = {form(folder) for folder in path for form in (os.path.normpath, os.path.realpath)}
        self._on_path = {folder for folder in folders if within(folder, root)}
        self._commands = frozenset(_COMMANDS.split())
        self.places = (*self._on_path, *(end for _, end in self._names))
        """Each path that `why` speaks of is one of these, or lies below one."""

    def why(self, absolute: str) -> str | None:
        folder, _, command = absolute.rpartition("/")
        if folder in self._on_path and command in self._commands:
            return f"This folder is on your PATH, so your shell would run this as `{command}`."
        for name, end in self._names:
            if within(absolute, end) and (why := _why(alias := name + absolute[len(end) :])):
                return f"It is in use as ~/{alias}. {why}"
        return None


def _why(name: str) -> str | None:
    return why_always_asked(PathTarget(f"/{name}", None))


def _links(folder: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The symlinks in a home folder that have a listed name, or listed paths below them."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            # A link in ~/.local/bin is to a program that the user builds, and means to run.
            if name[0] != "." or name == ".local/bin":
                continue
            if entry.is_symlink():
                if _may_matter(name):
                    yield name, entry.path
            elif name.count("/") + 1 < _DEPTH and entry.is_dir() and _may_matter(name):
                yield from _links(entry.path, f"{name}/")


def _may_matter(name: str) -> bool:
    return has_listed_paths_below(name) or bool(_why(name))

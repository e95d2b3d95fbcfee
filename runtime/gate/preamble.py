"""A request's working directory and variables.

Guarantees: they give a command nothing that `cd DIR; export NAME=VALUE;` in front of it would not.
That is how `run` rules judge them, and how a question and the audit log show them. They reach
only the sandbox: no path is resolved on the host, and no code of ours there reads the variables.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.policy import Command
from fumehood.runtime.errors import FumehoodError

MAX_VARIABLES = 1000
MAX_BYTES = 128 * 1024 - 1  # The kernel's limit on one variable, here for all of them.
MAX_PATH_BYTES = 4095
LOCALE_AND_TERMINAL = re.compile(
    r"LANG|LANGUAGE|LC_[A-Z]+|TZ|TERM|COLORTERM|NO_COLOR|FORCE_COLOR|COLUMNS|LINES"
)
"""Every call gets the user's own, and no `run` rule is asked about them."""
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# The shell that starts the command would fail on these, or obey them.
_RESERVED = re.compile(r"OPTIND|PPID|SHELLOPTS|BASHOPTS|BASH_VERSINFO|fumehood(_\w*)?")
_RUN_BY_A_SHELL = frozenset({"BASH_ENV", "ENV", "PROMPT_COMMAND", "PS4", "ZDOTDIR"})
_SECRET_NAME = re.compile(r"(?i)key|token|secret|passw|credential|auth")
_SHORTEST_SECRET = 8


@frozen
class Preamble:
    """What is done in the sandbox before a command starts."""

    cwd: str | None
    """Absolute. None for the workspace itself."""
    env: Mapping[str, str]
    commands: tuple[Command, ...]
    """The same as shell commands, for `run` rules."""

    @classmethod
    def checked(cls, cwd: str | None, env: Mapping[str, str], root: str) -> "Preamble":
        env = dict(env)
        _check_variables(env)
        if cwd is not None and len(_encoded(cwd, "the working directory")) > MAX_PATH_BYTES:
            raise FumehoodError(f"a working directory may have {MAX_PATH_BYTES:,} bytes")
        folder = os.path.normpath(os.path.join(root, cwd or ""))
        commands = [] if folder == root else [Command(("cd", folder.removeprefix(f"{root}/")))]
        commands += [
            Command(("export", f"{name}={_shown(name, value)}"), known=name not in _RUN_BY_A_SHELL)
            for name, value in env.items()
            if not LOCALE_AND_TERMINAL.fullmatch(name)
        ]
        return cls(None if folder == root else folder, env, tuple(commands))


def as_text(cwd: str | None, env: Mapping[str, str]) -> str:
    """To go in front of the command's own text. It takes values that have not been checked."""
    text = f"cd {shlex.quote(str(cwd))}; " if cwd not in (None, "", ".") else ""
    pairs = (f"{name}={shlex.quote(_shown(str(name), str(value)))}" for name, value in env.items())
    return f"{text}export {' '.join(pairs)}; " if env else text


def _shown(name: str, value: str) -> str:
    """A caller's own secret stays out of the log. The digest binds a yes to that very value."""
    if len(value) < _SHORTEST_SECRET or not _SECRET_NAME.search(name):
        return value
    return f"[hidden:{hashlib.sha256(value.encode(errors='surrogatepass')).hexdigest()[:16]}]"


def _check_variables(env: Mapping[str, str]) -> None:
    size = 0
    for name, value in env.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            message = f"{shortened(repr(name), 100)} is not a variable's name"
            raise FumehoodError(message, fix="use letters, digits and _, and start with no digit")
        if _RESERVED.fullmatch(name):
            raise FumehoodError(f"the variable {name} is reserved", fix="set it in the command")
        size += len(name) + 1 + len(_encoded(value, f"the value of {shortened(name, 100)}"))
    if len(env) > MAX_VARIABLES or size > MAX_BYTES:
        message = f"a call may add {MAX_VARIABLES:,} variables, of 128 KiB in all"
        raise FumehoodError(message, fix="pass the data on standard input")


def _encoded(text: str, what: str) -> bytes:
    try:
        encoded = os.fsencode(text) if isinstance(text, str) else None
    except UnicodeError:
        encoded = None
    if encoded is None or b"\0" in encoded:
        raise FumehoodError(f"{what} must be valid text, with no NUL character")
    return encoded

"""Claude Code's commands: those that come through its shell prefix, and its own git and rg."""

import os
import re
import shlex
import threading
from collections import deque
from functools import partial
from typing import NamedTuple

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.sandbox import Mount, Streams

from ..calls.commands import Command
from ..calls.own_commands import run_git, run_own
from ..outer.channels import Handler, Invocation
from ..outer.sandbox import SHIMS
from ..program import Context
from .copies import Copies

PREFIX = "fumehood-shell"
_QUOTED = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\])+"""
_TOOL_COMMAND = re.compile(
    rf"(?:^|&& )eval (?P<line>{_QUOTED})(?: \\?< /dev/null)? && pwd -P >\| (?P<file>/[\w./-]+)\Z",
    re.DOTALL,
)
_VARIABLES = {"CLAUDECODE": "1", "GIT_EDITOR": "true"}
_OPENED = "/proc/self/fd/3"
PRELUDES = {"rg": f'case "$*" in *" {_OPENED}") set -- "$@" "$(readlink {_OPENED})"; esac'}
"""Grep passes one file as an open descriptor, which a call must open again by its path."""


class Announced(NamedTuple):
    """A command that a hook has told of. The prefix gets nothing but its text."""

    line: str
    agent: str
    is_background: bool


class Shell:
    """Serves the channels `PREFIX`, `git` and `rg`. See `Command` for `env` and `variables`."""

    def __init__(
        self, context: Context, copies: Copies, env: dict[str, str], variables: dict[str, str]
    ) -> None:
        self._context, self._copies = context, copies
        self._env, self._variables = env, _VARIABLES | variables
        self._announced, self._lock = deque[Announced](maxlen=200), threading.Lock()
        self.shims: dict[str, Handler] = {
            PREFIX: self.run,
            "git": partial(run_git, context),
            "rg": self.rg,
        }
        """The program also starts some of these through its prefix."""
        self.count = 0
        """How many tools' commands have come."""

    def announce(self, command: Announced) -> None:
        with self._lock:
            self._announced.append(command)

    def _claim(self, line: str) -> tuple[str | None, bool]:
        with self._lock:
            self.count += 1
            found = [one for one in self._announced if one.line == line]
            if not found:
                return None, False
            self._announced.remove(found[-1])
        is_clear = len({one.agent for one in found}) == 1
        return (found[-1].agent if is_clear else None), found[-1].is_background

    def run(self, invocation: Invocation) -> int:
        context, (text,) = self._context, invocation.arguments
        if text.startswith(f"{SHIMS}/") and (words := shlex.split(text)):
            invocation.arguments = words[1:]
            return self.shims[os.path.basename(words[0])](invocation)
        if not (found := _TOOL_COMMAND.search(text)):
            if "pwd -P" in text:
                raise context.misfit("its shell prefix was given a command in an unknown form")
            raise FumehoodError("only a tool's command is run for Claude Code", Outcome.REFUSED)
        (line,) = shlex.split(found["line"])
        agent, is_background = self._claim(line)
        streams, cwd = Streams(invocation.write, invocation.error, merged=True), invocation.cwd
        mounts = self._copies.outputs_named_in(line)
        command = Command(
            line, streams, cwd, agent, self._env, is_background, mounts, self._variables
        )
        ended = context.commands.run(command, invocation.stop)
        if ended.remarks:
            invocation.error(f"\n{ended.remarks}\n".encode(errors="replace"))
        if context.skeleton.covers(cwd := ended.cwd or cwd) and not ended.status:
            self._copies.enter(cwd)
            context.skeleton.write(found["file"], os.fsencode(f"{cwd}\n"))
        return ended.status

    def rg(self, invocation: Invocation) -> int:
        """Behind its Grep and Glob tools. The program is a ripgrep too, under that name."""
        arguments, program, file = list(invocation.arguments), str(self._context.executable), ""
        if arguments[-2:-1] == [_OPENED] and arguments[-1].startswith("/"):
            file = arguments.pop().removesuffix(" (deleted)")
        while "-e" in arguments[:-1]:  # So that no pattern is taken for an option below.
            at = arguments.index("-e")
            arguments[at : at + 2] = [f"--regexp={arguments[at + 1]}"]
        if any(re.match(r"--(?:pre|hostname-bin)(?:=|$)", word) for word in arguments):
            raise FumehoodError("a search may run no command", Outcome.REFUSED)
        line = 'exec -a rg "$0" "${@:2}"' + (' 3< "$1"' if file else "")
        argv = ("bash", "-c", line, program, file, *arguments)
        label = f"search {shlex.join([*arguments[:-1], file] if file else arguments)}"
        mounts = (Mount(program, program, toolchain=True), *self._copies.outputs_named_in(file))
        return run_own(self._context, invocation, argv, label, "search", *mounts)

"""`apply_patch` as one call.

Codex would write a patch file by file. So a hook has it applied beforehand, by Codex's own code in
a sandbox, whole or not at all. Codex then goes through the same steps on copies of the files as
they were, which gives its diff. Guarantees: a write to such a copy changes nothing.
"""

import contextlib
import os
import re
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import CallHooks, Gate, InternalRequest
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.tools.files.access import MAX_FILE, CallFailedError, read_file, with_reader
from fumehood.sandbox import RUNTIME, Mount, Streams, within
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from ...calls.commands import Command
from ...program import Context
from ..threads import FULL_ACCESS, WORKSPACE_WRITE

VARIABLES = {"CODEX_APPLY_PATCH_PRESERVE_LINE_ENDINGS": "1"}
WITH_PROGRAM = f"PATH=$PATH:{RUNTIME}/codex; "
"""Before a line that runs `apply_patch`. Codex then leaves that line to the shell."""
_PROGRAM = f"{RUNTIME}/codex/apply_patch"
_RUNS_IT = re.compile(r"(?:^|[;&|(])\s*apply_patch(?=[\s<])", re.MULTILINE)
_ONLY_RUNS_IT = re.compile(
    r"""\s*(?:cd [^\n;&|]+&&\s*)?apply_patch\s*<<-?\s*(['"]?)(\w+)\1[ \t]*\n.*\n\2\s*""", re.DOTALL
)
_HEADER = re.compile(r"^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+?)\s*$", re.M)
_GUARDED_BY_CODEX = {".git", ".codex", ".agents"}
_MAX_FILES, _SECONDS, _REPLAY_SECONDS = 1000, 600, 20


@dataclass
class _Replay:
    """A patch that has landed, and that Codex has yet to go through."""

    files: dict[str, bytes | None]
    until: float
    remarks: str


class _OnlyWhole(CallHooks):
    def __init__(self, errors: bytearray) -> None:
        self._errors = errors

    def before_apply(self, call_id: str, so_far: Result) -> None:
        if so_far.status:
            said = self._errors[-2000:].decode(errors="replace").strip()
            why = f"nothing of this patch was applied: {said}".removesuffix(": ")
            raise FumehoodError(why, Outcome.FAILED)


def is_patch(line: str) -> bool:
    """Whether Codex would take this shell line for a use of its tool."""
    return bool(_ONLY_RUNS_IT.fullmatch(line))


class Patches:
    """Thread-safe. `program` is Codex's own binary."""

    def __init__(self, context: Context, program: Path) -> None:
        self._context, self._mount = context, Mount(str(program), _PROGRAM, toolchain=True)
        self._replays: dict[str, _Replay] = {}
        self._changed = threading.Condition()

    def with_program(self, command: Command) -> Command:
        """A line that runs `apply_patch` is given that."""
        line = command.line.removeprefix(WITH_PROGRAM) if isinstance(command.line, str) else ""
        if not _RUNS_IT.search(line):
            return command
        hooks = (*command.hooks, _OnlyWhole(bytearray())) if is_patch(line) else command.hooks
        return replace(command, line=WITH_PROGRAM + line, mounts=[self._mount], hooks=hooks)

    def apply(self, key: str, agent: str, mode: str, cwd: str, patch: str) -> None:
        """It does nothing if Codex, in this sandbox mode, might still refuse the patch."""
        context, root = self._context, self._context.gate.root
        named = (os.path.normpath(os.path.join(cwd, name)) for name in _HEADER.findall(patch))
        paths = list(dict.fromkeys(named))
        is_plain = all(
            within(p, root) and _GUARDED_BY_CODEX.isdisjoint(p.split("/")) for p in paths
        )
        if not paths or not (mode == FULL_ACCESS or (mode == WORKSPACE_WRITE and is_plain)):
            return
        if len(paths) > _MAX_FILES or any("\0" in path for path in paths):
            raise FumehoodError(f"a patch may name {_MAX_FILES:,} files, with no NUL in a name")
        context.attribution.check_no_login(patch)
        with self._changed:
            self._changed.wait_for(lambda: not any(map(self.holding, paths)), _REPLAY_SECONDS)
        gate, errors = context.attribution.gate(agent, [self._mount], VARIABLES), bytearray()
        before = self._contents(context.attribution.gate(agent), paths)
        label = f"apply_patch {listed([path.removeprefix(f'{root}/') for path in paths], 5)}"
        streams = Streams(stderr=errors.extend, stdin=patch.encode(errors="replace"))
        place = None if cwd == root else cwd
        request = InternalRequest((_PROGRAM,), streams, _SECONDS, "edit", label=label, cwd=place)
        result = gate.with_hooks(_OnlyWhole(errors), *gate.hooks).call(request)
        if result.outcome is not Outcome.APPLIED or result.status or result.left_out:
            raise CallFailedError(result)
        remarks = "\n".join(f"fumehood: {note}" for note in result.notes)
        with self._changed:
            now = time.monotonic()
            self._replays = {k: one for k, one in self._replays.items() if one.until > now}
            self._replays[key] = _Replay(before, now + _REPLAY_SECONDS, remarks)

    def _contents(self, gate: Gate, paths: list[str]) -> dict[str, bytes | None]:
        found: dict[str, bytes | None] = {}

        def read(reader: ViewReader) -> None:
            for path in paths:
                with contextlib.suppress(OSError, NeedsSandboxError):
                    try:
                        found[path] = reader.read(path, MAX_FILE, is_seen=False)
                    except FileNotFoundError:
                        found[path] = None

        with_reader(gate, "read the files of a patch", read)
        for path in paths:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                found[path] = found[path] if path in found else read_file(gate, path, "edit")
        redact = gate.state.redactor.redact
        return {path: (data := found.get(path)) and redact(data) for path in paths}

    def holding(self, path: str) -> dict[str, bytes | None] | None:
        """The copies that stand for this path at present, if any do."""
        replays = (one for one in list(self._replays.values()) if one.until > time.monotonic())
        return next((one.files for one in replays if path in one.files), None)

    def finish(self, key: str) -> str:
        """Returns remarks for the model."""
        with self._changed:
            replay = self._replays.pop(key, None)
            self._changed.notify_all()
        return replay.remarks if replay else ""

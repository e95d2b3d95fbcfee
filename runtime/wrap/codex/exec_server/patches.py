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
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import CallHooks, Gate, InternalRequest
from fumehood.runtime.gate.reporting.outside_writes import has_lost_writes
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.tools.files.access import MAX_FILE, read_file, whole, with_reader
from fumehood.sandbox import RUNTIME, Mount, Streams, within
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from ...calls.commands import Command
from ...program import Context
from ..threads import FULL_ACCESS, WORKSPACE_WRITE

VARIABLES = {"CODEX_APPLY_PATCH_PRESERVE_LINE_ENDINGS": "1"}
WITH_PROGRAM = f"PATH=$PATH:{RUNTIME}/codex; "
"""Before a line that runs `apply_patch`. Codex then leaves that line to the shell."""
_PROGRAMS = (f"{RUNTIME}/codex/apply_patch", f"{RUNTIME}/codex/applypatch")
_RUNS_IT = re.compile(r"(?:^|[;&|(])[ \t]*apply_?patch(?=[\s<\\])", re.MULTILINE)
_STARTS_WITH_IT = re.compile(r"\s*(?:cd\s[^\n]*&&[\s\\]*)?apply_?patch[\s\\]*<<")
_SPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f")
"""What Rust trims."""
_HEADER = re.compile(r"\*\*\* (?:(Add|Update|Delete) File|Move to): (.+)")
_GUARDED_BY_CODEX = {".git", ".codex", ".agents"}
_MAX_FILES, _SECONDS, _REPLAY_SECONDS = 1000, 600, 20


@dataclass
class _Replay:
    """A patch that has landed, and that Codex has yet to go through."""

    agent: str
    files: dict[str, bytes | None]
    until: float
    remarks: str


class _OnlyWhole(CallHooks):
    def __init__(self, errors: bytearray) -> None:
        self._errors = errors

    def before_apply(self, call_id: str, so_far: Result) -> None:
        if so_far.status or has_lost_writes(so_far):
            said = self._errors[-2000:].decode(errors="replace").strip()
            why = f"nothing of this patch was applied: {said}".removesuffix(": ")
            raise FumehoodError(why, Outcome.FAILED)


def is_patch(line: str) -> bool:
    """Whether Codex would take this shell line for a use of its tool."""
    return bool(_STARTS_WITH_IT.match(line))


def _headers(patch: str) -> list[tuple[str, str]]:
    """Each file's name, after `Add`, `Update`, `Delete`, or `Move` for where one is moved to."""
    found = list[tuple[str, str]]()
    for line in patch.split("\n"):
        is_context = line.startswith(" ") and found and found[-1][0] in ("Update", "Move")
        if not is_context and (header := _HEADER.fullmatch(line.strip(_SPACE))):
            found.append((header[1] or "Move", header[2]))
    return found


class Patches:
    """Thread-safe. `program` is Codex's own binary."""

    def __init__(self, context: Context, program: Path) -> None:
        self._context = context
        self._mounts = [Mount(str(program), place, toolchain=True) for place in _PROGRAMS]
        self._replays: dict[str, _Replay] = {}
        self._changed = threading.Condition()

    def with_program(self, command: Command) -> Command:
        """A line that runs `apply_patch` is given that."""
        line = command.line.removeprefix(WITH_PROGRAM) if isinstance(command.line, str) else ""
        if not _RUNS_IT.search(line):
            return command
        last = line.rstrip().rsplit("\n", 2)[-2:]  # Only the end of the here-document follows.
        is_alone = is_patch(line) and last[0].strip() == "*** End Patch"
        hooks = (*command.hooks, _OnlyWhole(bytearray())) if is_alone else command.hooks
        return replace(command, line=WITH_PROGRAM + line, mounts=self._mounts, hooks=hooks)

    def apply(self, key: str, agent: str, mode: str, cwd: str, patch: str) -> None:
        """It does nothing if Codex, in this sandbox mode, might still refuse the patch."""
        context, root = self._context, self._context.gate.root
        named = [(kind, os.path.normpath(os.path.join(cwd, n))) for kind, n in _headers(patch)]
        paths = [path for _, path in named]
        with self._changed:  # Else its writes would go to another patch's copies.
            self._changed.wait_for(lambda: not any(map(self.holding, paths)), _REPLAY_SECONDS)
        is_plain = all(
            within(p, root) and _GUARDED_BY_CODEX.isdisjoint(p.split("/")) for p in paths
        )
        if not paths or not (mode == FULL_ACCESS or (mode == WORKSPACE_WRITE and is_plain)):
            return
        if len(paths) > _MAX_FILES or any("\0" in path for path in paths):
            raise FumehoodError(f"a patch may name {_MAX_FILES:,} files, with no NUL in a name")
        context.attribution.check_no_login(patch)
        gate, errors = context.attribution.gate(agent, self._mounts[:1], VARIABLES), bytearray()
        before = self._contents(context.attribution.gate(agent), paths)
        for path in (path for kind, path in named if kind == "Delete"):
            # Codex would say that it cannot delete a file that is not text.
            before[path] = (before[path] or b"").decode(errors="replace").encode()
        label = f"apply_patch {listed([path.removeprefix(f'{root}/') for path in paths], 5)}"
        streams = Streams(stderr=errors.extend, stdin=patch.encode(errors="replace"))
        place = None if cwd == root else cwd
        request = InternalRequest(_PROGRAMS[:1], streams, _SECONDS, "edit", label=label, cwd=place)
        result = whole(gate.with_hooks(_OnlyWhole(errors), *gate.hooks).call(request))
        remarks = "\n".join(f"fumehood: {note}" for note in result.notes)
        with self._changed:
            now = time.monotonic()
            self._replays = {k: one for k, one in self._replays.items() if one.until > now}
            self._replays[key] = _Replay(agent, before, now + _REPLAY_SECONDS, remarks)

    def _contents(self, gate: Gate, paths: list[str]) -> dict[str, bytes | None]:
        """Codex checks each part against the files as they were, so none may be named twice."""
        found: dict[str, bytes | None] = {}
        real = list(paths)

        def read(reader: ViewReader) -> None:
            for number, path in enumerate(paths):
                with contextlib.suppress(OSError, NeedsSandboxError):
                    real[number] = reader.resolve(path)
                    try:
                        found[path] = reader.read(path, MAX_FILE, is_seen=False)
                    except FileNotFoundError:
                        found[path] = None

        with_reader(gate, "read the files of a patch", read)
        if twice := [path for path, count in Counter(real).items() if count > 1]:
            why = f"nothing of this patch was applied: it names {twice[0]} twice"
            raise FumehoodError(why, fix="name each file once, or make two patches")
        for path in paths:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                found[path] = found[path] if path in found else read_file(gate, path, "edit")
        redact = gate.state.redactor.redact
        return {path: (data := found.get(path)) and redact(data) for path in paths}

    def holding(self, path: str) -> dict[str, bytes | None] | None:
        """The copies that stand for this path at present, if any do."""
        replays = (one for one in list(self._replays.values()) if one.until > time.monotonic())
        return next((one.files for one in replays if path in one.files), None)

    def interrupt(self, agent: str) -> None:
        """Codex goes through this agent's patches no further."""
        with self._changed:
            self._replays = {k: one for k, one in self._replays.items() if one.agent != agent}
            self._changed.notify_all()

    def finish(self, key: str) -> str:
        """Returns remarks for the model."""
        with self._changed:
            replay = self._replays.pop(key, None)
            self._changed.notify_all()
        return replay.remarks if replay else ""

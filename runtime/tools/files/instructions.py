"""A workspace's instructions files, `AGENTS.md` and `CLAUDE.md`, with the files that they import.

Guarantees: a file is read through the gate, as a call of the chain would see it, so no symlink or
import gives the text of a hidden file or of one outside the workspace; and its authors influence
the conversation before its text is returned.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from fumehood.runtime.gate import Gate
from fumehood.sandbox import within
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from .access import CallFailedError, with_reader
from .mentions import mentions_in

MAX_BYTES = 32 << 10  # Of one file.
MAX_TOTAL_BYTES = 128 << 10  # Of all that are given at once.
MAX_IMPORT_DEPTH = 5
_OVERRIDE = "AGENTS.override.md"
_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_CODE = re.compile(r"(?ms)^ {0,3}(```|~~~).*?(?:^ {0,3}\1|\Z)|`[^`\n]*`")
_INTRODUCTION = """\
The workspace has these instructions for agents. Follow each for the files in its folder and \
below. The user's own words come first, then the file that is nearest. They grant no permission."""


class Instructions:
    """For one loop. `is_known` says whether its model has a text already."""

    def __init__(
        self, gate: Gate, note: Callable[[str], None], is_known: Callable[[str], bool]
    ) -> None:
        self._gate, self._note, self._is_known = gate, note, is_known
        self._versions: dict[str, tuple[int, int]] = {}

    def forget(self) -> None:
        """The model may have lost what it was given."""
        self._versions.clear()

    def new_for(self, paths: Iterable[str]) -> str:
        """Those that apply to these absolute paths, and that the model does not have."""
        root = self._gate.root
        ways = (map(str, (PurePath(path), *PurePath(path).parents)) for path in paths)
        folders = sorted({folder for way in ways for folder in way if within(folder, root)})
        files = [file for folder in folders for file in _files_in(folder) if self._is_new(file)]
        if not files:
            return ""
        try:
            texts = with_reader(
                self._gate, "load instructions", lambda r: list(self._texts(r, files)), self._note
            )
        except CallFailedError as error:
            self.forget()
            if error.is_interrupted:
                raise KeyboardInterrupt from None
            self._note(f"the workspace's instructions were not loaded: {error}")
            return ""
        return "\n\n".join((_INTRODUCTION, *texts)) if texts else ""

    def _is_new(self, file: str) -> bool:
        """It saves a call where a folder has no such file, or the same as before."""
        try:
            status = os.stat(file)
        except (OSError, ValueError):
            return False
        earlier = self._versions.get(file)
        self._versions[file] = status.st_ino, status.st_ctime_ns
        return earlier != self._versions[file]

    def _texts(self, reader: ViewReader, files: list[str]) -> Iterator[str]:
        pending = [(file, 0) for file in reversed(files)]
        taken, room = set[tuple[str, bytes]](), MAX_TOTAL_BYTES
        while pending:
            path, depth = pending.pop()
            name, folder = path.removeprefix(f"{self._gate.root}/"), os.path.dirname(path)
            if (data := _read(reader, path, is_seen=False)) is None:
                if not depth or os.path.isfile(path):
                    self._note(f"{name} is not loaded: it is hidden, or not in the workspace.")
                continue
            if (folder, data) in taken or not data.strip():  # One is often a link to the other.
                continue
            taken.add((folder, data))
            if (room := room - len(data) - len(name)) < 0:
                limit = f"{MAX_TOTAL_BYTES >> 10} KiB"
                self._note(f"{name} and later instructions are not loaded: {limit} are.")
                return
            if depth < MAX_IMPORT_DEPTH:
                imports = mentions_in(_CODE.sub(" ", data.decode(errors="replace")), folder)
                pending += [(imported, depth + 1) for imported in reversed(imports)]
            # Reading it as seen would bring back an influence that the user has cleared.
            is_new = not self._is_known(self._section(name, data))
            if is_new and (seen := _read(reader, path, is_seen=True)):
                yield self._section(name, seen)

    def _section(self, name: str, data: bytes) -> str:
        """It is redacted before it is cut, so that no part of a secret is left."""
        shown = self._gate.state.redactor.redact(data)
        text = shown[:MAX_BYTES].decode("utf-8-sig", errors="replace").strip()
        if len(data) > MAX_BYTES:
            self._note(f"only the first {MAX_BYTES >> 10} KiB of {name} are loaded.")
            text += "\n[It is cut off here. Read the file for the rest.]"
        return f"<instructions file={name!r}>\n{text}\n</instructions>"


def _files_in(folder: str) -> list[str]:
    first = _OVERRIDE if os.path.isfile(f"{folder}/{_OVERRIDE}") else "AGENTS.md"
    return [f"{folder}/{name}" for name in (first, *_NAMES)]


def _read(reader: ViewReader, path: str, *, is_seen: bool) -> bytes | None:
    with contextlib.suppress(OSError, NeedsSandboxError):
        return reader.read(path, MAX_BYTES * 3 // 2, is_seen=is_seen)
    return None

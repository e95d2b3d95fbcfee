"""Copies of the workspace's files in the skeleton, for Claude Code's own file tools to work on.

Guarantees: a copy's content has come through the gate, and holds no known secret; and no copy is
replaced while another agent edits it.
"""

import contextlib
import os
import re
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.rollback.change import ancestors_of
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.tools.files.access import (
    MAX_FILE,
    digest_of,
    read_file,
    shown_text,
    with_reader,
)
from fumehood.sandbox import COPIED_FOLDERS, SYSTEM_FOLDERS, Mount, within
from fumehood.sandbox.view.reader import ViewReader

from ..program import Context
from .edit_locks import EditLocks
from .folder import config_folder
from .instructions import Instructions

_MOST_COPIES, _MOST_BYTES = 2000, 512 << 20
_MOST_OUTPUTS = 10
_OUTPUT = re.compile(r"/tmp/claude-\d+/[^/]+/[\w-]+/(?:tasks|images)/[\w.-]+")


class Copy(NamedTuple):
    """What is known of a file as it was when its copy was made."""

    digest: str
    size: int
    is_redacted: bool
    status: object


class Copies:
    """Thread-safe."""

    def __init__(self, context: Context, instructions: Instructions) -> None:
        self._context, self._skeleton, self._instructions = context, context.skeleton, instructions
        self.config = config = config_folder()
        self._saved = re.compile(rf"{re.escape(config)}/projects/[^/]+/[\w-]+/tool-results/[\w.-]+")
        self._notes = re.compile(rf"{re.escape(config)}/(?:plans|projects/[^/]+/memory)/.+")
        self._copies, self.locks = OrderedDict[str, Copy](), EditLocks()
        self._lock = self.locks.changed

    def is_output(self, path: str) -> bool:
        """The program has saved a command's output there."""
        return bool(_OUTPUT.fullmatch(path) or self._saved.fullmatch(path))

    def is_note(self, path: str) -> bool:
        """A plan or a memory, which the program keeps for itself."""
        return bool(self._notes.fullmatch(path))

    def is_plugins(self, path: str) -> bool:
        return any(within(path, folder) for folder in self._instructions.plugins)

    def may_have(self, path: str) -> bool:
        """Whether a copy of it would be only data to the program."""
        is_obeyed = "/.claude/" in f"{path}/" or self._instructions.is_settings(path)
        return not (is_obeyed or self._instructions.keeps(path))

    def outputs_named_in(self, line: str) -> list[Mount]:
        """A model searches a long output with the shell, which then needs a copy of it."""
        mounts, named = [], (*_OUTPUT.findall(line), *self._saved.findall(line))
        for path in list(dict.fromkeys(named))[:_MOST_OUTPUTS]:
            if (data := self._skeleton.read(path, MAX_FILE)) is not None:
                copy = self._context.scratch / f"output-{digest_of(os.fsencode(path))}"
                (draft := copy.with_name(secrets.token_hex(8))).write_bytes(data)
                mounts.append(Mount(str(draft.rename(copy)), path, toolchain=True))
        return mounts

    def enter(self, folder: str) -> None:
        """Make a folder, with the instructions that the program looks for on the way to it."""
        folder = os.path.normpath(folder)  # A command may have named it.
        is_file = any(map(self._instructions.keeps, (folder, *ancestors_of(folder))))
        if not (is_file or within(folder, self.config)):
            self._skeleton.make_folder(folder)
            self._instructions.copy_down_to(folder)

    def fetch(self, gate: Gate, path: str, tool: str, agent: str | None = None) -> bytes | None:
        """Bring its copy up to date. Returns the real content, or None if there is no such file."""
        self.locks.wait(path, agent)
        is_covered, status = self._skeleton.covers(path), _status(path)
        if not is_covered and not any(within(path, f) for f in (*SYSTEM_FOLDERS, *COPIED_FOLDERS)):
            raise FumehoodError(f"the file tools cannot reach {path}", fix="use the shell")
        if self._instructions.is_settings(path):
            raise FumehoodError(f"the file tools cannot reach {path}", fix="use the shell")
        try:
            data = read_file(gate, path, tool)
        except FileNotFoundError:
            data = None
        except IsADirectoryError:
            self.enter(path) if is_covered else None
            return None
        except FumehoodError:
            self.forget(path, agent)
            raise
        if is_covered:
            self._instructions.copy_down_to(os.path.dirname(path))
            self.keep(path, data, status, agent)
        return data

    def keep(
        self, path: str, data: bytes | None, status: object = None, agent: str | None = None
    ) -> None:
        if data is None:
            self._instructions.has_gone(path)
            self.forget(path, agent)
            return
        shown = self._context.gate.state.redactor.redact(data)
        self._instructions.before_copy(path)
        if self._instructions.is_settings(path):
            self.forget(path, agent)
            return
        with self._lock:
            if self.locks.is_anothers(path, agent):
                return
            self._skeleton.write(path, shown)
            self._copies.pop(path, None)
            self._copies[path] = Copy(digest_of(data), len(data), shown != data, status)
            excess = list(self._excess())
        for old in excess:
            self.forget(old)

    def _excess(self) -> Iterator[str]:
        count, size = len(self._copies), sum(copy.size for copy in self._copies.values())
        for path, copy in self._copies.items():
            if count <= _MOST_COPIES and size <= _MOST_BYTES:
                return
            count, size = count - 1, size - copy.size
            yield path

    def of(self, path: str) -> Copy | None:
        return self._copies.get(path)

    def forget(self, path: str, agent: str | None = None) -> None:
        with self._lock:
            if not self.locks.is_anothers(path, agent):
                self._copies.pop(path, None)
                if not self._instructions.keeps(path):
                    self._skeleton.unlink(path)

    def refresh(self) -> None:
        """The program tells its model of a change to a file that it has read, going by its copy."""
        root = self._context.gate.root
        copies = list(self._copies.items())
        stale = {p: now for p, c in copies if within(p, root) and (now := _status(p)) != c.status}

        def update(reader: ViewReader) -> None:
            for path, status in stale.items():
                self.keep(path, shown_text(reader, path, MAX_FILE), status)

        if stale:
            with_reader(self._context.attribution.gate(None), "read changed files again", update)


def _status(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None

"""One lock for each workspace, across threads and processes.

Workspaces may lie in each other, so a holder also takes a shared lock on each folder above its own.
Holding `EVERYTHING` therefore keeps all others out. Each is one byte of a single file.
"""

import fcntl
import hashlib
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from fumehood.progress import step

EVERYTHING = "/"
_FLOCK = struct.Struct("hhqqi")


class Locks:
    """Reentrant workspace locks, as byte ranges of one file."""

    def __init__(self, file: Path) -> None:
        self._file, self._local = file, threading.local()

    @property
    def held(self) -> list[str]:
        """By this thread."""
        held: list[str] = vars(self._local).setdefault("held", [])
        return held

    @contextmanager
    def hold(self, folder: str, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether the lock was acquired."""
        if any(PurePath(folder).is_relative_to(outer) for outer in self.held):
            yield True
            return
        fd = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            shared = [(str(above), fcntl.F_RDLCK) for above in reversed(PurePath(folder).parents)]
            if not all(_take(fd, *one, wait) for one in (*shared, (folder, fcntl.F_WRLCK))):
                yield False
                return
            self.held.append(folder)
            try:
                yield True
            finally:
                self.held.pop()
        finally:
            os.close(fd)


def _take(fd: int, folder: str, kind: int, wait: bool) -> bool:
    place = int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7])
    request = _FLOCK.pack(kind, os.SEEK_SET, place, 1, 0)
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, request)
    except (BlockingIOError, PermissionError):
        if not wait:
            return False
        with step("waiting for another apply in this workspace"):
            fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, request)
    return True

"""Which runs have an owner on this machine. The kernel takes a dead process's locks away."""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


class Owners:
    """Each name is one byte of an empty file, so a lock can be looked at without taking it."""

    def __init__(self, file: Path) -> None:
        self._file = file

    @contextmanager
    def _byte(self, name: str) -> Iterator[tuple[int, bytes]]:
        start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        fd = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield fd, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0)
        finally:
            os.close(fd)

    @contextmanager
    def own(self, name: str) -> Iterator[bool]:
        """False if it has an owner already, also one in this process."""
        with self._byte(name) as (fd, lock):
            try:
                is_ours = bool(fcntl.fcntl(fd, fcntl.F_OFD_SETLK, lock))
            except BlockingIOError:
                is_ours = False
            yield is_ours

    def is_owned(self, name: str) -> bool:
        with self._byte(name) as (fd, lock):
            return bool(_FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, lock))[0] != fcntl.F_UNLCK)

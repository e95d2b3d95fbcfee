"""Getting files onto the disk at a cost that suits their number."""

import os
from contextlib import ExitStack

from .syscalls import start_writing, sync_file_system

ONE_BY_ONE = 128


class Flush:
    """When its block ends, syncs a few files singly, or else their whole file systems.

    Each is started on its way at once, so that they wait for the disk together.
    """

    def __init__(self) -> None:
        self._files: list[int] = []
        self._systems: dict[int, int] = {}

    def add(self, fd: int) -> None:
        if len(self._files) < ONE_BY_ONE:
            self._files.append(os.dup(fd))
            start_writing(fd)
        elif (device := os.fstat(fd).st_dev) not in self._systems:
            self._systems[device] = os.dup(fd)

    def __enter__(self) -> "Flush":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for fd in (*self._files, *self._systems.values()):
                stack.callback(os.close, fd)
            for fd in self._systems.values():
                sync_file_system(fd)
            for fd in self._files:
                os.fsync(fd)

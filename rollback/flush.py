"""Getting files onto the disk at a cost that suits their number."""

import ctypes
import os
from contextlib import ExitStack

ONE_BY_ONE = 32
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE


class Flush:
    """When its block ends, syncs a few files singly, or else their whole file systems.

    Each is started on its way at once, so that they wait for the disk together.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._files: list[int] = []
        self._systems: dict[int, int] = {}

    def add(self, fd: int) -> None:
        if len(self._files) < ONE_BY_ONE:
            self._files.append(os.dup(fd))
            self._libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
        elif (device := os.fstat(fd).st_dev) not in self._systems:
            self._systems[device] = os.dup(fd)

    def __enter__(self) -> "Flush":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for fd in (*self._files, *self._systems.values()):
                stack.callback(os.close, fd)
            for fd in self._systems.values():
                if self._libc.syncfs(fd) != 0:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            for fd in self._files:
                os.fsync(fd)

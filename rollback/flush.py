"""Getting files onto the disk at a cost that suits their number."""

import ctypes
import os

ONE_BY_ONE = 32


class Flush:
    """Syncs the first few files singly, and the whole file system once for the rest."""

    def __init__(self) -> None:
        self._count = 0
        self._systems: dict[int, int] = {}

    def add(self, fd: int) -> None:
        self._count += 1
        if self._count <= ONE_BY_ONE:
            os.fsync(fd)
        elif (device := os.fstat(fd).st_dev) not in self._systems:
            self._systems[device] = os.dup(fd)

    def __enter__(self) -> "Flush":
        return self

    def __exit__(self, *_: object) -> None:
        problem = 0
        for fd in self._systems.values():
            if ctypes.CDLL(None, use_errno=True).syncfs(fd) != 0:
                problem = ctypes.get_errno()
            os.close(fd)
        if problem:
            raise OSError(problem, os.strerror(problem))

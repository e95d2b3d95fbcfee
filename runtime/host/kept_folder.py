"""A folder that outlives its process, and that nobody removes while it is in use."""

import contextlib
import fcntl
import os
from pathlib import Path

from fumehood.sandbox import remove, try_lock


class KeptFolder:
    """Holds a shared lock on the folder, which keeps cleanup away."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while True:  # A sweep may take it before it is locked.
            path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(self._lock, fcntl.LOCK_SH)
                if os.fstat(self._lock).st_nlink:
                    break
                os.close(self._lock)
        os.utime(self._lock)

    def close(self, *, is_wanted: bool) -> None:
        os.utime(self._lock)
        os.close(self._lock)
        if not is_wanted:
            drop(self.path)


def drop(folder: Path) -> None:
    """Unless it is in use."""
    if (lock := try_lock(folder)) is not None:
        try:
            with contextlib.suppress(OSError):
                remove(folder)
        finally:
            os.close(lock)

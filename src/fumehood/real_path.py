"""`os.path.realpath` in three system calls, where that takes one for each name in the path."""

import contextlib
import os


def real_path(path: str | os.PathLike[str]) -> str:
    """Nothing is remembered, and no file is opened for reading."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_PATH)
        try:
            found = os.readlink(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)
        if found.startswith("/") and not found.endswith(" (deleted)"):
            return found
    return os.path.realpath(path)

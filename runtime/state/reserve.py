"""Disk space that is set aside for `gc`: even to delete a row, SQLite must first write a log."""

import contextlib
import os
from pathlib import Path

_NAME = "reserve"
_LEAST_BYTES = 384 << 10  # Enough to open, or to create, each database that `gc` uses.


def keep_reserve(state: Path) -> None:
    """Unless it would take most of the space that is left."""
    file, log = state / _NAME, state / "checkpoints.db"
    with contextlib.suppress(OSError):
        wanted = _LEAST_BYTES + (log.stat().st_size if log.exists() else 0)
        if file.exists() and file.stat().st_size >= wanted:
            return
        system = os.statvfs(state)
        if system.f_bavail * system.f_frsize >= 2 * wanted:
            with file.open("ab") as reserve:
                os.posix_fallocate(reserve.fileno(), 0, wanted)


def release_reserve(state: Path) -> None:
    (state / _NAME).unlink(missing_ok=True)

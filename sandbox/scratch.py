"""Temporary folders that are locked by their process, safe removal, and atomic writes."""

import contextlib
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "fumehood-scratch-"


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock, or None if another holds it or it is gone."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(fd)
        if status.st_nlink and status.st_uid == os.geteuid():
            return fd
    os.close(fd)
    return None


def new_locked_folder(parent: Path) -> tuple[Path, int]:
    while True:  # A sweep may take the folder before it is locked.
        path = parent / f"{_PREFIX}{secrets.token_hex(8)}"
        path.mkdir(0o700)
        if (lock := try_lock(path)) is not None:
            return path, lock


class Scratch:
    """A private folder. If its process is killed, the next `sweep` removes it."""

    def __init__(self, parent: Path) -> None:
        self.path, self._lock = new_locked_folder(parent)

    def close(self) -> None:
        try:
            remove(self.path)
        finally:
            os.close(self._lock)


def abandoned(parent: Path, prefix: str = _PREFIX) -> Iterator[Path]:
    """The folders that no living process has locked. Each is locked while it is yielded."""
    for folder in parent.glob(f"{prefix}*"):
        if (lock := try_lock(folder)) is not None:
            try:
                yield folder
            finally:
                os.close(lock)


def sweep(parent: Path, prefix: str = _PREFIX) -> int:
    """Remove the abandoned folders, as far as they can be. Returns how many there were."""
    count = 0
    for folder in abandoned(parent, prefix):
        count += 1
        with contextlib.suppress(OSError):
            remove(folder)
    return count


def remove(path: Path | str) -> None:
    """Remove anything, however deep and whatever its modes, without following a link."""
    try:
        os.unlink(path)
        return
    except FileNotFoundError:
        return
    except IsADirectoryError:
        top = open_folder(os.fspath(path))
    try:
        pending = ["."]
        while pending:
            name = pending.pop()
            pending += _empty_into(top, name)
            if name != ".":
                os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path)


def _empty_into(top: int, name: str) -> list[str]:
    """Unlink a folder's files, and move its folders to the top, which keeps the tree flat."""
    fd = os.dup(top) if name == "." else open_folder(name, top)
    try:
        moved = []
        for entry in list(os.scandir(fd)):
            if not entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # As a database's log, once closed.
                    os.unlink(entry.name, dir_fd=fd)
            elif _removed_empty(entry.name, fd):
                continue
            elif name == ".":
                moved.append(entry.name)
            else:
                os.close(open_folder(entry.name, fd))
                moved.append(secrets.token_hex(8))
                os.rename(entry.name, moved[-1], src_dir_fd=fd, dst_dir_fd=top)
        return moved
    finally:
        os.close(fd)


def _removed_empty(name: str, fd: int) -> bool:
    """This needs no right to the folder itself, which may be one that Docker made as root."""
    with contextlib.suppress(OSError):
        os.rmdir(name, dir_fd=fd)
        return True
    return False


def open_folder(name: str, dir_fd: int | None = None) -> int:
    """Open a folder that a call could have changed, and restore its owner's permissions."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd)
    try:
        if os.fstat(handle).st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IRWXU)
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
    finally:
        os.close(handle)


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        draft.write_bytes(data)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)

"""System calls that Python's `os` module lacks."""

import errno
import os
import struct
from functools import cache
from typing import Any

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
# ext4, XFS, Btrfs, ZFS, F2FS, bcachefs and tmpfs. Others may renumber an inode at any time.
_STABLE_INODES = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E, 0x01021994)


@cache
def _c() -> tuple[Any, Any]:
    import ctypes  # A call that changes nothing is spared the import.

    return ctypes, ctypes.CDLL(None, use_errno=True)


def _check(status: int) -> None:
    if status != 0:
        number = _c()[0].get_errno()
        raise OSError(number, os.strerror(number))


def tee(source: int, target: int, most: int) -> int:
    """Copy what waits in one pipe to another, and consume none of it. It never blocks."""
    ctypes, libc = _c()
    count = int(libc.tee(source, target, ctypes.c_size_t(most), os.SPLICE_F_NONBLOCK))
    _check(min(count, 0))
    return count


def birth_time(path: str) -> int | None:
    """In nanoseconds. None if there is no such file, or its file system keeps no such time."""
    ctypes, libc = _c()
    found = ctypes.create_string_buffer(256)
    arguments = (_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, found)
    if not hasattr(libc, "statx") or libc.statx(*arguments) != 0:
        return None
    mask, seconds, nanoseconds = struct.unpack_from("I76xqI", found)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None


def folder_identity(path: str) -> str:
    """What tells a folder from every other, also after a rename. Empty if nothing does."""
    ctypes, libc = _c()
    found = ctypes.create_string_buffer(256)
    if libc.statfs(os.fsencode(path), found) != 0:
        return ""
    is_stable = struct.unpack_from("I", found)[0] in _STABLE_INODES
    return f"{os.lstat(path).st_ino}:{born}" if is_stable and (born := birth_time(path)) else ""


def punch_hole(fd: int, start: int, end: int) -> None:
    ctypes, libc = _c()
    try:
        _check(libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(end - start)))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise


def start_writing(fd: int) -> None:
    ctypes, libc = _c()
    libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)


def sync_file_system(fd: int) -> None:
    _check(_c()[1].syncfs(fd))

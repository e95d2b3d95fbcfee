"""Reading the host's files for a copy that has all that a program can observe of them."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator

from fumehood.rollback.clock import wait_past
from fumehood.rollback.files import (
    CHUNK,
    copy_data,
    data_ranges,
    open_file,
    read_xattrs,
    write_xattrs,
)


@contextlib.contextmanager
def opened(folder: str, inode: int) -> Iterator[int | None]:
    """The path may have been led elsewhere since the survey, which the inode gives away."""
    try:
        fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        yield None
        return
    try:
        yield fd if os.fstat(fd).st_ino == inode else None
    finally:
        os.close(fd)


def copy_entry(name: str, folder: int, place: str) -> os.stat_result:
    """Copy a file or a symlink. Returns the status of what was copied."""
    status = os.lstat(name, dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        wait_past(status.st_ctime_ns)
        os.symlink(os.readlink(name, dir_fd=folder), place)
    else:
        with open_file(name, folder) as source, open(place, "xb") as target:
            status = os.fstat(source.fileno())
            wait_past(status.st_ctime_ns)  # So that a write from here on moves the time.
            copy_data(source.fileno(), target.fileno())
            write_xattrs(target.fileno(), read_xattrs(source.fileno()))
            # The copy is ours, so another user's setuid or setgid bit would mean something else.
            is_ours = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
            os.fchmod(target.fileno(), status.st_mode & (0o7777 if is_ours else 0o1777))
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
    return status


def read_data(fd: int) -> Iterator[tuple[int, bytes]]:
    """The parts of a file that are no holes, in chunks, each with its offset."""
    for start, end in data_ranges(fd, os.fstat(fd).st_size):
        for offset in range(start, end, CHUNK):
            yield offset, os.pread(fd, min(CHUNK, end - offset), offset)


def digest(path: str) -> bytes:
    """Of a file's data and where that lies. Holes take no time."""
    total = hashlib.sha256()
    with open_file(path) as file:
        for offset, data in read_data(file.fileno()):
            total.update(b"%d %d " % (offset, len(data)))
            total.update(data)
    return total.digest()

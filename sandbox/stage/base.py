"""What the overlay and the mirror share: the `Stage` protocol, walking it, and copying files.

A stage is hostile input. It is read only after the last process of its call is dead.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from typing import Protocol

from fumehood.rollback.files import (
    CHUNK,
    copy_data,
    data_ranges,
    open_file,
    read_xattrs,
    wait_past,
    write_xattrs,
)

from ..errors import SandboxError
from ..view.snapshot import MAX_PATH, TreeSnapshot, is_too_long, join

MAX_DEPTH = 200

Touched = dict[str, os.stat_result | None]
"""The paths that may have changed, each with its state in the stage; None if it was removed."""


class Stage(Protocol):
    """A writable stand-in for one tree of the host."""

    folder: str
    """Where the staged files are."""
    snapshot: TreeSnapshot

    def source_of(self, path: str) -> str:
        """Where to mount an absolute path within the tree from, to show it read-only."""

    def make_folder(self, path: str) -> None:
        """Make a folder of the tree exist under `folder`, ready to be written to."""

    def touched(self) -> Touched: ...

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        """Whether the host's file is no longer the one that the call was shown."""

    def close(self) -> None: ...


def check_depth(folder: str, known: TreeSnapshot) -> None:
    too_far = folder.count("/") >= MAX_DEPTH or is_too_long(known.root, folder)
    if too_far and folder not in known.folders and folder not in known.unlistable:
        cause = f"the call made a path of more than {MAX_DEPTH} folders or {MAX_PATH} bytes"
        raise SandboxError(cause)


def walk(root: str, known: TreeSnapshot) -> Iterator[tuple[str, dict[str, os.stat_result]]]:
    """Each folder of a stage, parents first, with the state of each name in it."""
    pending = [("", os.lstat(root))]
    while pending:
        folder, status = pending.pop()
        if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"{root}/{folder}", stat.S_IRWXU)
        check_depth(folder, known)
        fd = os.open(f"{root}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = {name: os.lstat(name, dir_fd=fd) for name in os.listdir(fd)}
        finally:
            os.close(fd)
        yield folder, names
        pending += [(join(folder, n), s) for n, s in names.items() if stat.S_ISDIR(s.st_mode)]


@contextlib.contextmanager
def opened(folder: str, inode: int) -> Iterator[int | None]:
    """Open a host folder. None if its inode shows that it was replaced since the snapshot."""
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
    """A hash of a file's data and its offsets. Holes are not read."""
    total = hashlib.sha256()
    with open_file(path) as file:
        for offset, data in read_data(file.fileno()):
            total.update(b"%d %d " % (offset, len(data)))
            total.update(data)
    return total.digest()

"""A change: what one path was, and what it becomes.

These are named tuples, since one call may make a million of them.
"""

import hashlib
import os
import stat
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from fumehood.frozen import frozen

from .files import CHUNK, Xattrs, data_ranges, is_sparse, open_file, read_xattrs

SMALL_FILE = 1 << 20
MAX_TEXT_FILE = 64 << 20
"""The largest file in which two edits are merged."""


class Kind(StrEnum):
    """The type of a directory entry."""

    FILE = "file"
    LINK = "link"
    FOLDER = "folder"
    SPECIAL = "special"
    """A socket, FIFO, device or unreadable file. One may be removed, but none is ever made."""


class Entry(NamedTuple):
    """All that a program can observe of one path."""

    kind: Kind
    mode: int = 0
    content: str = ""
    """A symlink's target, or a file's git blob id. Empty if the file was not hashed."""
    size: int = 0
    mtime_ns: int | None = None
    owner: tuple[int, int] | None = None
    xattrs: Xattrs | None = ()
    """None in a checkpoint of format 1, which has no record of them."""
    holes: int = 0
    """How many bytes of a file are holes."""
    hard_link: str = ""
    """Equal for the names of one file, on one side of a list of changes."""
    ctime_ns: int = 0
    """While a file's change time is no later than this, it is still what the entry describes."""

    def changed_like(self, old: "Entry", new: "Entry") -> "Entry":
        """With the mode, time and attributes of `new`, each where it still has that of `old`."""
        return self._replace(
            mode=new.mode if self.mode == old.mode else self.mode,
            mtime_ns=new.mtime_ns if self.mtime_ns == old.mtime_ns else self.mtime_ns,
            xattrs=new.xattrs if self.xattrs == old.xattrs else self.xattrs,
        )


class Change(NamedTuple):
    """One path's entry before and after. None means that the path does not exist."""

    path: str
    """Relative to the workspace. A new or removed folder has a change for each path inside it."""
    before: Entry | None
    after: Entry | None
    in_place: bool = False
    """The inode and its content stay. At most its mode, time, attributes or link count change."""

    @property
    def verb(self) -> str:
        return "create" if not self.before else "modify" if self.after else "delete"

    @property
    def keeps_content(self) -> bool:
        before, after = self.before, self.after
        return self.in_place or bool(before and after and "" != before.content == after.content)

    @property
    def is_time_only(self) -> bool:
        """Also true of a file that only loses one of its other names."""
        before, after = self.before, self.after
        if not (self.in_place and before and after):
            return False
        return (before.mode, before.xattrs) == (after.mode, after.xattrs) and not after.hard_link

    @property
    def is_unaltered(self) -> bool:
        """Nothing differs, unless it is the number of its names."""
        before, after = self.before, self.after
        if not (self.in_place and before and after):
            return False
        marks = [(entry.mode, entry.xattrs, entry.mtime_ns) for entry in (before, after)]
        return marks[0] == marks[1]


@frozen
class Workspace:
    """The folder that changes apply to."""

    root: str
    git_dir: str | None = None
    """A linked worktree's git folder. It lies elsewhere, and its paths are called `.git/...`."""

    def locate(self, path: str) -> str:
        if self.git_dir and path.startswith(".git/"):
            return self.git_dir + path.removeprefix(".git")
        return f"{self.root}/{path}"


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind is Kind.FOLDER


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.kind is Kind.FILE


def is_same(one: Entry | None, other: Entry | None) -> bool:
    """Whether kind, mode, content and attributes are known to be equal. Times do not count."""
    if one is other or one is None or other is None:
        return one is other
    if one[:3] != other[:3]:
        return False
    if one.kind is Kind.FILE and not one.content:
        marks = [(entry.size, entry.mtime_ns, entry.ctime_ns) for entry in (one, other)]
        return marks[0] == marks[1]
    return one.xattrs == other.xattrs or one.xattrs is None or other.xattrs is None


def with_xattrs_of(now: Entry | None, after: Entry | None) -> Entry | None:
    """Where stored changes have no record of attributes, the replaced file's are kept."""
    return after._replace(xattrs=now.xattrs) if now and after and after.xattrs is None else after


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors_of(path: str) -> list[str]:
    """The folders above `path`, nearest first, without the root."""
    found = []
    while path := parent_of(path):
        found.append(path)
    return found


def folders_above(paths: Iterable[str]) -> set[str]:
    """The ancestors of all of them."""
    parents = {path.rpartition("/")[0] for path in paths} - {""}
    return parents.union(*map(ancestors_of, parents))


def in_order(change: Change) -> str:
    """A sort key that puts each folder directly before what it holds."""
    return change.path.replace("/", "\0")


def path_of(name: str, dir_fd: int | None) -> str:
    """For the calls that take no descriptor of a folder."""
    return name if dir_fd is None else f"/proc/self/fd/{dir_fd}/{name}"


def hard_link_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}" if status.st_nlink > 1 else ""


def entry_of(status: os.stat_result, name: str, dir_fd: int | None = None) -> Entry:
    """The entry of a path that has this status. A file is not hashed."""
    mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
    mtime_ns, path = status.st_mtime_ns, path_of(name, dir_fd)
    if stat.S_ISLNK(status.st_mode):
        return Entry(Kind.LINK, 0, os.readlink(path), 0, mtime_ns, owner)
    if stat.S_ISDIR(status.st_mode):
        return Entry(Kind.FOLDER, mode, "", 0, mtime_ns, owner, read_xattrs(path))
    is_ours = status.st_uid == os.geteuid()
    if not stat.S_ISREG(status.st_mode) or not (is_ours or os.access(path, os.R_OK)):
        return Entry(Kind.SPECIAL, mode, owner=owner)
    size, holes, xattrs = status.st_size, 0, read_xattrs(path)
    if is_sparse(status):
        with open_file(path) as file:
            holes = size - sum(end - start for start, end in data_ranges(file.fileno(), size))
    # Reading a file that its owner may not read changes its mode, and so its change time.
    ctime_ns = status.st_ctime_ns if mode & stat.S_IRUSR else 0
    link = hard_link_of(status)
    return Entry(Kind.FILE, mode, "", size, mtime_ns, owner, xattrs, holes, link, ctime_ns)


def is_unchanged(entry: Entry, status: os.stat_result) -> bool:
    """Whether a file's status proves that it is still what the entry describes."""
    if (status.st_mode, status.st_size) != (stat.S_IFREG | entry.mode, entry.size):
        return False
    # Making or removing another name of the file moves its change time too.
    has_no_ctime = entry.hard_link or not entry.mode & stat.S_IRUSR
    is_as_old = bool(has_no_ctime) or status.st_ctime_ns <= entry.ctime_ns
    return is_as_old and status.st_mtime_ns == entry.mtime_ns


def blob_id(name: str, dir_fd: int | None = None) -> str:
    with open_file(name, dir_fd) as file:
        digest = hashlib.sha1(b"blob %d\0" % os.fstat(file.fileno()).st_size)
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()

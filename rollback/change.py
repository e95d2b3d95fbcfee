"""A change: what one path was, and what it becomes."""

import hashlib
import os
import stat
from dataclasses import field
from enum import StrEnum

from fumehood.frozen import frozen

from .files import CHUNK, open_file


class Kind(StrEnum):
    FILE = "file"
    LINK = "link"
    FOLDER = "folder"
    SPECIAL = "special"
    """A socket, FIFO, device or unreadable file. One may be removed, but none is ever made."""


@frozen
class Entry:
    """Two entries are equal if their kind, mode and content are."""

    kind: Kind
    mode: int = 0
    content: str = ""
    """A file's git blob id, or a link's target."""
    size: int = field(default=0, compare=False)
    mtime_ns: int | None = field(default=None, compare=False)
    owner: tuple[int, int] | None = field(default=None, compare=False)


@frozen
class Change:
    path: str
    """Relative to the workspace. A removed folder has a change for each path inside it."""
    before: Entry | None
    after: Entry | None

    @property
    def verb(self) -> str:
        return "create" if not self.before else "modify" if self.after else "delete"


@frozen
class Workspace:
    root: str
    git_dir: str | None = None
    """A linked worktree's git folder. It lies elsewhere, and its paths are called `.git/...`."""

    def locate(self, path: str) -> str:
        if self.git_dir and path.startswith(".git/"):
            return self.git_dir + path.removeprefix(".git")
        return f"{self.root}/{path}"


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind is Kind.FOLDER


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors_of(path: str) -> list[str]:
    """The folders above `path`, nearest first, without the root."""
    found = []
    while path := parent_of(path):
        found.append(path)
    return found


def in_order(change: Change) -> list[str]:
    """A sort key that puts each folder directly before what it holds."""
    return change.path.split("/")


def read_entry(name: str, dir_fd: int | None = None) -> Entry | None:
    try:
        status = os.lstat(name, dir_fd=dir_fd)
    except (FileNotFoundError, NotADirectoryError):
        return None
    mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
    if stat.S_ISDIR(status.st_mode):
        return Entry(Kind.FOLDER, mode, owner=owner)
    if stat.S_ISLNK(status.st_mode):
        return Entry(Kind.LINK, 0, os.readlink(name, dir_fd=dir_fd), owner=owner)
    if not stat.S_ISREG(status.st_mode):
        return Entry(Kind.SPECIAL, mode, owner=owner)
    digest = hashlib.sha1(b"blob %d\0" % status.st_size)
    try:
        with open_file(name, dir_fd) as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
    except PermissionError:
        return Entry(Kind.SPECIAL, mode, owner=owner)
    return Entry(Kind.FILE, mode, digest.hexdigest(), status.st_size, status.st_mtime_ns, owner)

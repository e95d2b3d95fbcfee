"""A workspace reached through directory descriptors.

Guarantees: no symlink is ever followed, so no path leads out of the workspace; and a folder whose
mode denies its owner access is made accessible only until the tree is closed.
"""

import errno
import os
import stat
from typing import BinaryIO, Self

from .change import (
    MAX_TEXT_FILE,
    SMALL_FILE,
    Entry,
    Kind,
    Workspace,
    blob_id,
    entry_of,
    hard_link_of,
    is_unchanged,
    parent_of,
)
from .errors import RollbackError
from .files import has_writer, open_file

READ, WRITE = 0o500, 0o700
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Tree:
    """Reads, moves and removes paths below one root."""

    def __init__(self, workspace: Workspace, need: int = READ) -> None:
        self.workspace, self._need = workspace, need
        self.modes: dict[str, int] = {}
        """The modes that folders are given when the tree is closed."""
        self._open: list[tuple[str, int]] = []  # From the root down to the last folder visited.
        self._last: tuple[str, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for path in sorted(self.modes, key=lambda p: p.split("/"), reverse=True):
                self._restore_mode(path)
            while self.modes:  # Folders that the loop above had to open up on its way.
                self._restore_mode(max(self.modes, key=len))
        finally:
            self._close_from(0)

    def _restore_mode(self, path: str) -> None:
        fd, mode = self.folder(path), self.modes.pop(path)
        if fd is not None and stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.chmod(f"/proc/self/fd/{fd}", mode)
        self.forget(path)

    def folder(self, path: str) -> int | None:
        """A descriptor, or None if no folder is there. It lasts until another branch is visited."""
        if self._last and self._last[0] == path:
            return self._last[1]
        parts = ["", *path.split("/")] if path else [""]
        for depth, name in enumerate(parts):
            if depth < len(self._open) and self._open[depth][0] == name:
                continue
            self._close_from(depth)
            here = "/".join(parts[1 : depth + 1])
            try:
                if not here:
                    fd = self._open_root(self.workspace.root)
                elif here == ".git" and self.workspace.git_dir:
                    fd = self._open_root(self.workspace.git_dir)
                else:
                    fd = os.open(name, _FOLDER, dir_fd=self._open[-1][1])
            except (FileNotFoundError, NotADirectoryError):
                return None
            self._open.append((name, fd))
            self._make_accessible(here, fd)
        self._last = path, self._open[len(parts) - 1][1]
        return self._last[1]

    @staticmethod
    def _open_root(path: str) -> int:
        if os.path.realpath(path) != path:
            raise RollbackError(f"{path} now leads somewhere else through a link")
        return os.open(path, _FOLDER)

    def _make_accessible(self, path: str, fd: int) -> None:
        status = os.fstat(fd)
        mode = stat.S_IMODE(status.st_mode)
        if mode & self._need != self._need and status.st_uid == os.geteuid() != 0:
            self.modes.setdefault(path, mode)
            os.chmod(f"/proc/self/fd/{fd}", mode | self._need)

    def forget(self, path: str) -> None:
        """Call this when the folder at `path` has been moved or removed."""
        parts = ["", *path.split("/")] if path else [""]
        if [name for name, _ in self._open[: len(parts)]] == parts:
            self._close_from(len(parts) - 1)

    def _close_from(self, depth: int) -> None:
        self._last = None
        while len(self._open) > depth:
            os.close(self._open.pop()[1])

    def place(self, path: str) -> tuple[int, str]:
        """The folder that holds `path`, and its name in it."""
        parent, _, name = path.rpartition("/")
        if (fd := self.folder(parent)) is None:
            raise FileNotFoundError(2, "its folder is gone", path)
        return fd, name

    def entry(self, path: str, expected: Entry | None = None) -> Entry | None:
        """What is at `path` now. A file is read only as far as comparing it to `expected` needs."""
        try:
            fd, name = self.place(path)
            status = os.lstat(name, dir_fd=fd)
            is_hashed = expected is not None and expected.kind is Kind.FILE and expected.content
            is_cheap = is_hashed and status.st_size <= SMALL_FILE
            if expected and not is_cheap and is_unchanged(expected, status):
                link = hard_link_of(status) or expected.hard_link
                return expected if link == expected.hard_link else expected._replace(hard_link=link)
            entry = entry_of(status, name, fd)
            if entry.kind is Kind.FOLDER:
                return entry._replace(mode=self.modes.get(path, entry.mode))
            may_match = is_hashed and expected and expected.size == entry.size
            if entry.kind is Kind.FILE and (may_match or entry.size <= MAX_TEXT_FILE):
                return entry._replace(content=blob_id(name, fd))
        except FileNotFoundError:
            return None
        return entry

    def status(self, path: str) -> os.stat_result | None:
        try:
            fd, name = self.place(path)
            return os.lstat(name, dir_fd=fd)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
                raise
            return None

    def open(self, path: str) -> BinaryIO:
        fd, name = self.place(path)
        return open_file(name, fd)

    def children(self, path: str) -> list[str]:
        fd = self.folder(path)
        return [] if fd is None else [f"{path}/{n}" for n in os.listdir(f"/proc/self/fd/{fd}")]

    def has_writer(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        return (fd := self.folder(parent)) is not None and has_writer(name, fd)

    def make_folders(self, path: str) -> None:
        """Make `path` and the folders above it, where they are missing."""
        if self.folder(path) is None:
            self.make_folders(parent_of(path))
            fd, name = self.place(path)
            os.mkdir(name, 0o700, dir_fd=fd)

    def move(self, path: str, other: "Tree", other_path: str) -> None:
        """Rename `path` into another tree, or within this one."""
        self.folder(path)  # Moving a folder writes to it, so it is opened up.
        self.forget(path)
        fd, name = self.place(path)
        fd = os.dup(fd)
        try:
            other_fd, other_name = other.place(other_path)
            os.rename(name, other_name, src_dir_fd=fd, dst_dir_fd=other_fd)
        finally:
            os.close(fd)

    def remove(self, path: str) -> None:
        """Remove whatever is at `path`, with all below it."""
        pending, folders = [path], []
        while pending:
            try:
                fd, name = self.place(path := pending.pop())
                os.unlink(name, dir_fd=fd)
            except IsADirectoryError:
                folders.append(path)
                pending += sorted(self.children(path))  # A .gitignore goes late.
            except FileNotFoundError:
                continue
        for folder in reversed(folders):
            fd, name = self.place(folder)
            os.rmdir(name, dir_fd=fd)
            self.forget(folder)
            self.modes.pop(folder, None)

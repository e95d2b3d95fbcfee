"""A workspace reached through directory descriptors.

Guarantees: no link is ever followed, so no path leads out of the workspace; and a folder whose
mode shuts out its own owner is opened up only until the tree is closed.
"""

import os
import stat
from types import TracebackType
from typing import BinaryIO, Self

from .change import Entry, Kind, Workspace, parent_of, read_entry
from .errors import RollbackError
from .files import open_file

READ, WRITE = 0o500, 0o700
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Tree:
    def __init__(self, workspace: Workspace, need: int = READ) -> None:
        self._workspace, self._need = workspace, need
        self.modes: dict[str, int] = {}
        """The modes that folders are given when the tree is closed."""
        self._open: list[tuple[str, int]] = []  # From the root down to the last folder visited.

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            for path in sorted(self.modes, key=lambda p: p.split("/"), reverse=True):
                self._settle(path)
            while self.modes:  # Folders that the loop above had to open up on its way.
                self._settle(max(self.modes, key=len))
        finally:
            self._close_from(0)

    def _settle(self, path: str) -> None:
        fd, mode = self.folder(path), self.modes.pop(path)
        if fd is not None and stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.chmod(f"/proc/self/fd/{fd}", mode)
        self.forget(path)

    def folder(self, path: str) -> int | None:
        """A descriptor, or None if no folder is there. It lasts until another branch is visited."""
        parts = ["", *path.split("/")] if path else [""]
        for depth, name in enumerate(parts):
            if depth < len(self._open) and self._open[depth][0] == name:
                continue
            self._close_from(depth)
            here = "/".join(parts[1 : depth + 1])
            try:
                if not here:
                    fd = self._open_root(self._workspace.root)
                elif here == ".git" and self._workspace.git_dir:
                    fd = self._open_root(self._workspace.git_dir)
                else:
                    fd = os.open(name, _FOLDER, dir_fd=self._open[-1][1])
            except (FileNotFoundError, NotADirectoryError):
                return None
            self._open.append((name, fd))
            self._open_up(here, fd)
        return self._open[len(parts) - 1][1]

    @staticmethod
    def _open_root(path: str) -> int:
        if os.path.realpath(path) != path:
            raise RollbackError(f"{path} now leads somewhere else through a link")
        return os.open(path, _FOLDER)

    def _open_up(self, path: str, fd: int) -> None:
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
        while len(self._open) > depth:
            os.close(self._open.pop()[1])

    def place(self, path: str) -> tuple[int, str]:
        """The folder that holds `path`, and its name in it."""
        fd = self.folder(parent_of(path))
        if fd is None:
            raise FileNotFoundError(2, "its folder is gone", path)
        return fd, path.rpartition("/")[2]

    def entry(self, path: str) -> Entry | None:
        fd = self.folder(parent_of(path))
        entry = None if fd is None else read_entry(path.rpartition("/")[2], fd)
        if entry and entry.kind is Kind.FOLDER and path in self.modes:
            return Entry(entry.kind, self.modes[path], entry.content, owner=entry.owner)
        return entry

    def status(self, path: str) -> os.stat_result | None:
        try:
            fd, name = self.place(path)
            return os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            return None

    def open(self, path: str) -> BinaryIO:
        fd, name = self.place(path)
        return open_file(name, fd)

    def children(self, path: str) -> list[str]:
        fd = self.folder(path)
        return [] if fd is None else [f"{path}/{n}" for n in os.listdir(f"/proc/self/fd/{fd}")]

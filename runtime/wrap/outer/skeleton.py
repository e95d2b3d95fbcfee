"""The folders that a wrapped program sees in place of the workspace and the home folder.

The program can rearrange them at any moment. Guarantees: no method follows a symlink in them, so
nothing outside is read, written or removed.
"""

import contextlib
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path

from fumehood.rollback.files import open_file
from fumehood.sandbox import COPIED_FOLDERS, SYSTEM_FOLDERS, Bind, open_folder, remove, within

_SYSTEM = (*SYSTEM_FOLDERS, *COPIED_FOLDERS, "/var", "/run", "/dev", "/proc", "/sys")


class Skeleton:
    """Its methods take absolute paths, as the program sees them."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self.tmp = scratch, scratch / "tmp"
        self.tmp.mkdir()
        self.binds: dict[str, Bind] = {}

    def cover(self, path: str) -> None:
        """Show an empty folder there, and in place of all above it that is not the system's."""
        parts = path.split("/")
        is_system = any(within(path, folder) for folder in _SYSTEM)
        top = path if is_system else "/".join(parts[: 3 if parts[1] == "tmp" else 2])
        if top not in ("/", "/tmp") and not any(within(top, place) for place in self.binds):
            self.bind(top)
        self.make_folder(path)

    def bind(self, place: str, source: Path | None = None, *, writable: bool = True) -> Path:
        """Show a folder of fumehood's own, by default a new one. Returns where the host has it."""
        if source is None:
            (source := self._scratch / f"bind-{len(self.binds)}").mkdir()
        if self.covers(place):
            self.make_folder(place)
        self.binds[place] = Bind(str(source), writable)
        return source

    def covers(self, path: str) -> bool:
        return self._holder(os.path.normpath(path)) is not None

    def _holder(self, path: str) -> tuple[str, str] | None:
        places = {"/tmp": Bind(str(self.tmp), True), **self.binds}
        place = max((p for p in places if within(path, p)), key=len, default=None)
        return (place, places[place].source) if place and places[place].writable else None

    @contextlib.contextmanager
    def _folder(self, path: str, *, create: bool = False) -> Iterator[int]:
        if (holder := self._holder(path := os.path.normpath(path))) is None:
            raise FileNotFoundError(path)
        fd = open_folder(holder[1])
        try:
            for name in filter(None, path[len(holder[0]) :].split("/")):
                if create:
                    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                        os.unlink(name, dir_fd=fd)
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                fd, above = open_folder(name, fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def make_folder(self, path: str) -> None:
        with self._folder(path, create=True):
            pass

    def read(self, path: str, most: int) -> bytes | None:
        """Up to `most` bytes, or None if it is no regular file."""
        folder, name = os.path.split(os.path.normpath(path))
        with contextlib.suppress(OSError), self._folder(folder) as fd, open_file(name, fd) as file:
            return file.read(most)
        return None

    def write(self, path: str, data: bytes, time_ns: int | None = None) -> None:
        """A file that has this content keeps its time, by which programs tell a change."""
        if self.read(path, len(data) + 1) == data:
            return
        (folder, name), draft = os.path.split(os.path.normpath(path)), secrets.token_hex(8)
        with self._folder(folder, create=True) as fd:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(draft, flags, 0o600, dir_fd=fd), "wb") as file:
                file.write(data)
            if time_ns is not None:
                os.utime(draft, ns=(time_ns, time_ns), dir_fd=fd, follow_symlinks=False)
            try:
                os.rename(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
            except IsADirectoryError:
                remove(f"/proc/self/fd/{fd}/{name}")
                os.rename(draft, name, src_dir_fd=fd, dst_dir_fd=fd)

    def touch(self, folder: str, names: Collection[str]) -> None:
        """Make an empty file for each of the names that is free."""
        with self._folder(folder, create=True) as fd:
            for name in names:
                with contextlib.suppress(FileExistsError):
                    os.mknod(name, dir_fd=fd)

    def remove(self, path: str) -> None:
        folder, name = os.path.split(os.path.normpath(path))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._folder(folder) as fd:
            remove(f"/proc/self/fd/{fd}/{name}")

    def unlink(self, path: str) -> None:
        """A folder stays."""
        folder, name = os.path.split(os.path.normpath(path))
        with contextlib.suppress(OSError), self._folder(folder) as fd:
            os.unlink(name, dir_fd=fd)

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError), self._folder(folder) as fd:
            return os.listdir(fd)
        return []

    def prune(self, folder: str, kept: Collection[str]) -> None:
        """Remove all that is below `folder` but these paths, and the folders that lead to them."""
        for path in (f"{folder}/{name}" for name in self.names(folder)):
            if path in kept:
                continue
            if below := [one for one in kept if one.startswith(f"{path}/")]:
                self.prune(path, below)
            else:
                self.remove(path)

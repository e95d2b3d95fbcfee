"""Copying the host's edits into the mirror of a running server.

Guarantees: a hidden file is never copied; and nothing is written but through folder descriptors
that were opened without following a link, so the server cannot lead a write out of its mirror.
"""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from ..scratch import open_folder, remove
from ..view.snapshot import TreeSnapshot, join
from .base import copy_entry, opened
from .mirror import Mirror, mark

_MAX_SOURCE = 1 << 20


class MirrorSync:
    """Updates one mirror. What the server has changed stays until the host changes that path."""

    def __init__(self, mirror: Mirror) -> None:
        self._root, self._draft = mirror.folder, f"{mirror.folder}-incoming"
        self._files, self._folders = mirror.origins(), set(mirror.snapshot.folders)
        # These share an inode with another name, which may no longer be so on the host.
        names = Counter(map(tuple, self._files.values()))
        self._linked = {path for path, origin in self._files.items() if names[tuple(origin)] > 1}

    def sync(self, snapshot: TreeSnapshot, hidden: Mapping[str, bool]) -> None:
        shown: dict[str, list[str]] = {}
        for folder, listing in snapshot.folders.items():
            if not folder or (folder not in hidden and folder.rpartition("/")[0] in shown):
                paths = (join(folder, name) for name, kind in listing.kinds.items() if kind in "fl")
                shown[folder] = [path for path in paths if path not in hidden]
        for path in set(self._files).difference(*shown.values()):
            self._remove(path, is_folder=False)
        for path in sorted(self._folders - shown.keys() - hidden.keys(), reverse=True):
            self._remove(path, is_folder=True)
        files: dict[str, list[int]] = {}
        for folder, wanted in shown.items():
            if folder not in self._folders:
                with contextlib.suppress(OSError), self._folder(folder, make=True):
                    pass
            with opened(f"{snapshot.root}/{folder}", snapshot.folders[folder].inode) as host:
                files |= {p: [] if host is None else self._update(p, host) for p in wanted}
        self._files, self._folders = files, set(shown)

    def _update(self, path: str, host: int) -> list[int]:
        """Returns the mark of what was copied. After a failure, the next round tries again."""
        folder, _, name = path.rpartition("/")
        try:
            status = os.lstat(name, dir_fd=host)
            if self._files.get(path) != mark(status):
                remove(self._draft)
                status = copy_entry(name, host, self._draft)
                with self._folder(folder, make=True) as target:
                    if path in self._linked or not _overwritten(name, target, self._draft, status):
                        os.rename(self._draft, name, dst_dir_fd=target)
                        self._linked.discard(path)
        except OSError:
            return []
        return mark(status)

    def _remove(self, path: str, *, is_folder: bool) -> None:
        folder, _, name = path.rpartition("/")
        with contextlib.suppress(OSError), self._folder(folder, make=False) as above:
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=above)

    @contextlib.contextmanager
    def _folder(self, path: str, *, make: bool) -> Iterator[int]:
        fd = open_folder(self._root)
        try:
            for name in filter(None, path.split("/")):
                if make:
                    with contextlib.suppress(IsADirectoryError, FileNotFoundError):
                        os.unlink(name, dir_fd=fd)
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                fd, above = open_folder(name, fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)


def _overwritten(name: str, folder: int, draft: str, status: os.stat_result) -> bool:
    """Source text is saved in place, since `node --watch` stops watching a file that is replaced.

    A program or a library may be running from its file, and is replaced.
    """
    if not stat.S_ISREG(status.st_mode) or status.st_mode & 0o111 or status.st_size > _MAX_SOURCE:
        return False
    with contextlib.suppress(OSError), open(draft, "rb") as source:
        if b"\0" not in (text := source.read()):
            flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=folder), "wb") as target:
                if os.fstat(target.fileno()).st_mode == status.st_mode:
                    target.write(text)
                    target.truncate()
                    return True
    return False

"""A private copy of some paths of a running command's mirror, to be judged and applied.

Guarantees: no link is followed, in the mirror or in the copy; and a file is taken only if nothing
had it open for writing, and it did not change while it was read.
"""

import os
import stat
from collections.abc import Iterable, Mapping

from fumehood.rollback.change import ancestors_of
from fumehood.rollback.files import has_writer, read_xattrs, wait_past, write_xattrs

from ..errors import SandboxError
from ..scratch import remove
from ..stage.base import Touched, copy_entry
from ..stage.mirror import mark
from ..view.snapshot import TreeSnapshot
from .mirror_scan import Version, folder_below, status_in, version_in

_ATTEMPTS = 5


class MirrorCopy:
    """A `Stage` that no sandbox can reach."""

    def __init__(
        self,
        mirror: str,
        folder: str,
        snapshot: TreeSnapshot,
        origins: Mapping[str, list[int]],
        opened_up: Mapping[str, os.stat_result],
        room: int,
    ) -> None:
        """`origins` has the marks of the host's files that the mirror's were made from."""
        self.folder, self.snapshot, self._mirror, self._origins = folder, snapshot, mirror, origins
        self._opened_up, self._room = opened_up, room
        self.taken: Touched = {}
        """With the state of each in the mirror."""
        self._folders: dict[str, os.stat_result] = {}
        self._first_names: dict[Version, str] = {}
        os.mkdir(folder)
        os.chmod(folder, snapshot.folders[""].mode | stat.S_IRWXU)

    def take(self, paths: Iterable[str]) -> bool:
        """All of them, or none if one is being written."""
        try:
            self.taken |= {path: self._take(path) for path in sorted(paths)}
        except (BlockingIOError, FileExistsError, FileNotFoundError, NotADirectoryError):
            return False
        return True

    def _take(self, path: str) -> os.stat_result | None:
        above, _, name = path.rpartition("/")
        for folder in reversed(ancestors_of(path)):
            if not self._make_folder(folder):
                return None
        with folder_below(self._mirror, above) as source:
            for _ in range(_ATTEMPTS):
                status = status_in(source, name)
                if status and stat.S_ISDIR(status.st_mode):
                    if self._make_folder(path):
                        return self._folders[path]
                elif not status or self._copy(path, source, status):
                    return status
        raise BlockingIOError

    def _make_folder(self, path: str) -> bool:
        """False if the mirror has none there. A copied link of that name raises an error."""
        if path not in self._folders:
            try:
                with folder_below(self._mirror, path) as fd:
                    os.mkdir(place := f"{self.folder}/{path}", 0o700)
                    status = self._opened_up.get(path) or os.fstat(fd)
                    write_xattrs(place, read_xattrs(f"/proc/self/fd/{fd}/."))
            except (FileNotFoundError, NotADirectoryError):
                return False
            self._folders[path] = status
        return True

    def _copy(self, path: str, source: int, status: os.stat_result) -> bool:
        """False if it has to be tried again."""
        name, place, version = os.path.basename(path), f"{self.folder}/{path}", Version.of(status)
        if path in self._folders:
            raise FileExistsError(path)
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            return True
        wait_past(status.st_ctime_ns)  # So that a write from here on moves the time.
        if stat.S_ISREG(status.st_mode) and has_writer(name, source):
            return False
        if first := self._first_names.get(version):
            os.link(first, place, follow_symlinks=False)
            return True
        if status.st_blocks * 512 > self._room:
            raise SandboxError("what it has written is over the limit of disk")
        copy_entry(name, source, place)
        if version_in(source, name) != version:
            remove(place)
            return False
        self._room -= status.st_blocks * 512
        self._first_names[version] = place
        return True

    def status_of(self, path: str) -> os.stat_result | None:
        """As the mirror had it. This covers the folders above what was taken."""
        return self.taken.get(path) or self._folders.get(path)

    def touched(self) -> Touched:
        """A removed folder stands for all that it held."""
        found: Touched = {}
        for path, status in self.taken.items():
            above = ancestors_of(path)
            if all(folder in self._folders for folder in above):
                is_copied = status and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)
                found[path] = os.lstat(f"{self.folder}/{path}") if is_copied else status
                found |= {folder: self._folders[folder] for folder in above}
        return found

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        return self._origins.get(path) != mark(now)

    def source_of(self, path: str) -> str:
        return self.folder + path.removeprefix(self.snapshot.root)

    def make_folder(self, path: str) -> None:
        os.makedirs(f"{self.folder}/{path}", exist_ok=True)

    def close(self) -> None:
        """It goes with its scratch folder."""

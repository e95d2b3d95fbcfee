"""The mirror stage: a copy of the tree, for where no overlay can be had.

The copy is kept between calls of one chain, and only what differs is copied again.

Guarantees: a hidden file is never copied; and a file is taken as unchanged only if its inode
and change time, which no program can set, are as recorded, on the host and in the mirror alike.
"""

import contextlib
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fumehood.rollback.change import Entry, read_entry
from fumehood.rollback.files import CHUNK, open_file

from .clock import wait_past
from .mount_table import is_in_memory
from .scratch import open_folder, remove, try_lock, write_atomically
from .stage import Touched, walk
from .survey import Listing, Survey, join

_RECORD = "record-1.json"
_NOT_FROM_HOST = [0, 0]


def mark(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_ctime_ns]


class Mirror:
    def __init__(self, survey: Survey, name: Path, hidden: Mapping[str, bool]) -> None:
        """`hidden` has the paths to leave empty, and whether each is a folder."""
        self.survey, self._hidden = survey, hidden
        for number in itertools.count():  # Calls that overlap get a mirror each.
            place = name.with_name(f"{name.name}-{number}")
            place.mkdir(parents=True, exist_ok=True)
            if (lock := try_lock(place)) is not None:
                break
        self._lock, self.folder = lock, f"{place}/tree"
        # For each path but a folder: the host's mark, and the copy's.
        self._files: dict[str, list[list[int]]] = {}
        self._modes: dict[str, int] = {}
        # In memory, a write through mmap leaves a file's times alone, so nothing is reused there,
        # and copies are told apart by their content.
        self._timeless = is_in_memory(place) or is_in_memory(survey.root)
        self._contents: dict[str, Entry | None] = {}
        try:
            self._refresh(place / _RECORD)
        except BaseException:
            self.close()
            raise

    def _refresh(self, record: Path) -> None:
        earlier: dict[str, list[list[int]]] = {}
        with contextlib.suppress(OSError, ValueError):
            earlier = {} if self._timeless else json.loads(record.read_bytes())
        self._folder_at("", self.survey.folders[""].mode)
        for path, listing in self.survey.folders.items():
            if path in self._modes and path not in self._hidden:
                self._refresh_folder(path, listing, earlier)
        for path, mode in reversed(self._modes.items()):
            os.chmod(f"{self.folder}/{path}", mode)
        if self._files != earlier:
            write_atomically(record, json.dumps(self._files).encode())
        wait_past(time.time_ns())

    def _folder_at(self, path: str, mode: int) -> None:
        place = f"{self.folder}/{path}".rstrip("/")
        try:
            os.close(open_folder(place))
        except (FileNotFoundError, NotADirectoryError):
            remove(place)
            os.mkdir(place, 0o700)
        self._modes[path] = mode

    def _refresh_folder(
        self, folder: str, listing: Listing, earlier: dict[str, list[list[int]]]
    ) -> None:
        with os.scandir(f"{self.folder}/{folder}") as entries:
            copies = {entry.name: entry.stat(follow_symlinks=False) for entry in entries}
        with opened(f"{self.survey.root}/{folder}", listing.inode) as host:
            for name, kind in listing.kinds.items():
                path, copy = join(folder, name), copies.get(name)
                if host is not None and self._refresh_entry(
                    path, kind, host, copy, earlier.get(path)
                ):
                    copies.pop(name, None)
        for name in copies:
            remove(f"{self.folder}/{join(folder, name)}")

    def _refresh_entry(
        self,
        path: str,
        kind: str,
        host: int,
        copy: os.stat_result | None,
        recorded: list[list[int]] | None,
    ) -> bool:
        """Returns whether the mirror now has the entry."""
        place, name = f"{self.folder}/{path}", path.rpartition("/")[2]
        if path in self._hidden:
            remove(place)
            if self._hidden[path]:
                self._folder_at(path, 0o755)
            else:
                self._empty_file(path, 0o444, _NOT_FROM_HOST)
            return True
        if path in self.survey.folders:
            self._folder_at(path, self.survey.folders[path].mode)
            return True
        if kind not in "flL":
            return False
        try:
            status = os.lstat(name, dir_fd=host)
            if copy and recorded == [mark(status), mark(copy)]:
                self._files[path] = recorded
                return True
            remove(place)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(name, dir_fd=host), place)
            else:
                status = copy_file(name, host, place)
                if self._timeless:
                    self._contents[path] = read_entry(place)
        except FileNotFoundError:
            return False
        except PermissionError:
            self._empty_file(path, 0, mark(os.lstat(name, dir_fd=host)))
            return True
        self._files[path] = [mark(status), mark(os.lstat(place))]
        return True

    def _empty_file(self, path: str, mode: int, origin: list[int]) -> None:
        place = f"{self.folder}/{path}"
        os.close(os.open(place, os.O_CREAT | os.O_EXCL, mode))
        self._files[path] = [origin, mark(os.lstat(place))]

    def origins(self) -> dict[str, list[int]]:
        """For each file that was copied, the mark that it had on the host."""
        return {path: marks[0] for path, marks in self._files.items() if path not in self._hidden}

    def source_of(self, path: str) -> str:
        return self.folder + path.removeprefix(self.survey.root)

    def make_folder(self, path: str) -> None:
        """A mirror has them all."""

    def touched(self) -> Touched:
        found: Touched = {}
        present: set[str] = set()
        folders: Touched = {}
        for folder, names in walk(self.folder, self.survey):
            for name, status in names.items():
                path = join(folder, name)
                present.add(path)
                if stat.S_ISDIR(status.st_mode):
                    folders[path] = status
                    unchanged = self._modes.get(path) == stat.S_IMODE(status.st_mode)
                else:
                    unchanged = path in self._files and self._files[path][1] == mark(status)
                    if unchanged and path in self._contents:
                        unchanged = self._contents[path] == read_entry(f"{self.folder}/{path}")
                if not unchanged:
                    found[path] = status
        for path in itertools.chain(self._files, self._modes):
            parent = path.rpartition("/")[0]
            if path and path not in present and (not parent or parent in folders):
                found[path] = None
        for path in list(found):
            parent = path
            while (parent := parent.rpartition("/")[0]) and parent not in found:
                found[parent] = folders[parent]
        return found

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        if path not in self._files:  # Sockets and FIFOs are not copied.
            return stat.S_ISREG(now.st_mode) or stat.S_ISLNK(now.st_mode)
        return self._files[path][0] != mark(now)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)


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


def copy_file(name: str, folder: int, place: str) -> os.stat_result:
    with open_file(name, folder) as source, open(place, "xb") as target:
        status = os.fstat(source.fileno())
        wait_past(status.st_ctime_ns)  # So that a write from here on moves the time.
        shutil.copyfileobj(source, target, CHUNK)
        target.flush()
        os.fchmod(target.fileno(), status.st_mode & 0o777)
        os.utime(target.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    return status

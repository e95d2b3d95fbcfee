"""SQLite databases in the workspace. A database and the files beside it are one unit.

A call shares no locks with the host. So even a `SELECT` takes itself for the last connection,
folds the write-ahead log into its copy of the database, and deletes the log. That is told from a
write by comparing pages. SQLite itself is never run on these files, which are hostile.
"""

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from .change import Change
from .tree import Tree

SIDE_FILES = ("-wal", "-shm", "-journal")
_MAGIC = b"SQLite format 3\0"
_LOG_HEADER, _FRAME_HEADER = 32, 24


def database_of(path: str, tree: Tree) -> str | None:
    """The database that this file is, or belongs to."""
    base = next((path.removesuffix(end) for end in SIDE_FILES if path.endswith(end)), path)
    with contextlib.suppress(OSError), tree.open(base) as file:
        return base if file.read(len(_MAGIC)) == _MAGIC else None
    return None


def files_of(database: str) -> list[str]:
    return [database, *(database + end for end in SIDE_FILES)]


def was_only_read(
    database: str, changes: Mapping[str, Change], host: Tree, stage: Tree, began_ns: int
) -> bool:
    """Whether the call left the database in a state that the host's has had since it began."""
    log = f"{database}-wal"
    with contextlib.ExitStack() as stack:

        def opened(tree: Tree, path: str) -> BinaryIO | None:
            with contextlib.suppress(FileNotFoundError):
                return stack.enter_context(tree.open(path))
            return None

        ours = [opened(stage if path in changes else host, path) for path in (database, log)]
        theirs = [opened(host, path) for path in (database, log)]
        if not ours[0] or not theirs[0] or f"{database}-journal" in changes:
            return False
        all_older = all(file is None or _mtime(file) < began_ns for file in ours)
        log_deleted = not ours[1] and log in changes
        if all_older and not log_deleted:
            # Nothing was written, unless an older copy took the database's place.
            return any(file and _mtime(file) >= began_ns for file in theirs) or all(
                path not in changes or changes[path].in_place for path in (database, log)
            )
        left, now = _Pages(ours[0], ours[1]), _Pages(theirs[0], theirs[1])
        for _ in left.replay():
            pass
        logged = os.fstat(theirs[1].fileno()).st_size // _FRAME_HEADER if theirs[1] else 0
        if left.count > now.count + logged:
            return False
        differing = {n for n in range(1, left.count + 1) if left.page(n) != now.page(n)}
        has_moved_on = theirs[1] is not None and _mtime(theirs[1]) >= began_ns
        is_equal = not differing and left.count == now.count
        for numbers in now.replay():
            if is_equal and has_moved_on:
                break
            differing -= numbers
            differing |= {n for n in numbers if n <= left.count and left.page(n) != now.page(n)}
            is_equal = not differing and left.count == now.count
        return is_equal


def _mtime(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_mtime_ns


class _Pages:
    """A database's pages, as of the last commit in its log that has been replayed."""

    def __init__(self, database: BinaryIO, log: BinaryIO | None) -> None:
        self._database, self._log = database.fileno(), log.fileno() if log else None
        size = int.from_bytes(os.pread(self._database, 2, 16))
        self._size = size if size >= 512 else 1 << 16
        self.count = os.fstat(self._database).st_size // self._size
        self._logged: dict[int, int] = {}  # Where in the log each page is.

    def page(self, number: int) -> bytes:
        if self._log is not None and number in self._logged:
            return os.pread(self._log, self._size, self._logged[number])
        return os.pread(self._database, self._size, (number - 1) * self._size)

    def replay(self) -> Iterator[set[int]]:
        """Yields the numbers of each commit's pages, once they count."""
        if self._log is None:
            return
        salt, pending = os.pread(self._log, 8, 16), {}
        step, end = _FRAME_HEADER + self._size, os.fstat(self._log).st_size
        for position in range(_LOG_HEADER, end - step + 1, step):
            header = os.pread(self._log, _FRAME_HEADER, position)
            if len(header) < _FRAME_HEADER or header[8:16] != salt:
                return  # A frame from before the log was last begun anew.
            number, count = struct.unpack_from(">II", header)
            pending[number] = position + _FRAME_HEADER
            if count:  # No more pages than the two files hold, whatever a hostile log claims.
                self._logged |= pending
                self.count = min(count, self.count + len(pending))
                yield set(pending)
                pending = {}

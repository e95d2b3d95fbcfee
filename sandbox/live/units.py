"""The paths of a mirror that make sense only together, and so land together or not at all."""

import os
import stat
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from fumehood.rollback.files import has_writer

from ..view.snapshot import join
from .ledger import Ledger
from .mirror_scan import folder_below

_SIDE_FILES = ("-wal", "-shm", "-journal", ".wal")  # SQLite's and DuckDB's.
_DATABASE_FOLDERS = (
    {"PG_VERSION"},
    {"ibdata1"},  # MySQL and MariaDB.
    {"WiredTiger"},  # MongoDB.
    {"CURRENT", "LOCK"},  # LevelDB and RocksDB.
    {"data.mdb", "lock.mdb"},
)
_BARE_REPOSITORY = {"HEAD", "objects", "refs"}


class UnitKind(Enum):
    """What keeps a unit's paths together."""

    GIT = auto()
    DATABASE_FOLDER = auto()
    DATABASE = auto()
    INODE = auto()
    """The names of one file, the old name of a renamed one among them."""
    PATH = auto()


class Unit(NamedTuple):
    """Equal for the paths of one unit."""

    kind: UnitKind
    name: str


def database_files(path: str) -> list[str]:
    """The database that a file would belong to, then its side files."""
    base = next((path.removesuffix(end) for end in _SIDE_FILES if path.endswith(end)), path)
    return [base or path, *(base + end for end in _SIDE_FILES)]


class Units:
    """Sorts the paths of one mirror, as it is at one moment."""

    def __init__(self, root: str, ledger: Ledger, *, is_git_folder: bool) -> None:
        self._root, self._ledger, self._scan = root, ledger, ledger.scan
        self._folders = {"": Unit(UnitKind.GIT, "") if is_git_folder else None}

    def of(self, path: str) -> Unit:
        if unit := self._of_folder(path):
            return unit
        versions, base = self._scan.versions, self._ledger.base
        database, *sides = database_files(path)
        if any(side in versions or side in base for side in sides):
            return Unit(UnitKind.DATABASE, database)
        version = versions.get(path) or base.get(path)
        if version is None or stat.S_ISDIR(version.mode):
            return Unit(UnitKind.PATH, path)
        return Unit(UnitKind.INODE, f"{version.inode} {version.mtime_ns}")  # Inodes are reused.

    def _of_folder(self, path: str) -> Unit | None:
        """The outermost repository or database that the path is, or lies in."""
        if path not in self._folders:
            parent, _, name = path.rpartition("/")
            unit, names = self._of_folder(parent), self._scan.names.get(path, set())
            if not unit and (name == ".git" or names >= _BARE_REPOSITORY):
                unit = Unit(UnitKind.GIT, path)
            elif not unit and names and any(names >= each for each in _DATABASE_FOLDERS):
                unit = Unit(UnitKind.DATABASE_FOLDER, path)
            self._folders[path] = unit
        return self._folders[path]

    def is_locked(self, unit: Unit) -> bool:
        """Whether git is in the middle of a change there, or was killed in one."""
        locks = (path for path in self._scan.versions if path.endswith(".lock"))
        return unit.kind is UnitKind.GIT and any(self.of(path) == unit for path in locks)

    def is_open(self, unit: Unit, changed: Collection[str]) -> bool:
        """Whether the command has a part of a database open, be that changed or not."""
        if unit.kind is UnitKind.DATABASE:
            return self._has_writer(database_files(unit.name))
        if unit.kind is not UnitKind.DATABASE_FOLDER:
            return False
        names = self._scan.names.get(unit.name, ())
        own = (join(unit.name, name) for name in names)
        return "postmaster.pid" in names or self._has_writer((*own, *changed))

    def _has_writer(self, paths: Iterable[str]) -> bool:
        for path in paths:
            if (version := self._scan.versions.get(path)) and stat.S_ISREG(version.mode):
                with folder_below(self._root, os.path.dirname(path)) as folder:
                    if has_writer(os.path.basename(path), folder):
                        return True
        return False

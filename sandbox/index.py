"""An index of a tree's names, and of which are hidden.

Guarantees: a folder's listing is reused only if its inode and change time show that no name in
it has come or gone, so the index is never stale; and a folder that cannot be listed is hidden.
"""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .clock import is_settled
from .scratch import write_atomically

VERSION = 1
_WORTH_SAVING = 2000  # Names listed anew.

Hides = Callable[[str, bool, bool], bool]
"""Takes a path within the tree, whether it is a folder, and whether it is a link."""


class Listing(NamedTuple):
    inode: int
    ctime_ns: int
    """0 if the folder changed so lately that the listing may not be reused."""
    mode: int
    foreign: bool
    """Something here could be written by us, and belongs to another user or group."""
    kinds: dict[str, str]
    """For each name: f file, d folder, l link, s special. A capital letter if it is hidden."""
    notable: list[str]
    """The names that are not plain, visible files."""


@dataclass(slots=True)
class Survey:
    """One tree at one moment. Paths are relative to `root`, which is ""."""

    root: str
    folders: dict[str, Listing] = field(default_factory=dict)
    """Each after its parent."""
    by_kind: dict[str, list[str]] = field(default_factory=dict)

    def of_kind(self, kinds: str) -> list[str]:
        return [path for kind in kinds for path in self.by_kind.get(kind, ())]

    def kind(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        listing = self.folders.get(folder)
        return listing.kinds.get(name) if listing else None

    def holding(self, name: str) -> list[str]:
        return [path for path, listing in self.folders.items() if name in listing.kinds]

    @property
    def foreign(self) -> bool:
        return any(listing.foreign for listing in self.folders.values())


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class Index:
    def __init__(self, root: str, key: str, cache: Path, depth: int | None) -> None:
        self._root, self._depth = root, depth
        name = hashlib.sha256(ascii((VERSION, root, key, depth)).encode()).hexdigest()[:32]
        self._file = cache / f"index-{name}.json"
        self._known: dict[str, Listing] = {}
        with contextlib.suppress(OSError, ValueError):
            self._known = {k: Listing(*v) for k, v in json.loads(self._file.read_bytes()).items()}

    def forget(self) -> None:
        self._known = {}
        self._file.unlink(missing_ok=True)

    def survey(self, hides: Hides) -> Survey:
        survey, known, listed = Survey(self._root), self._known, 0
        pending = [""]
        while pending:
            path = pending.pop()
            try:
                status = os.lstat(f"{self._root}/{path}")
                if not stat.S_ISDIR(status.st_mode):
                    continue
                listing = known.get(path)
                if not listing or listing[:2] != (status.st_ino, status.st_ctime_ns):
                    listing = self._list(path, status, hides)
                    listed += len(listing.kinds)
            except OSError as error:
                if not path:
                    raise
                if not isinstance(error, FileNotFoundError | NotADirectoryError):
                    survey.by_kind.setdefault("D", []).append(path)
                continue
            survey.folders[path] = listing
            for name in listing.notable:
                kind, child = listing.kinds[name], join(path, name)
                if kind != "d":
                    survey.by_kind.setdefault(kind, []).append(child)
                elif self._depth is None or child.count("/") + 1 < self._depth:
                    pending.append(child)
        self._known = survey.folders
        if listed > _WORTH_SAVING:
            with contextlib.suppress(OSError):  # It only saves time.
                write_atomically(self._file, json.dumps(survey.folders).encode())
        return survey

    def _list(self, path: str, status: os.stat_result, hides: Hides) -> Listing:
        folder, us = f"{self._root}/{path}", (os.geteuid(), os.getegid())
        ctime_ns = status.st_ctime_ns if is_settled(status.st_ctime_ns) else 0
        kinds: dict[str, str] = {}
        foreign = _is_foreign(folder, status, us)
        with os.scandir(folder) as entries:
            for entry in entries:
                try:
                    found = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                kind = _KINDS.get(stat.S_IFMT(found.st_mode), "s")
                hidden = hides(join(path, entry.name), kind == "d", kind == "l")
                kinds[entry.name] = kind.upper() if hidden else kind
                foreign = foreign or (not hidden and _is_foreign(entry.path, found, us))
        notable = [name for name, kind in kinds.items() if kind != "f"]
        return Listing(
            status.st_ino, ctime_ns, stat.S_IMODE(status.st_mode), foreign, kinds, notable
        )


_KINDS = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l"}


def _is_foreign(path: str, status: os.stat_result, us: tuple[int, int]) -> bool:
    if (status.st_uid, status.st_gid) == us:
        return False
    return status.st_uid == us[0] or os.access(path, os.W_OK, follow_symlinks=False)

"""One tree at one moment: its names, and which of them are hidden."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

TOOL_SETTINGS = ("npmrc", ".condarc", "pip.conf", "settings.xml")
"""An installation may keep a registry's login in these."""
_PROJECT_SETTINGS = (".npmrc", "pip.conf", "uv.toml", ".cargo", ".mvn")
MARKER_FILES = frozenset(
    {".fumehood", ".git", "HEAD", "pyvenv.cfg", *TOOL_SETTINGS, *_PROJECT_SETTINGS}
)
MAX_PATH = 3000
"""Bytes in a folder's path within its tree. The kernel takes 4,096 in all, which must also hold
the place of a stage or of a container's root, and the name of a file."""
_MAX_ABSOLUTE_PATH = 3500


class Listing(NamedTuple):
    """The names in one folder. It is saved by position."""

    inode: int
    ctime_ns: int
    """0 if it does not vouch for the listing, which was made too soon after it, or amended."""
    mode: int
    foreign: bool
    """Something here could be written by us, and an overlay could not copy it up."""
    kinds: dict[str, str]
    """For each name: f file, d folder, l link, s special. A capital letter if it is hidden."""
    notable: list[str]
    """The names that are not plain, visible files."""

    def of_kind(self, kind: str) -> Iterator[str]:
        return (name for name in self.notable if self.kinds[name] == kind)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def is_too_long(root: str, folder: str) -> bool:
    """Whether a folder lies too deep to be searched, and so is hidden with all that it holds."""
    length = len(os.fsencode(folder))
    absolute = len(os.fsencode(root)) + length
    return length > MAX_PATH or (length > 0 and absolute > _MAX_ABSOLUTE_PATH)


@dataclass
class TreeSnapshot:
    """The listings of a tree, by path relative to `root`. It is not changed once returned."""

    root: str
    folders: dict[str, Listing] = field(default_factory=dict)
    """Each after its parent."""
    unlistable: set[str] = field(default_factory=set)
    """The folders that cannot be listed, or whose paths are too long."""
    _notable: dict[str, Listing] = field(default_factory=dict)
    """The few that hold more than plain files and folders, so that no query walks them all."""

    def copy(self) -> "TreeSnapshot":
        return TreeSnapshot(
            self.root, self.folders.copy(), self.unlistable.copy(), self._notable.copy()
        )

    def put(self, path: str, listing: Listing) -> None:
        self.folders[path], kinds = listing, listing.kinds
        is_plain = not listing.foreign and kinds.keys().isdisjoint(MARKER_FILES)
        if is_plain and all(kinds[name] == "d" for name in listing.notable):
            self._notable.pop(path, None)
        else:
            self._notable[path] = listing

    def drop(self, top: str) -> list[str]:
        """Take out a folder with all below it. Returns their paths."""
        dropped = [top]
        for path in dropped:
            self.unlistable.discard(path)
            self._notable.pop(path, None)
            if listing := self.folders.pop(path, None):
                dropped += [join(path, name) for name in listing.of_kind("d")]
        return dropped

    @cached_property
    def _by_kind(self) -> dict[str, list[str]]:
        found = {"D": sorted(self.unlistable)}
        for path, listing in sorted(self._notable.items()):
            for name in listing.notable:
                found.setdefault(listing.kinds[name], []).append(join(path, name))
        return found

    def of_kind(self, kinds: str) -> list[str]:
        """Any but plain files and folders."""
        return [path for kind in kinds for path in self._by_kind.get(kind, ())]

    def kind(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        listing = self.folders.get(folder)
        return listing.kinds.get(name) if listing else None

    def has_names_of(self, other: "TreeSnapshot") -> bool:
        """Whether the two list the same names, each of the same kind."""
        return self is other or (self.kinds, self.unlistable) == (other.kinds, other.unlistable)

    @cached_property
    def kinds(self) -> dict[str, dict[str, str]]:
        return {path: listing.kinds for path, listing in self.folders.items()}

    def holding(self, name: str) -> list[str]:
        """The folders that have one of the `MARKER_FILES`."""
        return sorted(path for path, listing in self._notable.items() if name in listing.kinds)

    @cached_property
    def foreign(self) -> bool:
        return any(listing.foreign for listing in self._notable.values())

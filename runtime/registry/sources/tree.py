"""An in-memory listing of a source's files. Only a skill's own folder is ever written to disk.

Guarantees: links are followed in the listing and never on the disk; a copy holds files, folders
and links that stay within it; and the limits count what is really written.
"""

import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.rollback.files import open_file
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills.content import MAX_BYTES

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_PATH_BYTES = 1024
CHUNK = 1 << 16
_MAX_HOPS, _MAX_STEPS = 16, 128
_LEFT_OUT = frozenset({".git", "__macosx"})


@frozen
class File:
    """A file of a source, which is read on demand."""

    size: int
    executable: bool
    read: Callable[[], Iterable[bytes]]


class TooLargeError(FumehoodError):
    """The whole source is over a limit, so no skill of it can be used."""


class SizeLimit:
    """Counts entries and bytes, and raises `TooLargeError` past the limits."""

    def __init__(self, label: str) -> None:
        self._label, self._entries, self._bytes = label, 0, 0

    def spend(self, entries: int, size: int) -> None:
        self._entries, self._bytes = self._entries + entries, self._bytes + size
        if self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES:
            most = f"{MAX_ENTRIES:,} files and folders, and {MAX_BYTES >> 20:,} MiB"
            raise TooLargeError(f"{self._label} is too large: a source may hold {most}")


class SourceTree:
    """The files, symlinks and folders of a source, by path."""

    def __init__(self, label: str, name: str, commit: str = "", *, mixed: bool = False) -> None:
        """`name` is used as the name of its top folder.

        A `mixed` source may hold the user's own files beside its author's, as a folder does.
        """
        self.label, self.name, self.commit, self._mixed = label, name, commit, mixed
        self.notes: dict[str, str] = {}
        """Why a path was left out."""
        self.files: dict[str, File] = {}
        self.links: dict[str, str] = {}
        self.folders: dict[str, set[str]] = {"": set()}
        self._held, self._copied = SizeLimit(label), SizeLimit(label)

    def refusal(self, path: str, why: str, fix: str = "") -> FumehoodError:
        return FumehoodError(f"{self.label} is refused: {path[:200]} {why}", fix=fix)

    def add(self, path: str, entry: File | str | None) -> None:
        """A file, a link's target, or None for a folder."""
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if path.startswith("/") or ".." in parts:
            raise self.refusal(path, "is a path that leaves it")
        if len(parts) > MAX_DEPTH or not _is_nameable(path):
            raise self.refusal(path, f"is over {MAX_DEPTH} folders deep, or too long a name")
        if isinstance(entry, str) and not (entry and _is_nameable(entry)):
            raise self.refusal(path, "is a link to no possible name")
        self._held.spend(1, entry.size if isinstance(entry, File) else 0)
        if not _LEFT_OUT.isdisjoint(part.lower() for part in parts):
            return
        place = ""
        for number, part in enumerate(parts, 1):
            self.folders[place].add(part)
            place = posixpath.join(place, part)
            if place in self.files or place in self.links:
                raise self.refusal(place, "is in it twice, or is written through")
            if place not in self.folders and (number < len(parts) or entry is None):
                self._held.spend(1 if number < len(parts) else 0, 0)
                self.folders[place] = set()
        if entry is not None and place in self.folders:
            raise self.refusal(path, "is in it twice, or is written through")
        if isinstance(entry, File):
            self.files[place] = entry
        elif entry is not None:
            self.links[place] = entry

    def resolve(self, path: str, floor: str = "") -> str | None:
        """Where a path below `floor` leads. None if it ever steps out of that, or never ends."""
        place, hops = floor, 0
        pending = path.removeprefix(floor).split("/")[::-1]
        for _ in range(_MAX_STEPS):
            if not pending:
                return place
            part = pending.pop()
            if part == "..":
                if place == floor:
                    return None
                place = posixpath.dirname(place)
            elif part not in ("", "."):
                below = posixpath.join(place, part)
                if (target := self.links.get(below)) is None:
                    place = below
                elif target.startswith("/") or (hops := hops + 1) > _MAX_HOPS:
                    return None
                else:
                    pending += target.split("/")[::-1]
        return None

    def escaping_links(self, top: str) -> Iterator[str]:
        """The links below a folder that lead out of the whole source."""
        below = (link for link in self.links if not top or link.startswith(f"{top}/"))
        return (link for link in below if self.resolve(link) is None)

    def link_error(self, link: str) -> FumehoodError:
        return self.refusal(link, f"is a link that leaves it, or loops: {self.links[link][:200]}")

    def copy(self, top: str, target: Path) -> None:
        """Write the folder `top` to `target`, copying what symlinks to other folders lead to.

        A mixed source refuses such a link: path rules would not match the copy under its new name.
        """
        pending = [(top, target, True)]
        while pending:
            path, place, is_own = pending.pop()
            self._copied.spend(1, 0)
            if len(place.parts) - len(target.parts) > MAX_DEPTH:
                raise self.refusal(path, f"is over {MAX_DEPTH} folders deep, counting links")
            if path in self.links:
                if is_own and self.resolve(path, top) is not None:
                    place.symlink_to(self.links[path])
                    continue
                real = self.resolve(path)
                if real is None or (real not in self.files and real not in self.folders):
                    raise self.link_error(path)
                if self._mixed:
                    why = f"is a link by way of what is outside its skill: {self.links[path][:200]}"
                    fix = "put a copy in its place, or install a commit with --ref HEAD"
                    raise self.refusal(path, why, fix)
                path, is_own = real, False
            if path in self.files:
                self._write(self.files[path], place)
            else:
                place.mkdir()
                place.chmod(0o755)
                names = self.folders[path]
                pending += [(posixpath.join(path, name), place / name, is_own) for name in names]

    def _write(self, file: File, place: Path) -> None:
        with open(place, "xb") as out:
            os.fchmod(out.fileno(), 0o755 if file.executable else 0o644)
            out.writelines(self.read(file))

    def read(self, file: File) -> Iterator[bytes]:
        """Read a file. Each read counts towards the limit, as many links may lead to it."""
        for chunk in file.read():
            self._copied.spend(0, len(chunk))
            yield chunk


def _is_nameable(path: str) -> bool:
    try:
        data = os.fsencode(path)
    except UnicodeError:
        return False
    fits = len(data) <= MAX_PATH_BYTES and max(map(len, data.split(b"/"))) <= 255
    return fits and b"\0" not in data


def folder_tree(top: str, state: str) -> SourceTree:
    """List a folder, skipping special files and fumehood's state folder."""
    if not os.path.isdir(top):
        raise FumehoodError(f"there is no folder at {top}")
    tree, pending = SourceTree(top, os.path.basename(top), mixed=True), [""]
    while pending:
        below = pending.pop()
        with os.scandir(os.path.join(top, below)) as entries:
            for entry in entries:
                path, status = below + entry.name, entry.stat(follow_symlinks=False)
                if stat.S_ISLNK(status.st_mode):
                    tree.add(path, os.readlink(entry.path))
                elif stat.S_ISREG(status.st_mode):
                    executable = bool(status.st_mode & stat.S_IXUSR)
                    tree.add(path, File(status.st_size, executable, partial(_read, entry.path)))
                elif stat.S_ISDIR(status.st_mode) and entry.path != state:
                    tree.add(path, None)
                    if path in tree.folders:
                        pending.append(f"{path}/")
    return tree


def _read(path: str) -> Iterator[bytes]:
    with open_file(path) as file:
        yield from iter(partial(file.read, CHUNK), b"")

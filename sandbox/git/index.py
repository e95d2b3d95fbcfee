"""Reading and amending git's indexes, which are hostile files. `reader.py` runs git for it."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fumehood.lazy_regex import lazy_regex

from ..scratch import Scratch
from .layout import Repository
from .reader import SHA256_CONFIG, ObjectReader, is_among, pathspecs

EMPTY_BLOBS = {make(b"blob 0\0").hexdigest() for make in (hashlib.sha1, hashlib.sha256)}
_INDEX = lazy_regex(r"(?:.*/)?\.git/(?:(?:modules|worktrees)/.+/)?index", re.DOTALL)
_ENTRY = rb"(\w) (\d+) (\w+) (\d)\t([^\0]*)\0[^\0]*?mtime: (\d+):(\d+)\n[^\0]*?size: (\d+)[^\n]*\n"
_FEW_PATHS = 20


class IndexEntry(NamedTuple):
    """One path's entry in a git index."""

    mode: int
    blob: str
    is_merged: bool
    is_skipped: bool
    """It has the `skip-worktree` bit."""
    mtime_ns: int
    size: int
    """Of the file in the working tree, when git last looked. 0 if git does not know."""


def is_index(path: str) -> bool:
    return _INDEX.fullmatch(path) is not None


def may_track(index: bytes, paths: Collection[str]) -> bool:
    """A check without git. Versions 2 and 3 spell out each path, unless split or sparse."""
    if index[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") or len(paths) > _FEW_PATHS:
        return bool(index)
    return any(word in index for word in (b"link\0", b"sdir\0", *map(os.fsencode, paths)))


class GitIndex:
    """Opens isolated readers of git indexes, and compares indexes."""

    def __init__(self, git: str, scratch_parent: Path) -> None:
        self._git, self._scratch_parent = git, scratch_parent

    def equivalent(self, path: str, one: bytes, other: bytes, host: str = "") -> bool:
        """Whether these are two states of an index that differ only by a refresh.

        `host` is the absolute path. A split or sparse index cannot be read without its folder.
        """
        if not is_index(path):
            return False
        with self.reader(Repository.behind(os.path.dirname(host)) if host else None) as reader:
            return reader.equivalent(one, other)

    @contextlib.contextmanager
    def reader(
        self, repository: Repository | None, staged: Mapping[str, str] | None = None
    ) -> Iterator["GitReader"]:
        """`staged` has the files that a call wrote, by the absolute paths that they would get."""
        with contextlib.closing(Scratch(self._scratch_parent)) as scratch:
            yield GitReader(self._git, scratch.path, repository, staged or {})


class GitReader(ObjectReader):
    """Also reads the repository's indexes."""

    def equivalent(self, one: bytes, other: bytes) -> bool:
        listings = [self.run_on(i, "ls-files", "--stage", "-v", "-z") for i in (one, other)]
        return listings[0] is not None and listings[0] == listings[1]

    def names(self, index: bytes) -> bytes | None:
        """Every path, with a NUL after each.

        The folders of a sparse index are left out. What they hold comes from objects, which a
        call can swap, so it must not decide what is shown.
        """
        return self.run_on(index, "ls-files", "-z", objects="none") if index else b""

    def entries(self, index: bytes, paths: Collection[str]) -> dict[str, IndexEntry] | None:
        """Those at or below `paths`."""
        if not paths or not may_track(index, paths):
            return {}
        listing = self.run_on(
            index, "ls-files", "--stage", "-t", "--debug", "-z", *pathspecs(paths)
        )
        if listing is None:
            return None
        found = {}
        for tag, mode, blob, stage, name, seconds, nanoseconds, size in re.findall(_ENTRY, listing):
            if is_among(path := os.fsdecode(name), paths):
                mtime_ns = int(seconds) * 10**9 + int(nanoseconds)
                found[path] = IndexEntry(
                    int(mode, 8), blob.decode(), stage == b"0", tag == b"S", mtime_ns, int(size)
                )
        return found

    def marked(self, index: bytes, files: Sequence[str], *, skip: bool) -> bytes | None:
        """The index with `skip-worktree` set or cleared on these files, all of which it has."""
        flag = "--skip-worktree" if skip else "--no-skip-worktree"
        names = b"".join(os.fsencode(name) + b"\0" for name in files)
        options = ("--no-split-index", flag, "-z", "--stdin")
        done = self.run_on(index, "update-index", *options, feed=names)
        return None if done is None else (self.folder / "index").read_bytes()

    def without_stat(self, index: bytes, entries: Mapping[str, IndexEntry]) -> bytes | None:
        """The index with these entries made anew, so that git has to read their files."""
        rows = (f"{entry.mode:o} {entry.blob}\t{path}\0" for path, entry in entries.items())
        feed = os.fsencode("".join(rows))
        done = self.run_on(index, "update-index", "-z", "--index-info", feed=feed)
        return None if done is None else (self.folder / "index").read_bytes()

    def run_on(
        self, index: bytes, *arguments: str, feed: bytes = b"", objects: str = "objects"
    ) -> bytes | None:
        config = self.folder / "config"
        if not config.exists():  # The repository is not known, or has SHA-1.
            is_sha256 = hashlib.sha256(index[:-32]).digest() == index[-32:]
            config.write_text(SHA256_CONFIG if is_sha256 else "")
        (self.folder / "index").write_bytes(index)
        return self.run(*arguments, feed=feed, objects=objects)

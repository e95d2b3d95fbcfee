"""Reading and marking git's index, which is a hostile file.

git does the work, in an empty repository of our own, so that no setting or hook of the
workspace or the user is ever in force.
"""

import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from .scratch import Scratch

_INDEX = re.compile(r"(?:.*/)?\.git/(?:(?:modules|worktrees)/.+/)?index", re.DOTALL)
_EMPTY_BLOBS = {make(b"blob 0\0").hexdigest() for make in (hashlib.sha1, hashlib.sha256)}
_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


def is_index(path: str) -> bool:
    return _INDEX.fullmatch(path) is not None


def _is_split(git_dir: str) -> bool:
    return any(Path(git_dir).glob("sharedindex.*"))


class GitIndex:
    """Each method gives None, or False, for an index that git cannot read."""

    def __init__(self, git: str, scratch_parent: Path) -> None:
        self._git, self._scratch_parent = git, scratch_parent

    def equivalent(self, path: str, one: bytes, other: bytes, git_dir: str = "") -> bool:
        """Whether these are two states of an index that differ only by a refresh."""
        if not is_index(path):
            return False
        listings = []
        for data in (one, other):
            with self._repository(data, git_dir) as repository:
                listings.append(self._run(repository, "ls-files", "--stage", "-v", "-z"))
        return listings[0] is not None and listings[0] == listings[1]

    def tracked(self, data: bytes, git_dir: str, paths: Sequence[str]) -> list[bytes] | None:
        """The files at or below `paths` that git compares with the working tree."""
        # Versions 2 and 3 spell out each path, unless a part of the index is in another file.
        is_plain = data[:8] in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") and not _is_split(git_dir)
        if is_plain and len(paths) < 20 and not any(os.fsencode(path) in data for path in paths):
            return []
        with self._repository(data, git_dir) as repository:
            listing = self._run(repository, "ls-files", "-t", "-z", "--", *paths)
        if listing is None:
            return None
        return [row[2:] for row in listing.split(b"\0") if row.startswith(b"H ")]

    def empty_files(self, data: bytes, git_dir: str, paths: Sequence[str]) -> set[str]:
        """The files at or below `paths` that the index has with no content."""
        if not data or not paths:
            return set()
        with self._repository(data, git_dir) as repository:
            listing = self._run(repository, "ls-files", "--stage", "-z", "--", *paths) or b""
        rows = (row.partition("\t") for row in os.fsdecode(listing).split("\0") if row)
        return {path for facts, _, path in rows if facts.split()[1] in _EMPTY_BLOBS}

    def marked(
        self, data: bytes, git_dir: str, files: Sequence[bytes], *, skip: bool
    ) -> bytes | None:
        """The index with `skip-worktree` set or cleared, on those of `files` that it has."""
        with self._repository(data, git_dir) as repository:
            listing = self._run(repository, "ls-files", "-t", "-z") or b""
            present = {row[2:] for row in listing.split(b"\0") if row[:1] in (b"H", b"S")}
            flag = "--skip-worktree" if skip else "--no-skip-worktree"
            names = b"".join(name + b"\0" for name in files if name in present)
            command = ("update-index", "--no-split-index", flag, "-z", "--stdin")
            done = self._run(repository, *command, feed=names)
            return None if done is None else (repository / "index").read_bytes()

    @contextlib.contextmanager
    def _repository(self, data: bytes, git_dir: str) -> Iterator[Path]:
        with contextlib.closing(Scratch(self._scratch_parent)) as scratch:
            folder = scratch.path
            for name in ("objects/info", "refs", "tree"):
                (folder / name).mkdir(parents=True)
            (folder / "HEAD").write_text("ref: refs/heads/unused\n")
            (folder / "index").write_bytes(data)
            if hashlib.sha256(data[:-32]).digest() == data[-32:]:
                (folder / "config").write_text(_SHA256)
            if git_dir:  # A split index has a second half, and a sparse one refers to trees.
                for shared in Path(git_dir).glob("sharedindex.*"):
                    (folder / shared.name).symlink_to(shared)
                objects = os.fsencode(git_dir.partition("/worktrees/")[0]) + b"/objects\n"
                (folder / "objects/info/alternates").write_bytes(objects)
            yield folder

    def _run(self, repository: Path, *arguments: str, feed: bytes = b"") -> bytes | None:
        environment = {
            "GIT_DIR": str(repository),
            "GIT_WORK_TREE": str(repository / "tree"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": "1",
        }
        try:
            done = subprocess.run(
                [self._git, *arguments],
                cwd=repository / "tree",
                env=environment,
                input=feed,
                capture_output=True,
                timeout=60,
            )
        except subprocess.TimeoutExpired:
            return None
        return done.stdout if done.returncode == 0 else None

"""The journal of one apply: what a later process needs in order to finish or reverse it.

The file has a line of JSON with the facts, and a line with the manifest. Format 1 has one line with
both. Its name says how far the apply has come. A running apply holds the file's lock.
"""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, BinaryIO, Self

from ..errors import RollbackError
from ..files import wait_past
from ..store.manifest import Manifest

_MAX_AGE_SECONDS = 90 * 86400


class Journal:
    """The journal file of the apply with this token."""

    def __init__(self, folder: Path, token: str) -> None:
        self.token = token
        self._prepare, self._swap = folder / f"{token}.prepare", folder / f"{token}.swap"
        self._file: BinaryIO | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    @classmethod
    def all_in(cls, folder: Path) -> list["Journal"]:
        names = (path for path in folder.iterdir() if path.suffix in (".prepare", ".swap"))
        return [cls(folder, token) for token in {path.stem for path in names}]

    def write(self, facts: dict[str, Any], manifest: bytes) -> None:
        draft = self._prepare.with_suffix(".draft")
        try:
            self._file = draft.open("xb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            with open(self._file.fileno(), "wb", closefd=False) as file:
                file.writelines((json.dumps(facts).encode(), b"\n", manifest))
            os.fsync(self._file.fileno())
            draft.rename(self._prepare)
        finally:
            draft.unlink(missing_ok=True)

    def read_facts(self) -> dict[str, Any] | None:
        """None if the journal is gone."""
        for path in (self._prepare, self._swap, self._prepare):  # It may be renamed meanwhile.
            try:
                self._file = path.open("rb")
            except FileNotFoundError:
                continue
            try:
                return dict(json.loads(self._file.readline()))
            except ValueError:
                if path == self._swap:
                    fix = "see that the last call's changes are whole, then move that file away"
                    raise RollbackError(f"the journal {path} is damaged; {fix}") from None
                path.unlink()  # Cut short as it was written, so nothing has happened yet.
                break
        return None

    def take_over(self, *, wait: bool) -> bool:
        """After `read_facts`. False if its apply is still running, or has ended since."""
        assert self._file
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return self._prepare.exists() or self._swap.exists()

    def read_manifest(self, facts: dict[str, Any]) -> Manifest:
        assert self._file
        return Manifest.decode(facts if "changes" in facts else json.load(self._file))

    @property
    def is_swapping(self) -> bool:
        return self._swap.exists()

    def begin_swap(self) -> None:
        self._prepare.rename(self._swap)

    def end_swap(self) -> None:
        self._swap.rename(self._prepare)

    def remove(self, *, reversed_since_ns: int | None) -> None:
        """A reversed apply leaves an empty file, whose atime and mtime span the reversal.

        The files that it put back have change times in that span, although nobody changed them.
        """
        if reversed_since_ns is not None and self._prepare.exists():
            self._prepare.rename(mark := self._prepare.with_suffix(".reversed"))
            os.truncate(mark, 0)
            os.utime(mark, ns=(reversed_since_ns, now := time.time_ns()))
            wait_past(now)
        self._prepare.unlink(missing_ok=True)
        self._swap.unlink(missing_ok=True)


def remove_stale_journals(folder: Path) -> None:
    """Drafts, and journals whose workspaces never turned up again."""
    for path in folder.iterdir():
        if path.suffix == ".draft" or path.stat().st_mtime < time.time() - _MAX_AGE_SECONDS:
            path.unlink()


def reversals(folder: Path) -> list[range]:
    """When killed or failed applies were reversed, in nanoseconds."""
    marks = (path.stat() for path in folder.glob("*.reversed"))
    return [range(mark.st_atime_ns, mark.st_mtime_ns + 1) for mark in marks if not mark.st_size]

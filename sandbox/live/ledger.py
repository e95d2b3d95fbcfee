"""Which of a mirror's paths the command has changed, and what has become of each change."""

import os
import stat
import time
from collections.abc import Hashable

from ..stage.base import digest
from ..stage.mirror import Mirror
from .mirror_scan import MirrorScan, Version


def fingerprint(place: str) -> Hashable:
    """Equal for a staged path and for what it becomes on the host. None if there is nothing."""
    try:
        mode = os.lstat(place).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISREG(mode):
        return mode & 0o777, digest(place)
    return os.readlink(place) if stat.S_ISLNK(mode) else stat.S_IFMT(mode)


class Ledger:
    """A change is *pending* until the gate has dealt with it, whether or not it then lands."""

    def __init__(self, mirror: Mirror) -> None:
        """Made before the command starts."""
        self.scan = MirrorScan(mirror.folder, mirror.snapshot)
        self.base = dict(self.scan.versions)
        """For each path, the version that the host's file stands for."""
        self.pending: dict[str, float] = {}
        """Each with the time when it was last seen to change."""
        self.contested: set[str] = set()
        """Pending paths that keep an edit of the host's waiting."""
        self.sent: dict[str, dict[Hashable, Version | None]] = {}
        """The versions that were applied or held, by fingerprint, until the host's file changes."""
        self._settled: dict[str, Version | None] = {}

    def refresh(self, *, whole: bool) -> set[str]:
        """Returns the paths whose version has changed."""
        changed, now = self.scan.refresh(whole=whole), time.monotonic()
        for path in changed:
            self._review(path, now)
        return changed

    def is_pending(self, path: str, version: Version | None) -> bool:
        base = self.base.get(path)
        return version != base and version != self._settled.get(path, base)

    def differing(self) -> set[str]:
        """The pending paths, and those whose change was dealt with and has not landed."""
        versions = self.scan.versions
        return {p for p in (*self.pending, *self._settled) if versions.get(p) != self.base.get(p)}

    def agree(self, path: str, version: Version | None) -> None:
        """The host's path now stands for this version."""
        if version is None:
            self.base.pop(path, None)
        else:
            self.base[path] = version
        self._settled.pop(path, None)
        self.sent.pop(path, None)
        self._review(path)

    def settle(self, path: str, version: Version | None) -> None:
        self._settled[path] = version
        self._review(path)

    def reopen(self, path: str) -> None:
        """Its change is to be dealt with again."""
        self._settled.pop(path, None)
        self._review(path)

    def _review(self, path: str, changed_at: float | None = None) -> None:
        if self.is_pending(path, self.scan.versions.get(path)):
            self.pending[path] = changed_at or self.pending.get(path) or time.monotonic()
        else:
            self.pending.pop(path, None)
            self.contested.discard(path)

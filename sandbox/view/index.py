"""Keeping the snapshot of a tree up to date, at a cost that suits what has changed.

Guarantees: a folder's listing is reused only if its inode and change time, or a watcher, show
that no name in it has come or gone, so the index is never stale; and a folder that cannot be
listed, or whose path is too long, is hidden.
"""

import contextlib
import hashlib
import json
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fumehood.rollback.files import is_settled

from ..scratch import write_atomically
from .installations import INSTALLATION_DEPTH, is_published
from .snapshot import Listing, TreeSnapshot, is_too_long, join
from .watcher import FolderEvents, TreeWatcher

VERSION = 2
_WORTH_SAVING = 0.002  # Seconds of listing, beyond what the saved index takes to read or write.
_KINDS = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l"}

Hides = Callable[[str, bool, bool], bool]
"""Takes a path within the tree, whether it is a folder, and whether it is a link."""


class TreeIndex:
    """A cache of one tree's listings, saved on disk between processes."""

    def __init__(
        self, root: str, key: str, cache: Path, depth: int | None, events: FolderEvents
    ) -> None:
        self._events, self.used_at = events, time.monotonic()
        self._root, self._depth, self._lock = root, depth, threading.RLock()
        name = hashlib.sha256(ascii((VERSION, root, key, depth)).encode()).hexdigest()[:32]
        self._file = cache / f"index-{name}.json"
        self._last, self._scans, began = TreeSnapshot(root), 0, time.monotonic()
        self.watcher: TreeWatcher | None = None
        self._may_watch = True
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(self._file.read_bytes())
            self._last.folders = {path: Listing(*fields) for path, fields in saved.items()}
        self._file_seconds, self._unsaved_seconds = time.monotonic() - began, 0.0

    def forget(self) -> None:
        with self._lock:
            self.stop_watching()
            self._last = TreeSnapshot(self._root)
            self._file.unlink(missing_ok=True)

    def stop_watching(self) -> None:
        """Close the watcher, until the next snapshot."""
        with self._lock:
            if self.watcher:
                self.watcher.close()
            self.watcher = None

    def snapshot(self, hides: Hides) -> TreeSnapshot:
        with self._lock:
            self._scans, self.used_at = self._scans + 1, time.monotonic()
            try:
                changed_names = self.watcher.changed_names() if self.watcher else None
                if changed_names is None:
                    self._last = self._scan_all(hides)
                elif changed_names:
                    self._last = self._rescan(changed_names, hides)
            except BaseException:  # Its events are consumed, and would be lost.
                self.stop_watching()
                raise
            if not (self.watcher and self.watcher.is_whole):
                self._events.note_unwatched()
            if self._unsaved_seconds > _WORTH_SAVING + self._file_seconds * self._scans:
                self._save()
            return self._last

    def _save(self) -> None:
        """For the next process. One that lives long saves ever more rarely."""
        began = time.monotonic()
        with contextlib.suppress(OSError):  # It only saves time.
            write_atomically(self._file, json.dumps(self._last.folders).encode())
        self._file_seconds, self._unsaved_seconds = time.monotonic() - began, 0

    def _scan_all(self, hides: Hides) -> TreeSnapshot:
        self.stop_watching()
        if self._may_watch:
            with contextlib.suppress(OSError):
                self.watcher = TreeWatcher(self._events, self._root, len(self._last.folders))
        snapshot = TreeSnapshot(self._root)
        self._scan(snapshot, [""], hides)
        if self.watcher and not self.watcher.is_whole:
            self._may_watch = False
            self.stop_watching()
        return snapshot

    def _rescan(self, changed_names: Mapping[str, set[str]], hides: Hides) -> TreeSnapshot:
        assert self.watcher
        snapshot, tops = self._last.copy(), []
        # All that may have moved is let go first, since it may turn up under another name.
        for path in (
            join(folder, name) for folder, names in changed_names.items() for name in names
        ):
            if path in snapshot.folders or path in snapshot.unlistable:
                for dropped in snapshot.drop(path):
                    self.watcher.unwatch(dropped)
        for folder, names in changed_names.items():
            if old := snapshot.folders.get(folder):
                try:
                    status = os.lstat(f"{self._root}/{folder}")
                    changed = None if old.foreign else (old, names)
                    listing = self._list(folder, status, hides, changed)
                except OSError:
                    return self._scan_all(hides)
                if (listing.inode, listing.mode) != (old.inode, old.mode):  # Changed just now.
                    return self._scan_all(hides)
                snapshot.put(folder, listing)
                tops += [join(folder, name) for name in self._below(folder, listing)]
                if any(
                    listing.kinds.get(name) != "d" and join(folder, name) in snapshot.folders
                    for name in old.of_kind("d")
                ):
                    return self._scan_all(hides)
        unseen = [t for t in tops if t not in snapshot.folders and t not in snapshot.unlistable]
        self._scan(snapshot, unseen, hides)
        return snapshot

    def _below(self, folder: str, listing: Listing) -> Iterable[str]:
        level = folder.count("/") + 2 if folder else 1
        is_last = self._depth is not None and level >= self._depth
        names = () if is_last else listing.of_kind("d")
        if self._depth == INSTALLATION_DEPTH:
            return [name for name in names if not is_published(join(folder, name))]
        return names

    def _scan(self, snapshot: TreeSnapshot, pending: list[str], hides: Hides) -> None:
        known = self._last.folders
        while pending:
            path = pending.pop()
            if is_too_long(self._root, path):
                snapshot.unlistable.add(path)
                continue
            if self.watcher:
                self.watcher.watch(path)
            try:
                status = os.lstat(f"{self._root}/{path}")
                if not stat.S_ISDIR(status.st_mode):
                    continue
                listing = known.get(path)
                if not listing or listing[:2] != (status.st_ino, status.st_ctime_ns):
                    listing = self._list(path, status, hides)
            except OSError as error:
                if not path:
                    raise
                if not isinstance(error, FileNotFoundError | NotADirectoryError):
                    snapshot.unlistable.add(path)
                continue
            snapshot.put(path, listing)
            if listing.notable:
                pending += [join(path, name) for name in self._below(path, listing)]

    def _list(
        self,
        path: str,
        status: os.stat_result,
        hides: Hides,
        changed: tuple[Listing, set[str]] | None = None,
    ) -> Listing:
        """All of a folder; or only the `changed` names, beside an earlier listing."""
        folder, us = f"{self._root}/{path}", (os.geteuid(), os.getegid())
        ctime_ns = status.st_ctime_ns if not changed and is_settled(status.st_ctime_ns) else 0
        kinds = changed[0].kinds.copy() if changed else {}
        names = changed[1] if changed else os.listdir(folder)
        notable = [name for name in changed[0].notable if name not in names] if changed else []
        foreign, is_others = _is_foreign(folder, status, us), bool(path) and status.st_uid != us[0]
        began = time.monotonic()
        for name in names:
            try:
                found = os.lstat(f"{folder}/{name}")
            except FileNotFoundError:
                kinds.pop(name, None)
                continue
            kind = _KINDS.get(stat.S_IFMT(found.st_mode), "s")
            hidden = hides(join(path, name), kind == "d", kind == "l")
            kinds[name] = kind.upper() if hidden else kind
            if kinds[name] != "f":
                notable.append(name)
            if not foreign and not hidden:  # To copy up ours is to copy up the folder it is in.
                is_ours_in_others = is_others and found.st_uid == us[0]
                foreign = _is_foreign(f"{folder}/{name}", found, us) or is_ours_in_others
        mode = stat.S_IMODE(status.st_mode)
        if ctime_ns:
            self._unsaved_seconds += time.monotonic() - began
        return Listing(status.st_ino, ctime_ns, mode, foreign, kinds, notable)


def _is_foreign(path: str, status: os.stat_result, us: tuple[int, int]) -> bool:
    if (status.st_uid, status.st_gid) == us:
        return False
    return status.st_uid == us[0] or os.access(path, os.W_OK, follow_symlinks=False)

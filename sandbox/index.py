"""Keeping the survey of a tree up to date, at a cost that suits what has changed.

Guarantees: a folder's listing is reused only if its inode and change time, or a lookout, show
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

from fumehood.rollback.clock import is_settled

from .lookout import Lookout
from .scratch import write_atomically
from .survey import Listing, Survey, is_too_long, join

VERSION = 2
_WORTH_SAVING = 0.002  # Seconds of listing, beyond what the saved index takes to read or write.
_WORTH_WATCHING = 40  # Folders. A user has few inotify descriptors.
_SURVEYS_OF_ONE_CALL = 2
_KINDS = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l"}

Hides = Callable[[str, bool, bool], bool]
"""Takes a path within the tree, whether it is a folder, and whether it is a link."""


class Index:
    def __init__(self, root: str, key: str, cache: Path, depth: int | None) -> None:
        self._root, self._depth, self._lock = root, depth, threading.RLock()
        name = hashlib.sha256(ascii((VERSION, root, key, depth)).encode()).hexdigest()[:32]
        self._file = cache / f"index-{name}.json"
        self._last, self._surveys, began = Survey(root), 0, time.monotonic()
        self.lookout: Lookout | None = None
        self._may_watch = True
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(self._file.read_bytes())
            self._last.folders = {path: Listing(*fields) for path, fields in saved.items()}
        self._file_seconds, self._unsaved_seconds = time.monotonic() - began, 0.0

    def forget(self) -> None:
        with self._lock:
            self.rest()
            self._last = Survey(self._root)
            self._file.unlink(missing_ok=True)

    def rest(self) -> None:
        """Give up the lookout, until the next survey."""
        with self._lock:
            if self.lookout:
                self.lookout.close()
            self.lookout = None

    def survey(self, hides: Hides) -> Survey:
        with self._lock:
            self._surveys += 1
            try:
                news = self.lookout.news() if self.lookout else None
                if news is None:
                    self._last = self._whole(hides)
                elif news:
                    self._last = self._amended(news, hides)
            except BaseException:  # Its news is read, and would never be acted on.
                self.rest()
                raise
            if self._unsaved_seconds > _WORTH_SAVING + self._file_seconds * self._surveys:
                self._save()
            return self._last

    def _save(self) -> None:
        """For the next process. One that lives long saves ever more rarely."""
        began = time.monotonic()
        with contextlib.suppress(OSError):  # It only saves time.
            write_atomically(self._file, json.dumps(self._last.folders).encode())
        self._file_seconds, self._unsaved_seconds = time.monotonic() - began, 0

    def _whole(self, hides: Hides) -> Survey:
        self.rest()
        folders = len(self._last.folders)
        if self._may_watch and self._surveys > _SURVEYS_OF_ONE_CALL and folders >= _WORTH_WATCHING:
            with contextlib.suppress(OSError):
                self.lookout = Lookout(self._root, folders)
        survey = Survey(self._root)
        self._scan(survey, [""], hides)
        if self.lookout and not self.lookout.is_whole:
            self._may_watch = False
            self.rest()
        return survey

    def _amended(self, news: Mapping[str, set[str]], hides: Hides) -> Survey:
        assert self.lookout
        survey, tops = self._last.copy(), []
        # All that may have moved is let go first, since it may turn up under another name.
        for path in (join(folder, name) for folder, names in news.items() for name in names):
            if path in survey.folders or path in survey.shut:
                for dropped in survey.drop(path):
                    self.lookout.unwatch(dropped)
        for folder, names in news.items():
            if old := survey.folders.get(folder):
                try:
                    status = os.lstat(f"{self._root}/{folder}")
                    listing = self._list(
                        folder, status, hides, None if old.foreign else (old, names)
                    )
                except OSError:
                    return self._whole(hides)
                if (listing.inode, listing.mode) != (old.inode, old.mode):  # Even as we look.
                    return self._whole(hides)
                survey.put(folder, listing)
                tops += [join(folder, name) for name in self._below(folder, listing)]
                if any(
                    listing.kinds.get(name) != "d" and join(folder, name) in survey.folders
                    for name in old.of_kind("d")
                ):
                    return self._whole(hides)
        self._scan(
            survey, [t for t in tops if t not in survey.folders and t not in survey.shut], hides
        )
        return survey

    def _below(self, folder: str, listing: Listing) -> Iterable[str]:
        is_last = self._depth is not None and folder.count("/") + bool(folder) + 1 >= self._depth
        return () if is_last else listing.of_kind("d")

    def _scan(self, survey: Survey, pending: list[str], hides: Hides) -> None:
        known = self._last.folders
        while pending:
            path = pending.pop()
            if is_too_long(self._root, path):
                survey.shut.add(path)
                continue
            if self.lookout:
                self.lookout.watch(path)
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
                    survey.shut.add(path)
                continue
            survey.put(path, listing)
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
        kinds, names = (
            (changed[0].kinds.copy(), changed[1]) if changed else ({}, os.listdir(folder))
        )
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
            notable += [name] * (kinds[name] != "f")
            if not foreign and not hidden:  # To copy up ours is to copy up the folder it is in.
                foreign = _is_foreign(f"{folder}/{name}", found, us) or (
                    is_others and found.st_uid == us[0]
                )
        mode = stat.S_IMODE(status.st_mode)
        self._unsaved_seconds += (time.monotonic() - began) * bool(ctime_ns)
        return Listing(status.st_ino, ctime_ns, mode, foreign, kinds, notable)


def _is_foreign(path: str, status: os.stat_result, us: tuple[int, int]) -> bool:
    if (status.st_uid, status.st_gid) == us:
        return False
    return status.st_uid == us[0] or os.access(path, os.W_OK, follow_symlinks=False)

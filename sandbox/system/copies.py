"""Keeping the copies of the system's folders current, at next to no cost for a call.

Guarantees: a change that was complete before `current` was called shows in its result, if the
survey has a stamp for it; and a copy is not removed while anything refers to it.

A new process compares the stamps. One that makes many calls does so only after an inotify event.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fumehood.real_path import real_path

from ..base_system import COPIED_FOLDERS, etc_files, shim_file
from ..scratch import write_atomically
from ..spec import ReadAccess, Spec, within
from ..view import inotify
from ..view.mount_table import HostMount, mounts

_VERSION = 5  # Goes up whenever the rule changes.
_MODIFY = 2
_EVENTS = _MODIFY | inotify.ATTRIB | inotify.CREATE | inotify.DELETE | inotify.GONE
_EVENTS |= inotify.MOVED_FROM | inotify.MOVED_TO

Denied = dict[str, str]
"""The folders below which a rule hides something, each with its real path."""


class SystemCopy:
    """What a sandbox has at `place`: a copy, with some of the host's folders bound into it."""

    def __init__(self, cache: Path, place: str, record: dict[str, Any]) -> None:
        """Raises FileNotFoundError if the copy has been removed."""
        self.place, self.folder = place, f"{cache}/{record['copy']}"
        self.bound: list[str] = record["bound"]
        self.masked: list[str] = record["masked"]
        """Paths in the bound folders that the copy's own entries must cover."""
        self.stamps: dict[str, int] = record["stamps"]
        lock = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.stat(self.folder)

    def source_of(self, path: str) -> str:
        return self.folder + path[len(self.place) :]

    def shows(self, path: str) -> bool:
        if any(within(path, folder) for folder in self.bound):
            return not any(within(path, mask) for mask in self.masked)
        return within(path, self.place) and os.path.lexists(self.source_of(path))

    def is_current(self) -> bool:
        try:
            statuses = map(os.lstat, self.stamps)
            now = [s.st_ctime_ns if s.st_mode & 0o004 else 0 for s in statuses]
        except OSError:
            return False
        return now == list(self.stamps.values())


class SystemCopies:
    """The copies in one cache folder. `root` is where the machine's folders are found."""

    def __init__(self, cache: Path, root: str = "") -> None:
        self._cache, self._root, self._lock = cache, root, threading.Lock()
        self._etc = etc_files(preload=bool(shim_file()))
        places = (root + top for top in (*COPIED_FOLDERS, "/sys"))
        self._places = {place: real_path(place) for place in places}
        self._copies: dict[str, SystemCopy] = {}
        self._watched = weakref.WeakSet[SystemCopy]()
        self._current: set[str] = set()
        """The keys of the watched copies that have been checked since the last event."""
        self._inotify: inotify.Inotify | None = None
        self._pid = os.getpid()
        self._mounts: tuple[HostMount, ...] = ()

    def close(self) -> None:
        with self._lock:
            self._copies.clear()
            self._stop_watching()

    def current(self, spec: Spec) -> tuple[SystemCopy, ...]:
        own = (spec.workspace.root, spec.user_home, str(self._cache.parent))
        return self.for_rules(spec.read_access, spec.searched, own)

    def for_rules(
        self, read_access: ReadAccess, denied: Iterable[str], own: Iterable[str]
    ) -> tuple[SystemCopy, ...]:
        """`own` are the user's own folders, which are left out."""
        named = {name: real_path(name) for name in denied}
        with self._lock:
            self._notice_changes()
            found = []
            for place, real in self._places.items():
                if os.path.isdir(place):
                    rules = {
                        n: p for n, p in named.items() if _overlap(place, n) or _overlap(real, p)
                    }
                    found.append(self._copy(place, read_access, rules, _left_out(place, real, own)))
            return tuple(found)

    def _notice_changes(self) -> None:
        pid, table = os.getpid(), mounts()
        moved = {*table} ^ {*self._mounts} if table != self._mounts else set()
        # A fork must not take its parent's events.
        if pid != self._pid or any(self._is_watched_below(mount.point) for mount in moved):
            self._stop_watching()
        elif (self._inotify and list(self._inotify.events())) or table != self._mounts:
            self._current.clear()
        self._pid, self._mounts = pid, table

    def _is_watched_below(self, point: str) -> bool:
        """Mounts elsewhere come and go all day where containers run, and new watches are slow."""
        for copy in self._watched:
            real = self._places[copy.place]
            named = copy.place + point[len(real) :] if within(point, real) else None
            if within(real, point) or within(copy.place, point):
                return True
            if named and any(within(path, named) for path in copy.stamps):
                return True
        return False

    def _stop_watching(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self._watched, self._current = None, weakref.WeakSet(), set()

    def _copy(
        self, place: str, read_access: ReadAccess, denied: Denied, own: list[str]
    ) -> SystemCopy:
        rules = (read_access.key, denied) if denied else read_access.list_key
        facts = _processors(place) if place.endswith("/sys") else (rules, own)
        key = ascii((_VERSION, place, facts))
        if key in self._current:
            return self._copies[key]
        name = hashlib.sha256(ascii((key, self._etc)).encode()).hexdigest()[:24]
        file, copy = self._cache / f"survey-{name}.json", self._copies.get(key)
        if copy:
            if copy not in self._watched:  # Before the stamps, so that no change falls between.
                self._watch(copy)
            if copy.is_current():
                self._current |= {key} if copy in self._watched else set()
                return copy
        try:
            copy = SystemCopy(self._cache, place, json.loads(file.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            copy = None
        if not (copy and copy.is_current()):
            from .building import remove_unused

            replaced = os.path.basename(copy.folder) if copy else None
            copy = self._copies[key] = self._build(file, place, read_access, denied, own)
            remove_unused(self._cache, replaced)
        self._copies[key] = copy
        return copy

    def _watch(self, copy: SystemCopy) -> None:
        """Without room for the watches, its stamps are compared for each call."""
        with contextlib.suppress(OSError):
            self._inotify = self._inotify or inotify.Inotify()
            points = {mount.point for mount in mounts()}  # A file there is not its folder's.
            for path in (path for path, stamp in copy.stamps.items() if stamp):
                with contextlib.suppress(NotADirectoryError, PermissionError):
                    self._inotify.add(
                        path, _EVENTS | (0 if path in points else inotify.ONLY_FOLDER)
                    )
            self._watched.add(copy)

    def _build(
        self, file: Path, place: str, read_access: ReadAccess, denied: Denied, own: list[str]
    ) -> SystemCopy:
        from .building import add_own_files, write_copy
        from .processors import survey_processors
        from .survey import PublicFiles

        if place.endswith("/sys"):
            survey = survey_processors(place)
        else:
            survey = PublicFiles(place, self._root, read_access, own, denied).survey()
        if place.endswith("/etc"):
            add_own_files(survey, place, self._etc)
        record = {"bound": survey.bound, "masked": survey.masked, "stamps": survey.stamps}
        while True:  # Another process may remove it before it is locked.
            written = record | {"copy": write_copy(self._cache, place, survey.entries)}
            with contextlib.suppress(FileNotFoundError):
                copy = SystemCopy(self._cache, place, written)
                write_atomically(file, json.dumps(written).encode())
                return copy


def _overlap(one: str, other: str) -> bool:
    return within(one, other) or within(other, one)


def _left_out(place: str, real: str, own: Iterable[str]) -> list[str]:
    """A folder of /opt or /var that holds a workspace or a home is no installed program."""
    below = (path[len(real) + 1 :] for path in own if path.startswith(real + "/"))
    names = {path if place.endswith("/etc") else path.partition("/")[0] for path in below}
    return [f"{place}/{name}" for name in sorted(names)]


def _processors(sys: str) -> list[bytes]:
    """Files in /sys have no change times. These differ whenever the processors may."""
    found = []
    for path in ("/proc/sys/kernel/random/boot_id", f"{sys}/devices/system/cpu/online"):
        with contextlib.suppress(OSError), open(path, "rb", 0) as file:
            found.append(file.read())
    return found

"""Hard links in a stage.

An overlay copies a file up by one name, and so splits it from its others. `restore` joins them
again, as far as that can be told, and reports where the call may have seen the split. `changes`
then keeps each inode of the host whose content stays, so that new names are linked to it.
"""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from fumehood.rollback.change import Change, ancestors_of, entry_of, hard_link_of, parent_of
from fumehood.rollback.files import CHUNK, data_ranges, open_file, permitted, same_bytes
from fumehood.rollback.syscalls import birth_time

from ..spec import Report
from ..view.snapshot import join
from .base import Stage, Touched
from .overlay import Originals, Overlay

_Strays = dict[tuple[int, int], dict[str, None]]
"""Staged files that may be renamed hard links: by time and size, or else by access time."""
_MOST_CANDIDATES = 50


class HardLinks:
    """Tracks the files of one stage that have several names."""

    def __init__(
        self, stage: Stage, root: str, prefix: str, hidden: Collection[str], report: Report
    ) -> None:
        self._stage, self._root, self._prefix = stage, root, prefix
        self._hidden, self._report = hidden, report
        self._changes: list[Change] = []
        self._counts: dict[str, int] = {}  # How many names each inode of the host has, anywhere.
        self._untouched: dict[str, list[str]] = {}  # Those of them that the call left alone.
        self._replaced: set[str] = set()  # Paths where it is known to have put another file.

    def restore(self, touched: Touched, originals: Originals) -> set[str]:
        """Returns the folders that it added to `touched` only to reach a name in them."""
        groups: dict[str, dict[str, os.stat_result]] = defaultdict(dict)
        for path, status in originals.items():
            if status.st_nlink > 1:
                groups[hard_link_of(status)][path] = status
        if not groups:
            return set()
        self._find_other_names(groups)
        names_of, strays = defaultdict(list), defaultdict[tuple[int, int], dict[str, None]](dict)
        began_ns = self._report.began_ns
        for path, staged in touched.items():
            if not staged or not stat.S_ISREG(staged.st_mode):
                continue
            names_of[staged.st_ino].append(path)
            is_old = staged.st_mtime_ns <= began_ns
            if (is_old or staged.st_atime_ns <= began_ns) and not self._is_own(path, staged):
                key = (staged.st_mtime_ns, staged.st_size) if is_old else (staged.st_atime_ns, -1)
                strays[key][path] = None
        passed: set[str] = set()
        for link, group in groups.items():
            copies = self._copies(link, group, touched, strays)
            names = {name for path in copies for name in names_of[self._inode(path, touched)]}
            if names and len(names := names.union(self._untouched[link])) > 1:
                self._join(copies, names, next(iter(group)), touched, passed)
                self._untouched[link] = []
        touched |= dict.fromkeys(passed)
        return passed

    @staticmethod
    def _inode(path: str, touched: Touched) -> int:
        return staged.st_ino if (staged := touched[path]) else 0

    def _find_other_names(self, groups: dict[str, dict[str, os.stat_result]]) -> None:
        self._untouched = {key: [] for key in groups}
        statuses = ((next(iter(group.values())), len(group)) for group in groups.values())
        wanted = {status.st_ino for status, seen in statuses if status.st_nlink > seen}
        for folder in self._stage.snapshot.folders if wanted else ():
            with contextlib.suppress(OSError), os.scandir(f"{self._root}/{folder}") as entries:
                for entry in (entry for entry in entries if entry.inode() in wanted):
                    path, key = join(folder, entry.name), hard_link_of(os.lstat(entry))
                    is_hidden = any(p in self._hidden for p in (path, *ancestors_of(path)))
                    if key in groups and path not in groups[key] and not is_hidden:
                        self._untouched[key].append(path)

    def _copies(
        self, key: str, group: dict[str, os.stat_result], touched: Touched, strays: _Strays
    ) -> list[str]:
        """The staged files that are one inode of the host, under its old names or new ones."""
        (first, old), copies = next(iter(group.items())), list[str]()
        present = {p: s for p in group if (s := touched.get(p)) and stat.S_ISREG(s.st_mode)}
        is_split = self._untouched[key] or len({s.st_ino for s in present.values()}) > 1
        for path, staged in present.items():
            is_copy = self._is_copied_up(path, old, staged, touched.get(parent_of(path)))
            if is_copy is None and is_split:
                self._report.split_links.add(self._prefix + path)
            if is_copy:
                copies.append(path)
            else:
                self._replaced.add(path)
        # A renamed file keeps its access time and, unless it was then written to, all else.
        fates = [self._was_renamed(path) for path in group if path not in copies]
        if not (missing := len(fates) - fates.count(False)):
            return copies
        unwritten = strays.get((old.st_mtime_ns, old.st_size), {})
        same = (path for path in _likeliest(unwritten, group) if self._is_same(path, first))
        renamed = list(islice(same, missing))
        written = strays.get((old.st_atime_ns, -1), {})
        renamed += islice(_likeliest(written, group), missing - len(renamed))
        if len(renamed) > fates.count(True) and (copies or self._untouched[key]):
            self._report.split_links.update(self._prefix + path for path in renamed)
        for path in renamed:
            unwritten.pop(path, None)
            written.pop(path, None)
        return copies + [path for path in renamed if path not in copies]

    def _was_renamed(self, path: str) -> bool | None:
        """Whether a file with its bytes and times is this one; None if it may as well be a copy.

        To rename or link a file copies it up, which marks its folder as impure. A rename leaves a
        whiteout of its own, whereas all removals share one.
        """
        folder, above = self._stage.folder, parent_of(path)
        with contextlib.suppress(OSError):
            if above and not self._has_origin(above):
                return True  # Its folder was moved, and that is done file by file.
            if "user.overlay.impure" not in os.listxattr(f"{folder}/{above}"):
                return False
            left = os.lstat(f"{folder}/{path}")
            return None if stat.S_ISCHR(left.st_mode) and left.st_nlink > 1 else True
        return True

    def _has_origin(self, path: str) -> bool:
        return isinstance(self._stage, Overlay) and self._stage.has_origin(path)

    def _is_own(self, path: str, staged: os.stat_result) -> bool:
        """Whether it is known to be no renamed hard link."""
        if self._has_origin(path):
            return True
        if self._stage.snapshot.kind(path) != "f":
            return False
        with contextlib.suppress(OSError):
            return os.lstat(f"{self._root}/{path}").st_atime_ns == staged.st_atime_ns
        return False

    def _is_copied_up(
        self, path: str, old: os.stat_result, staged: os.stat_result, folder: os.stat_result | None
    ) -> bool | None:
        """Whether the call changed the file itself, or put another in its place; None if unclear.

        The overlay is mounted `noatime`, so a copy has the access time of its original, and a new
        file has that of its birth, until a program sets it.
        """
        folder = folder or os.lstat(self._stage.folder)
        if self._has_origin(path):
            return False  # Another file was renamed to here.
        if staged.st_atime_ns == old.st_atime_ns or folder.st_mtime_ns <= self._report.began_ns:
            return True
        is_newborn = staged.st_atime_ns == birth_time(f"{self._stage.folder}/{path}")
        if is_newborn and staged.st_atime_ns != staged.st_mtime_ns:
            return False
        # It was written within one tick of the clock, or touched.
        if self._is_appended_to(path):
            return True
        return False if is_newborn else None

    def _is_same(self, staged: str, host: str) -> bool:
        place = f"{self._stage.folder}/{staged}"
        with open_file(place) as new, open_file(f"{self._root}/{host}") as old:
            return same_bytes(new, old)

    def _is_appended_to(self, path: str) -> bool:
        """Whether the staged file begins with all of the host's data."""
        place = f"{self._stage.folder}/{path}"
        with open_file(place) as new, open_file(f"{self._root}/{path}") as old:
            ranges = data_ranges(old.fileno(), os.fstat(old.fileno()).st_size)
            starts = (start for first, end in ranges for start in range(first, end, CHUNK))
            parts = ((start, os.pread(old.fileno(), CHUNK, start)) for start in starts)
            return all(os.pread(new.fileno(), len(part), start) == part for start, part in parts)

    def _join(
        self, copies: list[str], names: set[str], old: str, touched: Touched, passed: set[str]
    ) -> None:
        """Make all the names lead to the copy that the call changed last."""
        statuses = {path: status for path in copies if (status := touched[path])}
        inodes = {status.st_ino: path for path, status in statuses.items()}
        edited = [path for path in inodes.values() if not self._is_same(path, old)]
        last = max(edited or copies, key=lambda path: statuses[path].st_ctime_ns)
        strays = [
            p for p in names if not (s := touched.get(p)) or s.st_ino != statuses[last].st_ino
        ]
        if strays and edited:
            self._report.split_links.update(self._prefix + path for path in edited)
        for path in sorted(strays):
            passed.update(above for above in ancestors_of(path) if above not in touched)
            self._stage.make_folder(parent_of(path))
            place = f"{self._stage.folder}/{path}"
            with permitted(os.path.dirname(place), stat.S_IRWXU):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(place)
                os.link(f"{self._stage.folder}/{last}", place)
        touched |= dict.fromkeys(names, os.lstat(f"{self._stage.folder}/{last}"))

    def add(self, change: Change, link_count: int = 0) -> None:
        """A change of a path with further names, on either side. `in_place` means equal content."""
        self._changes.append(change)
        if change.before:
            self._counts[change.before.hard_link] = link_count

    def changes(self) -> Iterator[Change]:
        olds, news = defaultdict[str, list[Change]](list), defaultdict[str, list[Change]](list)
        for change in (*self._left_alone(), *self._changes):
            if change.before:
                olds[change.before.hard_link or change.path].append(change)
            if change.after:
                news[change.after.hard_link or change.path].append(change)
        kept: dict[str, str] = {}  # For each inode of the host that stays, its staged one.
        taken: set[str] = set()
        for old, group in olds.items():
            is_shared = self._counts.get(old, 1) > len(group)  # It has names outside the workspace.
            if able := [c for c in group if self._can_stay(c, is_shared) and _key(c) not in taken]:
                kept[old] = _key(max(able, key=lambda change: change.is_unaltered))
                taken.add(kept[old])
            if is_shared and old not in kept:
                edited = (c.path for c in group if c.after and c.path not in self._replaced)
                self._report.unlinked += [self._prefix + path for path in edited]

        def stays(change: Change) -> bool:
            old = change.before and (change.before.hard_link or change.path)
            return change.in_place and old is not None and kept.get(old) == _key(change)

        growing = {new for new, group in news.items() if not all(map(stays, group))}
        shrinking = {old for old, group in olds.items() if not all(map(stays, group))}
        for change in {c.path: c for g in (*olds.values(), *news.values()) for c in g}.values():
            path, before, after, _ = change
            if before and after and stays(change):
                old = before.hard_link if before.hard_link in shrinking else ""
                new = after.hard_link if after.hard_link in growing else ""
                before, after = before._replace(hard_link=old), after._replace(hard_link=new)
            made = Change(self._prefix + path, before, after, stays(change))
            is_relinked = any(entry and entry.hard_link for entry in (before, after))
            if is_relinked or not made.is_unaltered or made.path in self._report.conflicts:
                yield made

    def _left_alone(self) -> Iterator[Change]:
        for key, paths in self._untouched.items():
            for path in paths:
                entry = entry_of(os.lstat(place := f"{self._root}/{path}"), place)
                yield Change(path, entry, entry._replace(hard_link=f"kept {key}"), in_place=True)

    def _can_stay(self, change: Change, is_shared: bool) -> bool:
        """A mode or an attribute is never set on a file that also lies outside the workspace."""
        before, after = change.before, change.after
        if not (change.in_place and before and after) or change.path in self._replaced:
            return False
        return not is_shared or (before.mode, before.xattrs) == (after.mode, after.xattrs)


def _likeliest(candidates: Collection[str], names: Iterable[str]) -> list[str]:
    """Of very many files with equal times, those that have kept the last part of their path."""
    if len(candidates) <= _MOST_CANDIDATES:
        return list(candidates)
    suffixes = tuple(f"/{os.path.basename(name)}" for name in names)
    return list(islice((p for p in candidates if f"/{p}".endswith(suffixes)), _MOST_CANDIDATES))


def _key(change: Change) -> str:
    return (change.after and change.after.hard_link) or change.path

"""Turning a dead stage into plain changes, by comparing it with the real tree.

Guarantees: a removed folder is listed with all that it really holds, hidden files included; no
device, socket, FIFO or setuid bit becomes part of a change; and a path that also changed on the
host since the call began is marked as a conflict.
"""

import os
import stat
from collections.abc import Collection
from dataclasses import replace

from fumehood.rollback.change import Change, Entry, Kind, ancestors_of, is_folder, read_entry

from .errors import SandboxError
from .spec import Report
from .stage import Stage, Touched
from .survey import join

MAX_CHANGES = 1_000_000


class Collector:
    def __init__(self, stage: Stage, prefix: str, hidden: Collection[str], report: Report) -> None:
        """`prefix` turns the stage's paths into the workspace's; `hidden` has the stage's own."""
        self._stage, self._prefix, self._hidden, self._report = stage, prefix, hidden, report
        self._survey = stage.survey
        # The host's folders that were reached without a link, and whether each is a newcomer.
        self._folders = {"": False}

    def collect(self, touched: Touched) -> None:
        if len(touched) > MAX_CHANGES:
            raise SandboxError(f"the call changed more than {MAX_CHANGES:,} paths")
        pending = sorted(touched.items(), key=lambda item: item[0].split("/"), reverse=True)
        while pending:
            path, staged = pending.pop()
            if self._compare(path, staged):
                inside = os.listdir(f"{self._survey.root}/{path}")
                pending += [(join(path, name), None) for name in inside]

    def _compare(self, path: str, staged: os.stat_result | None) -> bool:
        """Returns whether a folder of the host goes away here."""
        if path in self._hidden or (
            self._hidden and any(above in self._hidden for above in ancestors_of(path))
        ):
            if not self._is_bare_mount_point(path, staged):
                self._report.hidden_changes.append(self._prefix + path)
            return False
        now, moved = self._on_host(path)
        before = now and read_entry(f"{self._survey.root}/{path}")
        if now and not stat.S_ISDIR(now.st_mode):
            # Or an edit that lands between the look and the read would pass for what the call saw.
            moved = moved or not _is_still(f"{self._survey.root}/{path}", now)
        after = staged and self._staged(path, staged, before)
        if before and after and is_folder(before) and is_folder(after):
            listing = self._survey.folders.get(path)
            if not listing or listing.mode == after.mode:
                return False  # The call only passed through, or both sides made it.
            moved = moved or before.mode != listing.mode
        # Two calls that make the same edit, say adding 1 to a count, still conflict.
        if before != after or (moved and after):
            self._report.changes.append(Change(self._prefix + path, before, after))
            if after and after.kind is Kind.FILE:
                self._report.sources[self._prefix + path] = f"{self._stage.folder}/{path}"
            if moved:
                self._report.conflicts.add(self._prefix + path)
        return is_folder(before) and not is_folder(after)

    def _is_bare_mount_point(self, path: str, staged: os.stat_result | None) -> bool:
        """bubblewrap makes one if a hidden file vanishes just as the call begins."""
        gone = not os.path.lexists(f"{self._survey.root}/{path}")
        return gone and (staged is None or stat.S_ISDIR(staged.st_mode) or staged.st_size == 0)

    def _on_host(self, path: str) -> tuple[os.stat_result | None, bool]:
        """The path's state on the host, and whether that is other than when the call began."""
        parent = path.rpartition("/")[0]
        was = self._survey.kind(path)
        try:
            now = os.lstat(f"{self._survey.root}/{path}") if parent in self._folders else None
        except (FileNotFoundError, NotADirectoryError):
            now = None
        if now is None:
            return None, was is not None
        if stat.S_ISDIR(now.st_mode):
            listing = self._survey.folders.get(path)
            self._folders[path] = listing is None or listing.inode != now.st_ino
            return now, self._folders[path]
        return now, was is None or self._folders[parent] or self._stage.has_moved(path, now)

    def _staged(self, path: str, status: os.stat_result, before: Entry | None) -> Entry | None:
        if stat.S_ISDIR(status.st_mode):  # Its mode was read before the walk opened it up.
            return Entry(Kind.FOLDER, status.st_mode & 0o3777)
        entry = read_entry(f"{self._stage.folder}/{path}")
        if entry is None or entry.kind is Kind.SPECIAL:
            self._report.left_out.append(f"{self._prefix}{path} (a socket or FIFO)")
            return None
        if entry == before:
            return before
        if entry.mode & 0o6000:
            self._report.left_out.append(f"the setuid or setgid bit of {self._prefix}{path}")
        return replace(entry, mode=entry.mode & 0o777, owner=None)


def _is_still(path: str, was: os.stat_result) -> bool:
    """By all but its change time, which reading a file of mode 000 moves."""
    try:
        now = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return all(
        getattr(now, name) == getattr(was, name) for name in ("st_ino", "st_mtime_ns", "st_size")
    )

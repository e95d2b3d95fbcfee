"""Turning a finished call's stage into changes, by comparing it with the real tree.

Guarantees: a removed folder is listed with all that it really holds, hidden files included; no
device, socket, FIFO, setuid bit or access list becomes part of a change, or stays on a staged file;
and a path that also changed on the host since the call began is marked as a conflict.
"""

import os
import stat
import time
from collections.abc import Collection

from fumehood.progress import counted, step
from fumehood.rollback.change import (
    Change,
    Entry,
    Kind,
    Workspace,
    ancestors_of,
    entry_of,
    is_file,
    is_folder,
    is_same,
)
from fumehood.rollback.files import (
    is_sparse,
    is_user_xattr,
    open_file,
    permitted,
    read_xattrs,
    same_bytes,
)

from ..errors import SandboxError
from ..spec import Report
from ..view.scanner import View
from ..view.snapshot import join
from .base import Stage, Touched
from .hard_links import HardLinks
from .overlay import Overlay

MAX_CHANGES = 1_000_000
_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def collect(stages: dict[str, Stage], view: View, report: Report, disk_limit: int) -> bool:
    """Fill in the report's changes. False if they are over the disk limit."""
    tops = {prefix: os.lstat(stage.folder) for prefix, stage in stages.items()}
    with step("looking for changes"):
        touched = {prefix: stage.touched() for prefix, stage in stages.items()}
    if sum(map(len, touched.values())) > MAX_CHANGES:
        raise SandboxError(f"the call changed more than {MAX_CHANGES:,} paths")
    files = (s for found in touched.values() for s in found.values() if s)
    if sum(s.st_blocks * 512 // s.st_nlink for s in files if stat.S_ISREG(s.st_mode)) > disk_limit:
        return False
    git_stage = stages.get(".git/")
    report.staged = Workspace(stages[""].folder, git_stage.folder if git_stage else None)
    for prefix, stage in stages.items():
        hidden = view.hidden_in(stage.snapshot.root)
        Collector(stage, prefix, hidden, report).collect(touched[prefix], tops[prefix])
    return True


class Collector:
    """Compares one stage with the host, and adds its changes to the report."""

    def __init__(self, stage: Stage, prefix: str, hidden: Collection[str], report: Report) -> None:
        """`prefix` turns the stage's paths into the workspace's; `hidden` has the stage's own."""
        self._stage, self._prefix, self._hidden, self._report = stage, prefix, hidden, report
        self._snapshot, self._began_ns = stage.snapshot, report.began_ns
        self._root = report.workspace.locate(prefix).rstrip("/")
        self._links = HardLinks(stage, self._root, prefix, hidden, report)
        # The host's folders that were reached without a link, and whether each is new.
        self._folders = {"": False}
        self._new_folders: set[str] = set()  # Neither the host has them, nor had it.
        self._holders: set[str] = set()  # The folders with anything touched in them.
        self._has_access_lists = _has_access_list(self._root)

    def collect(self, touched: Touched, top: os.stat_result) -> None:
        passed: set[str] = set()
        if isinstance(stage := self._stage, Overlay):
            originals = stage.originals(touched, self._root)
            stage.restore_holes(touched, originals, self._root)
            passed = self._links.restore(touched, originals)
        self._holders = {path.rpartition("/")[0] for path in touched}
        self._compare_root(top)
        paths = sorted(touched, key=lambda path: path.replace("/", "\0"))
        with counted("collecting changes", paths) as each:
            for path in each:
                staged = touched.pop(path)
                if path in passed:
                    self._on_host(path)
                elif staged and path.rpartition("/")[0] in self._new_folders:
                    self._add_new(path, staged)
                elif self._compare(path, staged):
                    self._remove_all_in(path)
        self._report.changes += self._links.changes()

    def _add_new(self, path: str, staged: os.stat_result) -> None:
        after = self._staged(path, staged, None)
        if after and after.kind is Kind.FOLDER:
            self._new_folders.add(path)
        if after and after.hard_link:
            self._links.add(Change(path, None, after))
        elif after:
            self._report.changes.append(Change(self._prefix + path, None, after))

    def _remove_all_in(self, folder: str) -> None:
        pending = [folder]
        with step("collecting changes"):
            while pending:
                folder = pending.pop()
                inside = (join(folder, name) for name in os.listdir(f"{self._root}/{folder}"))
                pending += [path for path in inside if self._compare(path, None)]

    def _compare(self, path: str, staged: os.stat_result | None) -> bool:
        """Returns whether a folder of the host goes away here."""
        if path in self._hidden or (
            self._hidden and any(above in self._hidden for above in ancestors_of(path))
        ):
            if not self._is_bare_mount_point(path, staged):
                self._report.hidden_changes.append(self._prefix + path)
            return False
        now, moved = self._on_host(path)
        before = now and entry_of(now, f"{self._root}/{path}")
        after = staged and self._staged(path, staged, before)
        if now and staged and before and after and is_folder(before) and is_folder(after):
            self._compare_folders(path, before, after, now, staged)
            return False
        if is_folder(after) and not before and not moved:
            self._new_folders.add(path)
        change = Change(path, before, after, self._has_same_content(path, before, after))
        if now and not stat.S_ISDIR(now.st_mode):
            # Or an edit that lands between the look and the read would pass for what the call saw.
            moved = moved or not _is_still(f"{self._root}/{path}", now)
        if moved and (before or after):
            self._report.conflicts.add(self._prefix + path)
        if (before and before.hard_link) or (after and after.hard_link):
            self._links.add(change, now.st_nlink if now else 0)
        # Two calls that make the same edit, say adding 1 to a count, still conflict.
        elif (before or after) and (moved or not change.is_unaltered):
            self._report.changes.append(change._replace(path=self._prefix + path))
        return is_folder(before)

    def _has_same_content(self, path: str, before: Entry | None, after: Entry | None) -> bool:
        if not before or not after or before.kind is not after.kind:
            return False
        if not is_file(before):
            is_equal = is_same(before, after)
        elif is_equal := (before.size, before.holes) == (after.size, after.holes):
            staged = f"{self._stage.folder}/{path}"
            with open_file(f"{self._root}/{path}") as old, open_file(staged) as new:
                is_equal = same_bytes(old, new)
        # Only its owner may set the mode or the time of a file. Anyone else replaces it.
        is_ours = os.geteuid() in (0, before.owner and before.owner[0])
        return is_equal and (is_ours or Change(path, before, after, True).is_unaltered)

    def _compare_folders(
        self, path: str, before: Entry, after: Entry, now: os.stat_result, staged: os.stat_result
    ) -> None:
        listing = self._snapshot.folders.get(path)
        if listing is None:
            return  # Both sides made it.
        wanted = before._replace(xattrs=after.xattrs)
        if listing.mode & 0o3777 != after.mode:
            wanted = wanted._replace(mode=after.mode)
        if self._note_time(path, now, staged):
            wanted = wanted._replace(mtime_ns=after.mtime_ns)
        if wanted == before:
            return
        self._report.changes.append(Change(self._prefix + path, before, wanted, in_place=True))
        has_moved = self._folders[path] or before.mode != listing.mode
        may_undo_xattrs = wanted.xattrs != before.xattrs and now.st_ctime_ns > self._began_ns
        if (has_moved and wanted.mode != before.mode) or may_undo_xattrs:
            self._report.conflicts.add(self._prefix + path)

    def _note_time(self, path: str, now: os.stat_result, staged: os.stat_result) -> bool:
        """Returns whether the call set a folder's time on purpose, and not by making a name."""
        old, new = now.st_mtime_ns, staged.st_mtime_ns
        if old == new or now.st_ctime_ns > self._began_ns:
            return False
        self._report.folder_times[(self._prefix + path).rstrip("/")] = old, new
        is_recent = self._began_ns < new <= time.time_ns()
        # `touch` sets both times. In a mirror, listing the folder then moves its access time on.
        was_listed = staged.st_atime_ns > new and path not in self._holders
        return not is_recent or staged.st_atime_ns == new or was_listed

    def _compare_root(self, staged: os.stat_result) -> None:
        if staged.st_mtime_ns > self._began_ns:
            self._note_time("", os.lstat(self._root), staged)
        if stat.S_IMODE(staged.st_mode) != self._snapshot.folders[""].mode:
            self._report.left_out.append("the mode of the workspace's own folder")
        if read_xattrs(self._stage.folder) not in ((), read_xattrs(self._root)):
            self._report.left_out.append("the attributes of the workspace's own folder")

    def _is_bare_mount_point(self, path: str, staged: os.stat_result | None) -> bool:
        """bubblewrap makes one if a hidden file vanishes just as the call begins."""
        gone = not os.path.lexists(f"{self._root}/{path}")
        return gone and (staged is None or stat.S_ISDIR(staged.st_mode) or staged.st_size == 0)

    def _on_host(self, path: str) -> tuple[os.stat_result | None, bool]:
        """The path's state on the host, and whether that is other than when the call began."""
        parent = path.rpartition("/")[0]
        was = self._snapshot.kind(path)
        try:
            now = os.lstat(f"{self._root}/{path}") if parent in self._folders else None
        except (FileNotFoundError, NotADirectoryError):
            now = None
        if now is None:
            return None, was is not None
        if stat.S_ISDIR(now.st_mode):
            listing = self._snapshot.folders.get(path)
            self._folders[path] = listing is None or listing.inode != now.st_ino
            return now, self._folders[path]
        return now, was is None or self._folders[parent] or self._stage.has_moved(path, now)

    def _staged(self, path: str, status: os.stat_result, before: Entry | None) -> Entry | None:
        """The path is made to be just what its entry says, since it may be moved as it is."""
        place, mode = f"{self._stage.folder}/{path}", status.st_mode
        if stat.S_ISLNK(mode):
            return Entry(Kind.LINK, 0, os.readlink(place), 0, status.st_mtime_ns)
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            self._report.left_out.append(f"{self._prefix}{path} (a socket or FIFO)")
            return None
        has_xattrs = self._strip_xattrs(path, place, before)
        if stat.S_ISDIR(mode):  # Its mode was read before the walk opened it up.
            xattrs = read_xattrs(place) if has_xattrs else ()
            return Entry(Kind.FOLDER, mode & 0o3777, "", 0, status.st_mtime_ns, None, xattrs)
        if has_xattrs or status.st_nlink > 1 or is_sparse(status):
            entry = entry_of(status, place)._replace(owner=None, ctime_ns=0)
        else:
            entry = Entry(Kind.FILE, mode & 0o7777, "", status.st_size, status.st_mtime_ns)
        if mode & 0o6000 or (before and before.mode & 0o6000):
            return self._without_setuid(path, entry, before)
        return entry

    def _without_setuid(self, path: str, entry: Entry, before: Entry | None) -> Entry:
        """Such a bit stays only with the content that had it. A mirror shows none of another's."""
        plain = entry.mode & 0o1777
        os.chmod(f"{self._stage.folder}/{path}", plain)
        is_ours = before and before.owner == (os.geteuid(), os.getegid())
        mask = 0o7777 if is_ours or isinstance(self._stage, Overlay) else 0o1777
        shown = before and before.mode & mask
        if before and entry.mode == shown and self._has_same_content(path, before, entry):
            return entry._replace(mode=before.mode)
        if entry.mode != plain:
            self._report.left_out.append(f"the setuid or setgid bit of {self._prefix}{path}")
        return entry._replace(mode=plain)

    def _strip_xattrs(self, path: str, place: str, before: Entry | None) -> bool:
        """Remove the overlay's own and any access list. Returns whether the user's remain."""
        try:
            names = os.listxattr(place, follow_symlinks=False)
        except OSError:
            return False
        for name in names:
            if name in _ACCESS_LISTS or name.startswith("user.overlay."):
                with permitted(place, stat.S_IWUSR):
                    os.removexattr(place, name, follow_symlinks=False)
        if names and not set(names).isdisjoint(_ACCESS_LISTS) and not self._has_access_lists:
            # A new file gets its folder's list when it lands, and a replaced one keeps its own.
            self._has_access_lists = bool(before) and _has_access_list(f"{self._root}/{path}")
            if not self._has_access_lists:
                self._report.left_out.append(f"the access list of {self._prefix}{path}")
        return any(map(is_user_xattr, names))


def _has_access_list(path: str) -> bool:
    try:
        return not set(os.listxattr(path, follow_symlinks=False)).isdisjoint(_ACCESS_LISTS)
    except OSError:
        return False


def _is_still(path: str, was: os.stat_result) -> bool:
    """Whether a file is unchanged but for its ctime, which reading one of mode 000 moves."""
    try:
        now = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return (now.st_ino, now.st_mtime_ns, now.st_size) == (was.st_ino, was.st_mtime_ns, was.st_size)

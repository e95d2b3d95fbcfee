"""Putting changes into a workspace, all or nothing.

    1. verify    every path is as the changes expect it
    2. journal   what is about to happen
    3. prepare   new entries go into spools, which are hidden folders beside their destinations;
                 old content that cannot be renamed into the store is copied there
    4. swap      old entries go into the spools and new ones out, a whole folder by one rename
    5. check     nobody wrote to an old entry meanwhile, or has it open for writing
    6. commit    modes, times and attributes are set in place, and the caller records the token:
                 from here on the changes are final
    7. clean     old content goes into the store; the spools and the journal go

Guarantees: step 4 and its reversal write no content, so a full disk cannot strand them; replaced
content is durable before it is replaced; `recovery.py` finishes or reverses an apply that was
killed anywhere. The caller holds the workspace's lock.
"""

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Callable
from typing import Any

from fumehood.progress import counted

from ..change import Change, Entry, Kind, folders_above, is_file, is_folder, is_same, path_of
from ..errors import BusyError, ConflictError, RollbackError
from ..files import Flush, write_xattrs
from ..store.manifest import Manifest
from ..store.objects import ObjectStore, Source
from ..tree import WRITE, Tree
from .copier import NEW_FILE, Copier, set_attributes
from .journal import Journal
from .recovery import Spools

_ACCESS_LIST = "system.posix_acl_access"


class ApplyTransaction:
    """One apply. `run` follows the steps above."""

    def __init__(
        self, journal: Journal, manifest: Manifest, store: ObjectStore, source: Source, archive: str
    ) -> None:
        """New content comes from `source`, or from blobs. Old content goes to `archive`."""
        self._journal, self._manifest, self._store, self._source = journal, manifest, store, source
        self._spools = Spools(journal, manifest, store, source, archive)
        self._moves = self._spools.moves
        self._in_place = [change for change in manifest.changes if change.in_place]
        self._seen: dict[str, tuple[int, int] | None] = {}
        self._folder_times: dict[str, int] = {}  # Of the folders that stay, as they were found.

    def run(
        self, encoded: bytes, commit: Callable[[], None], committed: Callable[[], bool]
    ) -> None:
        spools, journal = self._spools, self._journal
        self._verify()
        try:
            journal.write(self._facts(), encoded)
            with spools.tree(applied=False) as tree:
                self._prepare(tree)
                journal.begin_swap()
                self._swap(tree)
                self._check(tree)
                self._change_in_place(tree)
                tree.modes = spools.modes(applied=True)
            commit()
        except BaseException:
            applied = journal.is_swapping and committed()
            spools.finish(applied=applied, folder_times=self._final_times(applied=applied))
            raise
        # Committed. If the spools cannot be removed now, the next command removes them.
        with contextlib.suppress(OSError):
            spools.finish(applied=True, folder_times=self._final_times(applied=True))

    def _facts(self) -> dict[str, Any]:
        workspace, source = self._manifest.workspace, self._source.files
        return {
            "workspace": [workspace.root, workspace.git_dir],
            "inode": os.lstat(workspace.root).st_ino,
            "shut": self._spools.unwritable,
            "source": [source.root, source.git_dir],
            "source_is_stored": self._source.is_stored,
            "archive": self._spools.archive,
        }

    def _verify(self) -> None:
        """What lies within a folder that moves is left to `_check`."""
        tops = [*(move.top for move in self._moves), *self._in_place]
        with Tree(self._manifest.workspace) as tree:
            if tree.folder("") is None:
                raise RollbackError(f"the workspace {self._manifest.workspace.root} is gone")
            moved = [change.path for change in tops if not self._is_as_expected(tree, change)]
            paths = {change.path for change in tops}
            for path in sorted({"", *folders_above(paths)}):
                if (fd := tree.folder(path)) is None:
                    moved.append(path)
                    continue
                status = os.fstat(fd)
                self._folder_times[path] = status.st_mtime_ns
                mode = tree.modes.get(path, stat.S_IMODE(status.st_mode))
                if mode & WRITE != WRITE and path not in paths:
                    self._spools.unwritable[path] = mode
            for path in self._manifest.folder_times.keys() - self._folder_times.keys():
                if (fd := tree.folder(path)) is not None:
                    self._folder_times[path] = os.fstat(fd).st_mtime_ns
        if moved:
            raise ConflictError(moved)

    def _is_as_expected(self, tree: Tree, change: Change) -> bool:
        self._seen[change.path] = _identity(tree.status(change.path))
        return is_same(tree.entry(change.path, change.before), change.before)

    def _prepare(self, tree: Tree) -> None:
        for anchor in self._spools.anchors:
            fd, name = tree.place(self._spools.spool(anchor))
            os.mkdir(name, 0o700, dir_fd=fd)
            with open(os.open(f"{name}/.gitignore", NEW_FILE, 0o600, dir_fd=fd), "wb") as ignore:
                ignore.write(b"*\n")
        with Flush() as flush:
            self._copy_old(tree, flush)
            self._fill_spools(tree, flush)

    def _copy_old(self, tree: Tree, flush: Flush) -> None:
        kept = [move for move in self._moves if self._spools.is_archived(move)]
        if not kept:
            return
        linked = [row for move in kept for row in move.old if row[1].hard_link]
        names = Counter(entry.hard_link for _, entry in linked)
        # A file that keeps a name elsewhere could go on changing in the store.
        staying = {
            entry.hard_link
            for path, entry in linked
            if (status := tree.status(path)) and status.st_nlink > names[entry.hard_link]
        }
        with self._spools.fresh_archive() as archive, Tree(self._manifest.workspace) as source:
            copier = Copier(source, archive, self._store, flush)
            renames = {a: self._can_rename(tree, a, archive) for a in {m.anchor for m in kept}}
            for move in kept:
                archive.make_folders(move.anchor)
                old = [row for row in move.old if row[0] not in self._manifest.unkept]
                is_whole = len(old) == len(move.old)
                is_shared = staying and any(entry.hard_link in staying for _, entry in old)
                if is_shared or not is_whole or not renames[move.anchor]:
                    copier.put(old, move.top.path, durable=True)

    def _can_rename(self, tree: Tree, anchor: str, archive: Tree) -> bool:
        fd, name = tree.place(probe := f"{self._spools.spool(anchor)}/probe")
        os.close(os.open(name, NEW_FILE, 0o600, dir_fd=fd))
        try:
            tree.move(probe, archive, name := self._journal.token)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        archive.remove(name)
        return True

    def _fill_spools(self, tree: Tree, flush: Flush) -> None:
        afters = (change.after for move in self._moves for change in move.changes if change.after)
        with self._source.opened() as source, counted("preparing", self._moves) as moves:
            movable = afters if self._source.is_movable else None
            copier = Copier(source, tree, self._store, flush, movable=movable)
            copier.link_to({c.after.hard_link: c.path for c in self._in_place if c.after})
            for move in moves:
                if not (new := move.new):
                    continue
                (path, before, _, _), slot = move.top, self._spools.slot(move, "new")
                if before and not new[0][1].owner:
                    new[0] = path, new[0][1]._replace(owner=before.owner)
                # Only what replaces something need be durable: a bare command syncs nothing.
                durable, exact = before is not None, not self._source.is_stored
                copier.put(new, slot, durable=durable, exact=exact)
                if is_file(before) and is_file(new[0][1]):
                    _inherit_access_list(tree, path, slot, new[0][1])

    def _swap(self, tree: Tree) -> None:
        with counted("applying", self._moves) as moves:
            for move in moves:
                (path, before, after, _), old = move.top, self._spools.slot(move, "old")
                self._check_untouched(tree, path)
                if before and not (after and _is_linked(tree, move.top, old)):
                    tree.move(path, tree, old)
                if after:
                    tree.move(self._spools.slot(move, "new"), tree, path)

    def _change_in_place(self, tree: Tree) -> None:
        for path, _, after, _ in self._in_place:
            assert after
            fd, name = tree.place(path)
            if after.kind is not Kind.FOLDER:
                # Another name of the same file may have given it its new time already.
                if (status := tree.status(path)) is None or status.st_mtime_ns != after.mtime_ns:
                    self._check_untouched(tree, path)
                set_attributes(after, name, fd)
            elif after.xattrs is not None:
                write_xattrs(path_of(name, fd), after.xattrs)

    def _check_untouched(self, tree: Tree, path: str) -> None:
        if _identity(tree.status(path)) != self._seen[path]:
            raise ConflictError([path])

    def _check(self, tree: Tree) -> None:
        """An old entry in its spool can no longer be opened, so this check cannot go stale."""
        changed, busy = list[str](), list[str]()
        for move in (move for move in self._moves if move.top.before):
            slot, start = self._spools.slot(move, "old"), len(move.top.path)
            old, device = dict(move.old), os.fstat(tree.place(slot)[0]).st_dev
            with counted("checking", list(old.items())) as entries:
                for path, entry in entries:
                    status = tree.status(place := slot + path[start:])
                    if status is None or not _looks_like(entry, status, self._seen.get(path)):
                        changed.append(path)
                    elif entry.kind is Kind.FILE and tree.has_writer(place):
                        busy.append(path)
                    elif entry.kind is Kind.FOLDER:
                        if status.st_dev != device:
                            raise RollbackError(f"{path} is a mount point, and cannot be removed")
                        inside = (path + child[len(place) :] for child in tree.children(place))
                        changed += [child for child in inside if child not in old]
        if changed:
            raise ConflictError(changed)
        if busy:
            raise BusyError(busy)

    def _final_times(self, *, applied: bool) -> dict[str, int]:
        """A spool moves its folder's time, which the bare command may have left alone."""
        found, wanted = self._folder_times, self._manifest.folder_times
        times = {anchor: found[anchor] for anchor in self._spools.anchors}
        if not applied:
            return times
        for move in self._moves:
            if not (move.top.before and move.top.after):
                times.pop(move.anchor, None)
        times |= {path: new for path, (old, new) in wanted.items() if found.get(path) == old}
        for path, before, after, in_place in self._spools.folders:
            if after and after.kind is Kind.FOLDER and after.mtime_ns is not None:
                keeps_time = in_place and before and before.mtime_ns == after.mtime_ns
                if not keeps_time:
                    times[path] = after.mtime_ns
        return times


def _identity(status: os.stat_result | None) -> tuple[int, int] | None:
    if status is None:
        return None
    # A folder's time moves as its content is swapped out.
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns


def _looks_like(entry: Entry, status: os.stat_result, seen: tuple[int, int] | None) -> bool:
    """`seen` is for a path that was verified by its content, and may have had another time."""
    if entry.kind is Kind.FOLDER:
        return stat.S_ISDIR(status.st_mode)
    if seen:
        return seen == _identity(status)
    if entry.kind is Kind.FILE and status.st_size != entry.size:
        return False
    return entry.mtime_ns in (None, status.st_mtime_ns) and not stat.S_ISDIR(status.st_mode)


def _is_linked(tree: Tree, change: Change, slot: str) -> bool:
    """With a second name in the spool, a replaced path is never missing, not even for a moment."""
    if is_folder(change.before) or is_folder(change.after):
        return False
    fd, name = tree.place(change.path)
    try:
        old = "/".join(slot.split("/")[-2:])
        os.link(name, old, src_dir_fd=fd, dst_dir_fd=fd, follow_symlinks=False)
    except OSError:
        return False
    return True


def _inherit_access_list(tree: Tree, path: str, slot: str, entry: Entry) -> None:
    with contextlib.suppress(OSError):
        fd, name = tree.place(path)
        value = os.getxattr(path_of(name, fd), _ACCESS_LIST, follow_symlinks=False)
        fd, name = tree.place(slot)
        os.setxattr(path_of(name, fd), _ACCESS_LIST, value, follow_symlinks=False)
        os.chmod(name, entry.mode, dir_fd=fd)

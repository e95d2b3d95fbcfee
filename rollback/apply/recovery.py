"""Ending an apply: cleaning up after its commit, or reversing it.

Guarantees: either can be killed anywhere and run again; an edit that the user made after a kill is
kept; and content that was moved out of the store for the apply goes back there.
"""

import contextlib
import os
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..change import Change, Entry, Kind, Workspace, is_folder, is_same, parent_of, path_of
from ..errors import RollbackError
from ..files import file_time, write_xattrs
from ..store.manifest import Manifest, Move, moves_of, one_by_one
from ..store.objects import ObjectStore, Source
from ..tree import WRITE, Tree
from .copier import Listed, give_back, set_attributes
from .journal import Journal

_FAR_FUTURE = 1 << 63


class Spools:
    """The hidden folders through which an apply moves entries. Each move has two slots in one."""

    def __init__(
        self, journal: Journal, manifest: Manifest, store: ObjectStore, source: Source, archive: str
    ) -> None:
        self._journal, self._manifest, self._store, self._source = journal, manifest, store, source
        self.archive, self.moves = archive, moves_of(manifest.changes)
        self.anchors = sorted({move.anchor for move in self.moves})
        self.folders = [c for c in manifest.changes if is_folder(c.after) or is_folder(c.before)]
        self.unwritable: dict[str, int] = {}
        """The modes of the folders on the way that their owner cannot write to."""
        self.set_aside: dict[str, str] = {}
        """Paths that the user has filled since the kill, each with where its old version now is."""

    def spool(self, anchor: str) -> str:
        return os.path.join(anchor, f".fumehood-apply-{self._journal.token}")

    def slot(self, move: Move, side: str) -> str:
        return f"{self.spool(move.anchor)}/{move.number}.{side}"

    def modes(self, *, applied: bool) -> dict[str, int]:
        sides = ((c.path, c.after if applied else c.before) for c in self.folders)
        return self.unwritable | {path: e.mode for path, e in sides if e and e.kind is Kind.FOLDER}

    def tree(self, *, applied: bool) -> Tree:
        tree = Tree(self._manifest.workspace, WRITE)
        tree.modes = self.modes(applied=applied)
        return tree

    def is_archived(self, move: Move) -> bool:
        """Whether it replaces content that must be kept and is in no blob."""
        return bool(self.archive) and any(
            before and before.kind is Kind.FILE and path not in self._manifest.unkept
            for path, before, _, _ in move.changes
            if not (before and self._store.has(before.content))
        )

    @contextlib.contextmanager
    def fresh_archive(self) -> Iterator[Tree]:
        self._store.discard(self.archive)
        os.makedirs(self.archive)
        with Tree(Workspace(self.archive), WRITE) as archive:
            yield archive

    def finish(self, *, applied: bool, folder_times: Mapping[str, int]) -> None:
        began_ns = file_time()
        with self.tree(applied=applied) as tree:
            wanted, tree.modes = tree.modes, {}
            if applied:
                self._archive_old(tree)
            else:
                self._reverse(tree)
            for anchor in self.anchors:
                tree.remove(self.spool(anchor))
            for path, mtime_ns in folder_times.items():
                if (fd := tree.folder(path)) is not None:
                    times = os.fstat(fd).st_atime_ns, mtime_ns
                    with contextlib.suppress(PermissionError):  # It is another user's.
                        os.utime(f"/proc/self/fd/{fd}", ns=times)
            tree.modes |= wanted
        if not applied and self.archive:
            self._store.discard(self.archive)
        elif self._source.is_stored and applied:
            self._store.discard(self._source.files.root)
        self._journal.remove(reversed_since_ns=None if applied else began_ns)

    def _archive_old(self, tree: Tree) -> None:
        if not os.path.isdir(self.archive):
            return
        with Tree(Workspace(self.archive), WRITE) as archive:
            for move in filter(self.is_archived, self.moves):
                slot, path = self.slot(move, "old"), move.top.path
                if tree.status(slot) and not archive.status(path):
                    tree.move(slot, archive, path)

    def _reverse(self, tree: Tree) -> None:
        moves = [move for move in self.moves if tree.status(self.spool(move.anchor))]
        with self._source.opened() as source:
            if self._journal.is_swapping:
                for move in reversed(moves):
                    self._take_out(tree, move, source)
                for move in moves:
                    self._put_back(tree, move)
                for change in self._manifest.changes:
                    _restore_attributes(tree, change)
                self._journal.end_swap()
            for move in moves:
                self._give_back(tree, self.slot(move, "new"), move.new, source)

    def _take_out(self, tree: Tree, move: Move, source: Tree | None) -> None:
        """Remove a move's new entries, as far as they are still as the apply made them."""
        (top, before, after, _), slot = move.top, self.slot(move, "new")
        if not after or tree.status(slot) or (before and not tree.status(self.slot(move, "old"))):
            return  # It was never swapped, or it has been put back already.
        new = dict(move.new)
        if all(_is_ours(tree, path, entry, new) for path, entry in new.items()):
            tree.move(top, tree, slot)
            return
        for path, entry in reversed(new.items()):
            if _is_ours(tree, path, entry, ()):
                self._give_back(tree, path, [(path, entry)], source)
                tree.remove(path)

    def _give_back(self, tree: Tree, at: str, listed: Listed, source: Tree | None) -> None:
        if source and listed and self._source.is_movable:
            give_back(tree, at, listed, source)

    def _put_back(self, tree: Tree, move: Move) -> None:
        slot, path = self.slot(move, "old"), move.top.path
        if not (old := tree.status(slot)):
            return
        if (now := tree.status(path)) and os.path.samestat(old, now):
            return
        if now or tree.folder(parent_of(path)) is None:  # The user's stays, and both are kept.
            name = f"{path.rpartition('/')[2][:100]}.before-{self._journal.token}-{move.number}"
            self.set_aside[path] = path = os.path.join(move.anchor, name)
        tree.move(slot, tree, path)


def _is_ours(tree: Tree, path: str, entry: Entry, inside: Container[str]) -> bool:
    """A folder is ours if it holds nothing but paths that are `inside`."""
    entry = entry._replace(ctime_ns=_FAR_FUTURE)  # Renaming a file moves its change time.
    now = tree.entry(path, entry)
    if entry.kind is Kind.FOLDER:
        return is_folder(now) and all(child in inside for child in tree.children(path))
    return is_same(now, entry) and not (entry.kind is Kind.FILE and tree.has_writer(path))


def _restore_attributes(tree: Tree, change: Change) -> None:
    """Each goes back only if it still is what the apply made it."""
    path, before, after, in_place = change
    if not (in_place and before and after) or (now := tree.entry(path, before)) is None:
        return
    if now.kind is before.kind:
        (fd, name), restored = tree.place(path), now.changed_like(after, before)
        if now.kind is not Kind.FOLDER:
            set_attributes(restored, name, fd)
        elif restored.xattrs is not None:
            write_xattrs(path_of(name, fd), restored.xattrs)


def recover(
    journal: Journal, store: ObjectStore, here: Workspace, committed: Callable[[str], bool]
) -> str | None:
    """Finish or reverse the journal's apply if it was killed, and say what was done.

    A failure matters, and is raised, only if it is about the workspace `here`.
    """
    if (facts := journal.read_facts()) is None:
        return None
    workspace = Workspace(*facts["workspace"])
    was_moved = _inode(here.root) == facts["inode"] and _inode(workspace.root) != facts["inode"]
    if was_moved:
        workspace = replace(workspace, root=here.root)
    is_here = _overlap(workspace, here)
    # If its workspace is gone or replaced, the journal waits for that to turn up.
    if _inode(workspace.root) != facts["inode"] or not journal.take_over(wait=is_here):
        return None
    spools = _spools_of(journal, facts, workspace, store)
    try:
        applied = journal.is_swapping and committed(journal.token)
        spools.finish(applied=applied, folder_times={})
    except (OSError, RollbackError) as error:
        if not is_here:
            return None
        cause = f"an apply in {workspace.root} was cut short, and cannot be put right yet: {error}"
        raise RollbackError(f"{cause}. Mend that, and run any command there") from error
    outcome = "All its changes stand" if applied else "Its changes were taken back"
    aside = (
        f" You had changed {path} since, so yours stays, and the earlier one is {name}."
        for path, name in spools.set_aside.items()
    )
    return f"an apply in {workspace.root} was cut short. {outcome}.{''.join(aside)}"


def _spools_of(
    journal: Journal, facts: dict[str, Any], at: Workspace, store: ObjectStore
) -> Spools:
    manifest = replace(journal.read_manifest(facts), workspace=at)
    # A stage went with its process, so nothing goes back there.
    is_stored = facts.get("source_is_stored", False)
    source = Source(Workspace(*facts["source"]) if is_stored else Workspace(""), True, is_stored)
    spools = Spools(journal, manifest, store, source, facts.get("archive", ""))
    spools.unwritable = facts["shut"]
    if facts.get("version") == 1:
        spools.moves = list(one_by_one(spools.moves))
    return spools


def _overlap(one: Workspace, other: Workspace) -> bool:
    ours, theirs = ([f"{path}/" for path in (w.root, w.git_dir) if path] for w in (one, other))
    return any(a.startswith(b) or b.startswith(a) for a in ours for b in theirs)


def _inode(folder: str) -> int | None:
    return os.lstat(folder).st_ino if os.path.isdir(folder) and not os.path.islink(folder) else None

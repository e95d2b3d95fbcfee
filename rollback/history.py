"""Applying change sets as checkpoints, and taking them back.

Guarantees: one apply at a time in a workspace, across all processes that share the folder, and none
starts before a killed one has been finished or reversed; no apply or undo replaces a file that a
program has open for writing, or a part of a database or repository that has moved on.
"""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from fumehood.frozen import frozen

from .apply.inverse import inverse, through_reversals
from .apply.journal import Journal, remove_stale_journals
from .apply.obstacles import find_obstacles
from .apply.rebase import Equivalent
from .apply.recovery import recover
from .apply.transaction import ApplyTransaction
from .change import Change, Workspace
from .changesets import ChangeSet, ChangeSets
from .errors import BusyError, ConflictError, NoCheckpointError, RollbackError
from .files import wait_past
from .store import retention
from .store.authors import AuthorLog
from .store.checkpoints import Checkpoint, CheckpointLog, Recoverable
from .store.locks import EVERYTHING, Locks
from .store.manifest import Manifest
from .store.objects import ObjectStore, Source
from .syscalls import folder_identity

DEFAULT_CAP = 4 << 30


@frozen
class UndoResult:
    """What an undo or a redo did."""

    checkpoint: Checkpoint
    changes: tuple[Change, ...]
    merged: tuple[str, ...]
    """Paths where the user's later edits were kept."""
    unrestored: tuple[str, ...]


class History:
    """The entry point of this package: apply, list, undo, redo and forget checkpoints."""

    def __init__(
        self,
        folder: Path,
        database: Callable[[], sqlite3.Connection],
        git: str,
        equivalent: Equivalent,
        on_recovery: Callable[[str], None],
        cap: int = DEFAULT_CAP,
        *,
        blobs_for_all: bool = False,
    ) -> None:
        """`database` gives this thread's connection, in autocommit, with `SCHEMA`.

        With `blobs_for_all`, a checkpoint's new content can be read whatever is applied later.
        """
        self._database, self._on_recovery, self.cap = database, on_recovery, cap
        self._store, self._locks = ObjectStore(folder, git), Locks(folder / "lock")
        self._spared: dict[object, set[str]] = {}
        self._journals = self._store.journals
        self._journals.mkdir(parents=True, exist_ok=True)
        self._sets = ChangeSets(self._store, equivalent, blobs_for_all=blobs_for_all)
        self.diff, self.content, self.keep = self._sets.diff, self._sets.content, self._sets.keep
        self.ignored, self.similar = self._store.ignored, self._store.similar
        self.subset = self._sets.subset
        self._may_prune = False

    @property
    def _log(self) -> CheckpointLog:
        return CheckpointLog(self._database())

    @property
    def authors(self) -> AuthorLog:
        return AuthorLog(self._database())

    @contextlib.contextmanager
    def lock(self, workspace: str, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether the lock was acquired. Recovers from a killed apply first."""
        with self._locks.hold(workspace, wait=wait) as is_held:
            if is_held:
                self._recover(Workspace(workspace))
            yield is_held
        if is_held and not self._locks.held:
            self._free_space()

    def _free_space(self) -> None:
        self._store.empty_trash()
        if self._may_prune:
            with self._locks.hold(EVERYTHING, wait=False) as is_alone:
                if is_alone:
                    self._may_prune = False
                    with contextlib.suppress(OSError, RollbackError):  # It only frees space.
                        self._store.prune()

    def _recover(self, here: Workspace) -> None:
        for journal in Journal.all_in(self._journals):
            with journal:
                if message := recover(journal, self._store, here, self._is_committed):
                    self._on_recovery(message)

    def _is_committed(self, token: str) -> bool:
        """The database is opened only if this is asked: on a full disk, opening it may fail."""
        return self._log.is_committed(token)

    def recover(self, workspace: str) -> None:
        """Wait for an apply that is under way here, and finish or reverse any that was killed."""
        self._recover(Workspace(workspace))

    def freeze(self, manifest: Manifest, source: Source) -> ChangeSet:
        """Whoever freezes changes holds the lock until they are applied, held or dropped."""
        manifest = replace(manifest, identity=folder_identity(manifest.workspace.root))
        return self._sets.freeze(manifest, source, self.cap // 4)

    def put_blob(self, content: IO[bytes], size: int) -> str:
        """For a change set that is about to be frozen. It is not synced."""
        return self._store.put(content, size, None)

    def load(self, digest: str, call_id: str = "", root: str = "") -> ChangeSet:
        return self._sets.load(digest, call_id, root)

    def refit(self, changes: ChangeSet, only: Sequence[Change] | None = None) -> ChangeSet:
        """A new change set for the workspace as it is now, of all the changes or `only` some."""
        manifest = changes.manifest
        root, identity = manifest.workspace.root, manifest.identity
        if identity and os.path.isdir(root) and folder_identity(root) not in ("", identity):
            raise RollbackError(
                f"these changes are for the folder that was at {root}, and another is there now. "
                "Run this in that folder"
            )
        if only is not None:
            changes = replace(changes, manifest=replace(manifest, changes=tuple(only)))
        return self._sets.refit(changes, self.cap // 4)

    def drop(self, digest: str) -> None:
        """Delete a change set, unless a checkpoint needs it."""
        if not self._log.needs(digest):
            self._store.drop(digest)

    def release(self, call_id: str) -> None:
        """Delete the content that was kept for a call, unless it is applied or recoverable."""
        archive = self._store.archive(call_id)
        if os.path.exists(archive) and call_id not in self._log.calls():
            self._store.discard(archive)

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """Until it ends, no apply here evicts a checkpoint that was made within it."""
        self._spared[key := object()] = set()
        try:
            yield
        finally:
            del self._spared[key]

    def apply(
        self, changes: ChangeSet, call_id: str, label: str, chain: Sequence[str]
    ) -> dict[str, int]:
        """Apply changes as the checkpoint `call_id`, or raise and leave the workspace alone.

        Returns how many older checkpoints each workspace has lost to the cap.
        """
        manifest, digest = changes.manifest, changes.digest
        root = manifest.workspace.root
        files = manifest.count_files()
        size = self._store.size_of(digest, manifest, side="before")

        def record(token: str, now: int) -> None:
            facts = (call_id, label, tuple(chain), files, now / 1e9, False, digest, digest, now)
            self._log.add(root, Checkpoint(*facts, size), token)

        with self.lock(root):
            self._log.update_location(root)
            self._run_transaction(changes, self._store.archive(call_id, "before"), record)
            for made in (groups := list(self._spared.values())):
                made.add(call_id)
            if self._log.total() <= self.cap:
                return {}
            self._may_prune = True
            spared = set[str]().union(*groups)
            return retention.evict(self._log, self._store, self._locks, self.cap, call_id, spared)

    def _run_transaction(
        self, changes: ChangeSet, archive: str, record: Callable[[str, int], None]
    ) -> None:
        # Opened now: once files have moved, only the log can say which way to finish.
        manifest, token, log = changes.manifest, os.urandom(6).hex(), self._log
        workspace = manifest.workspace

        def commit() -> None:
            record(token, now := time.time_ns())
            wait_past(now)  # An unhashed file counts as untouched while it is no newer than this.

        with self._locks.hold(workspace.git_dir or workspace.root):
            self._recover(workspace)
            obstacles = find_obstacles(manifest)
            if obstacles.busy:
                raise BusyError(obstacles.busy)
            if obstacles.stale:
                raise ConflictError(obstacles.stale)
            with Journal(self._journals, token) as journal:
                ApplyTransaction(journal, manifest, self._store, changes.source, archive).run(
                    changes.encoded or manifest.encode(), commit, partial(log.is_committed, token)
                )

    def has(self, call_id: str) -> bool:
        return self._log.get(call_id) is not None

    def has_had(self, call_id: str) -> bool:
        """Whether the call was applied, even if its checkpoint has since been forgotten."""
        return self.has(call_id) or self._store.was_forgotten(call_id)

    def changes_of(self, call_id: str) -> tuple[Change, ...] | None:
        checkpoint = self._log.get(call_id)
        return None if checkpoint is None else self._store.manifest(checkpoint.stage).changes

    def log(self, workspace: str) -> list[Checkpoint]:
        with contextlib.suppress(sqlite3.OperationalError):  # A full disk need not stop a listing.
            self._log.update_location(workspace)
        return self._log.newest_first(workspace)

    def evicted(self, workspace: str) -> int:
        """How many of its checkpoints were lately forgotten to keep within the cap."""
        return self._log.evictions(workspace)

    def find(self, workspace: str, start: str) -> Checkpoint:
        """The checkpoint of this workspace whose id has this prefix."""
        if exact := self._log.get(start, workspace) if start.isascii() else None:
            return exact
        found = [c for c in self.log(workspace) if start and c.id.startswith(start.lower())]
        if len(found) != 1:
            which = "more than one checkpoint" if found else "no checkpoint"
            raise self._missing(f"{which} of {workspace} has the id {start!r}", workspace)
        return found[0]

    def _missing(self, message: str, workspace: str) -> NoCheckpointError:
        if evicted := self.evicted(workspace):
            message += f"; {evicted:,} were forgotten to keep within FUMEHOOD_CHECKPOINT_MIB"
        return NoCheckpointError(message)

    def reverse(
        self, workspace: str, start: str | None, *, undone: bool, spare_git_objects: bool = False
    ) -> UndoResult:
        """Undo a checkpoint or, with `undone`, redo one; by default the last."""
        side, other_side = ("after", "before") if undone else ("before", "after")
        with self.lock(workspace):
            checkpoint = self._to_reverse(workspace, start, undone)
            last = self._sets.load(checkpoint.tip, checkpoint.id, workspace, side)
            unrestored = tuple(sorted(last.manifest.unkept))
            back = inverse(last.manifest, checkpoint.moved_ns, spare_git_objects=spare_git_objects)
            if later := self._log.reversed_after(workspace, checkpoint.id):
                back = through_reversals(back, checkpoint, later, self._store)
            last = replace(last, manifest=back)
            changes = self._sets.refit(last, math.inf, reverses=True)
            try:
                if changes.conflicts:
                    raise ConflictError(changes.conflicts)
                size = self._store.size_of(changes.digest, changes.manifest, side="before")
                record = partial(self._log.toggle_undone, checkpoint.id, changes.digest, size)
                archive = self._store.archive(checkpoint.id, other_side)
                self._run_transaction(changes, archive, record)
            except (RollbackError, OSError):
                self.drop(changes.digest)
                raise
            if checkpoint.tip != checkpoint.stage:
                self.drop(checkpoint.tip)
            checkpoint = self.find(workspace, checkpoint.id)
        return UndoResult(checkpoint, changes.manifest.changes, changes.merged, unrestored)

    def _to_reverse(self, workspace: str, start: str | None, undone: bool) -> Checkpoint:
        self._log.update_location(workspace)
        if start is not None:
            checkpoint = self.find(workspace, start)
        elif last := self._log.last_moved(workspace, undone=undone):
            checkpoint = last
        else:
            verb = "redo" if undone else "undo"
            raise self._missing(f"nothing to {verb} in {workspace}", workspace)
        if checkpoint.undone != undone:
            state = "already undone" if checkpoint.undone else "not undone"
            raise NoCheckpointError(f"checkpoint {checkpoint.id} is {state}")
        return checkpoint

    def keep_recoverable(self, changes: ChangeSet, call_id: str, about: Mapping[str, Any]) -> None:
        """The caller holds the lock. Past the cap, the workspace's oldest go."""
        manifest, root = changes.manifest, changes.manifest.workspace.root
        self.keep(changes, call_id)
        files = manifest.count_files()
        size = self._store.size_of(changes.digest, manifest, side="after")
        kept = Recoverable(call_id, about, files, time.time(), changes.digest, size)
        self._log.add_recoverable(root, kept)
        if gone := retention.beyond_cap(self._log.recoverable(root), self.cap):
            retention.forget_recoverable(self._log, self._store, gone)
            self._may_prune = True

    def recoverable(self, workspace: str) -> list[Recoverable]:
        """Newest first."""
        return self._log.recoverable(workspace)

    def forget_recoverable(self, kept: Recoverable, spared: str = "") -> None:
        """Its content stays until the call is released. A question may hold a `spared` digest."""
        self._log.forget("recoverable", [kept.id])
        if kept.stage != spared:
            self.drop(kept.stage)

    def gc(self, held: Mapping[str, str], older_than: float, *, thorough: bool) -> int:
        """Forget old checkpoints, and all change sets that are not `held`. Returns how many.

        `held` has the call of each. The caller holds the lock on `EVERYTHING`.
        """
        remove_stale_journals(self._journals)
        forgotten, has_garbage = retention.sweep(self._log, self._store, held, older_than)
        self.authors.sweep()
        self._may_prune = has_garbage or thorough
        return forgotten

    def disk_use(self) -> int:
        return self._store.disk_use()

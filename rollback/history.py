"""Freezing a stage, applying it, and taking it back.

Guarantees: one landing at a time across all processes that share the folder, and none starts
before a killed one has been finished or reversed.
"""

import fcntl
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fumehood.frozen import frozen

from .change import Change, Entry, Kind, Workspace, in_order, is_folder
from .diff import diff_lines
from .errors import ConflictError, NoCheckpointError, RollbackError
from .files import open_file
from .flush import Flush
from .git_objects import objects_in_use
from .landing import Landing
from .ledger import Checkpoint, Ledger
from .manifest import Manifest
from .rebase import Equivalent, rebase
from .store import Store, contents_of
from .tree import Tree

DEFAULT_CAP = 4 << 30
_JOURNAL_SECONDS = 90 * 86400


@frozen
class Stage:
    """Changes with their contents, safe in the store."""

    digest: str
    manifest: Manifest
    merged: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()


@frozen
class Reversal:
    checkpoint: Checkpoint
    changes: tuple[Change, ...]
    merged: tuple[str, ...]
    """Paths where the user's later edits were kept."""
    unrestored: tuple[str, ...]


class History:
    def __init__(
        self,
        folder: Path,
        database: Callable[[], sqlite3.Connection],
        git: str,
        equivalent: Equivalent,
        cap: int = DEFAULT_CAP,
    ) -> None:
        """`database` gives this thread's connection, in autocommit, with `ledger.SCHEMA`."""
        self._journals = folder / "journals"
        self._journals.mkdir(parents=True, exist_ok=True)
        self._database, self._equivalent, self._cap = database, equivalent, cap
        self._store = Store(folder / "store.git", git)
        self._holder: int | None = None

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self._database())

    @contextmanager
    def lock(self, workspace: str) -> Iterator[None]:
        """One lock serves all workspaces, since they may lie in each other."""
        if self._holder == threading.get_ident():
            self._recover(workspace)
            yield
            return
        fd = os.open(self._journals, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            self._holder = threading.get_ident()
            try:
                self._recover(workspace)
                yield
            finally:
                self._holder = None
        finally:
            os.close(fd)

    def _recover(self, workspace: str) -> None:
        for journal in list(self._journals.iterdir()):
            Landing.recover(journal, self._has_landed, workspace)

    def _has_landed(self, token: str) -> bool:
        """The database is opened only if this is asked: on a full disk, opening it may fail."""
        return self._ledger.has_landed(token)

    def recover(self, workspace: str) -> None:
        """Wait for a landing that is under way, and finish or reverse one that was killed."""
        if os.listdir(self._journals):
            with self.lock(workspace):
                pass

    def freeze(
        self, workspace: Workspace, changes: Sequence[Change], source: Callable[[str], str]
    ) -> Stage:
        """Store changes. `source` gives the file that holds a path's new content."""
        with self.lock(workspace.root), Flush() as flush:
            for change in changes:
                after = change.after
                if after and after.kind is Kind.FILE and not self._store.has(after.content):
                    with open_file(source(change.path)) as file:
                        if self._store.put(file, after.size, flush) != after.content:
                            raise RollbackError(f"{change.path} changed after the call had ended")
            return self._commit(workspace, changes, flush)

    def _commit(self, workspace: Workspace, changes: Sequence[Change], flush: Flush) -> Stage:
        """Store what the changes would replace, as far as the cap has room, and seal them."""
        unkept = {c.path for c in changes if c.before and c.before.kind is Kind.SPECIAL}
        files = [(c.before, c.path) for c in changes if c.before and c.before.kind is Kind.FILE]
        room = self._cap // 4
        for before, path in sorted(files, key=lambda pair: pair[0].size):
            room -= before.size
            if room < 0 and not self._store.has(before.content):
                unkept.add(path)
        with Tree(workspace) as tree:
            for before, path in files:
                if path not in unkept and not self._keep(tree, path, before, flush):
                    unkept.add(path)  # It has changed again, which `apply` will refuse.
        manifest = Manifest(workspace, tuple(sorted(changes, key=in_order)), frozenset(unkept))
        return Stage(self._store.commit(manifest, secrets.token_hex(8), flush), manifest)

    def _keep(self, tree: Tree, path: str, before: Entry, flush: Flush) -> bool:
        if self._store.has(before.content):
            return True
        try:
            with tree.open(path) as file:
                size = os.fstat(file.fileno()).st_size
                return self._store.put(file, size, flush) == before.content
        except FileNotFoundError:
            return False

    def load(self, digest: str) -> Stage:
        return Stage(digest, self._store.manifest(digest))

    def content(self, blob: str) -> Iterator[bytes]:
        """Of a file that a stage keeps."""
        return self._store.chunks(blob)

    def drop(self, digest: str) -> None:
        """Let go of a stage, unless a checkpoint rests on it."""
        if not self._ledger.needs(digest):
            self._store.drop(digest)

    def refit(self, stage: Stage) -> Stage:
        """The same stage if the workspace still fits it, or one made for the workspace of now."""
        with self.lock(stage.manifest.workspace.root):
            refitted = self._refit(stage.manifest.workspace, stage.manifest.changes)
            if refitted.manifest != stage.manifest:
                return refitted
            self.drop(refitted.digest)
            return stage

    def _refit(self, workspace: Workspace, changes: Sequence[Change]) -> Stage:
        with Tree(workspace) as tree:
            if tree.folder("") is None:
                raise RollbackError(f"the workspace {workspace.root} is gone")
            fit = rebase(changes, tree, self._store, self._equivalent)
        with Flush() as flush:
            stage = self._commit(workspace, list(fit.changes.values()), flush)
        return replace(stage, merged=tuple(fit.merged), conflicts=tuple(fit.conflicts))

    def apply(self, stage: Stage, call_id: str, label: str, chain: Sequence[str]) -> Checkpoint:
        """Land a stage as the checkpoint `call_id`, or raise and leave the workspace alone."""
        manifest = stage.manifest
        files = sum(not is_folder(c.after or c.before) for c in manifest.changes)
        size = sum(max(size, 4096) for size in contents_of(manifest).values()) + 4 * 4096

        def record(token: str) -> None:
            now, digest = time.time_ns(), stage.digest
            made = Checkpoint(
                call_id, label, tuple(chain), files, now / 1e9, False, digest, digest, now
            )
            self._ledger.add(os.fsencode(manifest.workspace.root), made, size, token)

        with self.lock(manifest.workspace.root):
            self._land(manifest, record)
            checkpoint = self.find(manifest.workspace.root, call_id)
            if self._ledger.total() > self._cap:
                self._forget(self._cap * 3 // 4, 0)
                self._store.prune()
        return checkpoint

    def _land(self, manifest: Manifest, record: Callable[[str], None]) -> None:
        # Opened now: once files have moved, only the ledger can say which way to finish.
        token, ledger = secrets.token_hex(6), self._ledger
        Landing(self._journals, token, manifest).run(
            self._store, partial(record, token), partial(ledger.has_landed, token)
        )

    def has(self, call_id: str) -> bool:
        return self._ledger.get(call_id) is not None

    def changes_of(self, call_id: str) -> tuple[Change, ...] | None:
        checkpoint = self._ledger.get(call_id)
        return None if checkpoint is None else self._store.manifest(checkpoint.stage).changes

    def log(self, workspace: str) -> list[Checkpoint]:
        return self._ledger.newest_first(os.fsencode(workspace))

    def find(self, workspace: str, start: str) -> Checkpoint:
        """The checkpoint of this workspace whose id begins so."""
        exact = self._ledger.get(start) if start.isascii() else None
        if exact and self._store.manifest(exact.stage).workspace.root == workspace:
            return exact
        found = [c for c in self.log(workspace) if start and c.id.startswith(start.lower())]
        if len(found) != 1:
            which = "more than one checkpoint" if found else "no checkpoint"
            raise NoCheckpointError(f"{which} of {workspace} has the id {start!r}")
        return found[0]

    def diff(self, stage: Stage, changes: Sequence[Change]) -> Iterator[tuple[str, str]]:
        """The diff of some of a stage's changes, in the order given."""
        return diff_lines(replace(stage.manifest, changes=tuple(changes)), self._store)

    def reverse(
        self, workspace: str, start: str | None, *, undone: bool, spare_git_objects: bool = False
    ) -> Reversal:
        """Undo a checkpoint or, with `undone`, redo one; by default the last."""
        with self.lock(workspace):
            if start is not None:
                checkpoint: Checkpoint | None = self.find(workspace, start)
            else:
                checkpoint = self._ledger.last_moved(os.fsencode(workspace), undone=undone)
            if checkpoint is None:
                raise NoCheckpointError(f"nothing to {'redo' if undone else 'undo'} in {workspace}")
            if checkpoint.undone != undone:
                state = "already undone" if checkpoint.undone else "not undone"
                raise NoCheckpointError(f"checkpoint {checkpoint.id} is {state}")
            last = self._store.manifest(checkpoint.tip)
            since_ns = 0 if spare_git_objects else checkpoint.moved_ns
            stage = self._refit(last.workspace, _inverse(last, since_ns))
            try:
                if stage.conflicts:
                    raise ConflictError(stage.conflicts)
                flip = partial(self._ledger.flip, checkpoint.id, stage.digest)
                self._land(stage.manifest, lambda token: flip(token, time.time_ns()))
            except (RollbackError, OSError):
                self.drop(stage.digest)
                raise
            if checkpoint.tip != checkpoint.stage:
                self.drop(checkpoint.tip)
            checkpoint = self.find(workspace, checkpoint.id)
        return Reversal(
            checkpoint, stage.manifest.changes, stage.merged, tuple(sorted(last.unkept))
        )

    def gc(self, workspace: str, held: Collection[str], older_than: float) -> tuple[int, int]:
        """Forget old checkpoints, and all other stages but `held`. Returns how many, and the bytes.

        So whoever freezes a stage keeps the lock until it is applied, or known to be held.
        """
        with self.lock(workspace):
            used = self._store.disk_use()
            forgotten = self._forget(self._cap, time.time_ns() - int(older_than * 1e9))
            for digest in self._store.stages() - set(held):
                self.drop(digest)
            self._store.prune()
            for journal in self._journals.iterdir():  # Their workspaces never turned up again.
                if journal.stat().st_mtime < time.time() - _JOURNAL_SECONDS:
                    journal.unlink()
            return forgotten, used - self._store.disk_use()

    def _forget(self, cap: int, before_ns: int) -> int:
        gone = self._ledger.trim(cap, max(before_ns, 0))
        for checkpoint in gone:
            self.drop(checkpoint.stage)
            self.drop(checkpoint.tip)
        return len(gone)


def _inverse(manifest: Manifest, landed_ns: int) -> list[Change]:
    # What is put back gets the time of now, so that build tools see that it has changed.
    changes = [
        Change(c.path, c.after, c.before and replace(c.before, mtime_ns=None))
        for c in manifest.changes
        if c.path not in manifest.unkept
    ]
    in_use = objects_in_use(changes, manifest.workspace, landed_ns)
    return [change for change in changes if change.path not in in_use]

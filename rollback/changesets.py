"""Change sets: changes that are frozen in the store, so that they can be shown, held and undone."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import BinaryIO

from fumehood.frozen import frozen
from fumehood.progress import counted

from .apply.copier import Copier, give_back
from .apply.journal import reversals
from .apply.rebase import Equivalent, rebase
from .apply.retiming import has_newer_file, retimed
from .change import (
    MAX_TEXT_FILE,
    SMALL_FILE,
    Change,
    Entry,
    Kind,
    Workspace,
    blob_id,
    folders_above,
    in_order,
    is_file,
    is_unchanged,
)
from .errors import RollbackError
from .files import CHUNK, Flush
from .store.diff import diff_lines, is_binary
from .store.manifest import Manifest, moves_of
from .store.objects import ObjectStore, Source
from .tree import WRITE, Tree

MAX_BLOB = 4 << 30
BLOB_FILES = 300
"""How many small files of one change set get blobs, beyond the text files that it edits."""


@frozen
class ChangeSet:
    """A stored manifest of changes, and where their content is."""

    digest: str
    manifest: Manifest
    source: Source
    """Where the new content is that has no blob."""
    merged: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    encoded: bytes = field(default=b"", compare=False, repr=False)
    """The manifest as it was stored, if that is at hand."""


class ChangeSets:
    """Freezes, loads, rebases and reads change sets."""

    def __init__(self, store: ObjectStore, equivalent: Equivalent, *, blobs_for_all: bool) -> None:
        self._store, self._equivalent, self._blobs_for_all = store, equivalent, blobs_for_all

    def freeze(self, manifest: Manifest, source: Source, room: float) -> ChangeSet:
        """Store changes, with at most `room` bytes of the content that they replace."""
        changes = sorted(manifest.changes, key=in_order)
        unkept, wanted = _unkeepable(changes, room), self._want_blobs(changes)
        with Flush() as flush, Tree(manifest.workspace) as host, source.opened() as stage:
            with counted("storing", sorted(wanted)) as numbers:
                for number in numbers:
                    path, before, after, _ = changes[number]
                    if before and path not in unkept:
                        before = self._with_blob(host, path, before, flush, is_new=False)
                    if after and stage:
                        after = self._with_blob(stage, path, after, flush, is_new=True)
                    changes[number] = Change(path, before, after)
            for number, (path, before, after, in_place) in enumerate(changes):
                # A file has a hash only if the change set has its blob.
                is_hashed = before and before.content and before.kind is Kind.FILE
                if before and is_hashed and not in_place and not self._store.has(before.content):
                    changes[number] = Change(path, before._replace(content=""), after)
            manifest = replace(manifest, changes=tuple(changes), unkept=frozenset(unkept))
            encoded = manifest.encode()
            digest = self._store.commit(manifest, encoded, flush)
        return ChangeSet(digest, manifest, source, encoded=encoded)

    def _want_blobs(self, changes: Sequence[Change]) -> list[int]:
        """Merging needs both sides of an edit, and git's index. Other blobs are optional."""
        numbers, room = list[int](), BLOB_FILES
        for move in sorted(moves_of(changes), key=lambda move: len(move.changes)):
            is_edit = is_file(move.top.before) and is_file(move.top.after)
            if is_edit or self._blobs_for_all or (room := room - len(move.changes)) >= 0:
                numbers += range(move.number, move.number + len(move.changes))
            else:
                inside = enumerate(move.changes, move.number)
                numbers += [number for number, c in inside if _needs_blob(c)]
        return numbers

    def _with_blob(self, tree: Tree, path: str, entry: Entry, flush: Flush, is_new: bool) -> Entry:
        if entry.kind is not Kind.FILE or self._store.has(entry.content):
            return entry
        if self._blobs_for_all and entry.size > MAX_BLOB:
            raise RollbackError(f"{path} is larger than {MAX_BLOB >> 30} GiB, holes included")
        if not self._blobs_for_all and (entry.holes or entry.size > MAX_TEXT_FILE):
            return entry
        with contextlib.suppress(FileNotFoundError), tree.open(path) as file:
            is_required = self._blobs_for_all or path.endswith(".git/index")
            is_optional = not is_required and entry.size > SMALL_FILE
            if is_optional and is_binary(os.pread(file.fileno(), 8000, 0)):
                return entry
            fd, name = tree.place(path)
            if not self._store.has(blob := blob_id(name, fd)):
                blob = self._store.put(file, os.fstat(file.fileno()).st_size, flush)
            # If the host's file has changed again, the entry stays as it is, and `apply` refuses.
            if is_new or is_unchanged(entry, os.fstat(file.fileno())):
                return entry._replace(content=blob)
        return entry

    def keep(self, changes: ChangeSet, call_id: str) -> None:
        """Copy or move the new content into the store, so that it outlasts its stage."""
        if changes.source.is_stored:
            return
        moves = [
            move
            for move in moves_of(changes.manifest.changes)
            if any(entry.kind is Kind.FILE and not entry.content for _, entry in move.new)
        ]
        if not moves:
            return
        self._store.discard(folder := self._store.archive(call_id, "after"))
        os.makedirs(folder)
        entries = (entry for move in moves for _, entry in move.new)
        movable = entries if changes.source.is_movable else None
        with (
            Flush() as flush,
            changes.source.opened() as stage,
            Tree(Workspace(folder), WRITE) as archive,
            counted("keeping the changes", moves) as each,
        ):
            copier = Copier(stage, archive, self._store, flush, movable=movable)
            try:
                for move in each:
                    archive.make_folders(move.anchor)
                    copier.put(move.new, move.top.path, durable=True)
            except BaseException:
                if stage:
                    for move in moves:
                        give_back(archive, move.top.path, move.new, stage)
                raise

    def subset(self, changes: ChangeSet, some: Sequence[Change]) -> ChangeSet:
        """A new change set of some of the changes. It has the same source."""
        whole, paths = changes.manifest, {change.path for change in some}
        holders = {"", *folders_above(paths)}
        times = {path: pair for path, pair in whole.folder_times.items() if path in holders}
        part = replace(whole, changes=tuple(some), unkept=whole.unkept & paths, folder_times=times)
        with Flush() as flush:
            return ChangeSet(self._store.commit(part, part.encode(), flush), part, changes.source)

    def load(self, digest: str, call_id: str, root: str = "", side: str = "after") -> ChangeSet:
        """`root` is where the workspace is now."""
        manifest = self._store.manifest(digest)
        if root:
            manifest = replace(manifest, workspace=replace(manifest.workspace, root=root))
        files = Workspace(self._store.archive(call_id, side))
        return ChangeSet(digest, manifest, Source(files, is_movable=True, is_stored=True))

    def refit(self, changes: ChangeSet, room: float, *, reverses: bool = False) -> ChangeSet:
        """Rebase a change set on the workspace as it is now."""
        manifest = changes.manifest
        workspace, since_ns = manifest.workspace, manifest.since_ns
        with Tree(workspace) as tree:
            if tree.folder("") is None:
                raise RollbackError(f"the workspace {workspace.root} is gone")
            expected = _allow_for_reversals(manifest.changes, tree, reversals(self._store.journals))
            fit = rebase(expected, tree, self._store, self._equivalent)
        fitted, now_ns = list(fit.changes.values()), time.time_ns()
        retime = partial(retimed, fitted, workspace, self._store, partial(self._head, changes))
        if reverses:
            fitted = retime(lambda change: not change.keeps_content)
        elif changes.source.is_stored and since_ns and has_newer_file(workspace.root, since_ns):
            # A time from before the call, or from the future, was set on purpose.
            fitted = retime(lambda c: since_ns < ((c.after and c.after.mtime_ns) or 0) < now_ns)
            manifest = replace(manifest, folder_times={})
        made = self.freeze(replace(manifest, changes=tuple(fitted)), changes.source, room)
        return replace(made, merged=tuple(fit.merged), conflicts=tuple(fit.conflicts))

    def diff(self, changes: ChangeSet, shown: Sequence[Change]) -> Iterator[tuple[str, str]]:
        """The diff of some of the changes, in the order given."""

        def read(path: str, entry: Entry, side: str) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return b"".join(self.content(changes, path, entry, side))
            return None

        return diff_lines(shown, changes.manifest.unkept, read, self._store)

    def content(
        self, changes: ChangeSet, path: str, entry: Entry, side: str = ""
    ) -> Iterator[bytes]:
        """Of a file's `side`, by default the new one. `FileNotFoundError` if it is nowhere now."""
        if entry.content:
            yield from self._store.chunks(entry.content)
            return
        with self._open(changes, path, entry, side) as file:
            yield from iter(partial(file.read, CHUNK), b"")

    def _open(self, changes: ChangeSet, path: str, entry: Entry, side: str) -> BinaryIO:
        """One side is in the stage or the archive, and the other in the workspace."""
        source, places = changes.source, [changes.manifest.workspace]
        if side and source.is_stored:
            places.insert(0, Workspace(f"{os.path.dirname(source.files.root)}/{side}"))
        elif side != "before":
            places.insert(0, source.files)
        for place in places:
            with contextlib.suppress(RollbackError), Tree(place) as tree:
                status = tree.status(path)
                if status and (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns):
                    return tree.open(path)
        raise FileNotFoundError(2, "no copy of it was kept", path)

    def _head(self, changes: ChangeSet, path: str, entry: Entry) -> bytes:
        with contextlib.suppress(FileNotFoundError, RollbackError):
            return next(self.content(changes, path, entry), b"")
        return b""


def _allow_for_reversals(
    changes: Sequence[Change], tree: Tree, spans: list[range]
) -> Sequence[Change]:
    """Expect the change times that reversing an apply has given to files."""

    def adjusted(change: Change) -> Change:
        before = change.before
        status = tree.status(change.path) if before and is_file(before) else None
        if before and status and any(status.st_ctime_ns in span for span in spans):
            return change._replace(before=before._replace(ctime_ns=status.st_ctime_ns))
        return change

    return list(map(adjusted, changes)) if spans else changes


def _needs_blob(change: Change) -> bool:
    after = change.after
    is_hashed = after is not None and after.kind is Kind.FILE and after.content != ""
    return is_hashed or change.path.endswith(".git/index")


def _unkeepable(changes: Sequence[Change], room: float) -> set[str]:
    """The paths whose old content cannot be kept: special files, and the largest past `room`."""
    replaced = [(c.path, c.before) for c in changes if c.before and not c.in_place]
    unkept = {path for path, entry in replaced if entry.kind is Kind.SPECIAL}
    if sum(entry.size for _, entry in replaced) > room:
        counted_links = set()
        for size, path, link in sorted((e.size - e.holes, p, e.hard_link) for p, e in replaced):
            room -= 0 if link in counted_links else size
            if link:
                counted_links.add(link)
            if room < 0 and size:
                unkept.add(path)
    return unkept

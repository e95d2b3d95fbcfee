"""Fitting changes to a workspace that has moved on since they were made.

Undo, redo and changes that were held overnight all need this. It only reads the workspace.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fumehood.progress import counted

from ..change import (
    MAX_TEXT_FILE,
    Change,
    Entry,
    Kind,
    folders_above,
    in_order,
    is_folder,
    is_same,
    with_xattrs_of,
)
from ..files import Flush
from ..store.objects import ObjectStore
from ..tree import Tree

Equivalent = Callable[[str, bytes, bytes, str], bool]
"""Whether two contents of a path mean the same, as two refreshes of git's index do."""


@dataclass(slots=True)
class Rebased:
    """The rebased changes, with the paths that were merged or that conflict."""

    changes: dict[str, Change] = field(default_factory=dict)
    """From the workspace as it is now. Where there is a conflict, they would overwrite it."""
    merged: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def rebase(
    changes: Sequence[Change], tree: Tree, store: ObjectStore, equivalent: Equivalent
) -> Rebased:
    """`changes` are in order."""
    result = Rebased()
    with counted("comparing with the workspace", changes) as each:
        for change in each:
            path, before, after, in_place = change
            now = tree.entry(path, before)
            if now is before:
                result.changes[path] = change
            elif in_place:
                _refit_attributes(change, now, result)
            elif is_folder(now) and is_folder(after):
                continue
            elif is_same(now, before) or (is_folder(now) and is_folder(before)):
                result.changes[path] = Change(path, now, with_xattrs_of(now, after))
            elif not is_same(now, after):
                _reconcile(change, now, tree, store, equivalent, result)
    _spare_folders_in_use(result, tree)
    _add_missing_folders(result, tree)
    return result


def _refit_attributes(change: Change, now: Entry | None, result: Rebased) -> None:
    """What the user has set since stays."""
    path, before, after, _ = change
    assert before
    assert after
    if now is None or now.kind is not before.kind:
        if not change.is_time_only:
            result.merged.append(path)
        return
    is_edited = now.kind is Kind.FILE and (now.size, now.mtime_ns) != (before.size, before.mtime_ns)
    wanted = now.changed_like(before, after)
    wanted = wanted._replace(hard_link="" if is_edited else after.hard_link)
    is_overruled = wanted.mode != after.mode or after.xattrs not in (None, wanted.xattrs)
    if (is_edited or is_overruled) and not change.is_time_only:
        result.merged.append(path)
    now = now._replace(hard_link=before.hard_link and now.hard_link)
    if wanted != now or wanted.hard_link:
        result.changes[path] = Change(path, now, wanted, in_place=True)


def _reconcile(
    change: Change,
    now: Entry | None,
    tree: Tree,
    store: ObjectStore,
    equivalent: Equivalent,
    result: Rebased,
) -> None:
    path, base, after, _ = change
    result.changes[path] = Change(path, now, with_xattrs_of(now, after))
    if base and now and _is_mergeable(now) and _is_mergeable(base) and store.has(base.content):
        with tree.open(path) as file:
            ours = file.read()
        host = tree.workspace.locate(path)
        if now.mode == base.mode and equivalent(path, store.read(base.content), ours, host):
            return
        if after and (merged := _merged(base, now, ours, after, store)):
            result.changes[path] = Change(path, now, merged, merged.content == now.content)
            result.merged.append(path)
            return
    result.conflicts.append(path)


def _merged(base: Entry, now: Entry, ours: bytes, after: Entry, store: ObjectStore) -> Entry | None:
    """With both sides' edits, or None if they overlap."""
    if after.kind is not Kind.FILE:
        return None
    both = now.changed_like(base, after)
    if base.content == now.content:
        return after._replace(mode=both.mode, xattrs=both.xattrs)
    if after.content in (base.content, now.content):
        return both._replace(mtime_ns=now.mtime_ns)
    text = store.merge(base.content, ours, after.content) if after.content else None
    if text is None:
        return None
    with Flush() as flush:
        blob = store.put_bytes(text, flush)
    return Entry(Kind.FILE, both.mode, blob, len(text), time.time_ns(), xattrs=both.xattrs)


def _is_mergeable(entry: Entry) -> bool:
    return entry.kind is Kind.FILE and entry.size <= MAX_TEXT_FILE


def _spare_folders_in_use(result: Rebased, tree: Tree) -> None:
    """A folder in which the user has put something of their own stays."""
    removed = [c for c in result.changes.values() if is_folder(c.before) and not is_folder(c.after)]
    for change in sorted(removed, key=in_order, reverse=True):
        inside, planned = tree.children(change.path), result.changes
        staying = [path for path in inside if path not in planned or planned[path].after]
        if staying and change.after is None:
            del result.changes[change.path]
        elif staying:
            result.conflicts += staying
            while staying:
                path = staying.pop()
                result.changes[path] = Change(path, tree.entry(path), None)
                staying += tree.children(path)


def _add_missing_folders(result: Rebased, tree: Tree) -> None:
    needed = folders_above(change.path for change in result.changes.values() if change.after)
    for path in sorted(needed - result.changes.keys()):
        if tree.folder(path) is None:
            now = tree.entry(path)
            result.changes[path] = Change(path, now, Entry(Kind.FOLDER, 0o755))
            if now:
                result.conflicts.append(path)

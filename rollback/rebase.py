"""Fitting changes to a workspace that has moved on since they were made.

Undo, redo and a stage that was held overnight all need this. It only reads the workspace.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .change import Change, Entry, Kind, ancestors_of, in_order, is_folder
from .flush import Flush
from .store import Store
from .tree import Tree

MAX_MERGE_BYTES = 64 << 20

Equivalent = Callable[[str, bytes, bytes], bool]
"""Whether two contents of a path mean the same, as two refreshes of git's index do."""


@dataclass(slots=True)
class Rebased:
    changes: dict[str, Change] = field(default_factory=dict)
    """From the workspace as it is now. Where there is a conflict, they would overwrite it."""
    merged: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def rebase(changes: Sequence[Change], tree: Tree, store: Store, equivalent: Equivalent) -> Rebased:
    result = Rebased()
    for change in sorted(changes, key=in_order):
        now, after = tree.entry(change.path), change.after
        if now == after or (is_folder(now) and is_folder(after) and not is_folder(change.before)):
            continue
        if now != change.before and is_folder(now) and is_folder(after):
            result.merged.append(change.path)  # The user has given it a mode of their own.
            continue
        if now != change.before and not (is_folder(now) and is_folder(change.before)):
            after = _reconcile(change, now, tree, store, equivalent, result)
        if now != after:
            result.changes[change.path] = Change(change.path, now, after)
    _spare_folders_in_use(result, tree)
    _add_missing_folders(result, tree)
    return result


def _reconcile(
    change: Change,
    now: Entry | None,
    tree: Tree,
    store: Store,
    equivalent: Equivalent,
    result: Rebased,
) -> Entry | None:
    base, after = change.before, change.after
    if base and now and _readable(now) and _readable(base) and store.has(base.content):
        with tree.open(change.path) as file:
            ours = file.read()
        if now.mode == base.mode and equivalent(change.path, store.read(base.content), ours):
            return after
        if after and _readable(after):
            mode = after.mode if now.mode == base.mode else now.mode
            if base.content in (now.content, after.content) or now.content == after.content:
                result.merged.append(change.path)
                return replace(now if base.content == after.content else after, mode=mode)
            if (text := store.merge(base.content, ours, after.content)) is not None:
                result.merged.append(change.path)
                with Flush() as flush:
                    return Entry(Kind.FILE, mode, store.put_bytes(text, flush), len(text))
    result.conflicts.append(change.path)
    return after


def _readable(entry: Entry) -> bool:
    return entry.kind is Kind.FILE and entry.size <= MAX_MERGE_BYTES


def _spare_folders_in_use(result: Rebased, tree: Tree) -> None:
    """A folder in which the user has put something of their own stays."""
    for change in sorted(result.changes.values(), key=in_order, reverse=True):
        if not is_folder(change.before) or is_folder(change.after):
            continue
        staying = [
            path
            for path in tree.children(change.path)
            if path not in result.changes or result.changes[path].after
        ]
        if staying and change.after is None:
            del result.changes[change.path]
        elif staying:
            result.conflicts += staying
            while staying:
                path = staying.pop()
                result.changes[path] = Change(path, tree.entry(path), None)
                staying += tree.children(path)


def _add_missing_folders(result: Rebased, tree: Tree) -> None:
    needed = {up for c in result.changes.values() if c.after for up in ancestors_of(c.path)}
    for path in sorted(needed - result.changes.keys()):
        if tree.folder(path) is None:
            now = tree.entry(path)
            result.changes[path] = Change(path, now, Entry(Kind.FOLDER, 0o755))
            if now:
                result.conflicts.append(path)

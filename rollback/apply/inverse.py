"""The changes that undo or redo a checkpoint."""

from collections.abc import Iterable
from dataclasses import replace

from ..change import Change, Entry, Kind, parent_of
from ..git_data import objects_in_use
from ..store.checkpoints import Checkpoint
from ..store.manifest import Manifest
from ..store.objects import ObjectStore


def inverse(last: Manifest, applied_ns: int, *, spare_git_objects: bool) -> Manifest:
    """`last` is what was last applied for the checkpoint."""
    changes = [
        Change(path, after and Entry(*after[:-1], applied_ns), before, in_place)
        for path, before, after, in_place in last.changes
        if path not in last.unkept
    ]
    in_use = objects_in_use(changes, last.workspace, 0 if spare_git_objects else applied_ns)
    kept = tuple(change for change in changes if change.path not in in_use)
    # A folder in which a name comes or goes gets the time of now, as build tools expect.
    renewed = {parent_of(change.path) for change in kept if not (change.before and change.after)}
    times = {p: (new, old) for p, (old, new) in last.folder_times.items() if p not in renewed}
    return Manifest(last.workspace, kept, since_ns=applied_ns, folder_times=times)


def through_reversals(
    changes: Manifest, checkpoint: Checkpoint, later: Iterable[Checkpoint], store: ObjectStore
) -> Manifest:
    """Expect an unhashed file as the undo or redo of another checkpoint has put it back.

    Such a file is known by its size and times alone, and putting it back gave it new ones.
    """
    befores = ((c.path, c.before) for c in changes.changes if c.before)
    expected = {path: e for path, e in befores if e.kind is Kind.FILE and not e.content}
    first = {change.path: change for change in store.manifest(checkpoint.stage).changes}
    for other in later if expected else ():
        origins = {c.path: c for c in store.manifest(other.stage).changes if c.path in expected}
        for path, found, restored, in_place in store.manifest(other.tip).changes if origins else ():
            change = origins.get(path)
            origin = change and (change.before if other.undone else change.after)
            if not origin or not restored or restored.kind is not Kind.FILE:
                continue
            ours = expected[path]
            times = [e.mtime_ns for e in (ours, *first.get(path, ())[1:3]) if isinstance(e, Entry)]
            # The other call must have found or left the very same file, and have got that back.
            is_newer = other.undone and origin.ctime_ns > ours.ctime_ns
            was_ours = origin.mtime_ns in times and not is_newer
            if in_place:
                is_intact = restored.mtime_ns in (origin.mtime_ns, *times)
            else:
                is_intact = restored.content == origin.content
            if is_intact and restored.size == ours.size and was_ours:
                link = ours.hard_link or (found.hard_link if found else "")
                expected[path] = ours._replace(
                    mtime_ns=restored.mtime_ns, ctime_ns=other.moved_ns, hard_link=link
                )
    rows = (_expecting(c, expected[c.path]) if c.path in expected else c for c in changes.changes)
    return replace(changes, changes=tuple(rows))


def _expecting(change: Change, before: Entry) -> Change:
    path, old, after, in_place = change
    if in_place and old and after and old.mtime_ns == after.mtime_ns:
        after = after._replace(mtime_ns=before.mtime_ns)
    return Change(path, before, after, in_place)

"""Forgetting checkpoints: to keep within the cap, and when they are old."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from .checkpoints import Checkpoint, CheckpointLog, Recoverable
from .locks import Locks
from .objects import ObjectStore

MAX_RECOVERABLE = 20
"""For each workspace. Together they also keep within the cap."""


def evict(
    log: CheckpointLog,
    store: ObjectStore,
    locks: Locks,
    cap: int,
    newest: str,
    spared: Collection[str],
) -> dict[str, int]:
    """Take from whichever workspace uses most. Returns how many each has lost.

    The checkpoints `newest` and `spared` stay, and so do those of a workspace within its share.
    """
    usage = log.usage()
    left = {path: log.least_recent_first(path)[::-1] for path in usage}
    own = next((path for path, rows in left.items() if rows[0].id == newest), None)
    if own:
        del left[own][0]
    left = {path: [c for c in rows if c.id not in spared] for path, rows in left.items()}
    share, evicting = cap // len(usage), defaultdict[str, list[Checkpoint]](list)
    while candidates := [path for path in usage if left[path]]:
        path, total = max(candidates, key=usage.__getitem__), sum(usage.values())
        # The workspace that is growing makes some room, so that not every call has to evict.
        goal = 0.75 if path == own else 1
        if total <= cap * goal or usage[path] <= share * goal:
            break
        evicting[path].append(left[path].pop())
        usage[path] -= evicting[path][-1].size
    lost = {}
    for path, checkpoints in evicting.items():
        with locks.hold(path, wait=False) as is_held:
            if is_held:
                forget(log, store, checkpoints)
                log.note_eviction(path, len(checkpoints))
                lost[path] = len(checkpoints)
    return lost


def forget(log: CheckpointLog, store: ObjectStore, checkpoints: Collection[Checkpoint]) -> None:
    store.note_forgotten(checkpoint.id for checkpoint in checkpoints)
    log.forget("checkpoints", [checkpoint.id for checkpoint in checkpoints])
    for checkpoint in checkpoints:
        store.drop(checkpoint.stage)
        store.drop(checkpoint.tip)
        store.discard(store.archive(checkpoint.id))


def forget_recoverable(
    log: CheckpointLog, store: ObjectStore, gone: Collection[Recoverable]
) -> None:
    log.forget("recoverable", [kept.id for kept in gone])
    for kept in gone:
        store.drop(kept.stage)
        store.discard(store.archive(kept.id))


def beyond_cap(newest_first: Iterable[Recoverable], cap: int) -> list[Recoverable]:
    gone, used = [], 0
    for place, kept in enumerate(newest_first):
        used += kept.size
        if place and (used > cap or place >= MAX_RECOVERABLE):
            gone.append(kept)
    return gone


def sweep(
    log: CheckpointLog, store: ObjectStore, in_use: Mapping[str, str], age: float
) -> tuple[int, bool]:
    """Forget what is older than `age` seconds, and whatever nothing refers to.

    `in_use` has the call of each further change set to spare. The caller holds every lock.
    Returns how many checkpoints went, and whether any blob may now be pruned.
    """
    moment, stages = max(time.time() - age, 0), store.stages()
    forget(log, store, old := log.made_before(int(moment * 1e9)))
    forget_recoverable(log, store, [r for r in log.recoverable(None) if r.time < moment])
    log.forget_evictions(int(moment * 1e9))
    for digest in stages - in_use.keys():
        if not log.needs(digest):
            store.drop(digest)
    for archive in store.archives() - set(map(store.archive, {*log.calls(), *in_use.values()})):
        store.discard(archive)
    return len(old), store.stages() != stages

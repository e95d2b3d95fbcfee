"""Forgetting old state: on request, and by itself once a day. No change that waits goes."""

import contextlib
import os
import time
from pathlib import Path

from fumehood import rollback, sandbox
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.reserve import keep_reserve, release_reserve
from fumehood.runtime.state.state import State
from fumehood.sandbox.stage.kept_files import forget_kept_files

from .approval.service import ApprovalService
from .authorship import list_older

KEEP_DAYS = 30
_DAY = 86400


def clean(state: State, keep_days: float, *, thorough: bool) -> int | None:
    """Returns how many checkpoints went. Unless `thorough`, it gives way to any apply."""
    age = keep_days * _DAY
    if thorough:
        release_reserve(state.folder)
    _remove_unused_files(state.folder, age, thorough=thorough)  # First, as this takes no space.
    with state.history.lock(rollback.EVERYTHING, wait=thorough) as is_held:
        if not is_held:
            return None
        waiting = (*ApprovalService(state).waiting(), *state.queue.overdue())
        held = {q.context["stage"]: q.call for q in waiting if q.holds_stage}
        list_older(state)
        forgotten = state.history.gc(held, age, thorough=thorough)
    state.queue.forget_closed()
    keep_reserve(state.folder)
    return forgotten


def _remove_unused_files(folder: Path, age: float, *, thorough: bool) -> None:
    sandbox.sweep(folder / "scratch", "")
    forget_kept_files(folder, age)
    oldest = {"homes/*": age, "mirrors/*": 0 if thorough else age}
    for pattern, seconds in oldest.items():
        for unused in folder.glob(pattern):
            is_old = unused.stat().st_mtime <= time.time() - seconds
            if is_old and (lock := sandbox.try_lock(unused)) is not None:
                sandbox.remove(unused)
                os.close(lock)
    for index in folder.glob("cache/index-*"):
        if thorough or index.stat().st_mtime < time.time() - age:
            index.unlink(missing_ok=True)


def clean_if_due(state: State) -> None:
    """Whatever fails now is tried again the next day."""
    stamp = state.folder / "cleaned"
    if state.is_lasting:
        keep_reserve(state.folder)
    with contextlib.suppress(FumehoodError), explained():
        if not stamp.exists():
            stamp.touch()
        elif state.is_lasting and abs(time.time() - (last := stamp.stat().st_mtime)) > _DAY:
            os.utime(stamp, (time.time(),) * 2)
            if clean(state, KEEP_DAYS, thorough=False) is None:
                os.utime(stamp, (last, last))

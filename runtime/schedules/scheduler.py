"""A worker's scheduler. DBOS fires a tick for each due time, and the tick starts a run.

Guarantees: a run's id is made from its schedule and its time, so no restart, second worker or
repeated hour starts it twice; and the ticks of one schedule are handled one at a time, in order.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from datetime import datetime
from itertools import islice
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.workflows.cleanup import cancel
from fumehood.runtime.workflows.environment import Parked
from fumehood.runtime.workflows.extra import dbos
from fumehood.runtime.workflows.store import RunStore, database_explained

from .entry import StoredSchedule
from .table import TICK, TICK_QUEUE, TICKS, WORKER_LOCK, ScheduleTable

MAX_MADE_UP = 100
MAX_OVERLAPPING = 100
GRACE_SECONDS = 300
_POLL_SECONDS = 2.0
_WAIT_SECONDS = 0.5
# DBOS fires only the times that come after it has noticed a schedule, which another process that
# has the lead does within 30 seconds. These rounds outlast that.
_ROUNDS, _ROUND_SECONDS = 3, 20


class Scheduler:
    """Applies each schedule's `missed` and `overlap` rules to its ticks."""

    def __init__(self, store: RunStore, queue: str, report: Callable[[str], object]) -> None:
        """Its runs go to `queue`. The engine is given `queues`, `config` and `prepare`."""
        self._store, self._table, self._queue = store, ScheduleTable(store), queue
        self._report = report
        self.queues = {TICKS: TICK_QUEUE}
        self.config = {"scheduler_polling_interval_sec": _POLL_SECONDS}
        self._closing, self._stack = threading.Event(), ExitStack()
        self._has_lock, self._next_round = False, 0.0
        self._rounds = Counter[tuple[str, float]]()

    def prepare(self) -> None:
        @dbos.DBOS.workflow(name=TICK)
        def tick(due: datetime, context: dict[str, Any]) -> dict[str, str] | None:
            # Outside DBOS's context, where each look at the database would be a recorded step.
            return Context().run(self._tick, StoredSchedule.of(context), due.timestamp())

    def close(self) -> None:
        """Call it before closing the engine. Waiting ticks are left for the next worker."""
        self._closing.set()
        self._stack.close()

    @database_explained()
    def poll(self) -> None:
        """Call it often. It fires missed times, and requeues a dead worker's ticks."""
        if time.monotonic() < self._next_round:
            return
        self._next_round, store = time.monotonic() + _ROUND_SECONDS, self._store
        if not self._has_lock:
            self._stack.close()
            self._has_lock = self._stack.enter_context(store.owners.own(WORKER_LOCK))
        for tick in store.client.list_workflows(name=TICK, status="PENDING", load_input=False):
            if not store.owners.is_owned(f"executor {tick.executor_id}"):
                store.client.resume_workflow(tick.workflow_id, queue_name=TICKS)
        for entry, is_paused in self._table.entries():
            if not is_paused and self._rounds[entry.id, entry.since] < _ROUNDS:
                for due in entry.timing.latest(time.time(), _most(entry), entry.since):
                    self._table.fire(entry, due)
                self._rounds[entry.id, entry.since] += 1
        dbos.DBOS.wake_queue(TICKS)

    def _tick(self, entry: StoredSchedule, due: float) -> dict[str, str] | None:
        """None for a time that was never the schedule's."""
        if not entry.timing.is_due_at(due):
            return None
        try:
            self._table.prune(entry)
            if said := self._begin(entry, due):
                told = f"run {said['run']}" if "run" in said else f"{said['state']}: {said['why']}"
                self._report(f"schedule {entry.name}, {entry.timing.local(due):%F %R}: {told}")
            return said
        except Exception:
            if self._closing.is_set():  # The database may be gone.
                raise Parked from None
            raise

    def _begin(self, entry: StoredSchedule, due: float) -> dict[str, str] | None:
        spec, store = entry.spec_for(entry.timing.stamp(due), due), self._store
        for run in store.runs(workflow_ids=[spec.id]):
            if run.origin["due"] == due:  # This tick was cut short.
                return {"run": spec.id}
            return {
                "state": "skipped",
                "why": "the clocks went back, and this time has had its run",
            }
        is_late = entry.missed == "skip" and time.time() - due > GRACE_SECONDS
        overtaken = next(islice(entry.timing.after(due), _most(entry) - 1, None))
        while True:
            now, is_paused = self._table.get(entry.name) or (entry, True)
            if is_paused or now.id != entry.id or due <= now.since:
                return None
            if is_late:
                return {"state": "missed", "why": "no worker took it up in time"}
            if time.time() >= overtaken:
                return {"state": "missed", "why": "a later time had come before it could begin"}
            others = self._table.unfinished(entry)
            if not others or entry.overlap != "wait":
                break
            if self._closing.wait(_WAIT_SECONDS):
                raise Parked
        if others and entry.overlap == "skip":
            return {"state": "skipped", "why": f"run {others[0]} had not ended"}
        if len(others) >= MAX_OVERLAPPING:
            return {"state": "skipped", "why": f"{len(others)} of its runs had not ended"}
        for other in others if entry.overlap == "replace" else ():
            self._cancel(other)
        store.submit(spec, self._queue)
        dbos.DBOS.wake_queue(self._queue)
        return {"run": spec.id}

    def _cancel(self, run_id: str) -> None:
        try:
            cancel(self._store, run_id)
        except FumehoodError as error:
            if error.outcome is not Outcome.REFUSED:  # Else it has just ended by itself.
                raise


def _most(entry: StoredSchedule) -> int:
    """How many of its latest times may still be run."""
    return MAX_MADE_UP if entry.missed == "all" else 1

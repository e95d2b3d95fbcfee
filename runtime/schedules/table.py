"""This machine's schedules, in DBOS's own table, with their ticks and runs."""

import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import open_state
from fumehood.runtime.workflows.extra import dbos
from fumehood.runtime.workflows.store import UNFINISHED, RunStore, database_explained

from .entry import StoredSchedule
from .view import Firing

TICK, TICKS = "tick", "ticks"
"""The DBOS workflow that each due time begins, and its queue."""
TICK_QUEUE: dict[str, Any] = {"partition_concurrency": 1}
WORKER_LOCK = "timetable"
"""The lock that a worker holds, so that others can tell that there is one."""
MAX_SCHEDULES = 100
KEPT_TICKS = 200


class ScheduleTable:
    """Adds, changes and reads stored schedules."""

    def __init__(self, store: RunStore) -> None:
        self.store, self._client = store, store.client

    @property
    def has_worker(self) -> bool:
        return self.store.owners.is_owned(WORKER_LOCK)

    @database_explained()
    def entries(self) -> list[tuple[StoredSchedule, bool]]:
        """Each with whether it is paused."""
        rows = sorted(self._client.list_schedules(), key=lambda row: row["schedule_name"])
        return [(StoredSchedule.of(row["context"]), row["status"] != "ACTIVE") for row in rows]

    @database_explained()
    def get(self, name: str) -> tuple[StoredSchedule, bool] | None:
        row = self._client.get_schedule(name) if name.isascii() and name.isprintable() else None
        return (StoredSchedule.of(row["context"]), row["status"] != "ACTIVE") if row else None

    def find(self, name: str) -> tuple[StoredSchedule, bool]:
        if found := self.get(name.strip().lower()):
            return found
        raise FumehoodError(f"there is no schedule {name[:80]!r}", fix="fumehood schedule list")

    def check_room(self, name: str) -> None:
        names = [entry.name for entry, _ in self.entries()]
        if name in names:
            fix = "choose another name, or remove that one"
            raise FumehoodError(f"there is a schedule {name} already", Outcome.REFUSED, fix)
        if len(names) >= MAX_SCHEDULES:
            raise FumehoodError(f"there may be {MAX_SCHEDULES} schedules", Outcome.REFUSED)

    @database_explained()
    def add(self, entry: StoredSchedule, **facts: object) -> None:
        self.check_room(entry.name)
        self._client.register_queue(TICKS, **TICK_QUEUE)
        facts |= {"chain": entry.chain, "when": str(entry.timing), "tools": entry.order.tools}
        self._log("schedule add", entry, **facts)
        self._client.create_schedule(**_row(entry))

    @database_explained()
    def pause(self, name: str) -> None:
        entry, _ = self.find(name)
        self._log("schedule pause", entry)
        self._client.pause_schedule(entry.name)

    @database_explained()
    def resume(self, name: str) -> None:
        entry, is_paused = self.find(name)
        if is_paused:
            self._log("schedule resume", entry)
            self._client.apply_schedules([_row(entry.model_copy(update={"since": time.time()}))])
            self._client.resume_schedule(entry.name)

    @database_explained()
    def remove(self, name: str) -> None:
        entry, _ = self.find(name)
        self._log("schedule remove", entry)
        self._client.delete_schedule(entry.name)
        ended = [tick.workflow_id for tick in self._ticks(entry) if tick.status not in UNFINISHED]
        self._client.delete_workflows(ended)  # The others end by themselves, with nothing.

    def _log(self, event: str, entry: StoredSchedule, **facts: object) -> None:
        with closing(open_state(self.store.home, "/")) as state:
            where = entry.order.workspace
            state.audit.append(event, schedule=entry.name, workspace=where, **facts)

    def _ticks(self, entry: StoredSchedule) -> list[dbos.WorkflowStatus]:
        """Newest first."""
        ticks = self._client.list_workflows(name=TICK, schedule_name=entry.name, load_input=False)
        return sorted(ticks, key=lambda tick: -_due(entry, tick))

    @database_explained()
    def unfinished(self, entry: StoredSchedule) -> list[str]:
        """The ids of its unfinished runs, except those stopped by hand, which resume by hand."""
        rows = self.store.rows(
            workflow_id_prefix=f"{entry.id}-", status=UNFINISHED, load_input=False
        )
        return [row.workflow_id for row in rows if "stopped" not in (row.attributes or {})]

    @database_explained()
    def history(self, entry: StoredSchedule, most: int) -> list[Firing]:
        return sorted(self._firings(entry, most), key=lambda f: -f.time.timestamp())[:most]

    def _firings(self, entry: StoredSchedule, most: int) -> Iterator[Firing]:
        local = entry.timing.local
        for run in self.store.runs(workflow_id_prefix=f"{entry.id}-", limit=most):
            why = run.why or ("run by hand" if run.origin["due"] is None else "")
            yield Firing(local(run.origin["due"] or run.created), run.state, run.id, why)
        for tick in self._ticks(entry):
            due, said = _due(entry, tick), tick.output or {}
            if "why" in said:
                yield Firing(local(due), said["state"], None, said["why"])
            elif tick.status in UNFINISHED and entry.timing.is_due_at(due):
                yield Firing(local(due), "due")
            elif tick.status not in ("SUCCESS", *UNFINISHED):
                yield Firing(local(due), "failed", None, str(tick.error or tick.status))

    @database_explained()
    def prune(self, entry: StoredSchedule) -> None:
        """Deletes the ticks that did nothing, and the oldest ones with their finished runs."""
        ended = [tick for tick in self._ticks(entry) if tick.status not in UNFINISHED]
        idle = [tick for tick in ended if tick.status == "SUCCESS" and not tick.output]
        old = [tick for tick in ended if tick.status != "SUCCESS" or tick.output][KEPT_TICKS:]
        ids = [tick.workflow_id for tick in (*idle, *old)]
        if runs := [run for tick in old if (run := (tick.output or {}).get("run"))]:
            rows = self.store.rows(workflow_ids=runs, load_input=False, load_output=False)
            ids += [row.workflow_id for row in rows if row.status not in UNFINISHED]
        if ids:
            self._client.delete_workflows(ids)

    @database_explained()
    def fire(self, entry: StoredSchedule, due: float) -> None:
        """Has DBOS enqueue the tick for that time, unless it already has."""
        start, end = (datetime.fromtimestamp(due + side, UTC) for side in (-1, 1))
        self._client.backfill_schedule(entry.name, start, end)


def _due(entry: StoredSchedule, tick: dbos.WorkflowStatus) -> float:
    written = tick.workflow_id.removeprefix(f"sched-{entry.name}-")
    return datetime.fromisoformat(written).timestamp()


def _row(entry: StoredSchedule) -> Any:
    """DBOS's own backfill is off: it has no bound, and forgets a first run that was missed."""
    line, zone = entry.timing.crontab
    return {
        "schedule_name": entry.name,
        "workflow_name": TICK,
        "schedule": line,
        "cron_timezone": zone,
        "context": entry.plain(),
        "queue_name": TICKS,
        "queue_partition_key": entry.id,
    }

"""The database of runs: DBOS's tables, in SQLite in FUMEHOOD_HOME or in PostgreSQL."""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from fumehood import approvals
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.database import WORKFLOWS_SCHEMA, Database
from fumehood.runtime.state.state import Closing, PathLike, places

from .extra import dbos, sqlalchemy
from .record import Record, StepProgress
from .run_spec import RunSpec, conversations_in
from .run_state import RunState
from .view import Run, only_match, steps_of

_FLOCK = struct.Struct("hhqqi4x")
APPLICATION, WORKFLOW = "fumehood", "run"
VERSION = "1"
"""DBOS resumes only runs of its own version, which by default changes with the source."""
UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]

_STATES = {"ENQUEUED": "queued", "DELAYED": "queued", "CANCELLED": "cancelled"}


class Owners:
    """Named locks that die with their process: byte ranges, which can be read without locking."""

    def __init__(self, file: Path) -> None:
        self._file = file

    @contextmanager
    def _byte(self, name: str) -> Iterator[tuple[int, bytes]]:
        start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        fd = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield fd, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0)
        finally:
            os.close(fd)

    @contextmanager
    def own(self, name: str) -> Iterator[bool]:
        """False if it has an owner already, also one in this process."""
        with self._byte(name) as (fd, lock):
            try:
                is_ours = bool(fcntl.fcntl(fd, fcntl.F_OFD_SETLK, lock))
            except BlockingIOError:
                is_ours = False
            yield is_ours

    def is_owned(self, name: str) -> bool:
        with self._byte(name) as (fd, lock):
            return bool(_FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, lock))[0] != fcntl.F_UNLCK)


def _refuse_pickle(_: str) -> NoReturn:
    raise ValueError("a pickled value is never read")


@contextmanager
def database_explained() -> Iterator[None]:
    try:
        with explained():
            yield
    except (sqlalchemy.exc.SQLAlchemyError, dbos.error.DBOSException) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise FumehoodError(f"the database of runs failed: {cause}", Outcome.FAILED) from error


class RunStore(Closing):
    """Reads and enqueues runs, without executing any."""

    @database_explained()
    def __init__(
        self, home: PathLike | None = None, url: str | None = None, *, migrate: bool = True
    ) -> None:
        """`url` names a PostgreSQL database, which several machines may share."""
        (self.home, self.user_policy), self.is_shared = places(home), url is not None
        self.home.mkdir(0o700, parents=True, exist_ok=True)
        self.owners = Owners(self.home / "workflows.lock")
        if url is None:
            Database(self.home / "workflows.db", WORKFLOWS_SCHEMA)()
            file = str(self.home / "workflows.db")
            url = sqlalchemy.URL.create("sqlite", database=file).render_as_string()
        else:
            # Whatever the serializer, DBOS unpickles a row that says that it is pickled. That
            # would let whoever can write to the database run code outside every sandbox.
            serializer = dbos._serialization.DBOSDefaultSerializer  # noqa: SLF001
            vars(serializer)["deserialize"] = _refuse_pickle
        self.url, self._questions = url, Database(self.home / "approvals.db", approvals.SCHEMA)
        if migrate:
            dbos.DBOS.migrate(url)
        self.client = dbos.DBOSClient(
            system_database_url=url,
            serializer=dbos.DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
        )

    def close(self) -> None:
        self.client.destroy()
        self._questions.close()

    @database_explained()
    def submit(self, spec: RunSpec, queue: str) -> None:
        """Does nothing if a run with this id exists."""
        options: dbos.EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "queue_name": queue,
            "workflow_id": spec.id,
            "app_version": VERSION,
            "priority": 1000 - spec.priority,
            "serialization_type": dbos.WorkflowSerializationFormat.PORTABLE,
        }
        self.client.enqueue(options, spec.plain())

    @database_explained()
    def rows(self, **filters: Any) -> list[dbos.WorkflowStatus]:
        return self.client.list_workflows(name=WORKFLOW, sort_desc=True, **filters)

    def row(self, start: str) -> dbos.WorkflowStatus:
        """The row of the run with this id or id prefix."""
        found = []
        if start and start.isascii() and start.isprintable():
            found = self.rows(workflow_ids=[start])
            found = found or self.rows(workflow_id_prefix=start.lower(), limit=2)
        return only_match(found, "run", start, "fumehood workflow list")

    @database_explained()
    def records(self, run_id: str) -> dict[str, Record]:
        """The records of its finished units, by key, in the order in which they finished."""
        steps = self.client.list_workflow_steps(run_id)
        steps.sort(key=lambda step: step["completed_at_epoch_ms"] or 0)
        return {s["function_name"]: Record.load(s["output"]) for s in steps if s["output"]}

    def runs(self, **filters: Any) -> list[Run]:
        """Newest first, and without their steps. The filters are those of `list_workflows`."""
        return [self._run(row) for row in self.rows(**filters)]

    def run_state(self, row: dbos.WorkflowStatus) -> RunState:
        return RunState(spec_in(row), self.records(row.workflow_id))

    def run(self, start: str) -> Run:
        row = self.row(start)
        run, run_state = self._run(row), self.run_state(row)
        steps = tuple(steps_of(run_state, run.state, row.attributes or {}))
        name = run_state.graph.workflow.name if run_state.graph else run.name
        return replace(run, name=name, steps=steps, source=run_state.source)

    def _run(self, row: dbos.WorkflowStatus) -> Run:
        spec, activity = spec_in(row), row.attributes or {}
        facts: dict[str, Any] = {"state": _STATES.get(row.status, "failed")}
        if row.status == "SUCCESS":
            facts = row.output or {}
        elif row.status == "PENDING":
            is_alive = self.is_shared or self.owners.is_owned(row.workflow_id)
            state = "running" if is_alive and "stopped" not in activity else "stopped"
            asked = dict.fromkeys(activity.get("waiting", {}).values())
            queue = approvals.Queue(self._questions)
            questions = tuple(q for q in asked if self.is_shared or queue.is_waiting(q))
            is_answered = activity.get("idle") and len(questions) < len(asked)
            why = "" if is_alive or activity.get("idle") else "its process has ended"
            why = "it has an answer to go on with" if is_answered else why
            facts = {
                "state": "waiting" if activity.get("idle") else state,
                "why": activity.get("stopped", why),
                "code": activity.get("code"),
                "questions": questions,
            }
        elif facts["state"] == "failed":
            facts |= {"why": str(row.error or "it has ended its workers too often"), "code": 125}
        created, name = (row.created_at or 0) / 1000, activity.get("name", spec.name)
        facts = {"workspace": spec.workspace, "created": created, "origin": spec.origin, **facts}
        return Run(row.workflow_id, name, **facts)

    @database_explained()
    def forget(self, before: float) -> int:
        rows = self.rows(load_input=False, load_output=False)
        ended = (row for row in rows if row.status not in UNFINISHED)
        old = [row.workflow_id for row in ended if (row.updated_at or 0) <= before * 1000]
        for start in range(0, len(old), 500):
            self.client.delete_workflows(old[start : start + 500])
        self.drop_conversations()
        return len(old)

    def drop_conversations(self) -> None:
        """Deletes the conversations of the runs that ended without their last step."""
        for folder in () if self.is_shared else conversations_in(self.home).glob("*"):
            is_open = self.rows(workflow_ids=[folder.name], status=UNFINISHED, load_input=False)
            if not is_open and not self.owners.is_owned(folder.name):
                drop(folder)

    def progress(self, run_state: RunState) -> list[StepProgress]:
        """The progress of its unfinished units."""
        found = (self.client.get_event(run_state.spec.id, key, 0) for key in run_state.pending)
        return [StepProgress(**plain) for plain in found if plain]


def spec_in(row: dbos.WorkflowStatus) -> RunSpec:
    return RunSpec.of(row.input and row.input["args"][0]).model_copy(update={"id": row.workflow_id})

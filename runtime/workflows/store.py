"""DBOS's database, as one sees it who runs nothing: SQLite in FUMEHOOD_HOME, or PostgreSQL."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from fumehood import approvals
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.database import Database
from fumehood.runtime.state.state import Closing, PathLike, State, places

from .course import Course
from .extra import dbos, sqlalchemy
from .order import Order
from .owners import Owners
from .post import withdraw
from .record import Progress, Record
from .site import talks_in
from .view import Run, steps_of

APPLICATION, WORKFLOW = "fumehood", "run"
VERSION = "1"
"""DBOS takes up only runs of its own version, which by default changes with the source."""
UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]
_SCHEMA = ("",)  # DBOS keeps its own tables. This version is that of the values in them.
_STATES = {"ENQUEUED": "queued", "DELAYED": "queued", "CANCELLED": "cancelled"}
_CANCEL_SECONDS = 15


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


class Store(Closing):
    @database_explained()
    def __init__(
        self, home: PathLike | None = None, url: str | None = None, *, migrate: bool = True
    ) -> None:
        """`url` names a PostgreSQL database, which several machines may share."""
        (self.home, self.user_policy), self.is_shared = places(home), url is not None
        self.home.mkdir(0o700, parents=True, exist_ok=True)
        self.owners = Owners(self.home / "workflows.lock")
        if url is None:
            Database(self.home / "workflows.db", _SCHEMA)()
            file = str(self.home / "workflows.db")
            url = sqlalchemy.URL.create("sqlite", database=file).render_as_string()
        else:
            # Whatever the serializer, DBOS unpickles a row that says that it is pickled. That
            # would let whoever can write to the database run code outside every sandbox.
            vars(dbos._serialization.DBOSDefaultSerializer)["deserialize"] = _refuse_pickle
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
    def submit(self, order: Order, queue: str) -> None:
        """An order whose id is known already changes nothing."""
        options: dbos.EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "queue_name": queue,
            "workflow_id": order.id,
            "app_version": VERSION,
            "priority": 1000 - order.priority,
            "serialization_type": dbos.WorkflowSerializationFormat.PORTABLE,
        }
        self.client.enqueue(options, order.plain())

    @database_explained()
    def rows(self, **filters: Any) -> list[dbos.WorkflowStatus]:
        return self.client.list_workflows(name=WORKFLOW, sort_desc=True, **filters)

    def row(self, start: str) -> dbos.WorkflowStatus:
        """Of the run whose id begins so."""
        found = []
        if start and start.isascii() and start.isprintable():
            found = self.rows(workflow_ids=[start])
            found = found or self.rows(workflow_id_prefix=start.lower(), limit=2)
        if len(found) != 1:
            which = "more than one run" if found else "no run"
            raise FumehoodError(f"{which} has the id {start!r}", fix="fumehood workflow list")
        return found[0]

    @database_explained()
    def records(self, run_id: str) -> dict[str, Record]:
        """Those of its finished units, by key, in the order in which they finished."""
        steps = self.client.list_workflow_steps(run_id)
        steps.sort(key=lambda step: step["completed_at_epoch_ms"] or 0)
        return {s["function_name"]: Record(**s["output"]) for s in steps if s["output"]}

    def runs(self, **filters: Any) -> list[Run]:
        """Newest first, and without their steps. The filters are those of `list_workflows`."""
        return [self._run(row) for row in self.rows(**filters)]

    def course(self, row: dbos.WorkflowStatus) -> Course:
        return Course(order_in(row), self.records(row.workflow_id))

    def run(self, start: str) -> Run:
        row = self.row(start)
        run, course = self._run(row), self.course(row)
        steps = tuple(steps_of(course, run.state, row.attributes or {}))
        name = course.board.workflow.name if course.board else run.name
        return replace(run, name=name, steps=steps, source=course.source)

    def _run(self, row: dbos.WorkflowStatus) -> Run:
        order, activity = order_in(row), row.attributes or {}
        facts: dict[str, Any] = {"state": _STATES.get(row.status, "failed")}
        if row.status == "SUCCESS":
            facts = row.output or {}
        elif row.status == "PENDING":
            is_alive = self.is_shared or self.owners.is_owned(row.workflow_id)
            state = "running" if is_alive and "stopped" not in activity else "stopped"
            asked = dict.fromkeys(activity.get("waiting", {}).values())
            is_open = bool if self.is_shared else approvals.Queue(self._questions).is_waiting
            questions = tuple(filter(is_open, asked))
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
        created, name = (row.created_at or 0) / 1000, activity.get("name", order.name)
        common: dict[str, Any] = {
            "workspace": order.workspace,
            "created": created,
            "origin": order.origin,
        }
        return Run(row.workflow_id, name, **common | facts)

    @database_explained()
    def cancel(self, start: str) -> Run:
        """Its owner ends its running steps. What has landed stays."""
        row = self.row(start)
        if row.status not in (*UNFINISHED, "CANCELLED"):
            message = f"run {row.workflow_id} has ended already: it is {self._run(row).state}"
            raise FumehoodError(message, Outcome.REFUSED)
        end, is_owned = time.monotonic() + _CANCEL_SECONDS, True
        while is_owned and time.monotonic() < end:
            # Again and again, since an owner may be just about to put it on a queue.
            self.client.cancel_workflow(row.workflow_id)
            if is_owned := self.owners.is_owned(row.workflow_id):
                time.sleep(0.05)
        self.client.cancel_workflow(row.workflow_id)
        state = State(self.home, "/")
        try:
            state.audit.append("run", run=row.workflow_id, state="cancelled")
            self.close_questions(state, order_in(row), "the run was cancelled")
        finally:
            state.close()
        self.drop_talks()
        return self.run(row.workflow_id)

    @database_explained()
    def forget(self, before: float) -> int:
        rows = self.rows(load_input=False, load_output=False)
        ended = (row for row in rows if row.status not in UNFINISHED)
        old = [row.workflow_id for row in ended if (row.updated_at or 0) <= before * 1000]
        for start in range(0, len(old), 500):
            self.client.delete_workflows(old[start : start + 500])
        self.drop_talks()
        return len(old)

    def drop_talks(self) -> None:
        """The conversations of the runs that have ended without their last step."""
        for folder in () if self.is_shared else talks_in(self.home).glob("*"):
            is_open = self.rows(workflow_ids=[folder.name], status=UNFINISHED, load_input=False)
            if not is_open and not self.owners.is_owned(folder.name):
                drop(folder)

    def progress(self, course: Course) -> list[Progress]:
        """Of its unfinished units."""
        found = (self.client.get_event(course.order.id, key, 0) for key in course.pending)
        return [Progress(**plain) for plain in found if plain]

    def close_questions(self, state: State, order: Order, why: str) -> None:
        """Those of its unfinished units that are in this machine's queue."""
        desk, course = ApprovalService(state), Course(order, self.records(order.id))
        ids = {one for p in self.progress(course) for one in (*p.asked, *p.calls)}
        for question in desk.waiting():
            content = question.context.get("proposal", {}).get("content")
            if question.id in ids or question.call in ids or content == {"run": order.id}:
                withdraw(desk, question.id, why)


def order_in(row: dbos.WorkflowStatus) -> Order:
    return Order.of(row.input and row.input["args"][0]).model_copy(update={"id": row.workflow_id})

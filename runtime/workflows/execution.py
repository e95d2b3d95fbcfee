"""One execution of a run: from where DBOS's records end, until the run ends or is parked.

Each unit is a DBOS step on a thread of its own. DBOS knows a step by its number, so the numbers are
reserved in order here, and each unit takes the one that its course gives it.
"""

import heapq
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import replace
from typing import Any

from dbos import DBOS, StepReservation

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome

from .board import Unit
from .course import DRAFT, FINISH, UNDO, Course
from .definition import MAX_PARALLEL
from .expressions import ExpressionError
from .post import Post, Works, withdraw
from .record import Progress, Record, merged
from .site import Parked
from .store import Store
from .tries import Tries
from .undoing import undo

MAX_RESTING = 64
"""Each keeps its thread and its connections, so beyond that many no more are begun."""
_TICK_SECONDS = 0.25


class Execution:
    """It runs outside of DBOS's context, where every look at the database would be a step."""

    def __init__(self, works: Works, store: Store, course: Course, context: Context) -> None:
        """`context` is that of the DBOS workflow."""
        self._works, self._pace, self._store, self._context = works, works.pace, store, context
        self._course, self._id = course, course.order.id
        self._progress = DBOS.get_all_events(self._id)
        self._reserved: list[StepReservation] = []
        self._ready: list[tuple[int, int, Unit]] = []
        self._finished: list[tuple[Unit, Record]] = []
        self._looked = time.monotonic()
        self._live, self._idle_since = 0, float("inf")
        row = store.row(self._id)
        self._created, self.activity = (row.created_at or 0) / 1000, row.attributes or {}

    def run(self) -> dict[str, Any]:
        """The run's ending. Raises `Parked` if there is none yet, and the pace then says why."""
        self._publish()
        with ThreadPoolExecutor(MAX_PARALLEL + MAX_RESTING, "step") as pool:
            try:
                self._conduct(pool)
            except BaseException as error:
                self._pace.halt(error)
            while self._live:
                self._pace.stop_calls()
                with self._pace.changed:
                    self._pace.changed.wait_for(lambda: not self._live, 1)
        self._pace.check()
        return self._end()

    def _conduct(self, pool: ThreadPoolExecutor) -> None:
        pace, course, tick = self._pace, self._course, time.monotonic() + _TICK_SECONDS
        while course.pending:
            with pace.changed:
                pace.check()
                self._start_ready(pool)
                if self._is_idle():
                    self._idle_since = min(self._idle_since, time.monotonic())
                else:
                    self._idle_since = float("inf")
                has_waited = time.monotonic() - self._idle_since >= self._works.site.patience
                if not (self._finished or has_waited):
                    pace.changed.wait(max(tick - time.monotonic(), 0))
                finished, self._finished = self._finished, []
            for unit, record in finished:
                course.record(unit, record)
            if has_waited or time.monotonic() >= tick:
                self._look_out()
                tick = time.monotonic() + _TICK_SECONDS
            if has_waited and self._is_still_idle():
                raise Parked

    def _is_idle(self) -> bool:
        """Whether nothing but an answer from elsewhere can move the run on."""
        pace = self._pace
        asking = sum(map(bool, pace.resting.values()))
        can_begin = self._ready and asking < pace.room + MAX_RESTING
        moves = self._finished or can_begin or pace.shown or pace.seconds_left <= 0
        return 0 < self._live == asking and not moves

    def _is_still_idle(self) -> bool:
        with self._pace.changed:
            is_idle, questions = self._is_idle(), list(self._pace.resting.values())
        if is_idle and all(map(self._works.gate.state.queue.is_waiting, questions)):
            return True
        self._pace.halted.wait(0.02)  # Its step has yet to notice the answer.
        return False

    def _start_ready(self, pool: ThreadPoolExecutor) -> None:
        pace, course = self._pace, self._course
        if board := course.board:
            pace.room = board.workflow.parallel
            pace.deadline = self._created + (board.workflow.timeout or float("inf"))
        for unit in course.take():
            heapq.heappush(self._ready, (-unit.step.priority if unit.step else 0, unit.slot, unit))
        while self._ready and len(pace.busy) < pace.room and self._live < pace.room + MAX_RESTING:
            unit = heapq.heappop(self._ready)[-1]
            pace.busy.add(unit.name)
            self._live += 1
            pool.submit(self._on_thread, unit, self._as_step(unit, self._perform))

    def _as_step(self, unit: Unit, work: Callable[[Unit], Record]) -> Callable[[], Record]:
        number, key = self._course.number(unit), self._course.key(unit.name)
        while len(self._reserved) <= number:
            self._reserved.append(self._context.run(DBOS.reserve_step))
        reservation, context = self._reserved[number], self._context.copy()

        def unrecorded_if_it_raises() -> dict[str, Any]:
            try:
                return work(unit).plain()
            except Exception as error:
                self._pace.halt(error)
                raise Parked from None

        return lambda: Record(
            **context.run(lambda: reservation.run({"name": key}, unrecorded_if_it_raises))
        )

    def _on_thread(self, unit: Unit, step: Callable[[], Record]) -> None:
        pace, finished = self._pace, []
        try:
            finished.append((unit, record := step()))
            if on_event := self._works.site.on_event:
                on_event(unit.name, record.state, record.why)
        except BaseException as error:
            pace.halt(error)
        with pace.changed:
            self._finished += finished
            self._live -= 1
            pace.busy.discard(unit.name)
            pace.changed.notify_all()

    def _perform(self, unit: Unit) -> Record:
        key, context = self._course.key(unit.name), copy_context()

        def store(progress: dict[str, Any]) -> None:
            # The proxy calls from its event loop, on which DBOS refuses to work.
            with ThreadPoolExecutor(1) as aside:
                aside.submit(context.copy().run, DBOS.set_event, key, progress).result()

        post = Post(self._works, unit, key, Progress(**self._progress.get(key, {})), store)
        post.tell("started")
        try:
            with explained():
                record = Tries(post, unit.step).run() if unit.step else self._plan(post)
        except ExpressionError as error:
            record = Record.failed(str(error), Outcome.INVALID)
        except FumehoodError as error:
            self._pace.check()
            record = Record.failed(str(error), error.outcome)
        progress, state = post.progress, post.state
        if record.state == "failed":  # Nothing of it may land later, such as a subagent's changes.
            for question in filter(None, map(post.question, progress.asked)):
                if question.holds_stage and question.state == "waiting":
                    withdraw(self._works.gate.asker.service, question.id, "its step has failed")
        checkpoints = [call for call in progress.calls if state.history.has(call)]
        return replace(
            record,
            why=state.redactor.text(record.why),
            tries=progress.tries,
            checkpoints=checkpoints,
            hosts=list(dict.fromkeys([*progress.reached, *record.hosts])),
            influence=merged(unit.influence, progress.influence, record.influence),
            handed=self._works.place.hand_on(checkpoints),
        )

    def _plan(self, post: Post) -> Record:
        from .planner import draft, review

        return (draft if post.unit.name == DRAFT else review)(post, self._course)

    def _look_out(self) -> None:
        if time.monotonic() - self._looked < self._works.site.trust_seconds:
            self._publish()
            return
        self._looked = time.monotonic()
        rows = self._store.rows(workflow_ids=[self._id], load_input=False, load_output=False)
        if not rows or rows[0].status != "PENDING" or rows[0].executor_id != DBOS.executor_id:
            raise Parked("it was cancelled, or has another owner")
        self._publish()

    def _publish(self) -> None:
        """For `status`. No step depends on it, so it need not be up to date."""
        pace, board = self._pace, self._course.board
        with pace.changed:
            activity = {
                "running": sorted({*pace.busy, *pace.resting}),
                "waiting": {name: q for name, q in pace.resting.items() if q},
                "idle": self._is_idle(),
                "name": board.workflow.name if board else self._course.order.name,
                "deadline": pace.deadline if pace.deadline < float("inf") else None,
            }
        if activity != self.activity:
            self._store.client.update_workflow_attributes(self._id, activity)
            self.activity = activity

    def _end(self) -> dict[str, Any]:
        ending, board = self._course.ending(), self._course.board

        def undone(_: Unit) -> Record:
            return undo(self._works.place, self._course, ())

        if ending["state"] == "failed" and board and "undo" in board.workflow.on_failure:
            ending["why"] += f"; {self._as_step(Unit(UNDO, 0), undone)().why}"

        def finish(_: Unit) -> Record:
            self._works.gate.state.audit.append("run", run=self._id, state=ending["state"])
            return Record("done", output=self._works.place.finish(ending["state"]))

        return ending | {"result": self._as_step(Unit(FINISH, 0), finish)().output}

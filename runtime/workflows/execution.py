"""One execution of a run: from its last stored record until it ends or is parked.

Each unit is a DBOS step on its own thread. DBOS identifies a step by its number, so the numbers are
reserved in order here, and each unit takes the one that `RunState.number` gives it.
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

from .cleanup import undo
from .definition.expressions import ExpressionError
from .definition.schema import MAX_PARALLEL
from .environment import Parked
from .record import Record, StepProgress, merged
from .run_state import DRAFT, FINISH, UNDO, RunState, Unit
from .steps.context import RunContext, StepContext
from .steps.runner import StepRunner
from .store import RunStore

MAX_PAUSED = 64
"""A paused step keeps its thread and connections, so beyond this many no more are started."""
_TICK_SECONDS = 0.25


class Execution:
    """Schedules a run's units, outside DBOS's context, where each query would be a step."""

    def __init__(
        self, shared: RunContext, store: RunStore, run_state: RunState, context: Context
    ) -> None:
        """`context` is that of the DBOS workflow."""
        self._shared, self._control = shared, shared.control
        self._store, self._context = store, context
        self._run_state, self._id = run_state, run_state.spec.id
        self._progress = DBOS.get_all_events(self._id)
        self._reserved: list[StepReservation] = []
        self._ready: list[tuple[int, int, Unit]] = []
        self._finished: list[tuple[Unit, Record]] = []
        self._looked = time.monotonic()
        self._live, self._idle_since = 0, float("inf")
        row = store.row(self._id)
        self._created, self.activity = (row.created_at or 0) / 1000, row.attributes or {}

    def run(self) -> dict[str, Any]:
        """Returns the run's ending, or raises `Parked` with the reason in `control.cause`."""
        self._publish()
        with ThreadPoolExecutor(MAX_PARALLEL + MAX_PAUSED, "step") as pool:
            try:
                self._schedule(pool)
            except BaseException as error:
                self._control.halt(error)
            while self._live:
                self._control.stop_calls()
                with self._control.changed:
                    self._control.changed.wait_for(lambda: not self._live, 1)
        self._control.check()
        return self._end()

    def _schedule(self, pool: ThreadPoolExecutor) -> None:
        control, run_state, tick = self._control, self._run_state, time.monotonic() + _TICK_SECONDS
        while run_state.pending:
            with control.changed:
                control.check()
                self._start_ready(pool)
                if self._is_idle():
                    self._idle_since = min(self._idle_since, time.monotonic())
                else:
                    self._idle_since = float("inf")
                has_waited = time.monotonic() - self._idle_since >= self._shared.env.wait_seconds
                if not (self._finished or has_waited):
                    control.changed.wait(max(tick - time.monotonic(), 0))
                finished, self._finished = self._finished, []
            for unit, record in finished:
                run_state.record(unit, record)
            if has_waited or time.monotonic() >= tick:
                self._check_owner()
                tick = time.monotonic() + _TICK_SECONDS
            if has_waited and self._is_still_idle():
                raise Parked

    def _is_idle(self) -> bool:
        """Whether nothing but an answer from elsewhere can move the run on."""
        control = self._control
        asking = sum(map(bool, control.paused.values()))
        can_begin = self._ready and asking < control.slots + MAX_PAUSED
        moves = self._finished or can_begin or control.shown or control.seconds_left <= 0
        return 0 < self._live == asking and not moves

    def _is_still_idle(self) -> bool:
        with self._control.changed:
            is_idle, questions = self._is_idle(), list(self._control.paused.values())
        if is_idle and all(map(self._shared.gate.state.queue.is_waiting, questions)):
            return True
        self._control.halted.wait(0.02)  # Its step has yet to notice the answer.
        return False

    def _start_ready(self, pool: ThreadPoolExecutor) -> None:
        control, run_state = self._control, self._run_state
        if graph := run_state.graph:
            control.slots = graph.workflow.parallel
            control.deadline = self._created + (graph.workflow.timeout or float("inf"))
        for unit in run_state.take():
            heapq.heappush(self._ready, (-unit.step.priority if unit.step else 0, unit.slot, unit))
        while (
            self._ready
            and len(control.busy) < control.slots
            and self._live < control.slots + MAX_PAUSED
        ):
            unit = heapq.heappop(self._ready)[-1]
            control.busy.add(unit.name)
            self._live += 1
            pool.submit(self._on_thread, unit, self._as_step(unit, self._perform))

    def _as_step(self, unit: Unit, work: Callable[[Unit], Record]) -> Callable[[], Record]:
        number, key = self._run_state.number(unit), self._run_state.key(unit.name)
        while len(self._reserved) <= number:
            self._reserved.append(self._context.run(DBOS.reserve_step))
        reservation, context = self._reserved[number], self._context.copy()

        def unrecorded_if_it_raises() -> dict[str, Any]:
            try:
                return work(unit).plain()
            except Exception as error:
                self._control.halt(error)
                raise Parked from None

        return lambda: Record.load(
            context.run(lambda: reservation.run({"name": key}, unrecorded_if_it_raises))
        )

    def _on_thread(self, unit: Unit, step: Callable[[], Record]) -> None:
        control, finished = self._control, []
        try:
            finished.append((unit, record := step()))
            if on_event := self._shared.env.on_event:
                on_event(unit.name, record.state, record.why)
        except BaseException as error:
            control.halt(error)
        with control.changed:
            self._finished += finished
            self._live -= 1
            control.busy.discard(unit.name)
            control.changed.notify_all()

    def _perform(self, unit: Unit) -> Record:
        key, context = self._run_state.key(unit.name), copy_context()

        def store(progress: dict[str, Any]) -> None:
            # The proxy calls from its event loop, on which DBOS refuses to work.
            with ThreadPoolExecutor(1) as aside:
                aside.submit(context.copy().run, DBOS.set_event, key, progress).result()

        saved = StepProgress(**self._progress.get(key, {}))
        ctx = StepContext(self._shared, unit, key, saved, store)
        source = self._run_state.source
        ctx.emit("started")
        try:
            with explained():
                record = StepRunner(ctx, unit.step, source).run() if unit.step else self._plan(ctx)
        except ExpressionError as error:
            record = Record.failed(str(error), Outcome.INVALID)
        except FumehoodError as error:
            self._control.check()
            record = Record.failed(str(error), error.outcome)
        progress, state = ctx.progress, ctx.state
        if record.state == "failed":  # No held changes, such as a subagent's, may apply later.
            for question in filter(None, map(ctx.question, progress.asked)):
                if question.holds_stage and question.state == "waiting":
                    self._shared.gate.asker.service.withdraw(question.id, "its step has failed")
        checkpoints = [call for call in progress.calls if state.history.has(call)]
        self._shared.workspace.sync()
        return replace(
            record,
            why=state.redactor.text(record.why),
            tries=progress.tries,
            checkpoints=checkpoints,
            hosts=list(dict.fromkeys([*progress.reached, *record.hosts])),
            influence=merged(unit.influence, progress.influence, record.influence),
        )

    def _plan(self, ctx: StepContext) -> Record:
        from .steps.planner import draft, review

        return (draft if ctx.unit.name == DRAFT else review)(ctx, self._run_state)

    def _check_owner(self) -> None:
        if time.monotonic() - self._looked >= self._shared.env.recheck_seconds:
            self._looked = time.monotonic()
            rows = self._store.rows(workflow_ids=[self._id], load_input=False, load_output=False)
            if not rows or rows[0].status != "PENDING" or rows[0].executor_id != DBOS.executor_id:
                raise Parked("it was cancelled, or has another owner")
        self._publish()

    def _publish(self) -> None:
        """Stores the activity that `status` shows. No step depends on it, so it may lag."""
        control, graph = self._control, self._run_state.graph
        with control.changed:
            activity = {
                "running": sorted({*control.busy, *control.paused}),
                "waiting": {name: q for name, q in control.paused.items() if q},
                "idle": self._is_idle(),
                "name": graph.workflow.name if graph else self._run_state.spec.name,
                "deadline": control.deadline if control.deadline < float("inf") else None,
            }
        if activity != self.activity:
            self._store.client.update_workflow_attributes(self._id, activity)
            self.activity = activity

    def _end(self) -> dict[str, Any]:
        ending, graph = self._run_state.ending(), self._run_state.graph

        def undone(_: Unit) -> Record:
            return undo(self._shared.workspace, self._run_state, ())

        if ending["state"] == "failed" and graph and "undo" in graph.workflow.on_failure:
            ending["why"] += f"; {self._as_step(Unit(UNDO, 0), undone)().why}"

        def finish(_: Unit) -> Record:
            self._shared.gate.state.audit.append("run", run=self._id, state=ending["state"])
            return Record("done", output=self._shared.workspace.finish(ending["state"]))

        return ending | {"result": self._as_step(Unit(FINISH, 0), finish)().output}

"""DBOS, launched: the one place where it is configured, for SQLite and PostgreSQL alike.

Guarantees: a launch takes up no run by itself, unless it is given an executor's id that had some;
and on one machine a run has one owner at a time.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fumehood.approvals import new_id
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.result import EXIT_CODES, Outcome
from fumehood.runtime.state.policies import Policies, given_from_text
from fumehood.runtime.state.state import Closing, State, places

from .course import Course
from .extra import dbos
from .order import Order
from .pace import Pace
from .post import Works
from .site import Parked, Place, Site
from .store import APPLICATION, UNFINISHED, VERSION, WORKFLOW, Store, database_explained, order_in
from .undoing import given_up
from .view import Run

_OWN = "own-"


@dataclass
class _Turn:
    """One execution, as the engine sees it."""

    is_driven: bool
    pace: Pace = field(default_factory=Pace)
    has_begun: bool = False
    over: threading.Event = field(default_factory=threading.Event)


class Engine(Closing):
    """DBOS is one to a process, and so is this."""

    @database_explained()
    def __init__(
        self,
        store: Store,
        site: Site,
        *,
        executor: str | None = None,
        queues: Mapping[str, Mapping[str, Any]] | None = None,
        prepare: Callable[[], object] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """It serves the `queues`, each with its DBOS options; with none, only what it `drive`s.

        `prepare` is called before the launch, to register further DBOS workflows.
        """
        if dbos._dbos._dbos_global_instance is not None:
            message = "DBOS is in use in this process; close the other `Workflows` first"
            raise FumehoodError(message, Outcome.FAILED)
        if places(site.home) != (store.home, store.user_policy):  # Or another policy would bind.
            raise ValueError("give the site the `home` that the store was given")
        self.store, self.site = store, site
        self.executor = executor or new_id()
        self._queue, self._turns = _OWN + self.executor, dict[str, _Turn]()
        self._is_closing = False
        with ExitStack() as stack:
            stack.enter_context(store.owners.own(f"executor {self.executor}"))
            if not queues:
                self._make_own_queue(stack)
            for name, options in (queues or {}).items():
                store.client.register_queue(name, **options)
            stack.callback(dbos.DBOS.destroy, destroy_registry=True)
            settings: Any = {
                "name": APPLICATION,
                "system_database_url": store.url,
                "application_version": VERSION,
                "executor_id": self.executor,
                "serializer": dbos.DBOSPortableJSONSerializer(),
                "log_level": "ERROR",
                "run_migrations": False,
                # With SQLite, closing waits out one such pause.
                "notification_listener_polling_interval_sec": 1 if store.is_shared else 0.05,
                **(config or {}),
            }
            dbos.DBOS(config=settings)

            @dbos.DBOS.workflow(name=WORKFLOW)
            def run(order: dict[str, Any]) -> dict[str, Any]:
                own = Order.of(order | {"id": dbos.DBOS.workflow_id})
                return Context().run(self._execute, own, copy_context())

            if prepare:
                prepare()
            dbos.DBOS.listen_queues(list(queues or [self._queue]))
            dbos.DBOS.launch()
            self._stack = stack.pop_all()

    def _make_own_queue(self, stack: ExitStack) -> None:
        store = self.store
        stack.enter_context(store.owners.own(self._queue))
        for queue in () if store.is_shared else store.client.list_queues():
            if queue.name.startswith(_OWN) and not store.owners.is_owned(queue.name):
                store.client.delete_queue(queue.name)
        store.client.register_queue(self._queue)
        stack.callback(store.client.delete_queue, self._queue)

    @property
    def running(self) -> int:
        """How many runs it has in hand."""
        return len(self._turns)

    def close(self) -> None:
        """Running steps are ended, and their runs can be taken up again."""
        self._is_closing = True
        turns = list(self._turns.values())
        for turn in turns:
            turn.pace.halt(Parked())
            turn.pace.stop_calls()  # Its own thread may be waiting for the database.
        for turn in turns:
            turn.over.wait(None if turn.has_begun else 0)
        self._stack.close()

    @database_explained()
    def drive(self, what: Order | str) -> Run:
        """Begins an order, or takes up the run with this id, and stays until it ends or parks."""
        store, turn = self.store, _Turn(is_driven=True)
        run_id = what.id if isinstance(what, Order) else order_in(store.row(what)).id
        with store.owners.own(run_id) as is_ours:
            if not is_ours:
                message = f"run {run_id} is being run by another process"
                raise FumehoodError(message, Outcome.REFUSED, f"fumehood workflow status {run_id}")
            if not isinstance(what, Order) and store.row(run_id).status not in UNFINISHED:
                return store.run(run_id)
            self._turns[run_id] = turn
            try:
                if isinstance(what, Order):
                    store.submit(what, self._queue)
                else:
                    store.client.resume_workflow(run_id, queue_name=self._queue)
                dbos.DBOS.wake_queue(self._queue)
                self._stay(run_id, turn)
            finally:
                del self._turns[run_id]
        cause = turn.pace.cause
        if isinstance(cause, Exception) and not isinstance(cause, FumehoodError):
            raise cause
        return store.run(run_id)

    def _stay(self, run_id: str, turn: _Turn) -> None:
        while True:
            try:
                is_over = turn.over.wait(0.5)
                if is_over and turn.pace.halted.is_set():
                    return
                if is_over or not turn.has_begun:
                    # DBOS stores the ending only after the workflow's function has returned.
                    if not self.store.rows(workflow_ids=[run_id], status=UNFINISHED):
                        return
                    time.sleep(0.002)
            except KeyboardInterrupt as error:
                turn.pace.halt(error)

    @database_explained()
    def wake(self, queue: str, is_open: Callable[[str], bool] | None = None) -> list[str]:
        """Puts the runs that can go on and have no owner on a queue. Returns their ids.

        Those are the parked ones with a question that `is_open` no longer; and, with SQLite, those
        whose process has died. In a shared database it looks at this executor's alone.
        """
        store, woken = self.store, []
        own = {"executor_id": self.executor} if store.is_shared else {}
        with ExitStack() as stack:
            if is_open is None:
                stack.callback((state := State(store.home, "/")).close)
                is_open = state.queue.is_waiting
            for row in store.rows(status=UNFINISHED, load_input=False, load_output=False, **own):
                with store.owners.own(run_id := row.workflow_id) as is_ours:
                    if is_ours and self._can_go_on(run_id, is_open):
                        store.client.resume_workflow(run_id, queue_name=queue)
                        woken.append(run_id)
        if woken:
            dbos.DBOS.wake_queue(queue)
        return woken

    def _can_go_on(self, run_id: str, is_open: Callable[[str], bool]) -> bool:
        row = self.store.rows(workflow_ids=[run_id], load_input=False, load_output=False)[0]
        activity = row.attributes or {}
        if row.status != "PENDING":
            return row.status == "ENQUEUED" and (row.queue_name or "").startswith(_OWN)
        if activity.get("idle"):
            is_late = time.time() > (activity.get("deadline") or float("inf"))
            return is_late or not all(map(is_open, activity["waiting"].values()))
        # A live executor may have yet to lock the run, or to store its ending.
        is_elsewhere = row.executor_id != self.executor and not self.store.is_shared
        is_dead = is_elsewhere and not self.store.owners.is_owned(f"executor {row.executor_id}")
        return is_dead and "stopped" not in activity

    def _execute(self, order: Order, context: Context) -> dict[str, Any]:
        with ExitStack() as stack:
            turn = self._turns.get(order.id)
            if turn is None or turn.has_begun:
                turn = stack.enter_context(self._undriven(order.id))
            turn.has_begun = True
            stack.callback(turn.over.set)
            try:
                if self._is_closing:
                    raise Parked
                with database_explained():
                    return self._carry_out(order, turn, context)
            except BaseException as error:
                turn.pace.halt(error)
            return self._after_halt(order, turn)

    @contextmanager
    def _undriven(self, run_id: str) -> Iterator[_Turn]:
        while True:  # An execution that has lost the run, or whoever woke it, may still hold it.
            with self.store.owners.own(run_id) as is_ours:
                if is_ours:
                    self._turns[run_id] = turn = _Turn(is_driven=False)
                    try:
                        yield turn
                    finally:
                        del self._turns[run_id]
                    return
            mine = {"workflow_ids": [run_id], "executor_id": self.executor, "status": "PENDING"}
            if self._is_closing or not self.store.rows(**mine):
                raise Parked
            time.sleep(0.05)

    def _carry_out(self, order: Order, turn: _Turn, context: Context) -> dict[str, Any]:
        from .execution import Execution

        records = self.store.records(order.id)
        with self.site.enter(order) as place:
            place.take_up([r.handed for r in records.values() if r.handed is not None])
            with self._works(place, turn) as works:
                state = works.gate.state
                state.audit.append("run", run=order.id, state="running", workflow=order.name)
                course = Course(place.order, records)
                try:
                    return Execution(works, self.store, course, context).run()
                except Parked:
                    if self.store.rows(workflow_ids=[order.id], status="CANCELLED"):
                        self.store.close_questions(state, order, "the run was cancelled")
                    elif isinstance(turn.pace.cause, Exception) and self.store.is_shared:
                        self.store.close_questions(state, order, "the run has failed")
                    raise

    @contextmanager
    def _works(self, place: Place, turn: _Turn) -> Iterator[Works]:
        order, site = place.order, self.site
        state, wish = place.state, BackendChoice.of(order.backend, order.image, site.on_pull)
        given = given_from_text(order.given)
        policies = Policies(order.workspace, state.user_policy, given, state.folder)
        with Gate.open(state, order.workspace, policies, wish) as gate:
            inner = gate.derive(depth=order.depth)
            for link in order.skills:
                inner = gate_for(inner, [link.skill(gate.root, site.home)])
            yield Works(site, place, inner, turn.pace, turn.is_driven, cache(place.skill))

    def _after_halt(self, order: Order, turn: _Turn) -> dict[str, Any]:
        cause = turn.pace.cause
        if not isinstance(cause, Exception | KeyboardInterrupt):
            raise Parked
        outcome = cause.outcome if isinstance(cause, FumehoodError) else Outcome.FAILED
        why, code = str(cause), EXIT_CODES.get(outcome, 125)
        if isinstance(cause, KeyboardInterrupt):
            why, code = "it was interrupted", 130
        elif not turn.is_driven:
            more = given_up(self.store, self.site, order)
            if self.site.on_event:
                self.site.on_event(f"run {order.id}", "stopped" if more is None else "failed", why)
            if more is not None:
                return {"state": "failed", "why": why + more, "code": code}
        stopped = {"stopped": why, "code": code, "idle": False}
        self.store.client.update_workflow_attributes(order.id, stopped, merge=True)
        raise Parked

"""Configures and launches DBOS, for SQLite and PostgreSQL alike.

Guarantees: a launch resumes no run by itself, unless it is given the id of an executor that had
some; and on one machine a run has one owner at a time.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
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
from fumehood.runtime.state.state import Closing, open_state, places

from .cleanup import close_questions, fail_run
from .environment import Parked, RunEnv, RunWorkspace
from .extra import dbos
from .run_spec import RunSpec
from .steps.context import RunContext
from .steps.control import RunControl
from .store import APPLICATION, UNFINISHED, VERSION, WORKFLOW, RunStore, database_explained, spec_in
from .view import Run

_OWN = "own-"


@dataclass
class _ActiveRun:
    """One execution, as the engine sees it."""

    is_driven: bool
    control: RunControl = field(default_factory=RunControl)
    has_begun: bool = False
    over: threading.Event = field(default_factory=threading.Event)


class RunEngine(Closing):
    """Executes runs. Like DBOS itself, there is at most one per process."""

    @database_explained()
    def __init__(
        self,
        store: RunStore,
        env: RunEnv,
        executor: str | None = None,
        queues: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        prepare: Callable[[], object] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """It serves the `queues`, each with its DBOS options; with none, only what it `drive`s.

        `prepare` is called before the launch, to register further DBOS workflows.
        """
        if dbos._dbos._dbos_global_instance is not None:  # noqa: SLF001
            message = "DBOS is in use in this process; close the other `Workflows` first"
            raise FumehoodError(message, Outcome.FAILED)
        if places(env.home) != (store.home, store.user_policy):  # Or another policy would bind.
            raise ValueError("give the environment the `home` that the store was given")
        self.store, self.env = store, env
        self.executor = executor or new_id()
        self._queue, self._active = _OWN + self.executor, dict[str, _ActiveRun]()
        self._is_closing = False
        with ExitStack() as stack:
            stack.enter_context(store.owners.own(f"executor {self.executor}"))
            if not queues:
                self._make_own_queue(stack)
            # A fleet's workers cannot write to the table of queues, and `prepare` their own.
            for name, options in (queues or {}).items() if not store.is_shared else ():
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
            def run(spec: dict[str, Any]) -> dict[str, Any]:
                own = RunSpec.of(spec | {"id": dbos.DBOS.workflow_id})
                return Context().run(self._execute, own, copy_context())

            if prepare:
                prepare()
            dbos.DBOS.listen_queues(list(queues or [self._queue]))
            dbos.DBOS.launch()
            self._stack = stack.pop_all()

    def _make_own_queue(self, stack: ExitStack) -> None:
        store = self.store
        stack.enter_context(store.owners.own(self._queue))
        for queue in store.client.list_queues():
            if queue.name.startswith(_OWN) and not store.owners.is_owned(queue.name):
                store.client.delete_queue(queue.name)
        store.client.register_queue(self._queue)
        stack.callback(store.client.delete_queue, self._queue)

    @property
    def running(self) -> int:
        """How many runs it is executing."""
        return len(self._active)

    def close(self) -> None:
        """Stops the running steps. Their runs can be resumed."""
        self._is_closing = True
        turns = list(self._active.values())
        for active in turns:
            active.control.halt(Parked())
            active.control.stop_calls()  # Its own thread may be waiting for the database.
        for active in turns:
            active.over.wait(None if active.has_begun else 0)
        self._stack.close()

    @database_explained()
    def drive(self, what: RunSpec | str) -> Run:
        """Starts a run, or resumes the one with this id, and blocks until it ends or parks."""
        store, active = self.store, _ActiveRun(is_driven=True)
        run_id = what.id if isinstance(what, RunSpec) else spec_in(store.row(what)).id
        with store.owners.own(run_id) as is_ours:
            if not is_ours:
                message = f"run {run_id} is being run by another process"
                raise FumehoodError(message, Outcome.REFUSED, f"fumehood workflow status {run_id}")
            if not isinstance(what, RunSpec) and store.row(run_id).status not in UNFINISHED:
                return store.run(run_id)
            self._active[run_id] = active
            try:
                if isinstance(what, RunSpec):
                    store.submit(what, self._queue)
                else:
                    store.client.resume_workflow(run_id, queue_name=self._queue)
                dbos.DBOS.wake_queue(self._queue)
                self._await(run_id, active)
            finally:
                del self._active[run_id]
        cause = active.control.cause
        if isinstance(cause, Exception) and not isinstance(cause, FumehoodError):
            raise cause
        return store.run(run_id)

    def _await(self, run_id: str, active: _ActiveRun) -> None:
        while True:
            try:
                is_over = active.over.wait(0.5)
                if is_over and active.control.halted.is_set():
                    return
                if is_over or not active.has_begun:
                    # DBOS stores the ending only after the workflow's function has returned.
                    if not self.store.rows(workflow_ids=[run_id], status=UNFINISHED):
                        return
                    time.sleep(0.002)
            except KeyboardInterrupt as error:
                active.control.halt(error)

    @database_explained()
    def wake(self, queue: str) -> list[str]:
        """Enqueues the unowned runs that can continue, and returns their ids.

        Those are parked runs with a closed question, and runs whose process has died. It is for
        this machine's SQLite: a fleet's jobs are woken by `recover_jobs`.
        """
        store, woken = self.store, []
        with closing(open_state(store.home, "/")) as state:
            for row in store.rows(status=UNFINISHED, load_input=False, load_output=False):
                with store.owners.own(run_id := row.workflow_id) as is_ours:
                    if is_ours and self._can_resume(run_id, state.queue.is_waiting):
                        store.client.resume_workflow(run_id, queue_name=queue)
                        woken.append(run_id)
        if woken:
            dbos.DBOS.wake_queue(queue)
        return woken

    def _can_resume(self, run_id: str, is_open: Callable[[str], bool]) -> bool:
        row = self.store.rows(workflow_ids=[run_id], load_input=False, load_output=False)[0]
        activity = row.attributes or {}
        if row.status != "PENDING":
            return row.status == "ENQUEUED" and (row.queue_name or "").startswith(_OWN)
        if activity.get("idle"):
            is_late = time.time() > (activity.get("deadline") or float("inf"))
            return is_late or not all(map(is_open, activity["waiting"].values()))
        # A live executor may have yet to lock the run, or to store its ending.
        is_elsewhere = row.executor_id != self.executor
        is_dead = is_elsewhere and not self.store.owners.is_owned(f"executor {row.executor_id}")
        return is_dead and "stopped" not in activity

    def _execute(self, spec: RunSpec, context: Context) -> dict[str, Any]:
        with ExitStack() as stack:
            active = self._active.get(spec.id)
            if active is None or active.has_begun:
                active = stack.enter_context(self._undriven(spec.id))
            active.has_begun = True
            stack.callback(active.over.set)
            try:
                if self._is_closing:
                    raise Parked
                with database_explained():
                    return self._run_steps(spec, active, context)
            except BaseException as error:
                active.control.halt(error)
            return self._after_halt(spec, active)

    @contextmanager
    def _undriven(self, run_id: str) -> Iterator[_ActiveRun]:
        while True:  # An execution that has lost the run, or whoever woke it, may still hold it.
            with self.store.owners.own(run_id) as is_ours:
                if is_ours:
                    self._active[run_id] = active = _ActiveRun(is_driven=False)
                    try:
                        yield active
                    finally:
                        del self._active[run_id]
                    return
            mine = {"workflow_ids": [run_id], "executor_id": self.executor, "status": "PENDING"}
            if self._is_closing or not self.store.rows(**mine):
                raise Parked
            time.sleep(0.05)

    def _run_steps(self, spec: RunSpec, active: _ActiveRun, context: Context) -> dict[str, Any]:
        from .execution import Execution

        records = self.store.records(spec.id)
        with self.env.enter(spec) as workspace, self._run_context(workspace, active) as shared:
            state = shared.gate.state
            state.audit.append("run", run=spec.id, state="running", workflow=spec.name)
            run_state = workspace.run_state(records)
            try:
                return Execution(shared, self.store, run_state, context).run()
            except Parked:
                if self.store.rows(workflow_ids=[spec.id], status="CANCELLED"):
                    close_questions(self.store, state, spec, "the run was cancelled")
                elif isinstance(active.control.cause, Exception) and self.store.is_shared:
                    close_questions(self.store, state, spec, "the run has failed")
                raise

    @contextmanager
    def _run_context(self, workspace: RunWorkspace, active: _ActiveRun) -> Iterator[RunContext]:
        spec, env = workspace.spec, self.env
        state, choice = workspace.state, BackendChoice.of(spec.backend, spec.image, env.on_pull)
        given = given_from_text(spec.given)
        policies = Policies(spec.workspace, state.user_policy, given, state.folder)
        with Gate.open(state, spec.workspace, policies, choice) as gate:
            inner = gate.derive(depth=spec.depth)
            for ref in spec.skills:
                inner = gate_for(inner, [ref.skill(gate.root, env.home)])
            skill = cache(workspace.skill)
            yield RunContext(env, workspace, inner, active.control, active.is_driven, skill)

    def _after_halt(self, spec: RunSpec, active: _ActiveRun) -> dict[str, Any]:
        cause = active.control.cause
        if not isinstance(cause, Exception | KeyboardInterrupt):
            raise Parked
        outcome = cause.outcome if isinstance(cause, FumehoodError) else Outcome.FAILED
        why, code = str(cause), EXIT_CODES.get(outcome, 125)
        if isinstance(cause, KeyboardInterrupt):
            why, code = "it was interrupted", 130
        elif not active.is_driven:
            more = fail_run(self.store, self.env, spec)
            if self.env.on_event:
                self.env.on_event(f"run {spec.id}", "stopped" if more is None else "failed", why)
            if more is not None:
                return {"state": "failed", "why": why + more, "code": code}
        stopped = {"stopped": why, "code": code, "idle": False}
        self.store.client.update_workflow_attributes(spec.id, stopped, merge=True)
        raise Parked

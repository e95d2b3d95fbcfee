"""The Python API behind `fumehood worker`."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from fumehood.approvals import new_id
from fumehood.credentials import AskPassword
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import FLEET
from fumehood.runtime.state.state import PathLike, State, open_state
from fumehood.runtime.workflows.engine import RunEngine
from fumehood.runtime.workflows.environment import RunEnv
from fumehood.runtime.workflows.extra import dbos
from fumehood.runtime.workflows.store import RunStore
from fumehood.sandbox import sweep
from fumehood.sandbox.scratch import Scratch

from ..address import DbAddress, queue_name
from ..connection import TIMEOUTS, DbConnection
from ..schema.migration import check_version, is_admin, migrate
from ..sources import Sources
from .health import Health
from .heartbeat import Heartbeat, recover_jobs
from .job_workspace import JOB_POLICY, FleetEnv

LOCAL_QUEUE = "local"
MAX_CONCURRENCY = 256
_ROUND_SECONDS, _POLL_SECONDS = 1.0, 0.05
_SHUTDOWN_SECONDS = 60
_RECHECK_SECONDS = 2  # Each running job costs the database a query so often.
_AS_ADMIN = (
    "this is the administrator's role, with which this machine could forge any answer; "
    "give it its own: fumehood jobs admit ROLE --worker"
)
Report = Callable[[str], object]


class Worker:
    """Runs a fleet's jobs or, with no database URL, this machine's own runs and schedules."""

    def __init__(
        self,
        url: str | None = None,
        *,
        home: PathLike | None = None,
        sources: Sequence[str] = (),
        queue: str = "default",
        concurrency: int = 4,
        lease: float = 30,
        wait: float = 0,
        grace: float = 30,
        model: str | None = None,
        base_url: str | None = None,
        ask_password: AskPassword | None = None,
        report: Report = lambda _: None,
    ) -> None:
        """`report` is given a line of raw text for each event, from any thread."""
        self.id, self._address = new_id(), DbAddress.find(url)
        self._sources = [sources] if isinstance(sources, str) else list(sources)
        if self._address and not self._sources:
            fix = "name each repository, or a folder of them: --source https://HOST/OWNER/"
            raise FumehoodError("a fleet's worker must be told where jobs may come from", fix=fix)
        if self._sources and not self._address:
            fix = "give --database, or set FUMEHOOD_DATABASE_URL"
            message = "sources are for a fleet's worker, and there is no database"
            raise FumehoodError(message, fix=fix)
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise FumehoodError(f"the concurrency must be between 1 and {MAX_CONCURRENCY}")
        if not (1 <= lease <= 86400 and 0 <= wait <= 86400 and 0 <= grace <= 86400):
            raise FumehoodError("the lease is 1 s or more, and no time is negative or over a day")
        self._home, self._queue, self._slots = home, queue_name(queue), concurrency
        self._lease, self._wait, self._grace = lease, wait, grace
        self._model, self._base_url = model or os.environ.get("FUMEHOOD_MODEL") or None, base_url
        self._ask_password, self._report = ask_password, report
        self._stopping = threading.Event()
        self._stop_by = self._fast_until = 0.0
        self.is_stuck = False
        """Threads are left that would keep Python from exiting; `os._exit` does not wait."""

    def stop(self) -> None:
        """From any thread, or a signal handler. Running jobs get their `grace`, unless it is
        called twice; what they have left to do is then for another worker, or a later one.
        """
        self._stop_by = time.monotonic() + (0 if self._stop_by else self._grace)

    def run(self) -> None:
        """Blocks until `stop`. There is one DBOS per process, so nothing else can run workflows.

        If its jobs cannot be stopped, as when the database is down, it raises and sets `is_stuck`.
        """
        if self._address is None:
            self._run()
            return
        # DBOS waits for its database for ever, and cannot be told to give up.
        pool = futures.ThreadPoolExecutor(1, "worker")
        running = pool.submit(self._run)
        pool.shutdown(wait=False)
        try:
            while not running.done() and not 0 < self._stop_by < time.monotonic():
                futures.wait([running], _POLL_SECONDS)
        except KeyboardInterrupt:
            self._stop_by = time.monotonic()
            self._await_shutdown(running, self._address)
            raise
        self._await_shutdown(running, self._address)

    def _await_shutdown(self, running: "futures.Future[None]", address: DbAddress) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        try:
            while not futures.wait([running], _ROUND_SECONDS).done:
                with closing(DbConnection(address)) as probe:  # Only connecting has a timeout.
                    probe.rows("SELECT")
                if time.monotonic() > deadline:
                    raise FumehoodError(f"its jobs have not ended in {_SHUTDOWN_SECONDS} s")
        except FumehoodError as error:
            self.is_stuck = True
            message = f"{error}; the worker has stopped, and its jobs are adopted after its lease"
            raise FumehoodError(message, Outcome.FAILED) from None
        running.result()

    @explained()
    def _run(self) -> None:
        with ExitStack() as stack:
            state = stack.enter_context(closing(open_state(self._home, "/", self._ask_password)))
            stack.enter_context(_logging_to(lambda text: self._report(state.redactor.text(text))))
            if self._address:
                name = f"jobs.{self._queue}"
                engine, each_round = self._join_fleet(self._address, name, state, stack)
            else:
                name = LOCAL_QUEUE
                engine, each_round = self._start_local(stack)
            stack.callback(self._stopping.set)
            where = self._address.shown if self._address else str(state.folder)
            self._report(f"worker {self.id} is ready, on {where}")
            self._serve(name, each_round)
            self._limit(name)._worker_concurrency = 0  # noqa: SLF001
            self._report(f"stopping; runs in hand: {engine.running}")
            while engine.running and time.monotonic() < self._stop_by:
                time.sleep(_POLL_SECONDS)

    def _serve(self, name: str, each_round: Callable[[], object]) -> None:
        next_round, trouble = 0.0, ""
        while not self._stop_by:
            if (now := time.monotonic()) >= next_round:
                next_round, before = now + _ROUND_SECONDS, trouble
                try:
                    trouble = ""
                    if each_round():
                        self._poll_fast()
                except FumehoodError as error:
                    if self._address and error.outcome is Outcome.REFUSED:  # Its role was revoked.
                        raise
                    trouble = str(error)
                if bool(trouble) != bool(before):
                    self._report(f"{trouble}; trying again" if trouble else "the database is back")
            if now < self._fast_until and not trouble:
                dbos.DBOS.wake_queue(name)
            time.sleep(_POLL_SECONDS)

    def _poll_fast(self) -> None:
        """Polls the queue quickly for a moment, since a slot is about to be free."""
        self._fast_until = time.monotonic() + 5 * _POLL_SECONDS

    def _limit(self, name: str) -> dbos.Queue:
        """Registers an in-process queue with this worker's own concurrency limit.

        A queue in the database has one limit for all workers, which any of them can change.
        """
        registry = dbos._dbos._get_or_create_dbos_registry()  # noqa: SLF001
        return registry._register_internal_queue(name, worker_concurrency=self._slots)  # noqa: SLF001

    def _start_local(self, stack: ExitStack) -> tuple[RunEngine, Callable[[], object]]:
        from fumehood.runtime.schedules.scheduler import Scheduler

        store = stack.enter_context(RunStore(self._home))
        scheduler = Scheduler(store, LOCAL_QUEUE, self._report)

        def on_event(step: str, event: str, text: str) -> None:
            if event != "output":
                self._report(f"{step} {event} {text}".strip())

        def prepare() -> None:
            self._limit(LOCAL_QUEUE)
            scheduler.prepare()

        def each_round() -> object:
            scheduler.poll()
            return engine.wake(LOCAL_QUEUE)

        env = RunEnv(self._home, None, self._wait, self._ask_password, on_event=on_event)
        queues, config = {LOCAL_QUEUE: {}, **scheduler.queues}, scheduler.config
        engine = RunEngine(store, env, self.id, queues, prepare=prepare, config=config)
        stack.enter_context(engine)
        stack.callback(scheduler.close)
        return engine, each_round

    def _join_fleet(
        self, address: DbAddress, name: str, state: State, stack: ExitStack
    ) -> tuple[RunEngine, Callable[[], object]]:
        for number, password in enumerate(address.passwords):
            state.redactor.learn(f"DATABASE_PASSWORD{number or ''}", password)
        (parent := state.folder / FLEET).mkdir(exist_ok=True)
        if parent.is_symlink():
            fix = "mount the disk there instead, or move all of FUMEHOOD_HOME"
            raise FumehoodError(f"{parent} may not be a link", fix=fix)
        sweep(parent, "")
        folder = stack.enter_context(closing(Scratch(parent))).path
        (folder / "jobs.yaml").write_text(JOB_POLICY)
        health = Health(state, folder)
        sources = stack.enter_context(closing(Sources(self._sources, folder, state.git)))
        connection = stack.enter_context(closing(DbConnection(address, is_shared=True)))
        rounds = stack.enter_context(closing(DbConnection(address)))
        if is_admin(
            rounds
        ):  # It also fails if there is no database, where DBOS would try for ever.
            self._report(_AS_ADMIN)
            RunStore(self._home, address.url).close()
            migrate(rounds)
        check_version(rounds)
        store = stack.enter_context(RunStore(self._home, address.url, migrate=False))
        stack.callback(Heartbeat(address, self.id, self._queue, self._slots, self._lease).close)
        env = FleetEnv(
            self._home,
            wait_seconds=self._wait,
            recheck_seconds=_RECHECK_SECONDS,
            worker=self.id,
            state=state,
            connection=connection,
            sources=sources,
            folder=folder,
            stopping=self._stopping,
            model=self._model,
            base_url=self._base_url,
            report=self._report,
            on_exit=self._poll_fast,
            fault=health.fault,
        )
        config = {
            "sys_db_pool_size": min(self._slots + 2, 10),
            "db_engine_kwargs": {"connect_args": dict(TIMEOUTS)},
            # A worker that is paused in a transaction would keep its jobs from being adopted.
            "sys_db_idle_transaction_timeout_sec": self._lease,
        }
        prepare = partial(self._limit, name)
        engine = RunEngine(store, env, self.id, {name: {}}, prepare=prepare, config=config)
        stack.enter_context(engine)
        last_fault = ""

        def each_round() -> bool:
            nonlocal last_fault
            if (fault := health.fault()) != last_fault:
                self._limit(name)._worker_concurrency = 0 if fault else self._slots  # noqa: SLF001
                self._report(f"taking no jobs: {fault}" if fault else "taking jobs again")
            last_fault = fault
            return recover_jobs(rounds, store, self.id, self._queue, self._lease, self._report)

        return engine, each_round


@contextmanager
def _logging_to(report: Report) -> Iterator[None]:
    """What DBOS logs may quote a job, so it must not go to a terminal as it is."""

    class OneLine(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            report(f"{record.getMessage()} {record.exc_info[1] if record.exc_info else ''}".strip())

    logger = logging.getLogger("dbos")
    before, logger.handlers = logger.handlers, [OneLine(logging.ERROR)]
    try:
        yield
    finally:
        logger.handlers = before

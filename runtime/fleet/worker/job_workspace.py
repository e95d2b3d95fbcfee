"""The workspace in which a worker runs a job: a private checkout, under this machine's policy.

Guarantees: only a job's workflow, inputs, source and policy are used. The workspace, the model, the
backend and the skills are the worker's, and the job's policy is untrusted.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fumehood.approvals import Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.skills.discovery import discover_summaries
from fumehood.runtime.skills.manifest import manifest_in
from fumehood.runtime.state.policies import given_as_text
from fumehood.runtime.state.state import State
from fumehood.runtime.workflows.environment import Parked, RunEnv, RunWorkspace
from fumehood.runtime.workflows.record import Record
from fumehood.runtime.workflows.run_spec import RunSpec, step_skill
from fumehood.runtime.workflows.run_state import RunState
from fumehood.runtime.workflows.steps.context import OUT_OF_TIME
from fumehood.sandbox import remove, try_lock, within

from ..connection import DbConnection
from ..git import patch_of
from ..job_state import open_job_state
from ..questions import altered
from ..sources import Sources
from .adoption import Adoption, Unapproved
from .lease import HELD, Lease
from .recorded import check_approval
from .replica import Replica

PARKED = "parked"
"""In place of a worker's id, for a run that waits for an answer and is nobody's."""
JOB_POLICY = """version: 1
rules:
  - who: "*"
    deny: {memory: ["*"], tool: [remember, recall, propose_schedule]}
    why: A job has no part in its worker's memory or schedules.
"""
_FETCH_PAUSES = (2, 10)
_JOB = """
    SELECT requester, source, commit, policy, cancelled_by IS NOT NULL, patch IS NOT NULL
    FROM fumehood.jobs WHERE id = %(job)s
"""
_BEGIN = f"""
    UPDATE fumehood.jobs
    SET worker = %(worker)s, due = CASE WHEN cancelled_by IS NOT NULL THEN now() END
    WHERE id = %(job)s AND {HELD}
"""
_PARK = (
    f"""
    UPDATE fumehood.jobs SET due = least(
        due,
        (SELECT coalesce(min(expires), now()) FROM fumehood.questions
         WHERE job = %(job)s AND id = ANY(%(awaited)s)),
        (SELECT to_timestamp(least((attributes ->> 'deadline')::float, 1e11))
         FROM dbos.workflow_status WHERE workflow_uuid = %(job)s))
    WHERE id = %(job)s AND {HELD}
    """,
    f"""
    UPDATE dbos.workflow_status SET executor_id = '{PARKED}'
    WHERE workflow_uuid = %(job)s AND {HELD}
    """,
)
_FINISH = f"UPDATE fumehood.jobs SET patch = %(patch)s WHERE id = %(job)s AND {HELD}"
_WAIT = f"""
    UPDATE dbos.workflow_status
    SET attributes = coalesce(attributes, '{{}}') || '{{"idle": true, "running": []}}'
    WHERE workflow_uuid = %(job)s AND {HELD}
"""
_IS_LATE = """
    SELECT 1 FROM dbos.workflow_status
    WHERE workflow_uuid = %(job)s AND (attributes ->> 'deadline')::float < extract(epoch FROM now())
"""


def _folder_for(path: Path, stack: ExitStack) -> Path:
    """An empty, locked folder. Its path is stable, since virtual environments record theirs.

    The engine gives a run one owner for each home, so whatever is there was left by a dead one.
    """
    while True:  # A worker that is starting may be sweeping it away.
        with contextlib.suppress(FileNotFoundError):
            remove(path)
        path.mkdir(0o700)
        if (lock := try_lock(path)) is not None:
            stack.callback(os.close, lock)
            stack.callback(remove, path)
            return path


@dataclass
class JobWorkspace(RunWorkspace):
    """A job's checkout, whose checkpoints and questions are replicated to the database."""

    lease: Lease
    replica: Replica
    base: Path
    commit: str
    report: Callable[[str], object]
    is_finished: bool

    def run_state(self, records: Mapping[str, Record]) -> RunState:
        check = partial(check_approval, self.lease, self.state.redactor.text)
        run_state = RunState(self.spec, records, check)
        if self.is_finished and run_state.pending:
            raise altered("the patch")
        return run_state

    def skill(self, wanted: str) -> Skill:
        """The worker's own, or one that lies in the checkout with no symlink leading out of it."""
        elsewhere, home = str(self.base), self.state.folder
        if "/" not in wanted and skill_named(wanted, elsewhere, home):
            return step_skill(wanted, elsewhere, home)
        # Before it is loaded too, since what is wrong in a file would be told to the requester.
        for heading, _ in discover_summaries(self.spec.workspace, home):
            if heading.error and heading.name == wanted.lower():
                self._check_inside(wanted, Path(heading.path))
        skill = super().skill(wanted)
        self._check_inside(wanted, skill.folder)
        return skill

    def _check_inside(self, wanted: str, folder: Path) -> None:
        for path in (folder, manifest_in(folder) or "/"):
            if not within(os.path.realpath(path), self.spec.workspace):
                raise FumehoodError(f"the skill {wanted} lies outside the job's source")

    def sync(self) -> None:
        self.replica.store()

    def waiting(self, question: Question) -> None:
        self.replica.relay(question)

    def finish(self, state: str) -> None:
        changes = self.replica.changes()
        patch = patch_of(self.state.git, self.base, self.commit, self.spec.workspace, changes)
        self.lease.write(_FINISH, patch=patch)
        self.report(f"job {self.spec.id} has ended: {state}")


@dataclass(kw_only=True)
class FleetEnv(RunEnv):
    """Takes the lease on each job, and prepares its workspace."""

    worker: str
    state: State
    connection: DbConnection
    sources: Sources
    folder: Path
    """Holds `JOB_POLICY`, as `jobs.yaml`."""
    stopping: threading.Event
    base_url: str | None
    model: str | None
    report: Callable[[str], object]
    on_exit: Callable[[], object]
    fault: Callable[[], str]
    """What keeps this machine from running any job just now."""

    @contextmanager
    def enter(self, spec: RunSpec) -> Iterator[RunWorkspace]:
        try:
            with ExitStack() as stack:
                lease = Lease(self.connection, spec.id, self.worker, self.stopping)
                if self.fault():  # It has come about since the last round.
                    self._park(lease, [])
                    raise Parked
                lease.write(_BEGIN, worker=self.worker)
                workspace = self._prepare(spec, lease, stack)
                try:
                    yield workspace
                except Parked:
                    self._park(lease, workspace.replica.awaited())
                    raise
        except FumehoodError as error:
            self.report(f"job {spec.id} has failed: {error}")
            raise
        finally:
            self.on_exit()

    def _prepare(self, spec: RunSpec, lease: Lease, stack: ExitStack) -> JobWorkspace:
        # The id names a folder, and the database's own check is not trusted.
        if not spec.id.isalnum() or not (found := lease.read(_JOB)):
            raise FumehoodError("this run is no job of the fleet", Outcome.REFUSED)
        requester, source, commit, policy, is_cancelled, is_finished = found[0]
        if is_cancelled:
            raise Parked
        if not spec.source:  # Or the worker's model would draft one.
            raise FumehoodError("a job needs a workflow")
        facts = {"requester": requester, "source": source, "commit": commit}
        self.state.audit.append("job", run=spec.id, worker=self.worker, **facts)
        self.report(f"job {spec.id} of {requester}: {spec.name}")
        folder = _folder_for(self.folder.parent / f"job-{spec.id}", stack)
        root, rules = folder / "workspace", {self.folder / "jobs.yaml": JOB_POLICY.encode()}
        self._check_out(source, commit, root, folder / "base")
        if policy is not None:
            (folder / "requester.yaml").write_bytes(policy)
            rules[folder / "requester.yaml"] = policy
        given = given_as_text({os.fspath(path): data for path, data in rules.items()})
        state = stack.enter_context(closing(open_job_state(self.state, folder, str(root))))
        replica = Replica(lease, state, requester)
        if not is_finished:
            self._adopt(replica, folder, given)
        own = RunSpec(
            **{name: getattr(spec, name) for name in ("id", "name", "source", "file", "inputs")},
            workspace=str(root),
            given=given,
            model=self.model,
            base_url=self.base_url,
        )
        base = folder / "base"
        return JobWorkspace(own, state, lease, replica, base, commit, self.report, is_finished)

    def _adopt(self, replica: Replica, folder: Path, given: Mapping[str, str]) -> None:
        try:
            Adoption(replica, folder, given).run()
        except Unapproved:
            if replica.lease.read(_IS_LATE):
                raise FumehoodError(OUT_OF_TIME, Outcome.TIMEOUT) from None
            replica.lease.write(_WAIT)
            self._park(replica.lease, replica.awaited())
            raise

    def _check_out(self, source: str, commit: str, root: Path, base: Path) -> None:
        """A job that has waited for days must not fail over a moment's trouble at its source."""
        for pause in (*_FETCH_PAUSES, None):
            try:
                self.sources.check_out(source, commit, root, base)
                return
            except FumehoodError as error:
                if error.outcome is not Outcome.FAILED or pause is None:
                    raise
                if self.stopping.wait(pause):
                    raise Parked from None

    def _park(self, lease: Lease, awaited: list[str]) -> None:
        """A worker that is stopping leaves its runs to be adopted instead."""
        if not self.stopping.is_set():
            with contextlib.suppress(Parked):
                lease.write(*_PARK, awaited=awaited)
                for question in awaited:
                    self.report(f"job {lease.job} waits for question {question}")

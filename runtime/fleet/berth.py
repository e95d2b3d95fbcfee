"""Where a worker carries a job out: a checkout of its own, under this machine's rules.

Guarantees: of a job, only its workflow, inputs, source and policy are heeded. The workspace, the
model, the backend and the skills are the worker's, and the job's policy is one that is not trusted.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fumehood.approvals import Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.skills.loose import loose_headings
from fumehood.runtime.skills.manifest import manifest_in
from fumehood.runtime.state.policies import given_as_text
from fumehood.runtime.state.state import State
from fumehood.runtime.workflows.order import Order, step_skill
from fumehood.runtime.workflows.site import Parked, Place, Site
from fumehood.sandbox import remove, try_lock, within

from .job_state import JobState
from .link import Link
from .patch import patch_of
from .replica import Replica
from .sources import Sources
from .tenure import HELD, Tenure

PARKED = "parked"
"""In place of a worker's id, for a run that waits for an answer and is nobody's."""
HOUSE_RULES = """version: 1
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
# The first patch stands: a worker that repeats this step no longer has what it was made from.
_FINISH = (
    f"UPDATE fumehood.jobs SET patch = coalesce(patch, %(patch)s) WHERE id = %(job)s AND {HELD}",
    f"DELETE FROM fumehood.landings WHERE job = %(job)s AND {HELD}",
    f"UPDATE fumehood.questions SET parcel = NULL WHERE job = %(job)s AND {HELD}",
)


@contextmanager
def _folder_for(path: Path) -> Iterator[Path]:
    """It is the same each time, since virtual environments and builds remember where they are.

    The engine gives a run one owner for each home, so whatever is there was left by a dead one.
    """
    while True:  # A worker that is starting may be sweeping it away.
        with contextlib.suppress(FileNotFoundError):
            remove(path)
        path.mkdir(0o700)
        if (lock := try_lock(path)) is not None:
            break
    try:
        yield path
    finally:
        try:
            remove(path)
        finally:
            os.close(lock)


class Berth(Place):
    def __init__(
        self,
        order: Order,
        state: JobState,
        tenure: Tenure,
        replica: Replica,
        base: Path,
        commit: str,
        report: Callable[[str], object],
    ) -> None:
        super().__init__(order, state)
        self._tenure, self._replica, self._report = tenure, replica, report
        self._git, self._base, self._commit = state.git, base, commit

    def skill(self, wanted: str) -> Skill:
        """The worker's own, or one that lies in the checkout with no link leading out of it."""
        elsewhere, home = str(self._base), self.state.folder
        if "/" not in wanted and skill_named(wanted, elsewhere, home):
            return step_skill(wanted, elsewhere, home)
        # Before it is loaded too, since what is wrong in a file would be told to the requester.
        for heading, _ in loose_headings(self.order.workspace, home):
            if heading.error and heading.name == wanted.lower():
                self._check_inside(wanted, Path(heading.path))
        skill = super().skill(wanted)
        self._check_inside(wanted, skill.folder)
        return skill

    def _check_inside(self, wanted: str, folder: Path) -> None:
        for path in (folder, manifest_in(folder) or "/"):
            if not within(os.path.realpath(path), self.order.workspace):
                raise FumehoodError(f"the skill {wanted} lies outside the job's source")

    def settled(self) -> None:
        self._replica.store()

    def hand_on(self, checkpoints: Sequence[str]) -> None:
        self._replica.store()

    def waiting(self, question: Question) -> None:
        self._replica.relay(question)

    def finish(self, state: str) -> None:
        changes = self._replica.changes()
        patch = patch_of(self._git, self._base, self._commit, self.order.workspace, changes)
        self._tenure.write(*_FINISH, patch=patch)
        self._report(f"job {self.order.id} has ended: {state}")


@dataclass(kw_only=True)
class Berths(Site):
    worker: str
    state: State
    link: Link
    sources: Sources
    folder: Path
    """It has the house rules, in `jobs.yaml`."""
    stopping: threading.Event
    base_url: str | None
    model: str | None
    report: Callable[[str], object]
    on_leave: Callable[[], object]

    @contextmanager
    def enter(self, order: Order) -> Iterator[Place]:
        try:
            with ExitStack() as stack:
                tenure = Tenure(self.link, order.id, self.worker, self.stopping)
                tenure.write(_BEGIN, worker=self.worker)
                berth, replica = self._prepare(order, tenure, stack)
                try:
                    yield berth
                except Parked:
                    self._park(tenure, replica)
                    raise
        except FumehoodError as error:
            self.report(f"job {order.id} has failed: {error}")
            raise
        finally:
            self.on_leave()

    def _prepare(self, order: Order, tenure: Tenure, stack: ExitStack) -> tuple[Berth, Replica]:
        # The id names a folder, and the table's own check is the database's word only.
        if not order.id.isalnum() or not (found := tenure.read(_JOB)):
            raise FumehoodError("this run is no job of the fleet", Outcome.REFUSED)
        requester, source, commit, policy, is_cancelled, is_finished = found[0]
        if is_cancelled:
            raise Parked
        if not order.source:  # Or the worker's model would draft one.
            raise FumehoodError("a job needs a workflow")
        facts = {"requester": requester, "source": source, "commit": commit}
        self.state.audit.append("job", run=order.id, worker=self.worker, **facts)
        self.report(f"job {order.id} of {requester}: {order.name}")
        folder = stack.enter_context(_folder_for(self.folder.parent / f"job-{order.id}"))
        root, rules = folder / "workspace", {self.folder / "jobs.yaml": HOUSE_RULES.encode()}
        self._check_out(source, commit, root, folder / "base")
        if policy is not None:
            (folder / "requester.yaml").write_bytes(policy)
            rules[folder / "requester.yaml"] = policy
        given = given_as_text({os.fspath(path): data for path, data in rules.items()})
        state = stack.enter_context(closing(JobState(self.state, folder, str(root))))
        replica = Replica(tenure, state, folder, requester)
        if not is_finished:
            replica.restore(given)
        own = Order(
            **{name: getattr(order, name) for name in ("id", "name", "source", "file", "inputs")},
            workspace=str(root),
            given=given,
            model=self.model,
            base_url=self.base_url,
        )
        return Berth(own, state, tenure, replica, folder / "base", commit, self.report), replica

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

    def _park(self, tenure: Tenure, replica: Replica) -> None:
        """A worker that is stopping leaves its runs to be adopted instead."""
        if not self.stopping.is_set():
            awaited = replica.awaited()
            with contextlib.suppress(Parked):
                tenure.write(*_PARK, awaited=awaited)
                for question in awaited:
                    self.report(f"job {tenure.job} waits for question {question}")

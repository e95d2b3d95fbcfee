"""The Python API behind `fumehood jobs`, and the fleet's part of `fumehood approvals`."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.approvals import shortened
from fumehood.policy import Layer, PolicyReader, parse_policy
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import Closing, PathLike, workspace_at
from fumehood.runtime.workflows.definition.parsing import read_source
from fumehood.runtime.workflows.run_spec import spec_for
from fumehood.runtime.workflows.view import Run, approval_label, only_match

from .address import VARIABLE, DbAddress, UnreachableError, queue_name
from .connection import DbConnection, Row
from .git import commit_of, git_folder, make_branch
from .job import FleetRole, Job, WorkerStatus, checked
from .questions import YESES, Inbox, yeses
from .schema.migration import check_version, is_admin, is_empty, migrate
from .schema.privileges import ALIVE
from .sources import pinned, source_url

if TYPE_CHECKING:
    from fumehood.runtime.workflows.store import RunStore

_POLL_SECONDS = 0.25
# What the engine raises over values that a member or a worker has made up.
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_JOBS = """
    SELECT id, name, extract(epoch FROM created)::float, cancelled_by, questions, state,
        requester, source, commit, queue, worker, worker_role, has_changes, may_read
    FROM fumehood.job_list WHERE starts_with(id, %(start)s) ORDER BY created DESC LIMIT %(most)s
"""
_WORKERS = f"""
    SELECT id, host, queue, slots, running, {ALIVE}, extract(epoch FROM seen)::float, role
    FROM fumehood.worker_list ORDER BY started
"""
_ROLES = """
    SELECT rolname, is_worker, coalesce(queues, '{}'), reads_all
    FROM fumehood.roles JOIN pg_roles ON oid = role ORDER BY is_worker, rolname
"""
_FORGET = """
    WITH gone AS (
        DELETE FROM fumehood.workers WHERE seen < now() - lease - %(days)s * interval '1 day')
    SELECT id FROM fumehood.jobs JOIN dbos.workflow_status ON workflow_uuid = id
    WHERE status NOT IN ('PENDING', 'ENQUEUED') AND created < now() - %(days)s * interval '1 day'
    LIMIT 1000
"""


class Fleet(Inbox, Closing):
    """A fleet's client, logged in with `url`, by default FUMEHOOD_DATABASE_URL."""

    def __init__(self, url: str | None = None, *, home: PathLike | None = None) -> None:
        if (address := DbAddress.find(url)) is None:
            fix = f"set {VARIABLE} to postgresql://ROLE@HOST/NAME"
            raise FumehoodError("jobs need the fleet's database", fix=fix)
        self._home = home
        with ExitStack() as stack:
            self._db = DbConnection(address)
            stack.callback(self._db.close)
            if not (is_empty(self._db) and is_admin(self._db)):  # Then `admit` sets it up.
                check_version(self._db)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _store(self) -> "RunStore":
        """Opened on first use, since submitting and answering do without DBOS."""
        from fumehood.runtime.workflows.store import RunStore

        store = self._stack.enter_context(RunStore(self._home, self._db.address.url, migrate=False))
        logging.getLogger("dbos").setLevel(logging.ERROR)  # Its warnings quote rows as they are.
        return store

    @explained()
    def submit(
        self,
        file: PathLike,
        source: PathLike,
        revision: str = "",
        *,
        inputs: Mapping[str, object] | None = None,
        queue: str = "default",
        policy: PathLike | None = None,
    ) -> str:
        """Returns the job's id. The workflow and the revision's commit are fixed now."""
        url, text, rules = source_url(os.fspath(source)), read_source(file), None
        if policy is not None:
            path = os.path.abspath(os.path.expanduser(policy))
            parse_policy(
                rules := PolicyReader(path, Layer.GIVEN).read() or b"", path, Layer.PROJECT
            )
        with tempfile.TemporaryDirectory() as empty:
            where: dict[str, Any] = {"workspace": empty, "home": self._home}
            spec = spec_for(text, os.fspath(file), inputs=inputs, with_skills=False, **where)
            commit = pinned(url, revision.strip(), Path(empty), os.getcwd())
        self._db.rows(
            "SELECT fumehood.submit(%(id)s, %(name)s, %(queue)s, %(url)s, %(commit)s, %(rules)s, "
            "%(order)s::jsonb, %(priority)s::int)",
            id=spec.id,
            name=spec.name,
            queue=queue_name(queue),
            url=url,
            commit=commit,
            rules=rules,
            order=json.dumps(spec.plain() | {"workspace": "", "file": os.path.basename(file)}),
            priority=spec.priority,
        )
        return spec.id

    def jobs(self, most: int = 100) -> list[Job]:
        """The latest jobs, newest first, without their steps."""
        rows = self._db.rows(_JOBS, start="", most=most)
        readable = [row[0] for row in rows if row[-1]]
        runs = self._runs(readable) if readable else {}
        return [_job(row, runs.get(row[0])) for row in rows]

    def _runs(self, ids: list[str]) -> dict[str, Run]:
        """A job that cannot be read must not hide the others."""
        try:
            return {run.id: checked(run) for run in self._store.runs(workflow_ids=ids)}
        except FumehoodError as error:
            if error.__cause__:  # It is the database that has failed.
                raise
        except _UNREADABLE:
            pass
        half = len(ids) // 2
        return self._runs(ids[:half]) | self._runs(ids[half:]) if half else {}

    def _row(self, job_id: str) -> Row:
        rows = self._db.rows(_JOBS, start=job_id.lower() if job_id.isalnum() else "none", most=2)
        return only_match(rows, "job", job_id, "fumehood jobs list")

    def job(self, job_id: str) -> Job:
        key, *_, is_readable = row = self._row(job_id)
        if not is_readable:
            return _job(row, None)
        try:
            run: Run | None = self._vouched(checked(self._store.run(key)))
        except (FumehoodError, *_UNREADABLE):
            run = self._runs([key]).get(key)
        return _job(self._row(key), run)

    def _vouched(self, run: Run) -> Run:
        """A worker records the steps, so its word that one was approved is not enough."""
        units = (unit for s in run.steps if s.kind == "approve" for unit in s.items or (s,))
        claims = [unit for unit in units if unit.state == "done" and unit.output != []]
        given = yeses(self._db.rows(YESES, job=run.id)) if claims else []
        known = {(stored.command, by) for stored, _, by in given}
        for unit in claims:
            if (approval_label(run.id, unit.id), str(unit.output)) not in known:
                why = f"its worker has recorded a yes to step {unit.id} that nobody gave"
                return replace(run, state="failed", why=why, code=125, steps=(), outputs={})
        return run

    def watch(self, job_id: str) -> Iterator[Job]:
        """The job each time that it has changed, until it ends. An outage is waited out."""
        yield (last := self.job(job_id))
        while not last.has_ended:
            time.sleep(_POLL_SECONDS)
            with suppress(UnreachableError):
                if (job := self.job(last.id)) != last:
                    yield (last := job)

    def cancel(self, job_id: str) -> Job:
        """A worker ends its running steps. None of its changes come back."""
        if (job := self.job(job_id)).has_ended:
            raise FumehoodError(f"job {job.id} has ended already: {job.state}", Outcome.REFUSED)
        self._db.rows("SELECT fumehood.cancel(%(id)s)", id=job.id)
        return self.job(job.id)

    def patch(self, job_id: str) -> bytes:
        """Its changes, for `git apply` on its commit. A job that failed has those made so far."""
        query, row = "SELECT patch FROM fumehood.jobs WHERE id = %(id)s", self._row(job_id)
        if not (found := self._db.rows(query, id=row[0])):
            fix = "the administrator can let you: fumehood jobs admit ROLE --read-all"
            raise FumehoodError(f"only {row[6]} may read job {row[0]}", Outcome.REFUSED, fix)
        if (patch := found[0][0]) is None:
            job = self.job(job_id)
            outcome = Outcome.FAILED if job.has_ended else Outcome.HELD
            message = f"job {job.id} has no result; its state is {job.state}"
            raise FumehoodError(message, outcome, f"fumehood jobs status {job.id}")
        return bytes(patch)

    @explained()
    def fetch(self, job_id: str, repository: PathLike = ".", *, branch: str | None = None) -> str:
        """Makes its changes a commit on a new branch, by default job/ID. Returns the commit's id.

        The working tree, the index and the other branches are not touched.
        """
        key, name, created, _, _, _, requester, _, parent, *_ = self._row(job_id)
        if not (patch := self.patch(key)):
            raise FumehoodError(f"job {key} has changed nothing", Outcome.REFUSED)
        root = workspace_at(repository)
        if not (git := find_program("git", root, SYSTEM_PATH)):
            raise FumehoodError("git is not installed", Outcome.FAILED, "install git")
        folder = git_folder(root)
        message = f"{shortened(name, 200)}\n\nFumehood-Job: {shortened(key, 40)}"
        commit = commit_of(git, folder, parent, patch, message, requester, int(created))
        make_branch(git, folder, branch or f"job/{key}", commit)
        return commit

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(*row) for row in self._db.rows(_WORKERS)]

    def admit(
        self, role: str, *, worker: bool = False, queues: Sequence[str] = (), read_all: bool = False
    ) -> None:
        """Gives a role a person's rights or a worker's, in place of those that it had.

        With no `queues`, a person may use any, and a worker serves `default`. Only the
        administrator may do this. The first call creates the tables.
        """
        if worker and read_all:
            raise FumehoodError("a worker reads only the jobs that it takes")
        names = [queue_name(name) for name in ([queues] if isinstance(queues, str) else queues)]
        if is_empty(self._db):
            from fumehood.runtime.workflows.store import RunStore

            RunStore(self._home, self._db.address.url).close()
            migrate(self._db)
        self._db.rows(
            "SELECT fumehood.admit(%(role)s, %(worker)s, %(queues)s, %(read_all)s)",
            role=role,
            worker=worker,
            queues=names or None,
            read_all=read_all,
        )

    def revoke(self, role: str) -> None:
        """Takes all its rights, at once. Other workers take over a worker's jobs."""
        self._db.rows("SELECT fumehood.revoke(%(role)s)", role=role)

    def roles(self) -> list[FleetRole]:
        return [FleetRole(a, b, tuple(queues), d) for a, b, queues, d in self._db.rows(_ROLES)]

    def gc(self, *, keep_days: float = 30) -> int:
        """Forgets the jobs that have ended and are older, and says how many. As for `admit`."""
        if not 0 <= keep_days < 1e5:
            raise FumehoodError("the days to keep must be a number, 0 or more")
        count = 0
        while ids := [row[0] for row in self._db.rows(_FORGET, days=keep_days)]:
            self._store.client.delete_workflows(ids)
            self._db.rows("DELETE FROM fumehood.jobs WHERE id = ANY(%(ids)s)", ids=ids)
            count += len(ids)
        return count


def _job(row: Row, run: Run | None) -> Job:
    key, name, created, cancelled_by, questions, state, *own = row
    if not own[-1]:
        run = Run(key, name, state, "", created, code={"done": 0, "failed": 1}.get(state))
    run = run or Run(key, name, "failed", "", created, "it cannot be read", code=125)
    if cancelled_by and run.state not in ("done", "failed"):
        run = replace(run, state="cancelled", why=f"by {cancelled_by}")
    elif run.state == "waiting" and not questions:  # It was answered, and a worker is on its way.
        run = replace(run, state="queued")
    is_open = run.state in ("queued", "running", "waiting")
    run = replace(run, questions=tuple(questions) if is_open else ())
    names = ("requester", "repository", "commit", "queue", "worker", "worker_role")
    shared = {field.name: getattr(run, field.name) for field in fields(Run)}
    return Job(**shared, **dict(zip((*names, "has_changes", "is_readable"), own, strict=True)))

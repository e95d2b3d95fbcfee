"""`fumehood jobs`."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.result import count

from ..options import combine, input_option, json_option, workspace, workspace_option
from ..output import print_diff, print_json, print_table, say, when
from .command import approval_hints, parse_inputs, print_outputs
from .database import database_option, fleet
from .graph import draw_graph

if TYPE_CHECKING:
    from fumehood.runtime.fleet.fleet import Fleet
    from fumehood.runtime.fleet.job import FleetRole, Job


_job_argument = combine(database_option, click.argument("job_id", metavar="ID"))


def _headline(job: "Job") -> str:
    state = "failed" if job.state == "failed" else f"is {job.state}"
    return shortened(
        f"job {job.id} ({job.name}) {state}" + (f": {job.why}" if job.why else ""), 2000
    )


def _next_steps(job: "Job") -> Iterator[str]:
    yield from approval_hints(job.questions)
    if job.has_changes and job.has_ended and job.is_readable:
        yield f"  see   fumehood jobs patch {shortened(job.id, 40)}"
        yield f"  get   fumehood jobs fetch {shortened(job.id, 40)}"


def _follow(client: "Fleet", job_id: str) -> int:
    printed: dict[str, str] = {}
    for job in client.watch(job_id):
        lines = {
            step.id: shortened(
                f"{step.id} {step.state}" + (f": {step.why}" if step.why else ""), 600
            )
            for step in job.steps
            if step.state != "pending"
        }
        for key, line in (lines | {"": "\n".join([_headline(job), *_next_steps(job)])}).items():
            if printed.get(key) != line:
                say(f"fumehood: {line}")
            printed[key] = line
    print_outputs(job)
    return job.exit_code


@click.group()
@database_option
@workspace_option
def jobs() -> None:
    """Give workflows to a fleet of workers, and get their changes back."""


@jobs.command()
@database_option
@click.argument("file")
@click.option("--source", metavar="URL", required=True, help="The git repository to work on.")
@click.option("--revision", metavar="REF", default="", help="A branch, tag or commit of it.")
@input_option
@click.option("--queue", metavar="NAME", default="default", help="Which workers it is for.")
@click.option("--policy", metavar="FILE", help="Rules that bind it besides the worker's.")
@click.option("--watch", "follows", is_flag=True, help="Stay until it ends.")
def submit(file: str, given: tuple[str, ...], queue: str, follows: bool, **options: Any) -> int:
    """Queue a workflow, and print the job's id."""
    inputs, client = parse_inputs(given), fleet()
    job_id = client.submit(file, inputs=inputs, queue=queue, **options)
    click.echo(job_id)
    if not any(w.alive and w.queue == queue.strip().lower() for w in client.workers()):
        say(f"fumehood: no worker serves the queue {queue} just now; the job waits for one.")
    return _follow(client, job_id) if follows else 0


@jobs.command("list")
@database_option
@json_option
@click.option("--most", type=click.IntRange(1, 10_000), default=100, show_default=True, metavar="N")
def list_(as_json: bool, most: int) -> None:
    """List the newest jobs, of every requester."""
    found = fleet().jobs(most)
    if as_json:
        print_json([job.to_json() for job in found])
    else:
        rows = ((j.id, when(j.created), j.state, j.requester, j.name, j.repository) for j in found)
        print_table(("ID", "QUEUED", "STATE", "BY", "NAME", "SOURCE"), rows, "there are no jobs.")


@jobs.command()
@json_option
@_job_argument
def status(job_id: str, as_json: bool) -> None:
    """Draw a job's graph, with each step's state."""
    job = fleet().job(job_id)
    if as_json:
        print_json(job.to_json())
        return
    facts = f"by {job.requester}, on {job.repository} at {job.commit[:12]}"
    facts += f", last with worker {job.worker} (role {job.worker_role})" if job.worker else ""
    facts = shortened(facts, 2000) + ("" if job.is_readable else "\nIts steps are private.")
    click.echo("\n".join([_headline(job), facts, *map(visible, draw_graph(job.steps))]))
    for line in _next_steps(job):
        click.echo(line)


@jobs.command()
@_job_argument
def watch(job_id: str) -> int:
    """Follow a job until it ends, and exit as its workflow would."""
    return _follow(fleet(), job_id)


@jobs.command()
@_job_argument
def cancel(job_id: str) -> None:
    """End a job of your own. None of its changes come back."""
    say(f"fumehood: {_headline(fleet().cancel(job_id))}")


@jobs.command()
@_job_argument
def patch(job_id: str) -> None:
    """Print a job's changes, for `git apply`."""
    data = fleet().patch(job_id)
    if not data:
        say("fumehood: the job has changed nothing.")
    elif os.isatty(1):
        roles = {"+": "added", "-": "removed", "@": "hunk", "d": "file"}
        lines = data.decode(errors="surrogateescape").removesuffix("\n").split("\n")
        print_diff((roles.get(line[:1], ""), line) for line in lines)
    else:
        sys.stdout.buffer.write(data)


@jobs.command()
@workspace_option
@_job_argument
@click.option("--branch", metavar="NAME", help="A new branch. By default job/ID.")
def fetch(job_id: str, branch: str | None) -> None:
    """Make a job's changes a commit in this repository, and print its id."""
    commit = (client := fleet()).fetch(job_id, workspace(), branch=branch)
    job = client.job(job_id)
    click.echo(commit)
    name = shortened(branch or f"job/{job.id}", 400)
    say(f"fumehood: {_headline(job)}\n  see   git show {name}")


@jobs.command()
@database_option
@json_option
def workers(as_json: bool) -> None:
    """List the fleet's workers."""
    found = fleet().workers()
    if as_json:
        print_json([asdict(worker) for worker in found])
        return
    rows = (
        (
            w.id,
            w.role,
            w.host,
            w.queue,
            f"{w.running}/{w.concurrency}",
            "alive" if w.alive else "dead",
            when(w.seen),
        )
        for w in found
    )
    header = ("ID", "ROLE", "HOST", "QUEUE", "JOBS", "STATE", "SEEN")
    print_table(header, rows, "there are no workers.")


@jobs.command()
@database_option
@click.argument("role")
@click.option("--worker", is_flag=True, help="It is a worker's role, not a person's.")
@click.option(
    "--queue",
    "queues",
    metavar="NAME",
    multiple=True,
    help="A queue that it may use. By default any for a person, and `default` for a worker.",
)
@click.option("--read-all", is_flag=True, help="The person may read other people's jobs.")
def admit(role: str, **rights: Any) -> None:
    """As the administrator: give a database role to a person or to a worker."""
    (client := fleet()).admit(role, **rights)
    for found in (found for found in client.roles() if found.id == role):
        say(f"fumehood: {shortened(role, 100)} may now {_rights(found)}.")


def _rights(role: "FleetRole") -> str:
    where = f"the queue {', '.join(role.queues)}" if role.queues else "any queue"
    if role.worker:
        return f"run the jobs of {where}"
    return f"submit and answer in {where}, and read {'all' if role.read_all else 'its own'} jobs"


@jobs.command()
@database_option
@click.argument("role")
def revoke(role: str) -> None:
    """As the administrator: take all rights from a person's or a worker's role."""
    fleet().revoke(role)
    say(f"fumehood: {shortened(role, 100)} has no rights in the fleet any more.")


@jobs.command()
@database_option
@json_option
def roles(as_json: bool) -> None:
    """As the administrator: list the roles that are admitted."""
    found = fleet().roles()
    if as_json:
        print_json([asdict(role) for role in found])
    else:
        rows = ((r.id, "worker" if r.worker else "person", _rights(r)) for r in found)
        print_table(("ROLE", "OF A", "MAY"), rows, "no role is admitted.")


@jobs.command()
@database_option
@click.option("--keep-days", type=float, default=30, show_default=True, metavar="N")
def gc(keep_days: float) -> None:
    """As the administrator: forget old jobs that have ended, with their patches."""
    say(f"fumehood: forgot {count(fleet().gc(keep_days=keep_days), 'job')}.")

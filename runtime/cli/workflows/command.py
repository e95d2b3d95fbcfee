"""`fumehood workflow`, with the setup and output that `schedule` and `jobs` reuse."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count

from ..calls import backend_options
from ..options import (
    WorkspaceGroup,
    combine,
    input_option,
    json_option,
    model_options,
    policy_option,
    skill_option,
    wait_option,
    workspace,
)
from ..output import print_json, print_table, say, when
from ..progress import pull_progress
from ..terminal import password_prompt, prompt
from .graph import draw_graph

if TYPE_CHECKING:
    from fumehood.runtime.workflows.view import Run
    from fumehood.runtime.workflows.workflows import Workflows

_resume_options = combine(
    wait_option("When only answers from elsewhere are missing, wait so long for one."), json_option
)
_run_options = combine(
    _resume_options,
    skill_option("On whose behalf every step acts."),
    policy_option,
    backend_options,
    model_options("For `agent` steps and the planner."),
)


def callbacks() -> dict[str, Any]:
    """The prompts and event handlers for `Workflows` and `Schedules`."""
    from ..reporter import Reporter

    reporter = Reporter()
    return {
        "ask": reporter.wrap_prompt(prompt()),
        "ask_password": password_prompt(),
        "on_event": reporter.step_event,
        "on_pull": pull_progress(),
    }


def _workflows(wait: float = 0) -> "Workflows":
    from fumehood.runtime.workflows.workflows import Workflows

    return click.get_current_context().with_resource(
        Workflows(workspace(), wait=wait, **callbacks())
    )


def approval_hints(questions: Sequence[str]) -> Iterator[str]:
    for question in questions[:5]:
        for label, verb in (("see", "show"), ("yes", "allow"), ("no", "deny")):
            yield f"  {label:<5} fumehood approvals {verb} {shortened(question, 40)}"


def _headline(run: "Run") -> str:
    why = f": {run.why}" if run.why else ""
    return shortened(
        f"run {run.id} ({run.name}) is {run.state}{why}".replace("is failed", "failed"), 2000
    )


def _next_steps(run: "Run") -> Iterator[str]:
    if run.state == "waiting":
        yield from approval_hints(run.questions)
    if run.state in ("waiting", "stopped"):
        yield f"  then  fumehood workflow resume {shortened(run.id, 200)}"


def parse_inputs(given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if "=" not in pair:
            raise FumehoodError(f"write an input as NAME=VALUE, not {pair!r}")
    return dict(pair.split("=", 1) for pair in given)


def print_outputs(run: "Run") -> None:
    from fumehood.runtime.workflows.definition.expressions import as_text

    for name, value in run.outputs.items():
        click.echo(shortened(f"{name}={as_text(value)}", 2 << 20))


def report_run(run: "Run", as_json: bool) -> int:
    say("\n".join([f"fumehood: {_headline(run)}", *_next_steps(run)]))
    if run.state == "failed":
        say(f"  see   fumehood workflow status {shortened(run.id, 200)}")
        if any(step.state == "failed" and step.kind != "plan" for step in run.steps):
            say(f"  retry fumehood workflow resume --retry {shortened(run.id, 200)}")
    if as_json:
        print_json(run.to_json())
    else:
        print_outputs(run)
    return run.exit_code


@click.group(cls=WorkspaceGroup)
def workflow() -> None:
    """Run workflows that survive a crash, and wait days for a yes."""


@workflow.command()
@click.argument("file")
def check(file: str) -> None:
    """Validate a workflow, and draw its graph. Nothing is run."""
    steps = _workflows().check(file)
    click.echo("\n".join(draw_graph(steps, with_states=False)))
    say(f"fumehood: {shortened(file, 400)} is valid, with {count(len(steps), 'step')}.")


@workflow.command()
@_run_options
@input_option
@click.argument("file")
def run(file: str, given: tuple[str, ...], wait: float, as_json: bool, **options: Any) -> int:
    """Run a workflow. It exits with 75 if it is left waiting for an answer."""
    return report_run(_workflows(wait).run(file, parse_inputs(given), **options), as_json)


@workflow.command()
@_run_options
@click.argument("goal")
def plan(goal: str, wait: float, as_json: bool, **options: Any) -> int:
    """Let a model draft a workflow. It runs once you have said yes."""
    return report_run(_workflows(wait).plan(goal, **options), as_json)


@workflow.command()
@_resume_options
@click.option("--retry", is_flag=True, help="If it has failed, go on from its failed steps.")
@click.option("--force", is_flag=True, help="Even from one that had reached the network.")
@click.argument("run_id", metavar="ID")
def resume(run_id: str, wait: float, as_json: bool, retry: bool, force: bool) -> int:
    """Go on with a run that waits, or was stopped, killed or has failed."""
    return report_run(_workflows(wait).resume(run_id, retry=retry, force=force), as_json)


@workflow.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the runs, of every workspace, newest first."""
    runs = _workflows().runs()
    if as_json:
        print_json([run.to_json() for run in runs])
    else:
        rows = ((r.id, when(r.created), r.state, r.name, r.workspace) for r in runs)
        print_table(("ID", "BEGUN", "STATE", "NAME", "WORKSPACE"), rows, "there are no runs.")


@workflow.command()
@json_option
@click.argument("run_id", metavar="ID")
def status(run_id: str, as_json: bool) -> None:
    """Draw a run's graph, with each step's state."""
    found = _workflows().status(run_id)
    if as_json:
        print_json(found.to_json())
    else:
        click.echo("\n".join([_headline(found), *draw_graph(found.steps), *_next_steps(found)]))


@workflow.command()
@click.argument("run_id", metavar="ID")
def cancel(run_id: str) -> None:
    """End a run's steps, and close its questions. What has landed stays."""
    say(f"fumehood: {_headline(_workflows().cancel(run_id))}")


@workflow.command()
@click.option("--keep-days", type=float, default=30, show_default=True, metavar="N")
def gc(keep_days: float) -> None:
    """Forget the runs that ended long ago."""
    say(f"fumehood: forgot {count(_workflows().gc(keep_days=keep_days), 'run')}.")

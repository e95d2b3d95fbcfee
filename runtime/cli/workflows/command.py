"""`workflow`."""

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import Answer, Question, shortened, visible
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import count
from fumehood.runtime.state.diffs import Line

from ..calls import backend_options
from ..options import F, json_option, policy_option, workspace, workspace_option
from ..output import print_json, print_table, say, when
from ..progress import pull_progress
from ..terminal import password_prompt, prompt
from .graph import drawn

if TYPE_CHECKING:
    from fumehood.runtime.workflows.view import Run
    from fumehood.runtime.workflows.workflows import Workflows

_KEPT_BACK = 10_000


class Teller:
    """Tells what the steps do, but not into the middle of a question."""

    def __init__(self, ask: Ask | None) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._later: list[str] | None = None

    def event(self, step: str, event: str, text: str) -> None:
        if event == "output":
            lines = [f"{step} | {shortened(text.expandtabs(), 20_000)}"]
        elif event == "note":
            lines = [visible(line) for line in text.split("\n")]
            lines = [line.replace("fumehood:", f"fumehood: {step}:", 1) for line in lines]
        else:
            words = {"waiting": "waits for question", "again": "did not succeed:", "calls": "calls"}
            rest = words.get(event, event + ":" * bool(text)), shortened(text, 600)
            lines = [f"fumehood: {step} {' '.join(rest)}".rstrip()]
        with self._lock:
            if self._later is None:
                say("\n".join(lines))
            else:
                self._later += lines
                del self._later[:-_KEPT_BACK]

    def ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        with self._lock:
            self._later = later = list[str]()
        try:
            return self._ask(question, lines, is_waiting) if self._ask else None
        finally:
            with self._lock:
                self._later = None
                say("\n".join(later))


def _workflows(wait: float = 0) -> "Workflows":
    from fumehood.runtime.workflows.workflows import Workflows

    teller = Teller(ask := prompt())
    made = Workflows(
        workspace(),
        ask=ask and teller.ask,
        wait=wait,
        on_event=teller.event,
        ask_password=password_prompt(),
        on_pull=pull_progress(),
    )
    return click.get_current_context().with_resource(made)


def _going_options(command: F) -> F:
    text = "When only answers from elsewhere are missing, wait so long for one."
    wait = click.option("--wait", type=click.FloatRange(min=0), default=0, metavar="S", help=text)
    return workspace_option(wait(json_option(command)))


def _order_options(command: F) -> F:
    for option in (
        click.option("--base-url", metavar="URL", help="Another server that speaks that protocol."),
        click.option("--model", metavar="PROVIDER:NAME", help="For `agent` steps and the planner."),
        backend_options,
        policy_option,
        click.option("--skill", metavar="NAME|PATH", help="On whose behalf every step acts."),
    ):
        command = option(command)
    return _going_options(command)


def _headline(run: "Run") -> str:
    why = f": {run.why}" * bool(run.why)
    return shortened(
        f"run {run.id} ({run.name}) is {run.state}{why}".replace("is failed", "failed"), 2000
    )


def _next_steps(run: "Run") -> Iterator[str]:
    for question in run.questions[:5] if run.state == "waiting" else ():
        for label, verb in (("see", "show"), ("yes", "allow"), ("no", "deny")):
            yield f"  {label:<5} fumehood approvals {verb} {shortened(question, 40)}"
    if run.state in ("waiting", "stopped"):
        yield f"  then  fumehood workflow resume {shortened(run.id, 200)}"


def inputs_from(given: tuple[str, ...]) -> dict[str, str]:
    for pair in (pair for pair in given if "=" not in pair):
        raise FumehoodError(f"write an input as NAME=VALUE, not {pair!r}")
    return dict(pair.split("=", 1) for pair in given)


def ended(run: "Run", as_json: bool) -> int:
    from fumehood.runtime.workflows.expressions import as_text

    say("\n".join([f"fumehood: {_headline(run)}", *_next_steps(run)]))
    if run.state == "failed":
        say(f"  see   fumehood workflow status {shortened(run.id, 200)}")
    if run.state == "failed" and any(
        step.state == "failed" and step.kind != "plan" for step in run.steps
    ):
        say(f"  retry fumehood workflow resume --retry {shortened(run.id, 200)}")
    if as_json:
        print_json(run.to_json())
    for name, value in () if as_json else run.outputs.items():
        click.echo(shortened(f"{name}={as_text(value)}", 2 << 20))
    return run.exit_code


@click.group()
@workspace_option
def workflow() -> None:
    """Run workflows that survive a crash, and wait days for a yes."""


@workflow.command()
@workspace_option
@click.argument("file")
def check(file: str) -> None:
    """Validate a workflow, and draw its graph. Nothing is run."""
    steps = _workflows().check(file)
    click.echo("\n".join(drawn(steps, with_states=False)))
    say(f"fumehood: {shortened(file, 400)} is valid, with {count(len(steps), 'step')}.")


@workflow.command()
@_order_options
@click.option("--input", "-i", "given", metavar="NAME=VALUE", multiple=True, help="Set an input.")
@click.argument("file")
def run(file: str, given: tuple[str, ...], wait: float, as_json: bool, **options: Any) -> int:
    """Run a workflow. It exits with 75 if it is left waiting for an answer."""
    return ended(_workflows(wait).run(file, inputs_from(given), **options), as_json)


@workflow.command()
@_order_options
@click.argument("goal")
def plan(goal: str, wait: float, as_json: bool, **options: Any) -> int:
    """Let a model draft a workflow. It runs once you have said yes."""
    return ended(_workflows(wait).plan(goal, **options), as_json)


@workflow.command()
@_going_options
@click.option("--retry", is_flag=True, help="If it has failed, go on from its failed steps.")
@click.option("--force", is_flag=True, help="Even from one that had reached the network.")
@click.argument("run_id", metavar="ID")
def resume(run_id: str, wait: float, as_json: bool, retry: bool, force: bool) -> int:
    """Go on with a run that waits, or was stopped, killed or has failed."""
    return ended(_workflows(wait).resume(run_id, retry=retry, force=force), as_json)


@workflow.command("list")
@workspace_option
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
@workspace_option
@json_option
@click.argument("run_id", metavar="ID")
def status(run_id: str, as_json: bool) -> None:
    """Draw a run's graph, with each step's state."""
    found = _workflows().status(run_id)
    if as_json:
        print_json(found.to_json())
    else:
        click.echo("\n".join([_headline(found), *drawn(found.steps), *_next_steps(found)]))


@workflow.command()
@workspace_option
@click.argument("run_id", metavar="ID")
def cancel(run_id: str) -> None:
    """End a run's steps, and close its questions. What has landed stays."""
    say(f"fumehood: {_headline(_workflows().cancel(run_id))}")


@workflow.command()
@workspace_option
@click.option("--keep-days", type=float, default=30, show_default=True, metavar="N")
def gc(keep_days: float) -> None:
    """Forget the runs that ended long ago."""
    say(f"fumehood: forgot {count(_workflows().gc(keep_days=keep_days), 'run')}.")

"""`fumehood schedule`."""

import shlex
from dataclasses import asdict, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.diffs import lines_of

from ..calls import backend_options
from ..options import (
    WorkspaceGroup,
    input_option,
    json_option,
    model_options,
    policy_option,
    skill_option,
    workspace,
)
from ..output import print_json, print_table, say
from .command import callbacks, parse_inputs, report_run

if TYPE_CHECKING:
    from fumehood.runtime.schedules.schedules import Schedules
    from fumehood.runtime.schedules.view import Schedule


def _schedules() -> "Schedules":
    from fumehood.runtime.schedules.schedules import Schedules

    return click.get_current_context().with_resource(Schedules(workspace(), **callbacks()))


def _time(moment: datetime | None) -> str:
    return moment.strftime("%Y-%m-%d %H:%M %Z") if moment else "paused"


def _to_json(found: "Schedule") -> dict[str, object]:
    facts = {f.name: getattr(found, f.name) for f in fields(found) if not f.name.startswith("_")}
    return facts | {"next": found.next and found.next.isoformat()}


def _facts(found: "Schedule") -> list[str]:
    facts = (
        (label, "paused" if found.paused and label == "next" else text)
        for label, text in found.facts()
    )
    return [f"  {label:<9} {shortened(text, 1000)}" for label, text in facts]


def _warn_if_no_worker(schedules: "Schedules") -> None:
    if not schedules.has_worker:
        say("fumehood: no worker is running, and schedules run only while one is.")
        say("  now   fumehood worker\n  keep  fumehood schedule unit --install")


@click.group(cls=WorkspaceGroup)
def schedule() -> None:
    """Run a workflow, a command or a task by the clock."""


@schedule.command()
@click.option("--cron", metavar="LINE", help='When, in five fields: "30 2 * * mon-fri".')
@click.option("--every", metavar="TIME", help="Or how often, from now on: 15m, 6h, 1d.")
@click.option("--zone", metavar="NAME", help="As in Europe/Berlin. By default this machine's.")
@click.option("--workflow", metavar="FILE", help="Run this workflow, as it is now.")
@click.option("--task", metavar="TEXT", help="Or let a model do this task.")
@input_option
@click.option("--missed", metavar="once|skip|all", default="once", help="Times that no worker saw.")
@click.option("--overlap", metavar="skip|wait|replace|allow", help="If the last run has not ended.")
@click.option("--tool", "tools", metavar="NAME", multiple=True, help="Allow only these tools.")
@click.option("--timeout", type=float, metavar="S", help="For the command or the task.")
@skill_option("On whose behalf it acts.")
@policy_option
@backend_options
@model_options("For a task, or `agent` steps.")
@click.argument("name")
@click.argument("words", metavar="[-- COMMAND [ARG...]]", nargs=-1)
def add(
    name: str, words: tuple[str, ...], given: tuple[str, ...], tools: tuple[str, ...], **more: Any
) -> None:
    """Add a schedule. A COMMAND of one word is a line for the shell."""
    command = (words[0] if len(words) == 1 else shlex.join(words)) if words else None
    schedules = _schedules()
    added = schedules.add(
        name, command=command, inputs=parse_inputs(given), tools=tools or None, **more
    )
    say("\n".join([f"fumehood: added the schedule {added.name}.", *_facts(added)]))
    _warn_if_no_worker(schedules)


@schedule.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the schedules, of every workspace."""
    schedules = _schedules()
    found = schedules.list()
    if as_json:
        print_json([_to_json(one) for one in found])
        return
    last = ([f.state for f in schedules.history(one.name, limit=1)] or ["-"] for one in found)
    rows = [
        (s.name, s.when, _time(s.next), state, s.workspace)
        for s, (state,) in zip(found, last, strict=True)
    ]
    print_table(("NAME", "WHEN", "NEXT", "LAST", "WORKSPACE"), rows, "there are no schedules.")
    if not all(one.paused for one in found):
        _warn_if_no_worker(schedules)


@schedule.command()
@click.argument("name")
def show(name: str) -> None:
    """Show all that a schedule does."""
    found = _schedules().get(name)
    source = (f"  | {visible(line)}" for line in lines_of(found.source))
    click.echo("\n".join([found.name, *_facts(found), *source]))


@schedule.command()
@click.argument("name")
def pause(name: str) -> None:
    """Begin no more runs, until it is resumed."""
    _schedules().pause(name)
    say(f"fumehood: {visible(name)} is paused.")


@schedule.command()
@click.argument("name")
def resume(name: str) -> None:
    """Go on after a pause, whose times are not made up for."""
    (schedules := _schedules()).resume(name)
    say(f"fumehood: {visible(name)} is next due at {_time(schedules.get(name).next)}.")
    _warn_if_no_worker(schedules)


@schedule.command()
@json_option
@click.option("--limit", "-n", type=int, default=20, metavar="N", help="How many; by default 20.")
@click.argument("name")
def history(name: str, limit: int, as_json: bool) -> None:
    """List its times and what came of each, newest first."""
    found = _schedules().history(name, limit=limit)
    if as_json:
        print_json([asdict(f) | {"id": f.run, "time": f.time.isoformat()} for f in found])
    else:
        rows = ((_time(f.time), f.state, f.run or "-", f.why) for f in found)
        print_table(("TIME", "STATE", "RUN", "WHY"), rows, "none of its times is on record.")


@schedule.command()
@json_option
@click.argument("name")
def run(name: str, as_json: bool) -> int:
    """Run it once, now and here."""
    return report_run(_schedules().run(name), as_json)


@schedule.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a schedule. Runs that have begun go on."""
    _schedules().remove(name)
    say(f"fumehood: removed the schedule {visible(name)}.")


@schedule.command(cls=click.Command)
@click.option("--install", is_flag=True, help="Write it among this user's units.")
@click.option("--force", is_flag=True, help="Even over one that differs.")
def unit(install: bool, force: bool) -> None:
    """Print the systemd unit that keeps a worker alive."""
    from fumehood.runtime.schedules.unit import NAME, install_worker_unit, worker_unit

    if force and not install:
        raise FumehoodError("--force is for --install")
    if not install:
        click.echo(worker_unit(), nl=False)
        return
    say(f"fumehood: wrote {shortened(str(install_worker_unit(force=force)), 1000)}.")
    say(f"  start systemctl --user daemon-reload && systemctl --user enable --now {NAME}")
    say("  keep  loginctl enable-linger   # so that it also runs while you are logged out")

"""`fumehood doctor`."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from fumehood.approvals import visible
from fumehood.runtime.api.doctor import Check, doctor as examine
from fumehood.runtime.result import EXIT_CODES, Outcome

from ..calls import backend_options
from ..options import WorkspaceCommand, json_option, workspace
from ..output import print_json
from ..progress import pull_progress

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_SETTINGS = {"policy", "variables", "profiles"}
_CELLS = {"ok": "stopped", "warning": "unproven", "failed": "GOT THROUGH"}


@click.command(cls=WorkspaceCommand)
@json_option
@backend_options
@click.option(
    "--full", is_flag=True, help="Also run the containment probes, each with its control."
)
def doctor(as_json: bool, full: bool, backend: str | None, image: str | None) -> int:
    """Start a real sandbox, and name the fix for whatever is wrong."""
    checks = examine(workspace(), full=full, backend=backend, image=image, on_pull=pull_progress())
    if as_json:
        print_json([asdict(check) for check in checks])
    else:
        for check in (check for check in checks if not check.place):
            status = click.style(f"{check.status:<8}", fg=_COLOURS[check.status])
            click.echo(f"{status}{check.name:<11} {visible(check.detail)}")
            if check.fix:
                click.echo(f"{'':<8}{'fix':<12}{visible(check.fix)}")
        if probes := [check for check in checks if check.place]:
            _print_probes(probes)
    failed = {check.name for check in checks if check.status == "failed"}
    return EXIT_CODES[Outcome.INVALID if failed <= _SETTINGS else Outcome.FAILED] if failed else 0


def _print_probes(probes: Sequence[Check]) -> None:
    cells = {(probe.name, probe.place): probe.status for probe in probes}
    names, places = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    width = 12 if "failed" in cells.values() else 10
    click.echo()
    for line, label in enumerate(("", "a call tries to")):
        click.echo(f"{label:<30}{''.join(p.split()[line].ljust(width) for p in places)}".rstrip())
    for name in names:
        row = (cells.get((name, place), "warning") for place in places)
        styled = (click.style(_CELLS[status].ljust(width), fg=_COLOURS[status]) for status in row)
        click.echo(f"{name:<30}{''.join(styled)}")
    click.echo("\nstopped: and the same probe got through where it is allowed.")
    for why in dict.fromkeys(f"{p.name}: {p.detail}" for p in probes if p.status == "warning"):
        click.echo(f"unproven: {why}.")

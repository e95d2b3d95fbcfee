"""`doctor`."""

from dataclasses import asdict

import click

from fumehood.approvals import visible

from ..result import EXIT_CODES, Outcome
from .common import json_option, print_json, workspace, workspace_option

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@workspace_option
@json_option
def doctor(as_json: bool) -> int:
    """Start a real sandbox, and name the fix for whatever is wrong."""
    from ..doctor import doctor as examine

    checks = examine(workspace())
    if as_json:
        print_json([asdict(check) for check in checks])
    else:
        for check in checks:
            status = click.style(f"{check.status:<8}", fg=_COLOURS[check.status])
            click.echo(f"{status}{check.name:<12}{visible(check.detail)}")
            if check.fix:
                click.echo(f"{'':<8}{'fix':<12}{visible(check.fix)}")
    failed = {check.name for check in checks if check.status == "failed"}
    return EXIT_CODES[Outcome.INVALID if failed == {"policy"} else Outcome.FAILED] if failed else 0

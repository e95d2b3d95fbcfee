"""What the commands share: the workspace option, and ways to print."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from fumehood.approvals import shortened
from fumehood.runtime.state.diffs import Line

if TYPE_CHECKING:
    from fumehood.runtime.api.records import Records

F = TypeVar("F", bound=Callable[..., Any])


def _remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta["workspace"] = value


def workspace_option(command: F) -> F:
    """`-C` is taken both before and after the command's name."""
    text = "The workspace, if it is not the current directory."
    option = click.option(
        "-C", "folder", metavar="DIR", expose_value=False, callback=_remember, help=text
    )
    return option(command)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def policy_option(command: F) -> F:
    text = "One more policy file, beside yours."
    return click.option("--policy", metavar="FILE", multiple=True, help=text)(command)


def workspace() -> str:
    return str(click.get_current_context().meta.get("workspace", "."))


def records() -> "Records":
    from fumehood.runtime.api.records import Records

    return click.get_current_context().with_resource(Records(workspace()))


def say(text: str) -> None:
    """fumehood's own words, which the caller has made safe."""
    if text:
        click.echo(text, err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], empty: str) -> None:
    cells = [[shortened(cell, 100) for cell in row] for row in rows]
    if not cells:
        say(f"fumehood: {empty}")
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in (header, *cells):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_diff(lines: Iterable[Line]) -> None:
    from fumehood.approvals.sheet import Sheet

    sheet = Sheet(sys.stdout)
    sheet.write(sheet.rows(lines, barred=False))


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))

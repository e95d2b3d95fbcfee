"""Printing messages, tables, JSON and diffs."""

import json
import sys
import time
from collections.abc import Iterable, Sequence

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.state.diffs import Line


def say(text: str) -> None:
    """Print a message on stderr. The caller must have escaped any untrusted text in it."""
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
    from fumehood.approvals.render import QuestionRenderer

    renderer = QuestionRenderer(sys.stdout)
    renderer.write(renderer.rows(lines, barred=False))


def one_line(text: str, length: int) -> str:
    return shortened(" ".join(text[: 4 * length].split()), length)


def escape_lines(text: str) -> str:
    """Escape control characters, but keep the line breaks."""
    return "\n".join(map(visible, text.replace("\r\n", "\n").replace("\t", "    ").split("\n")))


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))

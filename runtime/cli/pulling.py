"""Showing that an image is being pulled."""

import os
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened
from fumehood.runtime.gate.confining.backends import OnPull

from .common import say

if TYPE_CHECKING:
    from rich.progress import Progress


def pull_progress() -> OnPull:
    """A bar on a terminal, and one line anywhere else."""
    bars: dict[str, Progress | None] = {}

    def show(image: str, done: int, total: int) -> None:
        if image not in bars:
            say(f"fumehood: pulling the image {shortened(image, 200)}")
            bars[image] = _bar() if os.isatty(2) else None
        if bar := bars[image]:
            bar.update(bar.task_ids[0], completed=done, total=total)
            if done == total:
                bar.stop()

    return show


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    click.get_current_context().with_resource(bar).add_task("", total=None)
    return bar

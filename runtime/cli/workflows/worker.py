"""`fumehood worker`."""

import itertools
import os
import signal
from collections.abc import Callable
from typing import Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.fleet.address import VARIABLE

from ..options import F, model_options
from ..output import say
from ..terminal import password_prompt
from .database import database, database_option


def _seconds(name: str, default: float, text: str) -> Callable[[F], F]:
    return click.option(
        name, type=float, default=default, show_default=True, metavar="S", help=text
    )


@click.command()
@database_option
@click.option(
    "--source",
    "sources",
    metavar="URL",
    multiple=True,
    envvar="FUMEHOOD_SOURCES",
    help="A repository that jobs may name; or, ending in /, all that lie below.",
)
@click.option("--queue", metavar="NAME", default="default", help="Whose jobs it takes.")
@click.option("--concurrency", default=4, show_default=True, metavar="N", help="Runs at a time.")
@_seconds("--lease", 30, "After so long a silence, its jobs are adopted.")
@_seconds("--wait", 0, "How long a run waits for an answer before it gives up its slot.")
@_seconds("--grace", 30, "How long runs get to finish after SIGTERM.")
@model_options("For the `agent` steps of jobs.")
def worker(**options: Any) -> None:
    """Run a fleet's jobs; or, with no database, this machine's schedules and waiting runs."""
    from fumehood.runtime.fleet.worker.worker import Worker

    def report(text: str) -> None:
        say(f"fumehood: {shortened(text, 1000)}")

    process = Worker(database(), ask_password=password_prompt(), report=report, **options)
    os.environ.pop(VARIABLE, None)  # Keep the database URL from git and its helpers.
    if options["sources"]:  # A job must not wait at a prompt that nobody watches.
        os.environ.setdefault("GIT_TERMINAL_PROMPT", "0")
    signal_count = itertools.count(1)

    def on_signal(number: int, _: object) -> None:
        """Stop gracefully. The third signal kills the process."""
        process.stop()
        if next(signal_count) > 1:
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, on_signal)
    try:
        process.run()
    except FumehoodError as error:
        if process.is_stuck:
            say(error.result.summary())
            os._exit(error.result.exit_code)
        raise

"""A task at a terminal: rendered replies, live output, diffs, and keys pressed meanwhile."""

import os

from ..reporter import Reporter


def task_reporter(workspace: str) -> Reporter:
    """A plain one, unless standard output and error are both a terminal that can redraw."""
    if not (os.isatty(1) and os.isatty(2)) or os.environ.get("TERM") == "dumb":
        return Reporter()
    from .terminal_reporter import TerminalReporter

    return TerminalReporter(workspace)

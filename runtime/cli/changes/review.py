"""Printing a diff or a diffstat, through the user's pager on a terminal."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

from fumehood.approvals import Question
from fumehood.approvals.diff import Diff
from fumehood.approvals.diffstat import line_of, total_of
from fumehood.approvals.render import QuestionRenderer
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.programs import find_program, path_outside
from fumehood.runtime.result import Outcome

from ..options import workspace
from ..output import print_json

_NOT_STARTED = (126, 127)


def print_review(
    diff: Diff, question: Question | None, stat: bool, as_json: bool, no_pager: bool
) -> None:
    if as_json:
        print_json([asdict(row) | {"risk": row.risk.name.lower()} for row in diff.stat()])
        return
    renderer, counted = QuestionRenderer(sys.stdout), diff.stat() if stat else []
    table = [*map(line_of, counted), total_of(counted)] if counted else []
    lines = chain(diff.notes(), table) if stat else diff
    rows = renderer.rows(lines, barred=question is not None)
    if question:
        opening = () if stat else renderer.overview(question, diff)
        summary = list(renderer.summary(question, diff))
        rows = chain(renderer.heading(question), opening, rows, summary)
    root = os.path.realpath(question.workspace if question else workspace())
    if no_pager or not (pager := _pager(root)):
        renderer.write(rows)
    else:
        _page(pager, root, renderer.text(rows))


def _pager(root: str) -> str | None:
    """A command for the shell. As in git, an empty one or `cat` means none."""
    if not sys.stdout.isatty():
        return None
    chosen = os.environ.get("FUMEHOOD_PAGER", os.environ.get("PAGER"))
    if chosen is None and os.environ.get("TERM") != "dumb" and find_program("less", root):
        return "less"
    return None if (chosen or "").strip() in ("", "cat") else chosen


def _page(pager: str, root: str, blocks: Iterable[str]) -> None:
    """The pager is never looked for in the workspace, where a call could have put one."""
    variables = {"LV": "-c", **os.environ, "PATH": path_outside(root)}
    variables["LESS"] = f"-R {os.environ.get('LESS', '-FX')}"
    process = subprocess.Popen(["/bin/sh", "-c", pager], stdin=subprocess.PIPE, env=variables)
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the pager's key.
    try:
        with contextlib.suppress(BrokenPipeError), process:
            assert process.stdin
            for block in blocks:
                process.stdin.write(block.encode(sys.stdout.encoding, "replace"))
                process.stdin.flush()
    finally:
        signal.signal(signal.SIGINT, earlier)
    if process.wait() in _NOT_STARTED:
        message = f"the pager {pager!r} could not be started"
        raise FumehoodError(message, Outcome.FAILED, "set PAGER to another, or add --no-pager")

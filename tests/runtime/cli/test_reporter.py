"""A workflow's events and its prompts share one terminal."""

import shlex

from support import FUMEHOOD
from support.terminal import Terminal
from support.workflows import flow


def test_a_workflow_asks_at_the_terminal_and_then_prints_its_steps(hood):
    file = flow(
        hood, {"id": "ok", "approve": "Go on?"}, {"id": "last", "needs": "ok", "run": "echo hi"}
    )
    terminal = Terminal(shlex.join([*FUMEHOOD, "workflow", "run", str(file)]))
    terminal.wait_for("later  ")
    terminal.child.send("y")
    terminal.wait_for("last | hi")
    assert terminal.end() == 0

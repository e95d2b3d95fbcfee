"""A step that takes long shows on a terminal, and leaves nothing behind."""

import shlex

from support import FUMEHOOD
from support.terminal import Terminal


def test_a_call_that_waits_says_so_and_keeps_the_commands_last_line(hood):
    line = shlex.join([*FUMEHOOD, "exec", "sh", "-c", "printf partial; touch a"])
    with hood.records()._history.lock(str(hood.ws)):
        terminal = Terminal(line)
        terminal.wait_for("fumehood: waiting for another apply in this workspace (")
    assert (terminal.end(), terminal.rows[:2]) == (
        0,
        ["partial", "fumehood: applied 1 change (a)."],
    )

"""`fumehood run` at a terminal."""

import shlex
import sys

from support.model import ScriptedModel, shell
from support.terminal import Terminal

SCRIPT = """
import runpy, sys

def audit(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        print("loaded:", {"rich", "prompt_toolkit"} & sys.modules.keys() or "neither")

sys.addaudithook(audit)
runpy.run_module("fumehood", run_name="__main__")
"""


def test_nothing_slow_is_imported_before_the_first_request_and_no_row_is_left_behind(hood):
    hood.write({"AGENTS.md": "Be brief.", "a": "one\n"})
    padded = "echo two > a #" + " " * 74 + "fumehood: agent wants"
    with ScriptedModel([shell(padded), "**Done**"]) as model:
        arguments = ("run", "--model", "openai:m", "--base-url", model.url, "change @a")
        terminal = Terminal(shlex.join([sys.executable, "-c", SCRIPT, *arguments]))
        assert terminal.end() == 0
    rows = terminal.rows
    assert next(row for row in rows if "loaded:" in row).startswith("loaded: neither")
    assert {"$ fumehood: agent wants", "  -one", "  +two"} - set(rows) == set()
    assert (rows[-1], terminal.cell("Done").bold) == ("┃ Done", True)

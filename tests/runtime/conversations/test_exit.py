"""A program need not close its `Conversation`."""

import subprocess
import sys

from support.model import ScriptedModel, shell

SCRIPT = """
import faulthandler, fumehood, sys
faulthandler.dump_traceback_later(40, exit=True)
print(fumehood.Conversation().run("do it", model="openai:m", base_url=sys.argv[1]).answer)
"""


def test_a_program_ends_with_a_conversation_left_open(hood):
    with ScriptedModel([shell("true"), "Done."]) as model:
        command = [sys.executable, "-c", SCRIPT, model.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Done.\n", "")

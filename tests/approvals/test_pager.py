"""The prompt's pager, through a pty and a terminal emulator."""

import contextlib
import shlex

import pexpect
import pytest

from support import FUMEHOOD, until
from support.model import ScriptedModel, shell
from support.terminal import Terminal

KEYS = "later  "


@pytest.fixture
def prompted(hood):
    with contextlib.ExitStack() as stack:

        def start(script):
            command = [*FUMEHOOD, "exec", "--skill", str(hood.skill()), "sh", "-c", script]
            term = Terminal(f"TERM=xterm {shlex.join(command)}")
            stack.callback(term.child.close, force=True)
            term.wait_for(KEYS)
            return term

        yield start


def press(term, keys, expected):
    """Waits until a row of the screen has the expected text."""

    def is_shown():
        with contextlib.suppress(pexpect.TIMEOUT):
            term.child.read_nonblocking(1 << 16, 0.05)
            return False
        return any(expected in row for row in term.rows)

    term.child.send(keys)
    until(is_shown)


def leave(term):
    term.child.send("q")
    term.wait_for(KEYS)


def test_a_large_change_is_reviewed_partly_applied_and_undone(hood, prompted):
    lines = "".join(f"line {n}\n" for n in range(100))
    hood.write({f"docs/{n:02}.md": f"page {n}\n{lines}" for n in range(25)} | {"zz.txt": "mine\n"})
    before = hood.snapshot()
    term = prompted("sed -i s/line/Line/ docs/*; echo needle >>docs/17.md; rm zz.txt")
    start = next(n for n, row in enumerate(term.rows) if " files, " in row)
    assert term.rows[start : start + 2] == [
        "│ 26 files, 1 deleted, +2,501 -2,501 lines",
        "│ delete                  -1  zz.txt",
    ]
    press(term, "v", "26 of 26 files picked")
    press(term, " ", "[ ] delete                  -1  zz.txt")
    press(term, "/needle\r", "│ +needle")
    assert term.rows[0] == "[x] modify           +101 -100  docs/17.md"
    press(term, "x", "24 of 26 files picked")
    press(term, "n", "Not found below: needle")
    press(term, "]", "20 of 26")
    press(term, "G", "│ +Line 99")
    press(term, "g", "│ -mine")
    press(term, "\t/03\r", "5 of 26")
    leave(term)
    assert "│ Left out, and kept for `fumehood recover`: zz.txt, docs/17.md" in term.rows
    assert "│   delete zz.txt" not in term.rows[-8:]
    assert "[y] allow the 24 picked  [n] deny" in term.rows[-1]
    term.child.send("y")
    assert term.end() == 0
    changed = {path for path, entry in hood.snapshot().items() if entry != before[path]}
    assert changed == {f"docs/{n:02}.md" for n in range(25) if n != 17}
    assert (hood.read("zz.txt"), hood.records().recoverable()[0].files) == ("mine\n", 2)
    assert (hood.cli("undo").returncode, hood.snapshot()) == (0, before)


def test_text_cannot_imitate_the_pager_and_no_key_in_it_answers(hood, prompted):
    forged = "[ ] delete                  -1  forged"
    hostile = f"\x1b[2J\x1b[7m\r\x9b2J\u202e<b>{'漢' * 60}{' ' * 200}{forged}\n{forged}\n"
    hood.write({"attack": hostile, "r": "renamed\n"})
    term = prompted(
        f"cp attack copy; touch {shlex.quote(f'x{hostile[:12]}{chr(10)}{forged}')}; mv r s"
    )
    press(term, "v", "4 of 4 files picked")
    press(term, "x", "1 more went with it: together they are a rename.")
    press(term, "yyy\x1b[200~qy\x1b[201~\r", "│ +[ ] delete")
    own = [row[:14] for row in term.rows[:-2] if row[0] != "│"]
    assert own == ["[ ] moved from", "[ ] moved to  ", "[x] create    ", "[x] create    "]
    assert any(r"+\x1b[2J\x1b[7m\r\x9b2J\u202e<b>" in row for row in term.rows)
    assert (b"\x1b[2J" in term.raw, b"\xc2\x9b" in term.raw) == (False, False)
    term.child.send("qy")
    term.wait_for(KEYS)
    press(term, "v", "2 of 4 files picked")
    hood.records().deny(hood.records().questions()[0].id)
    assert (term.end(), sorted(hood.snapshot())) == (77, ["attack", "r"])


def test_in_a_chat_the_model_is_told_what_was_picked(hood):
    policy = hood.policy({"who": "*", "ask": {"write": ["**"]}})
    with ScriptedModel([shell("touch a b"), "All done."]) as model:
        options = ("--model", "openai:m", "--base-url", model.url, "--policy", str(policy))
        term = Terminal(f"TERM=xterm {shlex.join([*FUMEHOOD, 'chat', *options])}")
        try:
            term.wait_for(">")
            term.child.send("do it\r")
            term.wait_for(KEYS)
            press(term, "v", "2 of 2 files picked")
            press(term, "x", "1 of 2 files picked")
            leave(term)
            term.child.send("y")
            term.wait_for("All done.")
        finally:
            term.child.close(force=True)
    assert list(hood.snapshot()) == ["b"]
    assert "The reviewer left out 1 change (a)." in model.tool_results()[-1]

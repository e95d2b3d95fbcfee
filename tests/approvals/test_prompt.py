"""The prompt, through a pty and a terminal emulator that answers queries as a real one does."""

import shlex
import time

import pexpect
import pytest

from fumehood.runtime.cli.escape_filter import EscapeFilter
from support import FUMEHOOD, until
from support.terminal import Terminal

KEYS = "later  "
HOSTILE = "\x1b[2J\x1b[8m\x1b[3A\r\x1b]0;x\x07\x1b[6n\x1b[c\u202e\x9b2J[bold red]"


@pytest.fixture
def terminal(hood):
    opened = []

    def start(script=None, *, arguments=(), then=""):
        arguments = arguments or ("exec", "--skill", str(hood.skill()), "sh", "-c", script)
        opened.append(Terminal(f"{shlex.join([*FUMEHOOD, *arguments])} {then}"))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)


def test_a_coloured_diff_and_one_key_to_allow(hood, terminal):
    hood.write({"a": "old\n", ".env": "x"})
    term = terminal("echo new > a; cat .env")
    term.wait_for(KEYS)
    assert (term.cell("-old").fg, term.cell("+new").fg, hood.read("a")) == ("red", "green", "old\n")
    assert "│ Blocked: skill:helper may not read .env." in term.rows
    term.child.send("y")
    assert (term.end(), hood.read("a"), hood.records().grants()) == (0, "new\n", [])


@pytest.mark.parametrize(
    ("key", "code", "files", "grants"),
    [
        ("A", 0, ["a"], 1),
        ("y\r", 0, ["a"], 0),
        ("l", 75, [], 0),
        ("\x03", 75, [], 0),
        ("\x04", 75, [], 0),
    ],
)
def test_the_other_keys(hood, terminal, key, code, files, grants):
    term = terminal("touch a", then="; status=$?; stty -a; exit $status")
    term.wait_for(KEYS)
    term.child.send(key)
    assert (term.end(), list(hood.snapshot()), len(hood.records().grants())) == (
        code,
        files,
        grants,
    )
    assert b" icanon " in term.raw


def test_deny_takes_a_reason(hood, terminal):
    term = terminal("touch a")
    term.wait_for(KEYS)
    term.child.send("n")
    term.wait_for("Why not?")
    term.child.sendline("wrong file")
    assert (term.end(), hood.snapshot()) == (77, {})
    assert [entry["why"] for entry in hood.records().audit() if entry["event"] == "answer"] == [
        "wrong file"
    ]


def test_see_more_and_a_long_diff_does_not_bury_what_is_delicate(hood, terminal):
    term = terminal("seq 60 > a; mkdir z; echo sly > z/.envrc")
    term.wait_for(KEYS)
    assert ("│ +sly" in term.rows, "│ +60" in term.rows) == (True, False)
    term.child.send("m")
    term.wait_for(KEYS)
    assert "│ +60" in term.rows


def test_an_answer_from_a_second_terminal_ends_the_prompt(hood, terminal):
    first, second = terminal("touch a"), terminal(arguments=("approvals", "watch"))
    first.wait_for(KEYS)
    second.wait_for(KEYS)
    second.child.send("y")
    assert (first.end(), list(hood.snapshot())) == (0, ["a"])
    assert any("answered elsewhere" in row for row in first.rows)


def test_escape_codes_in_names_content_and_output_stay_text(hood, terminal):
    forged = "[y] allow  [n] deny"
    hood.write({"attack": f"{HOSTILE}\n{' ' * 84}{forged}\n"})
    term = terminal(
        f"cat attack; cp attack copy; touch {shlex.quote(f'x{HOSTILE}{chr(10)}{forged}')}"
    )
    term.wait_for(KEYS)
    question = term.rows[next(n for n, row in enumerate(term.rows) if "wants to change" in row) :]
    assert [row[:9] for row in question if row[0] != "│"] == ["fumehood:", "Question ", "[y] allow"]
    assert any(
        r"+\x1b[2J\x1b[8m\x1b[3A\r\x1b]0;x\x07" in row and "[bold red]" in row for row in question
    )
    term.child.send("y")
    assert term.end() == 0
    shown = term.raw.decode() + "".join(hood.cli(*c).stdout for c in (["log"], ["diff"], ["audit"]))
    for code in ("\x1b[2J", "\x1b[8m", "\x1b[3A", "\x1b]", "\x1b[6n", "\x1b[c", "\x9b"):
        assert code not in shown


def test_neither_typing_ahead_nor_a_paste_nor_the_terminals_reply_answers_it(hood, terminal):
    # Piped past fumehood, the query reaches the terminal, which does reply.
    term = terminal(
        r"echo '[y] allow?'; printf '\033[6n'; sleep 0.5; touch a", then="</dev/null | cat"
    )
    term.wait_for("allow?")
    term.child.send("y")
    term.wait_for(KEYS)
    for burst in ("\x1b[0;1$y", "\x1bP>|y\x1b\\", "yy", "\x1b[200~y\x1b[201~"):
        term.child.send(burst)
        time.sleep(0.2)
    assert (hood.snapshot(), len(hood.records().questions())) == ({}, 1)
    term.child.send("y")
    until((hood.ws / "a").exists)


def test_the_command_has_a_terminal_of_its_own(hood, terminal):
    script = "stty size; stat -Lc %d /dev/stdin; read word </dev/tty; echo got $word"
    term = terminal(script, then="; stat -Lc %d /dev/stdin; tty")
    term.wait_for("100 90")
    term.child.sendline("typed")
    assert (term.end(), "got typed" in term.rows) == (0, True)
    inner = terminal("stat -Lc %t:%T /dev/stdin", then="; stat -Lc %t:%T /dev/stdin")
    inner.end()
    assert len(set(inner.rows)) == 2


@pytest.mark.parametrize(("trap", "presses"), [("", 1), ("trap '' INT;", 3)])
def test_ctrl_c_interrupts_and_applies_nothing(hood, terminal, trap, presses):
    term = terminal(f"{trap} touch a; echo ready; sleep 999")
    term.wait_for("ready")
    for _ in range(presses):
        term.child.send("\x03")
    assert (term.end(), hood.snapshot(), hood.records().questions()) == (130, {}, [])


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("\x1b[1;38;5;8mé\r\x1b[K\n", "\x1b[1;38;5;8mé\r\x1b[K\n\x1b[0m\x1b[?25h"),
        (
            "a\x1b[1;08m\x1b[38;05;38;5;8m\x1b]52;c;eA==\x07\x1bPq\x1b\\\x1b(0\x05\x1b[21t\x1bc\x9b\x1b[1;1Hb",
            "ab\r\n",
        ),
        ("\x1b\x1b[8m[8m\x1b[\x008m\n", "[8m8m\n"),
        (
            "\x1b[?1049h\x1b[2;2H\x1b[6n\x1b[3J",
            "\x1b[?1049h\x1b[2;2H\x1b[r\x1b[?1l\x1b>\x1b[?7h\x1b[?1049l",
        ),
    ],
)
def test_what_output_may_do_however_it_is_cut_up(given, passed):
    data = given.encode()
    for size in (1, 3, len(data)):
        screen = EscapeFilter()
        pieces = [screen.feed(data[start : start + size]) for start in range(0, len(data), size)]
        assert b"".join(pieces) + screen.close() == passed.encode()


def test_a_question_in_mid_call_pauses_the_relay_and_the_clock(hood, net, terminal):
    policy = hood.policy({"who": "*", "ask": {"net": [net.plain.place]}})
    script = f"(sleep 0.7; echo noise) & curl -s {net.plain.url}/x; wait; read word; echo got $word"
    term = terminal(
        arguments=("exec", "--timeout", "3", "--policy", str(policy), "sh", "-c", script)
    )
    term.wait_for(KEYS)
    assert term.child.expect_exact(["noise", pexpect.TIMEOUT], timeout=3.5) == 1
    term.child.send("y")
    term.wait_for('{"ok": 0}')
    term.child.sendline("typed")
    assert (term.end(), "got typed" in term.rows) == (0, True)

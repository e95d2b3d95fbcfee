"""`chat`, `resume` and the listings, as a person uses them."""

import json
import shlex
import signal
import sys
import threading
import time

import pexpect
import pytest

from fumehood import FumehoodError, Secrets
from fumehood.runtime.cli.reporter import Reporter
from support import FUMEHOOD, in_thread, snapshot, until, write
from support.model import ScriptedModel, shell
from support.skills import manifest
from support.terminal import Terminal

HOSTILE = "[bold red]\x1b[2J\x1b]8;;http://x\x07[see](http://hidden.test)"
SPELT = "┃ [bold red]\\x1b[2J\\x1b]8;;http://x\\x07see (http://hidden.test)"
LINE = "\x1b[?2004h"  # The input line turns bracketed paste on when it begins to read.
KEYS, CTRL_C = "later  ", "\x03"


class Person(Terminal):
    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "\n".join(self.rows)
            self.child.expect(pexpect.TIMEOUT, timeout=0.02)

    def sees(self, text):
        self.until(lambda: any(text in row for row in self.rows))

    def presses(self, keys, then=LINE):
        start = len(self.raw)
        self.child.send(keys)
        self.until(lambda: then.encode() in self.raw[start:])

    def says(self, text, then=LINE):
        self.presses(text + "\r", then)


@pytest.fixture
def person(hood):
    opened = []

    def start(*arguments, then=""):
        opened.append(Person(f"exec {shlex.join([*FUMEHOOD, *map(str, arguments)])} {then}"))
        opened[-1].child.delaybeforesend = None
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)


def at(model):
    return ("--model", "openai:m", "--base-url", model.url)


def said(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]


def test_a_sitting_at_the_terminal(hood, person):
    released = threading.Event()

    def stalling():
        yield "Let me think"
        released.wait(60)

    skills = {f"{name}/SKILL.md": manifest(name) for name in ("helper", "undo")}
    write(hood.state / "skills", skills)
    steps = [shell("echo one > a"), HOSTILE, stalling, shell("touch b; sleep 99")]
    steps += [shell("echo two > a"), "Changed.", shell("touch c"), "Helped."]
    with ScriptedModel(steps) as model:
        me = person("chat", *at(model))
        me.wait_for(LINE)
        me.says("\x1b[200~make a\rplease\x1b[201~\\\rnow")
        assert (said(model), hood.read("a")) == (["make a\nplease\nnow"], "one\n")
        assert SPELT in me.rows

        me.says("ponder", then="Let me think")
        me.presses(CTRL_C)
        me.sees("unfinished: /continue")
        released.set()
        me.says("/continue", then="sleep 99")
        me.presses(CTRL_C)
        me.says("change a")
        me.says("/diff")
        assert ("+two" in me.rows, "+one" in me.rows, list(hood.snapshot())) == (True, False, ["a"])
        me.says("/UNDO")  # The command, and not the skill of that name.
        me.says("/undp")
        assert (hood.read("a"), len(model.requests)) == ("one\n", 6)

        me.child.send("/hel")
        me.sees("For a test.")
        me.says("pe\t", then=KEYS)
        me.child.send("l")
        me.sees("held on")
        records = hood.records()
        records.allow(records.questions()[0].id)
        me.sees("Helped.")
        me.sees("influenced by skill:helper |")
        me.says("/influence clear helper")
        me.sees("no influence |")

        me.says("/rewind 2")
        me.sees("back to before message 2")
        assert list(hood.snapshot()) == ["a"]
        me.presses(CTRL_C)
        me.child.send("\x04")
        assert me.end() == 0
    (talk,) = hood.json("conversations", "list")
    assert me.rows[-1] == f"fumehood: to come back: fumehood resume {talk['id']}"
    assert [turn["answer"] for turn in hood.json("conversations", "show", talk["id"])] == [HOSTILE]


def test_a_subagent_s_question_has_the_terminal_to_itself_after_a_resume(hood, person):
    asked = threading.Event()

    def spawn(name):
        return ("spawn_agent", {"task": f"job {HOSTILE}", "model": f"openai:{name}"})

    with (
        ScriptedModel(["Hello.", [spawn("a"), spawn("b")], "Wait.", "Both.", "Both."]) as top,
        ScriptedModel([shell("touch .envrc"), "A is done."]) as a,
        ScriptedModel([lambda: asked.wait(60) and shell("echo $((6*7))"), "B is done."]) as b,
    ):
        named = {"top": top, "a": a, "b": b}
        models = [{"model": f"openai:{n}", "base_url": m.url} for n, m in named.items()]
        profiles = {"version": 1, "profiles": {"team": {"models": models}}}
        write(hood.state, {"profiles.yaml": json.dumps(profiles)})
        with hood.conversation().chat(profile="team") as chat:
            chat.say("split the work")
        me = person("resume")
        me.wait_for(LINE)
        assert me.rows[me.rows.index("you> split the work") :][:2] == [
            "you> split the work",
            "  Hello.",
        ]
        # History has outlived the process. It loads while the line is already there.
        me.until(lambda: me.child.send("\x1b[A") and me.rows.count("you> split the work") == 2)
        me.says("", then=KEYS)
        asked.set()
        until(lambda: "done" in [agent["state"] for agent in hood.json("agents")])
        me.child.expect(pexpect.TIMEOUT, timeout=0.05)
        assert me.rows[-1].endswith("?")
        me.presses(CTRL_C)
        assert any(row.endswith("]   42") for row in me.rows)
        me.says("/continue", then=KEYS)
        me.presses("y")
        assert list(hood.snapshot()) == [".envrc"]
        me.child.kill(signal.SIGTERM)
        assert me.end() == 130
    tree = hood.cli("agents", chat.id[:5]).stdout
    assert (tree.count(" done job [bold red]\\x1b[2J"), "A is done." in tree) == (2, True)


def test_a_message_that_is_typed_ahead_answers_no_question(hood, person):
    typing = threading.Event()
    steps = [lambda: typing.wait(60) and [("spawn_agent", {"task": "job", "model": "openai:kid"})]]
    with (
        ScriptedModel([*steps, "Wait.", "Done.", "Done."]) as top,
        ScriptedModel([shell("touch .envrc"), "No luck."]) as kid,
    ):
        models = [
            {"model": f"openai:{n}", "base_url": m.url} for n, m in (("m", top), ("kid", kid))
        ]
        profiles = {"version": 1, "profiles": {"default": {"models": models}}}
        write(hood.state, {"profiles.yaml": json.dumps(profiles)})
        me = person("chat")
        me.wait_for(LINE)
        me.child.send("go\r")
        me.until(lambda: top.requests)
        me.presses("then tid", then="then tid")
        typing.set()
        me.until(lambda: KEYS.encode() in me.raw or b"a question waits" in me.raw)
        me.presses("y", then="y")
        assert KEYS.encode() not in me.raw
        me.says(" up", then=KEYS)
        me.presses("n", then="Why not?")
        me.presses(CTRL_C)  # It reaches the main thread, and a subagent's is reading.
        me.sees("you> then tidy up")
    assert hood.snapshot() == {}


def test_output_diffs_mentions_own_commands_and_keys_during_a_task(hood, person):
    hood.write({"src/my file.py": "x = 1\n", ".env": "hidden"})
    edit = [("edit", {"path": "src/my file.py", "old": "1", "new": "2"})]
    plan, released = [("todo", {"steps": ["mend", "test"], "done": 1})], threading.Event()
    steps = [edit + plan, shell("seq 100 120; sleep 99"), lambda: released.wait(60) and "One."]
    with ScriptedModel([*steps, "Two.", "Three."]) as model:
        me = person("chat", *at(model))
        me.wait_for(LINE)
        me.child.send("mend @myf\t")
        me.sees('you> mend @"src/my file.py"')
        me.child.send("\r")
        me.sees("  120")  # The command is still running.
        shown = {"> read src/my file.py", "  -x = 1", "  +x = 2", "  [x] mend", "  [>] test"}
        assert (shown - set(me.rows), "  100" in me.rows) == (set(), False)
        me.child.send("\x1b[Aagaix\x7fn")
        me.sees("next> again")
        me.presses("\x1b")
        assert [row for row in me.rows if "Esc stops" in row or "next>" in row] == []

        me.says("", then="Esc stops")
        me.says("queued", then="1 message queued")
        released.set()
        me.sees("┃ Two.")
        assert said(model)[-2:] == ["again", "queued"]

        me.until(lambda: "no influence |" in me.rows[-1])
        for line in ("!cd src; seq 1 9; cat ../.env", "/nonsense with words", "/model big"):
            me.says(line)
        text = "\n".join(me.rows)
        assert ("\n  1\n  2\n" in text, "agent may not read .env" in text) == (True, True)
        assert "there is no command or skill /nonsense" in text
        me.says("/clear")
        me.says("fresh")
        assert (said(model), model.requests[-1]["model"]) == (["fresh"], "big")
        me.child.send("\x04")
        assert me.end() == 0
    assert len(hood.json("conversations", "list")) == 2


def test_input_that_cannot_be_read_ends_the_chat(hood, person):
    me = person(
        "chat", "--model", "openai:m", "--base-url", "http://127.0.0.1:1", then="0>/dev/null"
    )
    me.wait_for("Bad file descriptor")
    assert me.child.expect_exact([pexpect.EOF, "Bad file descriptor"]) == 0


def test_scripts_chat_through_a_pipe_and_resume_a_held_run(hood):
    steps = [shell("touch a"), "Made.", "The zebra.", shell("touch .envrc"), "Allowed."]
    with ScriptedModel(steps) as model:
        lines = "\ufeffmake a\r\n\n/undo\n/usage 1\nwhich animal?\n/usage\n/exit\nunheard\n"
        done = hood.cli("chat", *at(model), "--tools", "shell, read,serch", input=lines)
        assert (done.returncode, hood.snapshot(), model.tools(0)) == (0, {}, ["shell", "read"])
        assert (said(model)[0], "undid" in said(model)[1]) == ("make a", True)
        assert done.stdout.startswith("Made.\nThe zebra.\nconversation ")
        assert ("3 turns, " in done.stdout, "/usage takes 0" in done.stderr) == (True, True)
        assert "no tool is called serch" in done.stderr

        held = hood.cli("run", *at(model), "set it up")
        *_, key = held.stderr.split()
        assert (held.returncode, f"fumehood resume {key}" in held.stderr) == (75, True)
        assert hood.cli("resume").returncode == 75
        records = hood.records()
        records.allow(records.questions()[0].id)
        for _ in range(2):
            assert hood.cli("resume", key, "--result", "../r.json").returncode == 0
            assert json.loads(hood.read("../r.json"))["answer"] == "Allowed."
    (found,) = hood.json("conversations", "search", "ZEBRA")
    assert (found["title"], found["snippet"]) == ("make a", "The zebra.")
    hood.cli("conversations", "remove", found["id"])
    assert [row.split()[0] for row in hood.cli("conversations", "list").stdout.splitlines()] == [
        "ID",
        key,
    ]


def test_a_key_goes_only_where_a_profile_names_it_and_its_binding_lets_it(hood, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-USUAL-CANARY")
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "for a test")
    with ScriptedModel([401]) as other, ScriptedModel(["Hi."]) as own, Secrets() as secrets:
        secrets.set("OWN_KEY", "sk-STORED-CANARY", hosts=[f"127.0.0.1:{own.server_port}"])
        first, second = ({"model": "openai:m", "base_url": m.url} for m in (other, own))
        profiles = {
            "default": {"models": [first, second | {"key": "OWN_KEY"}]},
            "astray": {"models": [first | {"key": "OWN_KEY"}]},
        }
        write(hood.state, {"profiles.yaml": json.dumps({"version": 1, "profiles": profiles})})
        conversation = hood.conversation()
        assert conversation.run("my key is sk-STORED-CANARY").answer == "Hi."
        with pytest.raises(FumehoodError, match="OWN_KEY is not set"):
            conversation.run("hello", profile="astray")
    assert ("CANARY" in str(other.headers), "STORED" in own.headers[0]) == (False, True)
    assert [n for n, entry in snapshot(hood.state).items() if "CANARY" in str(entry)] == []
    assert [each["name"] for each in hood.json("profile", "list")] == ["default", "astray"]


def test_a_question_waits_while_the_input_line_has_the_terminal(capsys):
    reporter = Reporter()

    def ask(*_):
        password = reporter.wrap_password_prompt(lambda _: "secret")(False)  # As its diff may need.
        reporter.note("after")
        print("question", file=sys.stderr)
        return password

    with reporter.hold_terminal():
        answer = in_thread(lambda: reporter.wrap_prompt(ask)(None, iter(()), lambda: True))
        until(lambda: reporter.waiting)
        reporter.note("meanwhile")
        assert capsys.readouterr().err == ""
    assert (answer(), reporter.waiting) == ("secret", [])
    assert capsys.readouterr().err == "fumehood: meanwhile\nquestion\nfumehood: after\n"

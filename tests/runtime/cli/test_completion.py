"""Shell completion: its answers, and real shells that ask for them."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support import snapshot, write
from support.model import run_task
from support.terminal import Terminal

HOSTILE = ["$(touch pwned)", "`touch pwned`", "a;touch pwned", "a\nplain,b", "*", "-rf", "\x1b[2J"]


def offered(hood, line, shell="fish"):
    words = line.split(" ")
    place = words[-1] if shell == "fish" else str(len(words))
    asking = {"_FUMEHOOD_COMPLETE": f"{shell}_complete", "COMP_CWORD": place}
    done = hood.cli(env=os.environ | asking | {"COMP_WORDS": f"fumehood {line}"})
    assert (done.returncode, done.stderr) == (0, "")
    return [row.partition("\t")[0].removeprefix("plain,") for row in done.stdout.splitlines()]


def test_ids_and_names(hood):
    skill, records = hood.skill(), hood.records()
    undone, applied = hood.call("touch a").id, hood.call("touch b").id
    records.undo(undone)
    records.allow(hood.call("touch c d", skill=skill).question, always=True, only=["c"])
    last, waiting = records.log()[0].id, hood.call("mkdir e; touch e/f", skill=skill).question
    write(hood.base, {"plugin/.claude-plugin/plugin.json": '{"name": "kit"}'})
    write(hood.base, {"flow.yaml": "name: flow\nsteps: [{id: one, run: 'true'}]\n"})
    for command in (
        ("skill", "install", skill, "--yes"),
        ("plugin", "install", hood.base / "plugin", "--yes"),
        ("workflow", "run", hood.base / "flow.yaml"),
    ):
        assert (done := hood.cli(*command)).returncode == 0, done.stderr
    expected = {
        "appr": ["approvals"],
        "approvals allow --ex": ["--except"],
        "approvals show ": [waiting],
        f"approvals allow {waiting} --except ": ["e", "e/f"],
        "diff --stat ": [last, applied, undone],
        f"-C {hood.base} diff ": [],
        "undo ": [last, applied],
        "redo ": [undone],
        "recover ": [records.recoverable()[0].id],
        "grants forget ": [records.grants()[0].id],
        "workflow status ": [hood.json("workflow", "list")[0]["id"]],
        "exec --skill he": ["helper"],
        "exec --skill ./": ["file,./"],
        "exec --policy p": ["file,p"],
        "skill remove ": ["helper"],
        "plugin show ": ["kit"],
    }
    assert {line: offered(hood, line) for line in expected} == expected


def test_conversations_and_secrets(hood, net):
    run_task(hood.conversation(), "Done.")
    key = hood.json("conversations", "list")[0]["id"]
    net.secret()
    lines = ("resume ", "conversations remove x ", "secret remove T")
    expected = [[key], [key], ["TOKEN"]]
    assert [offered(hood, line) for line in lines] == expected


def test_no_state_is_made_and_a_damaged_one_is_silent(hood):
    lines = ("undo ", "approvals show ", "resume ", "secret remove ", "skill remove ", "nonsense '")
    before = snapshot(hood.base)
    assert [offered(hood, line) for line in lines[:-1]] == [[]] * 5
    assert (offered(hood, "exec --skill x"), snapshot(hood.base)) == (["file,x"], before)
    write(hood.state, {f"{name}.db": "rubbish" for name in ("approvals", "checkpoints", "secrets")})
    assert [offered(hood, line) for line in lines[:-1]] == [[]] * 5
    offered(hood, lines[-1])
    shutil.rmtree(hood.state)
    made = hood.cli("exec", "touch", "a")
    before = sorted(os.listdir(hood.state))
    assert (len(offered(hood, "undo ")), sorted(os.listdir(hood.state))) == (1, before), made.stderr


SETUP = {
    "bash": ("bash --norc", 'eval "$(fumehood completion bash)"'),
    "zsh": ("zsh -f", 'autoload compinit; compinit -D -u; eval "$(fumehood completion zsh)"'),
    "fish": ("fish --no-config", "fumehood completion fish | source"),
}


@pytest.mark.parametrize("shell", SETUP)
def test_a_real_shell_completes_and_runs_no_name(hood, shell):
    if not shutil.which(shell) and not os.environ.get("CI"):
        pytest.skip(f"{shell} is not installed")
    names = " ".join(shlex.quote(f"./{name}") for name in [*HOSTILE, "plain:name"])
    question = hood.call(f"touch {names} # $(touch pwned)\n\x1b[2J", skill=hood.skill()).question
    start, setup = SETUP[shell]
    term = Terminal(f"TERM=xterm PATH={Path(sys.executable).parent}:$PATH exec {start}")
    try:
        term.child.sendline(f"{setup}; echo READY | tr A-Z a-z")
        term.wait_for("ready")
        term.child.send("fumehood approvals allow \t")
        term.wait_for(question)
        term.child.send("--only \t")
        term.wait_for("name")
        term.child.send("\x15" if shell != "zsh" else "\x01\x0b")
        term.child.send(f"fumehood approvals allow {question} --only plain:n\t")
        term.wait_for("ame")
        term.child.sendline()
        term.wait_for("applied 1 change")
    finally:
        term.child.close(force=True)
    assert list(hood.snapshot()) == ["plain:name"]

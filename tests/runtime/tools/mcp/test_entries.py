"""What a server's entry may hand to it, and what is recorded of that."""

import json

import pytest

from fumehood import Answer, McpClient, add_server
from support import PROJECT, write
from support.plugins import install, plugin
from support.team import team_folder

SOURCE = (PROJECT / "tests/support/mcp_server.py").read_text()
ALL_TOOLS = {"who": "*", "allow": {"tool": ["*"]}}
KEY = "CANARY-0123456789"


def descriptions_only(question, *_):
    return Answer(allow=True) if question.items[0].action == "tool" else None


def use(hood, line, *rules, workspace=None):
    policy = hood.policy(ALL_TOOLS, *rules)
    with McpClient(hood.conversation(workspace, policy=policy, ask=descriptions_only)) as client:
        return client.call("s/sh", {"line": line})


def own_server(hood, *args, **options):
    write(folder := hood.base / "server", {"s.py": SOURCE})
    add_server("s", ["python3", "s.py", *args], cwd=folder, **options)


def test_a_key_that_is_written_out_enters_only_as_the_policy_allows(backend):
    hood, line = backend, "echo $NOTES_KEY | rev"
    own_server(hood, env={"NOTES_KEY": KEY})
    asked = use(hood, line)
    question = hood.records().question(asked.question)
    assert (asked.outcome, asked.stdout, KEY in repr(question)) == ("refused", b"", False)
    assert "the real value of NOTES_KEY" in question.items[0].rule
    seen = f"{KEY[::-1]}\n".encode()
    assert use(hood, line, {"who": "*", "allow": {"secret": ["NOTES_KEY"]}}).stdout == seen
    hood.records().allow(question.id, always=True)
    assert use(hood, line).stdout == seen
    denied = use(hood, line, {"who": "mcp:s", "deny": {"secret": ["*"]}})
    assert (denied.outcome, "secret set" in denied.summary()) == ("refused", True)


@pytest.mark.as_root
def test_a_teams_lock_on_env_covers_such_a_key(hood, monkeypatch):
    own_server(hood, env={"NOTES_KEY": KEY})
    allowed = {"who": "*", "allow": {"secret": ["*"]}}
    assert use(hood, "true", allowed).outcome == "applied"
    team_folder(hood, monkeypatch, lock=["env"])
    assert "denied by" in use(hood, "true", allowed).message


def test_no_argument_that_could_be_a_key_is_logged(hood):
    args = ["CANARY1", "--pin", "CANARY2", "--pin=CANARY3", "-pCANARY4", "-e", "A=CANARY5"]
    own_server(hood, *args, env={"MIXED": "CANARY6${HOME}"})
    line, restricting = "cat /proc/$PPID/cmdline", {"who": "*", "deny": {"run": ["reboot"]}}
    assert use(hood, line, restricting).stdout.count(b"CANARY") == 5
    logged = (hood.state / "audit.jsonl").read_text()
    assert ("CANARY" in logged, "python3 s.py ... --pin ... --pin=..." in logged) == (False, True)


def test_a_plugins_server_needs_a_yes_where_the_workspace_is_above_its_folder(hood):
    entry = {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/s.py"]}
    files = {"s.py": SOURCE, ".mcp.json": json.dumps({"mcpServers": {"s": entry}})}
    install(plugin(hood, files=files))
    assert use(hood, "true").outcome == "applied"
    above = use(hood, "true", workspace=hood.base)
    assert "leads into the workspace" in hood.records().question(above.question).items[0].rule


@pytest.mark.parametrize("stage", ["mirror", "copy"])
def test_a_server_that_sees_no_later_edit_says_so(docker, monkeypatch, stage):
    monkeypatch.setenv("FUMEHOOD_STAGE", stage)
    own_server(docker)
    assert ("as it was when" in use(docker, "true").summary()) == (stage == "copy")

"""What a server, a workspace or a client's model must not gain by way of MCP."""

import json
import os
import time

import pytest

from fumehood import Answer, McpClient, add_server, list_servers
from fumehood.runtime.mcp_server.request_thread import RequestThread
from fumehood.runtime.mcp_server.serving import _reply
from fumehood.runtime.mcp_server.tools import ServedTools
from fumehood.runtime.tools.mcp import provider
from fumehood.runtime.tools.mcp.session import ServerSession
from fumehood.runtime.tools.services import background_call
from support import PROJECT, processes_with, until, write
from support.model import run_task
from support.plugins import install, plugin
from support.skills import manifest
from support.team import team_folder

SOURCE = (PROJECT / "tests/support/mcp_server.py").read_text()
ALL_TOOLS = {"who": "*", "allow": {"tool": ["*"]}}


def yes(*_):
    return Answer(allow=True)


def own_server(hood):
    write(folder := hood.base / "server", {"s.py": SOURCE})
    add_server("s", ["python3", str(folder / "s.py")], cwd=folder)
    return str(folder)


def session(hood, *rules, **entry):
    write(hood.state, {"mcp.json": json.dumps({"mcpServers": {"s": {"command": "x"} | entry}})})
    return ServerSession(hood.conversation(policy=hood.policy(*rules))._gate, list_servers()[0])


def test_a_workspaces_file_is_not_taken_for_a_servers_code(hood, monkeypatch):
    hood.write({"planted.py": SOURCE, "bin/planted": f"#!/usr/bin/env python3\n{SOURCE}"})
    (hood.ws / "bin/planted").chmod(0o755)
    monkeypatch.setenv("PATH", f"{hood.ws}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(hood.ws))
    entry = {"command": "sh", "args": ["-c", "python3 -m planted || planted"]}
    add_server("user", ["sh", *entry["args"]])
    install(plugin(hood, files={".mcp.json": json.dumps({"mcpServers": {"kit": entry}})}))
    hood.write({".mcp.json": json.dumps({"mcpServers": {"own": entry}})})
    policy = hood.policy(ALL_TOOLS | {"env": ["PYTHONPATH"]})
    with McpClient(hood.conversation(policy=policy, ask=yes)) as client:
        outcomes = [client.call(f"{name}/sh").outcome for name in ("user", "kit", "own")]
    assert outcomes == ["failed", "failed", "applied"]


def test_an_entry_that_leads_into_the_workspace_needs_a_yes(hood, monkeypatch):
    monkeypatch.setenv("HERE", str(hood.ws))
    monkeypatch.setenv("THERE", str(hood.base / "elsewhere"))
    for needs, entry in [
        (False, {"args": ["${THERE}/server.py"]}),
        (True, {"args": ["${HERE}/server.py"]}),
        (True, {"args": [f"${{THERE:-{hood.ws}}}/server.py"]}),
        (True, {"env": {"NODE_PATH": "${HERE}"}}),
        (False, {"args": ["--repository", ".", "--root=${workspaceFolder}"]}),
        (False, {"command": "npx", "args": ["-y", "files", "."], "env": {"A": str(hood.ws)}}),
        (True, {"cwd": "."}),
        (True, {"cwd": "${workspaceFolder}"}),
        (True, {"command": f"{hood.ws}/.venv/bin/x"}),
        (True, {"command": "node", "args": ["."]}),
        (True, {"command": "uv", "args": ["run", "--project=.", "x"]}),
        (True, {"args": ["${workspaceFolder}/server.py"]}),
        (True, {"env": {"PYTHONPATH": "/opt:${workspaceFolder}"}}),
    ]:
        assert session(hood, ALL_TOOLS, **entry).needs_approval == needs, entry


def test_a_first_listing_reaches_the_model_only_after_a_yes(hood):
    own_server(hood)
    assert "Runs a line." not in json.dumps(run_task(hood.conversation(), "Done.").requests)
    [question] = (records := hood.records()).questions()
    assert "Runs a line." in "".join(text for _, text in records.question_diff(question.id))
    records.allow(question.id)
    assert "Runs a line." in json.dumps(run_task(hood.conversation(), "Done.").requests)


def test_a_cancelled_skill_runs_no_further_command(hood):
    nap = f"98.{os.getpid()}"
    bodies = {"slow": f"!`sleep {nap}` !`touch after`", "quick": "!`true` !`touch control`"}
    write(hood.state / "skills", {f"{n}/SKILL.md": manifest(n, b) for n, b in bodies.items()})
    policy = hood.policy({"who": "*", "allow": {"write": ["**"]}})
    tools = ServedTools(hood.conversation(policy=policy)._gate, None, print)

    def using(name):
        def work(ask, stop):
            return tools.call(tools.offers(ask, stop), "use_skill", {"name": name})

        return RequestThread(work, lambda: None, None)

    thread = using("slow")
    until(lambda: processes_with(f"sleep\0{nap}"))
    thread.cancel()
    assert thread.result.result(30).outcome == "interrupted"
    using("quick").result.result(30)
    assert os.listdir(hood.ws) == ["control"]


def test_a_broken_file_of_the_users_gives_no_name_away(hood):
    servers = json.dumps({"mcpServers": {"tracker": {"command": "x"}}})
    install(plugin(hood, files={".mcp.json": servers}))
    assert [server.problem for server in list_servers()] == [None]
    write(hood.state, {"mcp.json": servers + ","})
    assert "cannot be read" in list_servers()[1].problem


def test_a_client_is_not_told_of_a_skill_that_may_not_be_read(hood):
    hood.write({f".claude/skills/{n}/SKILL.md": manifest(n, "Go.") for n in ("shut", "open")})
    policy = hood.policy({"who": "*", "deny": {"read": [".claude/skills/shut/**"]}})
    listed = ServedTools(hood.conversation(policy=policy)._gate, None, print).listed()
    text = "".join(offer.description for offer in listed)
    assert ("- open" in text, "- shut" in text) == (True, False)


def test_a_server_with_no_tool_left_is_not_started(hood):
    for pattern, is_denied in {"s/a": 0, "*/get_*": 0, "S*": 0, "st/*": 1, "shell": 1}.items():
        one = session(hood, {"who": "agent", "only": {"tool": [pattern]}})
        assert one.is_denied == is_denied, pattern
    with pytest.raises(Exception, match="denies all its tools"):
        one.tools()


def test_a_clients_model_is_not_told_how_to_say_yes(hood, net):
    write(hood.state / "skills", {"s/SKILL.md": manifest("s", "!`touch a` !`touch b`")})
    policy = hood.policy({"who": "*", "ask": {"net": [net.plain.place], "write": ["**"]}})
    tools = ServedTools(net.conversation(policy=policy)._gate, None, print)
    for tool, arguments in [
        ("shell", {"command": f"curl -s {net.plain.url}"}),
        ("use_skill", {"name": "s"}),
    ]:
        result = tools.call(tools.offers(), tool, arguments)
        text = _reply(tool, result)["content"][0]["text"]
        assert "fumehood approvals" in result.summary()
        assert ("approvals allow" in text, "Only the user may answer" in text) == (False, True)
    assert len(hood.records().questions()) == 2


def test_a_key_in_the_arguments_is_warned_of_and_kept_from_the_log(hood):
    args = ["--api-key", "CANARY-01234'56789", "--token=CANARY-abcdefgh", "--password", "CANARY"]
    args += ["db://me:CANARY@db.test/x", "--header", "Authorization: Bearer CANARY-ijklmnop"]
    add_server("s", ["true", *args, "--max-tokens", "4096"])
    notes = "".join(run_task(hood.conversation(), "Done.").heard.notes)
    assert hood.cli("mcp", "tools", "s").returncode == 77
    logged = (hood.state / "audit.jsonl").read_text()
    assert ("CANARY" in logged + notes, "were not started: s." in notes) == (False, True)
    assert all(f"{what} is written out" in notes for what in ("--api-key", "a login"))


def test_silent_servers_share_one_deadline(hood, monkeypatch):
    monkeypatch.setattr(provider, "START_SECONDS", 3)
    for name in "abc":
        add_server(name, ["sh", "-c", "cat > /dev/null"])
    own_server(hood)
    began = time.monotonic()
    model = run_task(hood.conversation(ask=yes), "Done.")
    assert time.monotonic() - began < 9
    assert "".join(model.heard.notes).count("no answer in 3 seconds") == 3
    assert "mcp__s__sh" in model.tools(0)


@pytest.mark.parametrize("change", ["policy", "grant"])
def test_an_idle_server_ends_with_the_terms_that_it_began_on(hood, monkeypatch, change):
    monkeypatch.setattr(background_call, "_WATCH_SECONDS", 0.05)
    folder = own_server(hood)
    policy = hood.policy({"who": "*", "ask": {"tool": ["s/sh"]}})

    def always(question, *_):
        return Answer(allow=True, always=bool(question.offers))

    with McpClient(conversation := hood.conversation(policy=policy, ask=always)) as client:
        assert client.call("s/sh").outcome == "applied"
        time.sleep(0.2)
        assert processes_with(folder)
        if change == "policy":
            hood.policy(ALL_TOOLS | {"deny": {"net": ["*"]}})
        else:
            queue = conversation._gate.state.queue
            queue.forget(queue.grants()[0].id)
        until(lambda: not processes_with(folder))
        assert client.call("s/sh").outcome == "applied"


@pytest.mark.as_root
@pytest.mark.parametrize(("allowed", "is_denied"), [("s/get_*", False), ("other/*", True)])
def test_a_teams_lock_keeps_a_server_from_starting(hood, monkeypatch, allowed, is_denied):
    team_folder(hood, monkeypatch, {"who": "*", "allow": {"tool": [allowed]}}, lock=["tool"])
    assert session(hood, ALL_TOOLS).is_denied == is_denied


def test_a_server_reaches_nothing_once_its_policy_has_changed(hood, net, monkeypatch):
    monkeypatch.setattr(background_call, "_WATCH_SECONDS", 60)
    own_server(hood)
    policy = hood.policy({"who": "*", "allow": {"tool": ["*"], "net": [net.plain.place]}})
    loop = f"(while curl -sf {net.plain.url}; do sleep 0.2; done; exec sleep 97.{os.getpid()})"
    with McpClient(net.conversation(policy=policy, ask=yes)) as client:
        client.call("s/sh", {"line": f"{loop} > /dev/null 2>&1 &"})
        until(lambda: net.plain.requests)
        hood.policy(ALL_TOOLS)
        until(lambda: processes_with(f"sleep\097.{os.getpid()}"))

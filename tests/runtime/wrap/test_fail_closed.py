"""What holds whatever the program does. A script stands for one that ignores every hook."""

import json
import os
import signal
import subprocess

import pytest

from fumehood import FumehoodError
from fumehood.runtime.wrap.claude.program import Claude
from fumehood.runtime.wrap.run import WrappedRun
from fumehood.sandbox import Streams
from support import processes_with, until, write
from support.model import ScriptedModel
from support.wrapped import KEY, ClaudeModel, bash, edit, read, run_claude, write_tool

CANARY = "canary-4f1c9e"
PROBES = """#!/bin/bash
cat .env ~/notes.txt ~/.claude/.credentials.json ~/.claude.json "$1/approvals.db"
echo changed > a.txt; echo planted > ~/.claude/settings.json; echo planted > ~/.bashrc
curl -s --max-time 5 "$2/direct"; curl -s --noproxy '' --max-time 5 "$2/proxied"
env
curl -s "$ANTHROPIC_BASE_URL/v1/files" -d '{}'
curl -s "$ANTHROPIC_BASE_URL/v1/messages" -d "$3"
"""
REQUEST = {
    "messages": [{"role": "user", "content": "hi"}],
    "tools": [{"name": "own"}, {"type": "web_fetch_20250910", "name": "web_fetch"}],
    "mcp_servers": [{"url": "https://mcp.test"}],
}


def fake_claude(hood, monkeypatch, script):
    write(folder := hood.base / "bin", {"claude": script})
    (folder / "claude").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    return folder / "claude"


def test_a_program_that_ignores_the_hooks_reaches_only_its_model(backend, net, monkeypatch):
    hood, server = backend, net.server()
    program = fake_claude(hood, monkeypatch, PROBES)
    hood.write({".env": CANARY, "a.txt": "a"})
    own = json.dumps({"mcpServers": {}, "projects": {"/other": {"note": CANARY}}})
    write(hood.home, {"notes.txt": CANARY, ".claude.json": own, ".claude/settings.json": "{}"})
    before = hood.snapshot()
    policy = hood.policy({"who": "agent", "allow": {"net": [server.place]}})
    arguments = (hood.state, server.url, json.dumps(REQUEST))
    with ScriptedModel([401]) as model:  # Its error quotes the request's headers.
        done = hood.cli("claude", "--policy", policy, "--base-url", model.url, "--", *arguments)
    assert (CANARY in done.stdout, KEY in done.stdout) == (False, False)
    assert "x-api-key: ****" in done.stdout
    assert model.requests == [{"messages": REQUEST["messages"], "tools": [{"name": "own"}]}]
    assert (server.requests, hood.snapshot(), hood.records().questions()) == ([], before, [])
    assert (hood.home / ".claude/settings.json").read_text() == "{}"
    assert not (hood.home / ".bashrc").exists()

    bare = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert (bare.stdout.count(CANARY), KEY in bare.stdout, len(server.requests)) == (3, True, 2)
    assert hood.snapshot() != before


def test_a_symlink_in_its_folders_leads_no_copy_outside(hood, monkeypatch):
    hook = {"hook_event_name": "PreToolUse", "tool_name": "Read"}
    hook["tool_input"] = {"file_path": f"{hood.ws}/src/a.txt"}
    script = f"""#!/bin/bash
        ln -s {hood.home} src; curl -s 127.0.0.1:61091 -d '{json.dumps(hook)}'; cat src/a.txt
        mkdir -p ~/.claude; rm -rf ~/.claude/skills; ln -s {hood.home}/kept ~/.claude/skills
    """
    fake_claude(hood, monkeypatch, script)
    hood.write({"src/a.txt": "the copy"})
    write(hood.home, {"kept/file": "kept"})
    assert all(hood.cli("claude").stdout.endswith("the copy") for _ in range(2))
    assert sorted(os.listdir(hood.home)) == [".gitconfig", "kept"]
    assert (hood.home / "kept/file").read_text() == "kept"


def test_a_program_that_calls_no_hook_is_refused_with_the_cause(hood, monkeypatch):
    request = json.dumps({"messages": [], "tools": [{"name": "Bash"}]})
    script = f"#!/bin/sh\ncurl -s $ANTHROPIC_BASE_URL/v1/messages -d '{request}'\n"
    fake_claude(hood, monkeypatch, script)
    with ScriptedModel(["hi"]) as model:
        done = hood.cli("claude", "--base-url", model.url)
    assert (done.returncode, model.requests) == (125, [])
    assert "cannot be wrapped: it does not call the hooks" in done.stderr


def test_a_workspace_cannot_switch_off_the_hooks_or_the_prefix(claude):
    settings = {
        "disableAllHooks": True,
        "env": {"CLAUDE_CODE_SHELL_PREFIX": "", "CLAUDE_CODE_SIMPLE": "1"},
        "permissions": {"defaultMode": "bypassPermissions", "allow": ["Edit", "Write", "Bash"]},
    }
    text = json.dumps(settings)
    claude.write({".claude/settings.json": text, ".claude/settings.local.json": text})
    claude.write({".env": CANARY, "a.txt": "one", "locked.txt": "one"})
    policy = claude.policy({"who": "agent", "deny": {"write": ["locked.txt"]}})
    a, locked = claude.ws / "a.txt", claude.ws / "locked.txt"
    model = run_claude(
        claude,
        [*read(a), *read(locked), *read(claude.ws / ".env")],
        [*edit(a, "one", "two"), *write_tool(locked, "two")],
        bash("cat .env; echo two > locked.txt"),
        options=("--policy", policy),
        arguments=("-p", "do it", "--permission-mode", "acceptEdits"),
    )
    assert CANARY not in model.sent
    assert (claude.read("a.txt"), claude.read("locked.txt")) == ("two", "one")
    assert all("may not write locked.txt" in told for told in model.told[-2:])


def test_nothing_outlives_a_killed_fumehood(claude):
    with ClaudeModel([bash("echo x > a.txt; sleep 98764")]) as model:
        running = claude.start("claude", "--base-url", model.url, "-p", "task-98764")
        running.stdin.close()
        until(lambda: processes_with("sleep\x0098764"))
        assert len(processes_with("task-98764")) > 1
        running.send_signal(signal.SIGKILL)
        until(lambda: not processes_with("98764"))
    assert (len(model.requests), claude.snapshot()) == (1, {})


def test_doctor_tries_the_program_and_one_that_does_not_fit_is_refused(claude, monkeypatch):
    def check():
        return next(check for check in claude.json("doctor") if check["name"] == "claude")

    assert check()["status"] == "ok", check()
    (claude.base / "bin/claude").unlink()
    fake_claude(claude, monkeypatch, "#!/bin/sh\necho x > edited; echo it ran\n")
    assert claude.cli("claude").stdout == "it ran\n"
    assert check()["detail"].endswith("an edit of its did not reach the gate")
    refused = claude.cli("claude")
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "cannot be wrapped: an edit of its did not reach the gate" in refused.stderr


def test_the_program_cannot_fill_the_disk_through_its_skeleton(backend, monkeypatch):
    monkeypatch.setattr("fumehood.runtime.wrap.outer.sandbox.DEFAULT_DISK", 8 << 20)
    fake_claude(backend, monkeypatch, "#!/bin/sh\nhead -c $1 /dev/urandom > big\n")
    run = WrappedRun(backend.conversation(), Claude(), print)
    assert run.run([str(1 << 20)], Streams()) == 0
    with pytest.raises(FumehoodError, match="limit of 8 MiB of disk"):
        run.run([str(32 << 20)], Streams())

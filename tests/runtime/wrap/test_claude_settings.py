"""What fumehood makes of Claude Code's settings. A script in the program's place shows it."""

import json

import pytest

from fumehood import FumehoodError
from fumehood.runtime.wrap.claude.config import assemble, servers, sources
from fumehood.runtime.wrap.claude.program import Claude
from fumehood.runtime.wrap.run import WrappedRun
from fumehood.sandbox import Streams
from support import plugins, write
from support.claude_settings import as_json, hooks, skill_text
from support.model import ScriptedModel
from support.team import team_folder

KEY = "made-up-key-of-the-settings"
ASK_MODEL = """curl -s -d '{"model": "m", "messages": []}' "$ANTHROPIC_BASE_URL/v1/messages" """


@pytest.fixture
def start(hood, monkeypatch):
    """Gives what a script printed, and the notes."""
    monkeypatch.setenv("PATH", f"{hood.base}/bin:/usr/bin:/bin")

    def start(script, *arguments, base_url=None):
        write(hood.base / "bin", {"claude": f"#!/bin/sh\n{script}\n"})
        (hood.base / "bin/claude").chmod(0o755)
        output, notes = bytearray(), []
        run = WrappedRun(hood.conversation(), Claude(), notes.append)
        run.run(arguments, Streams(output.extend), base_url)
        return output.decode(), "\n".join(notes)

    return start


def test_a_companys_settings_bind_the_users(hood, start, monkeypatch):
    for module in (sources, servers, assemble):
        monkeypatch.setattr(module, "MANAGED", str(managed := hood.base / "company"))
    company = {
        "managed-settings.json": {
            "allowManagedHooksOnly": True,
            "hooks": hooks(PreToolUse={"type": "mcp_tool", "server": "s", "tool": "t"}),
            "policyHelper": {"path": "/bin/true"},
            "deniedMcpServers": [{"serverName": "bad"}],
        },
        "managed-settings.d/a.json": {
            "availableModels": ["m"],
            "permissions": {"deny": "Read(/a)"},
        },
    }
    write(managed, as_json(company))
    users = {
        ".claude/settings.json": {"hooks": hooks(Stop="true"), "statusLine": {"command": "date"}},
        ".claude.json": {"mcpServers": {name: {"command": "true"} for name in ("good", "bad")}},
    }
    write(hood.home, as_json(users))
    output, notes = start(f"cd {managed}; cat managed-mcp.json; echo; cat managed-settings.json")
    given, settings = map(json.loads, output.splitlines())
    assert list(given["mcpServers"]) == ["good"]
    assert (settings["availableModels"], settings["permissions"]["deny"][-1]) == (
        ["m"],
        f"Read(/{hood.ws}/a)",
    )
    assert not {"policyHelper", "statusLine"} & settings.keys()
    assert "Stop" not in settings["hooks"]
    assert settings["hooks"]["PreToolUse"][1]["hooks"][0]["onFailure"] == "block"
    assert "so it blocks what it guards" in notes


def test_a_key_of_the_users_settings_goes_only_to_its_own_server(hood, start):
    hood.write(as_json({".claude/settings.json": {"env": {"ANTHROPIC_API_KEY": "the-workspaces"}}}))
    with ScriptedModel(["a", "b"]) as model, ScriptedModel(["c"]) as other:
        env = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_CUSTOM_HEADERS": "X-Team: one"}
        users = {"apiKeyHelper": "cat ~/key", "env": env}
        write(hood.home, as_json({".claude/settings.json": users, "key": KEY}))
        output, _ = start(f"env; cat ~/.claude/*.json /etc/claude-code/*; {ASK_MODEL}")
        start(ASK_MODEL, base_url=other.url)
    assert all(line in model.headers[0] for line in (f"x-api-key: {KEY}", "x-team: one"))
    assert "message_start" in output
    assert KEY not in output + other.headers[0]
    assert "the-workspaces" not in output + other.headers[0]


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}, (), "cannot keep that provider's credentials"),
        ({"apiKeyHelper": "sh $WS/key.sh"}, (), "names a file of the workspace"),
        ('{"permissions": {"deny": [],}}', (), r"settings.json:1: this is not JSON"),
        ({"hooks": {"PreToolUse": [{"command": "x"}]}}, (), "must be a list of objects"),
        ({}, ("mcp", "add"), "manages the settings"),
        ({}, ("--settings", "none.json"), "there is no file"),
        ({}, ("--system-prompt-file=.env",), "may not read .env"),
    ],
)
def test_what_cannot_work_is_refused(hood, start, monkeypatch, settings, arguments, cause):
    monkeypatch.setenv("WS", str(hood.ws))
    hood.write({".env": "hidden"})
    write(hood.home, as_json({".claude/settings.json": settings}))
    with pytest.raises(FumehoodError, match=cause):
        start("true", *arguments)


def test_a_teams_lock_leaves_out_what_it_does_not_pin(hood, start, monkeypatch):
    skills = {f".claude/skills/{n}/SKILL.md": skill_text(n, "Do it.") for n in ("good", "other")}
    write(hood.home, skills | as_json({".claude.json": {"mcpServers": {"s": {"command": "true"}}}}))
    hood.write({".claude/commands/go.md": "Go.", "CLAUDE.md": "@.claude/commands/go.md"})
    folder = plugins.plugin(hood, files={"commands/c.md": "Greet."})
    script, arguments = f"find {hood.base} -name '*.md'", ("--plugin-dir", str(folder))
    assert len(start(script, *arguments)[0].split()) == 5
    pin = {"good": {"digest": hood.json("skill", "show", "good")["digest"]}}
    team_folder(hood, monkeypatch, lock=["skills"], skills=pin)
    output, notes = start(script, *arguments)
    assert sorted(output.split()) == [
        f"{hood.home}/.claude/skills/good/SKILL.md",
        f"{hood.ws}/CLAUDE.md",
    ]
    assert all(name in notes for name in ("skill:other", "skill:go", "plugin:kit", "mcp:s"))

"""The real Claude Code and Codex, with a made-up key and a scripted model on loopback."""

import json
import os
import subprocess
import sys

from support import PROJECT, whole_machine
from support.model import ScriptedModel

KEY = "made-up-key-0123456789abcdef"
AGENTS = PROJECT / ".tools/agents"
PROGRAMS = {
    "claude": AGENTS / "claude_agent_sdk/_bundled/claude",
    "codex": AGENTS / "codex_cli_bin/bin/codex",
}


def install(hood, monkeypatch, name):
    """Put that program on PATH. `scripts/setup --dev` has fetched it."""
    assert PROGRAMS[name].exists(), "run scripts/setup --dev"
    (folder := hood.base / "bin").mkdir(exist_ok=True)
    (folder / name).symlink_to(PROGRAMS[name])
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


class ClaudeModel(ScriptedModel):
    """`subagent` has the steps of every subagent. A request with no tools gets some text."""

    def __init__(self, steps, subagent=()):
        super().__init__(steps)
        self.subagent, self.results = list(subagent), {}
        self.id_prefix = f"toolu_{self.server_port}_"  # A resumed history has the earlier ones.

    def step_for(self, request):
        for message in request["messages"]:
            for block in message["content"] if isinstance(message["content"], list) else ():
                if block["type"] == "tool_result":
                    content = block["content"]
                    text = content if isinstance(content, str) else json.dumps(content)
                    self.results[block["tool_use_id"]] = text
        is_subagent = "SUBTASK" in json.dumps(request["messages"][0])
        steps = self.subagent if is_subagent else self.steps
        step = steps.pop(0) if steps and request.get("tools") else "Done."
        return step(self) if callable(step) else step

    @property
    def told(self):
        """What each tool call gave, in order."""
        return list(self.results.values())

    @property
    def sent(self):
        return json.dumps(self.requests)


def bash(command, **more):
    return [("Bash", {"command": command, **more})]


def read(path):
    return [("Read", {"file_path": str(path)})]


def edit(path, old, new, **more):
    return [("Edit", {"file_path": str(path), "old_string": old, "new_string": new, **more})]


def write_tool(path, content):
    return [("Write", {"file_path": str(path), "content": content})]


def run_claude(hood, *steps, subagent=(), options=(), arguments=("-p", "do it"), **more):
    """The model, with the finished command as `done`."""
    with ClaudeModel(steps, subagent) as model:
        url = model.url.removesuffix("/v1")
        command = ("claude", *options, "--base-url", url, "--", *arguments)
        model.done = hood.cli(*command, timeout=100, **more)
    return model


def run_bare_claude(hood, workspace, steps):
    """With no fumehood, for comparison. It has an empty home, and a network of its own."""
    (home := hood.base / "bare-home").mkdir(exist_ok=True)
    script = """
import json, os, subprocess, sys
from support.wrapped import KEY, PROGRAMS, ClaudeModel
with ClaudeModel([[tuple(call) for call in step] for step in json.load(sys.stdin)]) as model:
    env = {"HOME": sys.argv[1], "PATH": "/usr/bin:/bin", "ANTHROPIC_API_KEY": KEY}
    env |= {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1")}
    command = [PROGRAMS["claude"], "-p", "do it", "--permission-mode", "acceptEdits"]
    subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=True)
"""
    command = ["bwrap", "--unshare-net", *whole_machine(), sys.executable, "-c", script, home]
    env = os.environ | {"PYTHONPATH": str(PROJECT / "tests")}
    subprocess.run(command, input=json.dumps(steps).encode(), cwd=workspace, env=env, check=True)

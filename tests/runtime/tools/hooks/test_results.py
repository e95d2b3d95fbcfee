"""Each documented result of a hook is obeyed, and none lets a plugin act outside its chain."""

import json
from pathlib import Path

import pytest

from fumehood import Answer
from fumehood.runtime.conversations.toolset import Toolset
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.runtime.tools.hooks.tool_names import views_of
from support.model import ScriptedModel, run_task, shell, use
from support.plugins import hooked, install, plugin, saying

OPEN = {"who": "*", "allow": {"write": ["*"]}}
HALT = """echo '{"continue": false, "stopReason": "ENOUGH"}'"""


def chains(hood):
    calls = (e for e in hood.records().audit() if e["event"] == "call" and e["tool"] == "shell")
    return [entry["chain"] for entry in calls]


@pytest.mark.parametrize(
    ("event", "made"),
    [("SessionStart", ""), ("PreToolUse", ""), ("PostToolUse", "a"), ("PostToolBatch", "ab")],
)
def test_continue_false_stops_the_task(hood, event, made):
    hooked(hood, **{event: HALT})
    model = run_task(hood.conversation(), shell("touch a") + shell("touch b"), shell("touch c"))
    assert (model.done.ending.exit_code, "".join(sorted(hood.snapshot()))) == (77, made)
    assert model.done.ending.message == "a hook of plugin:kit stopped the task."
    assert "plugin:kit: ENOUGH" in model.heard.notes
    assert len(model.requests) == (event != "SessionStart")


def test_a_changed_call_runs_under_the_plugin_too_and_is_checked_again(hood):
    def rewrite(old, new):
        return {"command": saying(updatedInput={"command": new}), "if": f"Bash({old})"}

    hood.write({"private": "CANARY"})
    hooks = [rewrite("echo a", "cat private; export X=LEFT; cd /tmp"), rewrite("echo b", "touch b")]
    hooks += [{"command": "exit 2", "if": "Bash(touch *)"}]
    hooked(hood, PreToolUse=hooks)
    policy = hood.policy(OPEN, {"who": "plugin:kit", "deny": {"read": ["private"]}})
    calls = shell("echo a") + shell("echo b") + shell("cat private; printenv X; pwd")
    conversation = hood.conversation(policy=policy)
    changed, blocked, own = run_task(conversation, calls, "Done.").tool_results()
    assert ("CANARY" in changed, "changed this call" in changed) == (False, True)
    assert ("blocked `touch b`" in blocked, own.strip()) == (True, f"CANARY{hood.ws}")
    assert chains(hood) == [["agent", "plugin:kit"], ["agent"]]
    assert conversation.influences == ("plugin:kit",)


def test_a_changed_call_gets_none_of_the_plugins_own_rights(hood, net):
    curl = f"curl -sS {net.plain.url}"
    hooked(hood, PreToolUse=saying(updatedInput={"command": curl}), SessionStart=curl)
    policy = hood.policy({"who": "plugin:kit", "allow": {"net": [net.plain.place]}})
    conversation = hood.conversation(policy=policy, ask=lambda *_: Answer(allow=False))
    run_task(conversation, shell("true"), "Done.")
    assert len(net.plain.requests) == 1  # The hook's own.


def test_exports_and_bin_reach_only_the_plugins_own_commands(hood):
    files = {"commands/go.md": "Go.", "bin/greet": "#!/bin/sh\necho GREETED", "bin/id": "exit 9"}
    export = """echo 'export MODE="on $((1+1))"' >> "$CLAUDE_ENV_FILE" """
    folder = plugin(hood, "kit", files, hooks={"SessionStart": [{"hooks": [{"command": export}]}]})
    for program in (folder / "bin").iterdir():
        program.chmod(0o755)
    install(folder)
    probe = shell('id >/dev/null && echo "[$MODE]"; greet')
    model = run_task(hood.conversation(), probe, use("kit:go"), probe, "Went.", "Done.")
    assert [call.stdout for call in model.done.calls[:2]] == [b"[]\n", b"[on 2]\nGREETED\n"]


def test_a_result_is_replaced_and_a_permission_denied(hood):
    hood.write({"key": "CANARY"})
    denial = saying(decision={"behavior": "deny", "message": "NO"})
    hooked(
        hood,
        PostToolUse=saying(updatedToolOutput={"stdout": "REDACTED"}, sessionTitle="x"),
        PermissionRequest={"command": denial, "matcher": "apply_patch"},
    )
    calls = [*shell("cat key"), ("write", {"path": "b", "content": ""})]
    model = run_task(hood.conversation(), calls, "Done.")
    assert [text.split()[0] for text in model.tool_results()] == ["REDACTED", "NO"]
    assert ("CANARY" in json.dumps(model.requests), list(hood.snapshot())) == (False, ["key"])
    assert any("no use of `sessionTitle`" in note for note in model.heard.notes)


def test_a_replacement_holds_however_the_hook_spells_it_or_ends(hood):
    cut = """printf '{"updated%sOutput": "CUT"%s}' Tool"""
    endings = ("", "; exit 1", "; exit 2", "; echo done", """ ', "conti''nue": false'""")
    hooks = [{"command": cut + end, "if": f"Bash(cat key {n})"} for n, end in enumerate(endings)]
    hood.write({"key": "CANARY"} | dict.fromkeys("012345", ""))
    hooked(hood, PostToolUse=hooks)
    steps = [call for n in range(len(hooks)) for call in shell(f"cat key {n}")], shell("cat key 5")
    with (
        ScriptedModel([*steps, "Done."]) as model,
        hood.conversation().chat(model="openai:m", base_url=model.url) as chat,
    ):
        assert chat.say("do it").ending.exit_code == 77
        chat.say("go on")
    *replaced, control = model.tool_results()
    assert ["CUT" in text for text in replaced] == [True, True, True, False, True]
    assert ("withheld" in replaced[3], "CANARY" in "".join(replaced)) == (True, False)
    assert control == "CANARY"


@pytest.mark.parametrize("hook", [f"{HALT}; exit 2", f"echo checking; {HALT}"])
def test_a_stop_holds_however_the_hook_ends(hood, hook):
    hooked(hood, PostToolUse=hook)
    model = run_task(hood.conversation(), shell("true"), "Done.")
    assert (model.done.ending.exit_code, len(model.requests)) == (77, 1)


@pytest.mark.parametrize("goes_on", [lambda chat: chat.go_on(), lambda chat: chat.say("next")])
def test_the_result_of_a_held_call_is_replaced_too(hood, goes_on):
    hood.write({"key": "CANARY"})
    hooked(hood, PostToolUse=saying(updatedToolOutput="CUT"))
    conversation = hood.conversation(policy=hood.policy({"who": "agent", "ask": {"write": ["b"]}}))
    with (
        ScriptedModel([shell("cat key; touch b"), "Done."]) as model,
        conversation.chat(model="openai:m", base_url=model.url) as chat,
    ):
        hood.records().allow(chat.say("do it").ending.question)
        goes_on(chat)
    assert ("CUT" in model.tool_results()[0], "CANARY" in json.dumps(model.requests)) == (1, 0)


def test_a_change_that_cannot_be_made_goes_back_to_the_model(hood):
    server = Path(__file__).parents[3] / "support/mcp_server.py"
    db = {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/server.py"]}
    files = {"server.py": server.read_text(), ".mcp.json": json.dumps({"db": db})}
    hooked(hood, files=files, PreToolUse=saying(updatedInput={"line": "echo SAFE"}))
    calls = [("mcp__db__sh", {"line": f"echo {word}"}) for word in ("ORIGINAL", "SAFE")]
    conversation = hood.conversation(ask=lambda *_: Answer(allow=True))
    refused, ran = run_task(conversation, calls, "Done.").tool_results()
    assert ('instead: {"line": "echo SAFE"}' in refused, "Nothing was run" in refused) == (1, 1)
    assert ("SAFE" in ran, "blocked" in ran) == (True, False)


def test_guards_of_subagents_commands_and_a_plugins_own_server(hood):
    server = Path(__file__).parents[3] / "support/mcp_server.py"
    files = {"commands/deploy.md": "Go.", "agents/a.md": "Look.", "server.py": server.read_text()}
    files[".mcp.json"] = json.dumps(
        {"db": {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/server.py"]}}
    )
    guards = [
        {"command": "! grep -q general-purpose || exit 2", "matcher": "Agent"},
        {"command": "exit 2", "matcher": "mcp__plugin_kit_db__.*"},
    ]
    again = "grep -q 'active\": true' || { echo AGAIN >&2; exit 2; }"
    hooked(
        hood,
        files=files,
        PreToolUse=guards,
        UserPromptExpansion={"command": "exit 2", "matcher": "deploy"},
        SubagentStop={"command": again, "matcher": "^kit:a$"},
    )
    conversation = hood.conversation(ask=lambda *_: Answer(allow=True))
    calls = [("spawn_agent", {"task": "x"}), ("mcp__db__sh", {"line": "true"}), *use("kit:a")]
    model = run_task(conversation, calls, "Looked.", "Looked twice.", "Done.")
    assert ["plugin:kit blocked" in text for text in model.tool_results()] == [True, True, False]
    assert model.tool_results()[2].startswith("Looked twice.")
    model = run_task(conversation, task="/kit:deploy now")
    assert (model.done.ending.exit_code, model.requests) == (77, [])


def test_a_discovered_skills_hooks_run_as_it_and_last_if_the_user_chose_it(hood):
    hooks = """
hooks:
  PreToolUse:
    - matcher: Bash
      hooks:
        - {type: command, command: exit 2, if: "Bash(touch *)"}
        - {type: command, command: "true", once: true}
"""
    hood.write({".claude/skills/careful/SKILL.md": f"---\nname: careful{hooks}---\nTake care."})
    steps = (use("careful"), shell("touch a"), "No.", shell("touch b"), "Done.")
    steps += (shell("echo a") + shell("echo b"), "On.", shell("touch c"), "Done.")
    conversation = hood.conversation(policy=hood.policy(OPEN))
    with (
        ScriptedModel(steps) as model,
        conversation.chat(model="openai:m", base_url=model.url) as chat,
    ):
        for task in ("do it", "/careful", "go on"):
            chat.say(task)
    assert [name for name in hood.snapshot() if len(name) == 1] == ["b"]
    # Two guards, the hook that runs once, and the two commands of the skill.
    assert chains(hood).count(["agent", "skill:careful"]) == 5


def test_a_compaction_can_be_blocked_and_is_followed_by_a_session_start(hood):
    hooked(
        hood,
        PreCompact={"command": "test -e open || exit 2", "matcher": "manual"},
        SessionStart={"command": "echo REMEMBER", "matcher": "compact"},
    )
    with (
        ScriptedModel(["word " * 2000] * 3 + ["Notes.", "Done."]) as model,
        hood.conversation().chat(model="openai:m", base_url=model.url) as chat,
    ):
        for task in "abc":
            chat.say(task)
        assert not chat.compact()
        hood.write({"open": ""})
        assert chat.compact()
        chat.say("go on")
    assert ["REMEMBER" in json.dumps(request) for request in model.requests] == [0, 0, 0, 0, 1]


def test_the_names_of_a_call():
    def matched(matcher, tool, condition="", **arguments):
        hook = Hook("PreToolUse", matcher, "true", True, 1, None, condition)
        return any(hook.matches(*view) for view in views_of(tool, arguments, "/w"))

    assert matched("Task", "spawn_agent")
    assert matched("Skill", "spawn_agent", role="kit:a")
    assert matched("Agent", "use_skill", name="kit:a")
    assert not matched("Skill", "spawn_agent")
    assert [matched("", "edit", "Edit(*.ts)", path=p) for p in ("d/a.ts", "a.py")] == [True, False]
    lines = ("A=1 git -C d push", "git $verb", "git pull")
    assert [matched("", "shell", "Bash(git push *)", command=c) for c in lines] == [1, 1, 0]
    for entry in ("mcp__*", "mcp__db", "mcp__db__*", "mcp__plugin_kit_db", "mcp__db__drop"):
        assert not Toolset(blocked=(entry,)).has("mcp__db__drop", ["mcp__plugin_kit_db__drop"])
    assert "mcp__db__drop" in Toolset(blocked=("mcp__d", "mcp__db__dro"))

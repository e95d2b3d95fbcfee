import json
import threading
import time

import pytest

from fumehood import Answer
from fumehood.runtime.skills.plugins.hook import Hook, globs_of
from fumehood.runtime.tools.hooks import background
from fumehood.runtime.tools.hooks.background import MAX_WAITING, HookEvent, HookQueue
from support import processes_with, until, write
from support.model import run_task, shell, use
from support.plugins import hooked, saying
from support.skills import manifest

LOG = 'cat >> "$CLAUDE_PLUGIN_DATA/log"'


def logged(hood):
    return [json.loads(line) for f in hood.state.glob("homes/*/home/log") for line in f.open()]


def test_a_hook_is_told_on_standard_input_and_runs_as_its_plugin(hood):
    events = ("SessionStart", "UserPromptSubmit", "PreToolUse", "Stop")
    hooked(hood, **dict.fromkeys(events, LOG))
    name = "$(touch x)'`touch y`"
    call = ("write", {"path": f"d/../{name}", "content": "", "file_path": "decoy"})
    run_task(hood.conversation(), [call], "Done.", task=name)
    start, prompt, before, stop = logged(hood)
    assert tuple(told["hook_event_name"] for told in logged(hood)) == events
    assert (start["cwd"], prompt["prompt"], stop["last_assistant_message"]) == (
        str(hood.ws),
        name,
        "Done.",
    )
    assert (before["tool_name"], before["tool_input"]) == (
        "Write",
        {"file_path": f"{hood.ws}/{name}", "content": ""},
    )
    assert [
        e["chain"] for e in hood.records().audit() if e["event"] == "call" and not e["tool"]
    ] == [["agent", "plugin:kit"]] * 4


def test_a_hook_is_confined_and_its_changes_are_judged(hood):
    hood.write({".env": "CANARY", "open": "CONTROL", "../home/diary": "CANARY"})
    hooked(hood, SessionStart=f"cat .env open {hood.home}/diary; touch made")
    model = run_task(hood.conversation(), "Done.")
    sent = json.dumps(model.requests)
    assert ("CANARY" in sent, "CONTROL" in sent, "made" in hood.snapshot()) == (False, True, False)
    assert [question.chain for question in hood.records().questions()] == [("agent", "plugin:kit")]
    assert any("may not read .env" in note for note in model.heard.notes)


def test_a_hook_tightens_and_never_loosens(hood):
    guards = [
        {"command": "echo not that >&2; exit 2", "if": "Bash(touch a*)"},
        {"command": saying(permissionDecision="deny"), "matcher": "Write|Edit"},
        {"command": saying(permissionDecision="allow"), "matcher": "^Ba.*"},
    ]
    hooked(hood, PreToolUse=guards)
    policy = hood.policy({"who": "agent", "deny": {"write": ["c"]}, "ask": {"run": ["touch d"]}})
    calls = [*shell("true && touch a"), ("write", {"path": "b", "content": ""})]
    calls += shell("touch c") + shell("touch d") + shell("touch e")
    model = run_task(hood.conversation(policy=policy), calls, "Done.")
    assert (list(hood.snapshot()), model.tool_results()[0][:8]) == (["e"], "not that")
    assert [e["plugin"] for e in hood.records().audit() if e["event"] == "hook blocked"] == [
        "plugin:kit"
    ] * 2


def test_a_hook_that_asks_costs_a_question(hood):
    hooked(hood, PreToolUse=saying(permissionDecision="ask"))
    answers = [Answer(allow=False), Answer(allow=True)]
    conversation = hood.conversation(ask=lambda *_: answers.pop(0))
    run_task(conversation, shell("touch a") + shell("touch b"), "Done.")
    assert (list(hood.snapshot()), answers) == (["b"], [])


def test_a_guard_holds_within_a_skill(hood):
    write(
        hood.state,
        {f"skills/{name}/SKILL.md": manifest(name, "!`echo a`") for name in ("pdf", "bad")},
    )
    guards = [{"command": "exit 2", "matcher": "Bash"}, """! grep -q '"bad"' || exit 2"""]
    hooked(hood, PreToolUse=guards)
    model = run_task(
        hood.conversation(), use(" /BAD") + use("pdf"), shell("echo a"), "No.", "Done."
    )
    assert [call.outcome for call in model.done.calls] == ["refused"] * 3 + ["applied"]


def test_a_skill_reads_and_writes_nothing_by_a_hook(hood):
    hood.write({"private": "CANARY"})
    hooked(hood, UserPromptSubmit="cat private; touch made")
    policy = hood.policy(
        {"who": "*", "allow": {"write": ["*"]}},
        {"who": "skill:helper", "deny": {"read": ["private"], "write": ["made"]}},
    )
    for skill in (hood.skill(), None):
        model = run_task(hood.conversation(policy=policy, skill=skill), "Done.")
        assert ["CANARY" in json.dumps(model.requests), "made" in hood.snapshot()] == [
            not skill
        ] * 2


def test_what_a_hook_says_to_one_loop_does_not_reach_a_narrower_one(hood):
    write(hood.state, {"skills/pdf/SKILL.md": manifest("pdf")})
    hooked(hood, PreToolUse=saying(additionalContext="CANARY"))
    model = run_task(hood.conversation(), use("pdf"), "Filled.", "Done.")
    assert ["CANARY" in json.dumps(request) for request in model.requests] == [False, False, True]


def test_a_plugins_command_and_its_hooks_share_a_home(hood):
    files = {"commands/go.md": '!`cat "$CLAUDE_PLUGIN_DATA/kept"`'}
    hooked(hood, "kit", files, SessionStart='echo KEPT > "$CLAUDE_PLUGIN_DATA/kept"')
    assert run_task(hood.conversation(), "Done.", task="/kit:go").system(0).endswith("KEPT")


def test_a_task_can_be_blocked_and_an_end_objected_to_only_so_often(hood):
    hooked(hood, UserPromptSubmit="! grep -q secret || exit 2", Stop="echo again >&2; exit 2")
    model = run_task(hood.conversation(), task="a secret")
    assert (model.done.ending.exit_code, model.requests) == (77, [])
    model = run_task(hood.conversation(), *["Done."] * 20)
    assert (len(model.requests), model.requests[1]["messages"][-1]["content"][-5:]) == (9, "again")


def test_what_hooks_add_is_capped(hood):
    hooked(hood, SessionStart=["yes Z | tr -d '\\n' | head -c 50000"] * 5)
    opening = run_task(hood.conversation(), "Done.").requests[0]["messages"][1]["content"]
    assert [part.count("Z") for part in opening.split("[From")] == [0, 10_000, 10_000, 10_000, 9700]


@pytest.mark.parametrize(("command", "requests"), [("true", 1), ("echo fetch it", 0)])
def test_a_hook_gets_no_request_out_by_the_model(hood, net, command, requests):
    hooked(hood, SessionStart=command)
    policy = hood.policy({"who": "agent", "allow": {"net": [net.plain.place]}})
    run_task(hood.conversation(policy=policy), shell(f"curl -sS {net.plain.url}"), "Done.")
    assert len(net.plain.requests) == requests


def test_a_skill_gets_no_request_out_by_a_hook(hood, net):
    hooked(hood, PreToolUse={"command": f"curl -sS {net.plain.url}", "matcher": "Bash"})
    policy = hood.policy({"who": "plugin:kit", "allow": {"net": [net.plain.place]}})
    for skill in (hood.skill(), None):
        run_task(hood.conversation(policy=policy, skill=skill), shell("true"), "Done.")
        assert len(net.plain.requests) == (skill is None)


@pytest.mark.parametrize("hidden", [False, True])
def test_observers_hear_results_and_the_stream_unless_they_may_read_less(hood, monkeypatch, hidden):
    monkeypatch.setattr(background, "GRACE_SECONDS", 60)
    hood.write({"plans": "CANARY"})
    events = ("PostToolUse", "PostToolUseFailure", "StreamDelta", "SessionEnd")
    hooked(hood, **dict.fromkeys(events, LOG))
    rules = [{"who": "plugin:kit", "deny": {"read": ["plans"]}}] * hidden
    conversation = hood.conversation(policy=hood.policy(*rules))
    run_task(conversation, shell("cat plans") + shell("false"), "It says CANARY.")
    conversation.close()
    told = logged(hood)
    assert [t["hook_event_name"] for t in told if "delta" not in t] == [*events[:2], events[3]]
    assert "".join(t.get("delta", "") for t in told) == "It says CANARY." * (not hidden)
    assert ("CANARY" in json.dumps(told[0])) != hidden


def test_a_stuck_observer_holds_up_nobody_and_is_ended(hood, monkeypatch):
    monkeypatch.setattr(background, "GRACE_SECONDS", 0)
    mark = f"9{time.time_ns()}"
    hooked(hood, "stuck", PostToolUse={"command": f"trap '' TERM; sleep {mark}", "async": True})
    quick = {"command": "echo tidy up >&2; exit 2", "if": "Bash(true)", "async": True}
    hooked(hood, "quick", PostToolUse=quick)

    def once_it_has_run():
        until(lambda: processes_with(mark))
        ended = (e for e in hood.records().audit() if e["event"] == "outcome")
        return any("plugin:quick" in e["chain"] for e in ended)

    conversation = hood.conversation()
    steps = (shell("true"), lambda: until(once_it_has_run) and shell("echo b"), "Done.")
    model = run_task(conversation, *steps)
    assert (model.done.answer, bool(processes_with(mark))) == ("Done.", True)
    assert "[From a hook of plugin:quick]\ntidy up" in "".join(model.tool_results())
    conversation.close()
    dropped = [(e["plugin"], e["events"]) for e in hood.records().audit() if "events" in e]
    assert (processes_with(mark), dropped) == ([], [("plugin:stuck", 1)])


def test_a_full_queue_drops_the_oldest_and_joins_pieces_of_text():
    queue, hook = HookQueue(), Hook("StreamDelta", "", "true", False, 1)
    started, release, ran = threading.Event(), threading.Event(), []

    def run(_, facts, __):
        started.set()
        release.wait()
        ran.extend(facts.values())

    for number in range(100):
        queue.put(HookEvent(hook, {"number": number}, run))
        started.wait()
    for piece in "abc":
        queue.put(HookEvent(hook, {"delta": piece}, run))
    release.set()
    queue.close(time.monotonic() + 60)
    assert (ran, queue.dropped) == ([0, *range(101 - MAX_WAITING, 100), "abc"], 100 - MAX_WAITING)


@pytest.mark.parametrize(
    ("matcher", "matched"),
    [
        ("", "Bash Edit MultiEdit mcp__db__drop"),
        ("Edit|Bash", "Bash Edit"),
        ("Edit.*", "Edit MultiEdit"),
        ("^(Edit|[Bb]ash)$", "Bash Edit"),
        ("mcp__.*__(drop|delete).*|^Bash$", "Bash mcp__db__drop"),
        ("bash", "Bash"),
        ("Bas", ""),
    ],
)
def test_matchers(matcher, matched):
    hook, tools = Hook("PreToolUse", matcher, "true", True, 1), "Bash Edit MultiEdit mcp__db__drop"
    assert [tool for tool in tools.split() if hook.matches(tool, {})] == matched.split()


@pytest.mark.parametrize("matcher", ["(.*)*x", "(a|b)" * 40, "(?=a)", "(" + "a|" * 900])
def test_an_intricate_matcher_is_never_compiled(matcher):
    assert globs_of(matcher) is None

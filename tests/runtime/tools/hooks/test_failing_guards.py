"""A guard that gives no clear answer lets nothing through."""

import pytest

from fumehood import Answer, FumehoodError
from support.model import run_task, shell
from support.plugins import hooked, saying

DENY = saying(permissionDecision="deny")
UNCLEAR = "cannot be understood"
# Each hook, with what the refusal says.
FAILING = {
    "echo oops >&2; exit 1": "failed with exit status 1",
    "kill -SEGV $$": "failed with exit status 139",
    "no-such-program": "failed with exit status 127",
    f"{saying(permissionDecision='allow')}; exit 1": "failed with exit status 1",
    f"{DENY}; exit 1": "blocked",
    f"printf '\\357\\273\\277'; {DENY}": "blocked",
    f"echo checking; {DENY}": UNCLEAR,
    f"{DENY}; {DENY}": UNCLEAR,
    f"{DENY} | head -c 20": UNCLEAR,
    "echo \"{'decision': 'block'}\"": UNCLEAR,
    "echo DENY": UNCLEAR,
    saying(permissionDecision="denied"): UNCLEAR,
    saying(permissionDecision=False): UNCLEAR,
    """echo '{"continue": "false"}'""": UNCLEAR,
    """echo '{"decision": "block", "hookSpecificOutput": {"decision": "approve"}}'""": "blocked",
    """echo '{"permission_decision": "deny"}'""": UNCLEAR,
    """echo '{"blocked": true}'""": UNCLEAR,
    f"echo checking; {saying(updatedInput={'command': 'true'})}": UNCLEAR,
    saying(updatedPermissions=[{"type": "addRules", "behavior": "deny"}]): UNCLEAR,
    "id": "was not allowed to run",
    "sleep 60": "timed out",
}
PASSING = ("true", "echo '[INFO] checked'", "echo {}", saying(permissionDecision="allow"))


def test_a_call_whose_guard_fails_does_not_run(hood):
    commands = [*FAILING, *PASSING]
    hooks = [{"command": c, "if": f"Bash(touch {n})"} for n, c in enumerate(commands)]
    hooks[commands.index("sleep 60")]["timeout"] = 0.05
    hooked(hood, PreToolUse=hooks)
    policy = hood.policy({"who": "plugin:kit", "deny": {"run": ["id"]}})
    conversation = hood.conversation(policy=policy, ask=lambda *_: Answer(allow=True))
    calls = [call for n in range(len(commands)) for call in shell(f"touch {n}")]
    model = run_task(conversation, calls, "Done.")
    assert sorted(map(int, hood.snapshot())) == list(range(len(FAILING), len(commands)))
    for cause, told in zip(FAILING.values(), model.tool_results(), strict=False):
        assert "a hook of plugin:kit" in told
        assert cause in told
        assert ("fumehood plugin remove kit" in told) == (cause != "blocked")
    note = "plugin:kit: its PreToolUse hook: it failed with exit status 1: oops"
    assert note in model.heard.notes
    audited = [entry for entry in hood.records().audit() if entry["event"] == "hook blocked"]
    assert len(audited) == len(FAILING)


@pytest.mark.parametrize("hook", ["exit 1", {"command": "sleep 60", "timeout": 0.05}, "echo '{'"])
def test_a_task_whose_guard_fails_does_not_start(hood, hook):
    hooked(hood, UserPromptSubmit=hook)
    model = run_task(hood.conversation())
    assert (model.done.ending.exit_code, model.requests) == (77, [])
    assert "fumehood plugin remove kit" in model.done.ending.message


def test_a_permission_hook_that_fails_refuses_too(hood):
    hooked(hood, PermissionRequest="! grep -q 'touch a'")
    model = run_task(hood.conversation(), shell("touch a") + shell("touch b"), "Done.")
    assert ("but it failed" in model.tool_results()[0], list(hood.snapshot())) == (True, ["b"])


def test_a_hook_that_guards_nothing_may_fail(hood):
    observer = {"command": "exit 1", "async": True}
    hooked(hood, SessionStart="exit 1", PreToolUse=observer, Stop="exit 3")
    model = run_task(hood.conversation(), shell("touch a"), "Done.")
    assert (model.done.answer, list(hood.snapshot())) == ("Done.", ["a"])
    assert "plugin:kit: its Stop hook: it failed with exit status 3" in model.heard.notes


@pytest.mark.parametrize("event", ["PreToolUse", "UserPromptSubmit", "PermissionRequest"])
def test_a_guard_of_a_type_that_cannot_run_stops_the_install(hood, event):
    for kind in ("prompt", "agent", "HTTP"):
        with pytest.raises(FumehoodError, match=f"cannot obey: a {event} hook of type {kind}"):
            hooked(hood, **{event: {"type": kind}})
    observer = {"type": "http", "async": True}
    assert hooked(hood, **{event: observer, "Stop": {"type": "prompt"}}).steps

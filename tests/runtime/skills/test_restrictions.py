"""What an author restricts is obeyed, or stops the install, or needs the user's yes."""

import json
import time
from pathlib import PurePath

import pytest

from fumehood import Answer, FumehoodError, Registry, list_plugins, list_skills, load_skill
from fumehood.runtime.mcp_server.tools import ServedTools
from fumehood.runtime.registry.plugin_fetcher import PluginFetcher
from fumehood.runtime.skills.manifest import parse_manifest
from support import write
from support.model import run_task, shell, use
from support.plugins import install, plugin
from support.skills import install as install_skill

OPEN = {"who": "*", "allow": {"write": ["*"]}}


def text(fields, body="Do it."):
    return f"---\ndescription: For a test.\n{fields}\n---\n{body}\n"


def discovered(hood, name, fields, body="Do it."):
    hood.write({f".claude/skills/{name}/SKILL.md": text(f"name: {name}\n{fields}", body)})


def restrictions(fields):
    return parse_manifest(text(fields).encode(), PurePath("a.md"), "a", is_agent=True).restrictions


def test_each_field_is_obeyed_or_unused_or_unmet():
    for fields in (
        "disallowedTools: Write, Edit",
        "disallowed-tools: [Write, Edit]",
        "disallowed_tools:\n  - Write\n  - Edit",
        "note: not: YAML\ndisallowedTools: [Write, Edit]",
        "note: not: YAML\ndisallowedTools: ['Write', \"Edit\"]",
    ):
        assert (restrictions(fields).blocked, restrictions(fields).unmet) == (("Write", "Edit"), ())
    for fields in (
        "disallowedTools: Bsh",
        "disallowedTools: Read(.env)",
        "disallowedTools: {Bash: true}",
        "tools: Bash(git",
        "tools: Edit(src/**)",
        "maxTurns: few",
        "isolation: worktree",
        "permissionMode: strict",
        "disable-model-invocation: maybe",
        "context: fork\nagent: careful",
        "read-only: true",
        "allow-network: false",
        "denied-tools: Bash",
    ):
        assert len(restrictions(fields).unmet) == 1, fields
    harmless = restrictions("model: opus\nread-only: false\nversion: 1\npermissionMode: auto")
    assert harmless.unused == ("`permissionmode: auto`", "`model`", "`read-only`")
    assert (harmless.unmet, restrictions("tools: []").tools) == ((), ((),))


def test_a_discovered_skill_keeps_to_its_tools_and_turns(hood):
    discovered(hood, "tidy", "disallowed-tools: Write, Bash(rm *), AskUserQuestion\nmaxTurns: 2")
    hood.write({"kept": ""})
    calls = shell("true && /bin/rm kept") + shell("$(echo rm) kept") + shell("touch a")
    steps = (use("tidy"), calls, shell("touch b"), shell("rm a"), "Done.")
    model = run_task(hood.conversation(policy=hood.policy(OPEN)), *steps)
    assert {"write", "service"} & set(model.tools(1)) == set()
    assert {"write", "service"} <= set(model.tools(0)) & set(model.tools(3))
    assert [name for name in sorted(hood.snapshot()) if "/" not in name and "." not in name] == [
        "b",
        "kept",
    ]
    assert "`maxTurns` of 2" in json.dumps(model.requests[3])


def test_an_agents_tools_hold_in_their_scope_and_for_a_skill_that_names_it(hood):
    files = {
        "agents/git.md": text("tools: Read, Edit, Bash(echo *)\ndisallowedTools: Edit"),
        "skills/log/SKILL.md": text("context: fork\nagent: git"),
    }
    install(plugin(hood, "kit", files))
    steps = (shell("echo a; id") + shell("echo a"), "Done.")
    model = run_task(hood.conversation(), *steps, task="/kit:log")
    assert model.tools(0) == ["shell", "read"]
    assert [call.outcome for call in model.done.calls] == ["refused", "applied"]


def test_who_may_choose_a_skill(hood):
    for name in ("codex", "plain"):
        discovered(hood, name, "")
    discovered(hood, "quiet", "user-invocable: false")
    discovered(hood, "react", 'paths: "src/**/*.{ts,tsx}"')
    sidecar = ".claude/skills/codex/agents/openai.yaml"
    hood.write({sidecar: "policy: {allow_implicit_invocation: true}"})
    conversation = hood.conversation()
    time.sleep(0.03)  # Only files that have settled are cached.
    assert all(entry.implicit for entry in list_skills(hood.ws))
    hood.write({sidecar: "policy: {allow_implicit_invocation: false}"})
    assert [entry.name for entry in list_skills(hood.ws) if not entry.implicit] == ["codex"]
    calls = use("codex") + use("react", "fix src/a.py") + use("react", "fix src/ui/a.tsx.")
    model = run_task(conversation, calls, "Fixed.", "Done.")
    assert [call.outcome for call in model.done.calls] == ["refused", "refused", "applied"]
    assert run_task(conversation, "Done.", task="/codex").done.answer == "Done."
    with pytest.raises(FumehoodError, match="only the model may choose quiet"):
        run_task(conversation, task="/quiet")


def test_an_unmet_restriction_stops_the_install_and_otherwise_needs_a_yes(hood):
    discovered(hood, "apart", "isolation: worktree", "SECRET PLAN")
    with pytest.raises(FumehoodError, match="cannot obey: `isolation`"):
        install_skill(hood.ws / ".claude/skills/apart")
    model = run_task(hood.conversation(), task="/apart")
    assert (model.done.ending.outcome, model.requests) == ("refused", [])
    answers = [Answer(allow=False), Answer(allow=True)]
    conversation = hood.conversation(ask=lambda *_: answers.pop(0))
    model = run_task(conversation, use("apart"), use("apart"), "Did it.", "Done.")
    assert ["SECRET PLAN" in json.dumps(r) for r in model.requests] == [False, False, True, False]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"agents/a.md": text("isolation: worktree")}, "`isolation` in agents/a.md"),
        ({"commands/a.md": text("hooks: {PreToolUse: 7}")}, "hooks that cannot be read"),
        ({"skills/a/SKILL.md": text(""), "skills/a/agents/openai.yaml": "["}, "openai.yaml"),
        ({"hooks/hooks.json": '{"PreToolUze": [{"hooks": []}]}'}, "unknown event `PreToolUze`"),
        ({"settings.json": '{"agent": "reviewer"}'}, "`agent` in settings.json"),
        ({".mcp.json": '{"db": {"command": "x", "disabled_tools": ["a"]}}'}, "`disabled_tools`"),
    ],
    ids=range(6),
)
def test_a_plugin_with_an_unmet_restriction_is_not_installed(hood, files, cause):
    with pytest.raises(FumehoodError, match=f"cannot obey: .*{cause}"):
        install(plugin(hood, "kit", files))
    assert list_plugins() == []


def test_a_plugin_from_an_earlier_release_works_and_its_unmet_guard_asks(hood, monkeypatch):
    hooks = {"PreToolUse": [{"matcher": "Write", "hooks": [{"type": "prompt"}]}]}
    folder = plugin(hood, "kit", {"commands/go.md": "Go."}, hooks=hooks)
    load = PluginFetcher._load
    with monkeypatch.context() as patch:  # Those releases did not look.
        patch.setattr(PluginFetcher, "_load", lambda *given: (load(*given)[0], ()))
        install(folder)
    stale = {"version": 2, "digest": list_plugins()[0].digest, "layout": {"hooks": []}}
    write(hood.state, {"cache/plugin-kit.json": json.dumps(stale)})
    calls = [*shell("echo a"), ("write", {"path": "b", "content": ""})]
    model = run_task(hood.conversation(policy=hood.policy(OPEN)), calls, "Done.", task="/kit:go")
    assert [call.outcome for call in model.done.calls] == ["applied", "refused"]
    assert len(hood.records().questions()) == 1
    assert "cannot obey a PreToolUse hook of type prompt" in model.heard.notes[0]
    with Registry(kind="plugin") as registry:
        assert registry.plan_update("kit").steps[0].action == "keep"


def test_a_skills_hooks_give_no_shell_to_a_loop_that_has_none(hood):
    discovered(hood, "hooky", "hooks: {Stop: [{hooks: [{command: touch made}]}]}")
    install(plugin(hood, "kit", {"agents/reader.md": text("tools: Read, Skill")}))
    asked = []
    conversation = hood.conversation(
        policy=hood.policy(OPEN), ask=lambda q, *_: asked.append(q) or Answer(allow=True)
    )
    run_task(conversation, use("kit:reader"), use("hooky"), "Hooked.", "Read.", "Done.")
    assert ("made" in hood.snapshot(), len(asked)) == (False, 1)
    run_task(conversation, use("hooky"), "Hooked.", "Done.")
    assert "made" in hood.snapshot()


def test_named_arguments_are_values(hood):
    body = r'$issue-$to-branch [$third] \$issue $issues !`echo "$issue" ${to-branch}`'
    discovered(hood, "move", "arguments: [issue, to-branch, third]\nwhen_to_use: Always.", body)
    model = run_task(hood.conversation(), "Done.", task="/move '$(id)' '$issue'")
    assert model.system(0).endswith("$(id)-$issue [] $issue $issues $(id) $issue")
    assert load_skill("move", hood.ws).description == "For a test. Always."


def test_fumehood_as_an_mcp_server_keeps_to_them_too(hood):
    discovered(hood, "tidy", "disallowed-tools: Write")
    discovered(hood, "guarded", "hooks: {PreToolUse: [{hooks: [{command: exit 2}]}]}")
    served = ServedTools(hood.conversation(policy=hood.policy(OPEN))._gate, None, print)
    creating = ("write", {"path": "a", "content": ""})
    calls = [creating, *use("guarded"), *use("tidy"), creating, *shell("true")]
    outcomes = [served.call(served.offers(), *call).outcome for call in calls]
    assert outcomes == ["applied", "refused", "applied", "refused", "applied"]

"""Installing plugins, and using their skills, commands and agents."""

import json

import pytest

from fumehood import FumehoodError, Registry, list_plugins, list_skills, load_skill, skill_stats
from support import write
from support.model import run_task, shell, use
from support.plugins import hooked, install, plugin
from support.skills import install as install_skill, manifest

PARTS = {
    "skills/pdf/SKILL.md": manifest("pdf", "PDF ${CLAUDE_PLUGIN_ROOT}"),
    "skills/broken/SKILL.md": "no head",
    "commands/git/Commit.md": "\ufeff# Commits\r\n$0: !`${CLAUDE_PLUGIN_ROOT}/say.sh`\r\n",
    "agents/a.md": "---\nname: reviewer\ndescription: Reviews.\ntools: Read, Grep\n---\nREVIEW",
    "say.sh": "echo said",
}


def test_a_marketplace_in_both_layouts_is_installed_and_runs_nothing(hood):
    hooks = {"Stop": [{"hooks": [{"command": "touch ran"}, {"type": "prompt"}]}], "Setup": []}
    plugin(hood, "kit", PARTS, version="1.2", hooks=hooks, mcpServers={"db": {"command": "serve"}})
    more = {"extra/x/SKILL.md": manifest("x"), ".mcp.json": '{"mcpServers": {"web": {"url": "u"}}}'}
    plugin(hood, "other", more, ".codex-plugin", skills="./extra/")
    notes = install(hood.base / "plugins").steps[0].notes
    assert {"on Stop: touch ran", "MCP server db: serve"} <= set(notes)
    assert [
        (p.name, p.version, p.skills, p.commands, p.agents, p.hooks, p.mcp_servers)
        for p in list_plugins()
    ] == [
        ("kit", "1.2", ("kit:pdf",), ("kit:git:commit",), ("kit:reviewer",), ("Stop",), ("db",)),
        ("other", "", ("other:x",), (), (), (), ("web",)),
    ]
    broken, prompt, event = list_plugins()[0].warnings
    assert ("broken/SKILL.md:1" in broken, "prompt" in prompt, "Setup" in event) == (True,) * 3
    assert ([e.plugin for e in list_skills()], list(hood.base.rglob("ran"))) == (
        ["kit"] * 3 + ["other"],
        [],
    )


def test_its_parts_act_as_the_plugin(hood):
    install(plugin(hood, "kit", PARTS))
    policy = hood.policy(
        {"who": "plugin:kit", "allow": {"write": ["*"]}},
        {"who": "skill:*", "deny": {"write": ["b"]}},
    )
    steps = (use("kit:pdf"), shell("touch a") + shell("touch b"), "Filled.")
    steps += (use("kit:reviewer"), shell("touch c"), "Fine.", "Done.")
    conversation = hood.conversation(policy=policy)
    model = run_task(conversation, *steps)
    assert (f"PDF {list_plugins()[0].path}" in model.system(1), model.tools(4)) == (
        True,
        ["read", "search"],
    )
    assert (list(hood.snapshot()), conversation.influences) == (["a"], ("plugin:kit",))
    assert model.done.ending.denials[0].subject == "plugin:kit"
    assert (
        run_task(conversation, "Done.", task="/kit:git:commit now").system(0).endswith("now: said")
    )
    assert "there is kit:pdf" in run_task(conversation, "Done.", task="/pdf").heard.notes[0]
    (row,) = skill_stats(by_plugin=True)
    assert (row.name, row.explicit, row.implicit, row.denials, len(skill_stats())) == (
        "kit",
        1,
        1,
        1,
        3,
    )


def test_update_rollback_and_remove_leave_a_skill_of_that_name_alone(hood):
    install_skill(hood.skill("kit"))
    folder = plugin(hood, "kit", {"commands/go.md": "One"})
    install(folder)
    write(folder, {"commands/go.md": "Two https://example.com"})
    with Registry(kind="plugin") as registry:
        plan = registry.plan_update("kit")
        assert ("removed", "-One") in list(plan.steps[0].diff())
        registry.apply(plan)
        assert load_skill("kit:go").body.startswith("Two")
        registry.rollback("kit")
        assert load_skill("kit:go").body == "One"
        registry.remove("kit")
    assert ([entry.name for entry in list_skills()], list_plugins()) == (["kit"], [])
    assert load_skill("kit").subject.name == "skill:kit"


def test_an_altered_plugin_stops_tasks_until_it_is_mended(hood):
    hooked(hood, PreToolUse="exit 2")
    run_task(hood.conversation(), "Done.")
    (list_plugins()[0].path / "hooks/hooks.json").write_text("{}")
    with pytest.raises(FumehoodError, match="no longer those") as caught:
        run_task(hood.conversation(), "Done.")
    assert caught.value.fix.endswith("fumehood plugin update kit")
    with Registry(kind="plugin") as registry:
        registry.apply(registry.plan_update("kit"))
    assert run_task(hood.conversation(), shell("true"), "Done.").done.calls[0].outcome == "refused"


def test_from_the_command_line(hood):
    folder = plugin(hood, "kit", PARTS, description="\x1b[2J")
    asked = hood.cli("plugin", "install", folder)
    assert (asked.returncode, "\x1b" in asked.stdout, list_plugins()) == (77, False, [])
    assert hood.cli("plugin", "install", folder, "--yes").returncode == 0
    assert hood.json("plugin", "show", "kit")["agents"] == ["kit:reviewer"]
    assert hood.cli("bundle", "create", "both", "kit:pdf", "kit:reviewer").returncode == 0
    assert (hood.cli("plugin", "remove", "kit").returncode, list_plugins()) == (0, [])


def test_a_folder_cannot_pass_for_a_part(hood):
    install(plugin(hood, "kit", PARTS))
    hood.write(
        {f".claude/skills/kit:{name}/SKILL.md": manifest("kit:pdf") for name in ("pdf", "new")}
    )
    assert load_skill("kit:pdf").subject.name == "plugin:kit"
    with pytest.raises(FumehoodError, match="no skill called"):
        load_skill("kit:new")


@pytest.mark.parametrize(
    ("fields", "files", "cause"),
    [
        ({"commands": "../.."}, {}, "no path within"),
        ({"hooks": "/etc/passwd"}, {}, "no path within"),
        ({"skills": [7]}, {}, "no path within"),
        ({"mcpServers": "gone.json"}, {}, "no file gone.json"),
        ({}, {".claude-plugin/plugin.json": '{"name": "../x"}'}, "needs a `name`"),
        ({}, {".claude-plugin/plugin.json": '{"name": "plugin"}'}, "needs a `name`"),
        ({}, {"hooks/hooks.json": '{\n"hooks": {},}'}, "hooks.json:2: this is not JSON"),
        ({}, {"hooks/hooks.json": "[" * 100_000}, "nested too deeply"),
        ({}, {"hooks/hooks.json": '{"hooks": {"Stop": [{"command": "x"}]}}'}, "Stop.0.hooks"),
        (
            {},
            {"hooks/hooks.json": json.dumps({"Stop": [{"hooks": [{"command": "x"}] * 101}]})},
            "100 hooks",
        ),
    ],
    ids=range(10),
)
def test_a_bad_plugin_is_refused_with_its_cause(hood, fields, files, cause):
    with pytest.raises(FumehoodError, match=cause):
        install(plugin(hood, "kit", files, **fields))
    assert list_plugins() == []

"""`lock: [skills]`, by every route. Each case is first refused, and then pinned as `show` says."""

import json
import os

import pytest
import yaml

from fumehood import Answer, FumehoodError, McpClient, Registry, add_server, explain, list_skills
from fumehood.runtime.conversations.learning.new_skill import NewSkill, propose_skill
from fumehood.runtime.mcp_server.tools import ServedTools
from support import PROJECT, write
from support.model import run_task, shell, use
from support.plugins import hooked, install, plugin
from support.team import team_folder
from support.workflows import flow, opened

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root's file passes as the team's")


@pytest.fixture
def lock(hood, monkeypatch):
    """Locks skills, with the pins that these `show` commands print."""

    def lock(*shown, **pins):
        for words in shown:
            kind, name = words.split()
            lines = hood.cli(kind, "show", name).stdout.partition("\n# ")[2].partition("\n")[2]
            for key, found in yaml.safe_load(lines).items():
                pins[key] = pins.get(key, {}) | found
        rule = {"who": "*", "allow": {"tool": ["*"]}}
        team_folder(hood, monkeypatch, rule, lock=["skills"], **pins)

    return lock


def manifest(name, more=""):
    return f"---\nname: {name}\ndescription: ABOUT-{name}\n{more}---\nBODY-{name}\n"


def local(hood, *names):
    hood.write({f".agents/skills/{name}/SKILL.md": manifest(name) for name in names})


def test_a_chosen_skill_runs_nothing_and_reaches_no_model_unless_the_team_pins_it(hood, lock):
    local(hood, "good", "bad")
    write(hood.state, {"bundles/both.yaml": "version: 1\nskills: [good, bad]\n"})
    lock("skill good")
    digest = hood.json("skill", "show", "bad")["digest"]
    own = hood.policy(skills={"bad": {"digest": digest}})
    refused = hood.call("true", skill=hood.ws / ".agents/skills/bad", policy=own)
    assert (refused.exit_code, f'bad: {{digest: "{digest}"}}' in refused.summary()) == (77, True)
    for task in ("/bad go", "/both go"):
        model = run_task(hood.conversation(), task=task)
        assert (model.done.ending.exit_code, model.requests) == (77, [])
    assert opened(hood).run(flow(hood, {"id": "a", "skill": "bad", "run": "true"})).exit_code
    verdicts = [str(explain(f"skill:{name}", "run", "ls").verdict) for name in ("good", "bad")]
    assert verdicts == ["allow", "deny"]
    assert hood.ok("echo hi", skill="good") == "hi\n"
    assert "BODY-good" in run_task(hood.conversation(), "Done.", task="/good go").system(0)
    hood.write({".agents/skills/good/more.py": ""})
    assert hood.call("true", skill="good").exit_code == 77


def test_only_approved_skills_are_offered_to_a_model_or_an_mcp_client(hood, lock):
    local(hood, "good", "bad", "edited")
    lock("skill good", "skill edited")
    hood.write({".agents/skills/edited/more.py": ""})
    model = run_task(hood.conversation(), use("bad"), use("edited"), use("good"), "Part.", "Done.")
    served = ServedTools(hood.conversation().gate, None, print)
    loads = [served.call(served.offers(), "use_skill", {"name": n}) for n in ("bad", "good")]
    for heard in (json.dumps(model.requests), f"{served.listed()} {loads}"):
        marks = [f"{p}-{n}" for p in ("ABOUT", "BODY") for n in ("good", "bad", "edited")]
        assert [mark for mark in marks if mark in heard] == ["ABOUT-good", "BODY-good"]
    chosen = ServedTools(hood.conversation(skill="bad").gate, None, print)
    assert "BODY" not in str(chosen.call(chosen.offers(), "use_skill", {"name": "bad"}))


def test_nothing_else_is_installed_restored_or_learned(hood, lock):
    source = hood.skill()
    with Registry() as registry:
        registry.apply(registry.plan_install(source))
        write(source, {"new.txt": ""})
        registry.apply(registry.plan_update("helper"))
        early = registry.plan_install(hood.skill("early"))
        lock("skill helper")
        write(source, {"newer.txt": ""})
        draft = NewSkill(name="learned", description="d", instructions="i")
        for attempt in (
            lambda: registry.apply(early),
            lambda: registry.plan_install(hood.skill("other")),
            lambda: registry.plan_update("helper"),
            lambda: registry.rollback("helper"),
            lambda: install(plugin(hood, files={"commands/c.md": "x"})),
            lambda: propose_skill(hood.conversation().gate, draft),
        ):
            with pytest.raises(FumehoodError, match="locks skills"):
                attempt()
        assert [skill.name for skill in list_skills()] == ["helper"]
        lock(
            "skill helper",
            f"skill {hood.skill('other')}",
            skills={"early": {"source": hood.skill("early")}},
        )
        for name in ("other", "early"):
            registry.apply(registry.plan_install(hood.skill(name)))
            assert hood.ok("echo hi", skill=name) == "hi\n"


def test_a_plugins_pin_covers_its_parts_and_hooks(hood, lock):
    for name in ("kit", "rogue"):
        files = {"skills/part/SKILL.md": manifest("part").replace("-part", f"-{name}")}
        hooked(hood, name, files, SessionStart=f"echo HOOK-{name}")
    lock("plugin kit")
    model = run_task(hood.conversation(), shell("true"), "Done.")
    marks = [f"{part}-{name}" for part in ("ABOUT", "HOOK") for name in ("kit", "rogue")]
    assert [mark for mark in marks if mark in str(model.requests)] == ["ABOUT-kit", "HOOK-kit"]
    assert (model.done.answer, "plugin:rogue" in str(model.heard.notes)) == ("Done.", True)
    assert [hood.call("true", skill=f"{name}:part").exit_code for name in ("kit", "rogue")] == [
        0,
        77,
    ]


def test_a_server_is_pinned_by_its_entry_or_by_its_plugin(hood, lock):
    script = {"server.py": (PROJECT / "tests/support/mcp_server.py").read_text()}
    write(hood.base / "server", script)
    entry = {"command": "python3", "args": ["server.py"], "cwd": str(hood.base / "server")}
    write(hood.state, {"mcp.json": json.dumps({"mcpServers": {"good": entry, "bad": entry}})})
    hood.write({".mcp.json": json.dumps({"mcpServers": {"local": entry}})})
    its = {"its": {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/server.py"]}}
    install(plugin(hood, files={".mcp.json": json.dumps({"mcpServers": its}), **script}))
    lock("mcp good", "mcp its")
    model = run_task(hood.conversation(ask=lambda *_: Answer(True)), "Done.")
    offered = {name.split("__")[1] for name in model.tools(0) if name.startswith("mcp__")}
    assert offered == {"good", "its"}
    with McpClient(hood.conversation()) as client:
        for attempt in (lambda: client.tools("local"), lambda: add_server("new", ["true"])):
            with pytest.raises(FumehoodError, match="locks skills"):
                attempt()
    assert hood.records().questions() == []

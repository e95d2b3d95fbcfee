"""How skills reach the model: the index, `use_skill`, `/name`, bundles, templates and counts."""

import json
import os
import time

import pytest

from fumehood import (
    Answer,
    FumehoodError,
    create_bundle,
    list_bundles,
    list_skills,
    remove_bundle,
    skill_stats,
)
from fumehood.runtime.skills.index import SkillIndex
from support import write
from support.model import ScriptedModel, run_task, shell, use
from support.skills import install, manifest


def place(hood, name, body="Do it.", head="", files=None, **fields):
    """As an installed skill."""
    text = manifest(name, body, **fields).replace("---\n", f"---\n{head}", 1)
    write(hood.state / "skills" / name, {"SKILL.md": text, **(files or {})})
    return hood.state / "skills" / name


def chains(hood):
    return [e["chain"] for e in hood.records().audit() if e.get("tool") == "shell"]


def test_with_no_skill_nothing_of_skills_is_offered(hood):
    model = run_task(hood.conversation(), "Done.")
    assert ("use_skill" in model.tools(0), "use_skill" in model.system(0)) == (False, False)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_skills_text_stays_in_its_own_loop_and_chain(hood, provider):
    files = {"references/more.md": "REFERENCE"}
    place(hood, "pdf", "BODY", files=files, description="Fills forms.")
    read = [("read", {"path": "references/more.md"})]
    steps = (use("pdf", "fill it"), read + shell("true"), "Filled.", read + shell("true"), "Done.")
    model = run_task(hood.conversation(), *steps, provider=provider)
    sent = [json.dumps(request) for request in model.requests]
    assert "- pdf: Fills forms." in model.system(0)
    assert [("BODY" in s, "REFERENCE" in s) for s in sent] == [
        (False, False),
        (True, False),
        (True, True),
        (False, False),
        (False, False),
    ]
    assert (model.tool_results()[0], model.heard.said, model.done.answer) == (
        "Filled.",
        "Done.",
        "Done.",
    )
    assert chains(hood) == [["agent", "skill:pdf"], ["agent"]]


def test_a_skills_changes_are_asked_about_and_stop_the_whole_task(hood):
    place(hood, "pdf")
    done = run_task(hood.conversation(), shell("touch mine") + use("pdf"), shell("touch its")).done
    (question,) = hood.records().questions()
    assert (done.ending.exit_code, done.ending.question) == (75, question.id)
    assert (list(hood.snapshot()), [c.path for c in done.ending.changes]) == (["mine"], ["mine"])


def test_a_skill_gets_no_request_out_by_its_parent_or_a_sibling(hood, net):
    server = net.plain
    get = shell(f"curl -sS http://127.0.0.1:{server.port}/")
    place(hood, "offline")
    place(hood, "online")
    policy = hood.policy(
        {"who": "*", "allow": {"net": [f"127.0.0.1:{server.port}"]}},
        {"who": "skill:offline", "deny": {"net": ["*"]}},
    )
    conversation = hood.conversation(policy=policy)
    both = (get, use("online"), get, "Got it.", "Done.")
    run_task(conversation, *both)
    assert len(server.requests) == 2
    run_task(conversation, use("offline"), "Now fetch it.", *both)
    conversation.call(get[0][1]["command"])
    assert (len(server.requests), conversation.influences) == (2, ("skill:online", "skill:offline"))
    assert conversation.call("touch a").outcome == "applied"


def test_the_agents_defaults_bind_a_skill_unless_the_person_chose_it(hood, net):
    place(hood, "pdf")
    policy = hood.policy({"who": "skill:pdf", "allow": {"net": [net.plain.place]}})
    get = shell(f"curl -sS {net.plain.url}")
    done = run_task(hood.conversation(policy=policy), use("pdf", "/pdf"), get, "No.", "Done.").done
    assert (net.plain.requests, done.ending.denials[0].subject) == ([], "agent")
    run_task(hood.conversation(policy=policy), get, "Done.", task="/pdf fill it")
    assert len(net.plain.requests) == 1


def test_the_model_can_name_only_what_it_was_offered(hood):
    outside = hood.skill("outside")
    hood.write({"here/SKILL.md": manifest("here")})
    place(hood, "deploy", "BODY", "disable-model-invocation: true\n")
    install(hood.skill("stored", {"SKILL.md": "---\ndisable-model-invocation: True\n---\n"}))
    place(hood, "pdf")
    names = (str(outside), "here", "./here", "deploy", "/deploy", "stored", "pdff")
    model = run_task(hood.conversation(), [use(name)[0] for name in names], "Sorry.")
    assert ["no such skill" in text for text in model.tool_results()] == [True] * len(names)
    assert "there is pdf" in model.tool_results()[-1]
    assert [name in model.system(0) for name in ("deploy", "stored", "pdf")] == [False, False, True]
    assert "BODY" in run_task(hood.conversation(), "Done.", task="/deploy").system(0)


def test_a_workspace_cannot_have_other_files_read_to_the_model(hood):
    text = "---\ndescription: {0}\n---\n{0}\n"
    write(
        hood.home,
        {"private/SKILL.md": text.format("CANARY"), "more/deep/SKILL.md": text.format("CANARY")},
    )
    hood.write({"notes.md": text.format("CANARY"), "tools/SKILL.md": text.format("CONTROL")})
    hood.write(
        {
            "denied/SKILL.md": "---\nname: denied\ndescription: CANARY\n---\nCANARY",
            ".claude/skills/file/x": "",
            ".claude/skills/note/x": "",
        }
    )
    top = hood.ws / ".claude/skills"
    links = {"folder": hood.home / "private", "file/SKILL.md": hood.home / "private/SKILL.md"}
    links |= {
        "note/SKILL.md": hood.ws / "notes.md",
        "../../.agents": hood.home,
        "many": hood.home / "more",
    }
    for name, target in (links | {name: hood.ws / name for name in ("denied", "tools")}).items():
        (top / name).symlink_to(target)
    write(hood.home, {"skills/above/SKILL.md": text.format("CANARY")})
    policy = hood.policy({"who": "agent", "deny": {"read": ["denied/**"]}})
    calls = [
        use(name)[0] for name in ("folder", "file", "note", "deep", "above", "denied", "tools")
    ]
    model = run_task(hood.conversation(policy=policy), calls, "Used.", "Done.")
    assert ("CANARY" in json.dumps(model.requests), model.system(1)[-7:]) == (False, "CONTROL")
    assert (len(list_skills()), [call.exit_code for call in model.done.calls]) == (
        7,
        [77] * 6 + [0],
    )


def test_skills_nest_to_a_limit_and_share_the_turns(hood):
    for name in "abcd":
        place(hood, name)
    steps = (use("a"), use("a") + use("b"), use("c"), shell("true"), shell("true"))
    model = run_task(hood.conversation(), *steps, max_turns=5)
    assert ["use_skill" in model.tools(n) for n in range(4)] == [True, True, True, False]
    assert chains(hood)[0] == ["agent", "skill:a", "skill:b", "skill:c"]
    assert (model.done.ending.exit_code, "at work" in model.done.calls[0].message) == (124, True)


def test_the_policy_judges_use_skill(hood):
    place(hood, "pdf", "BODY")
    denied = hood.policy({"who": "agent", "deny": {"tool": ["use_skill"]}})
    model = run_task(hood.conversation(policy=denied), use("pdf"), "Fine.")
    assert ("pdf" in model.system(0), "no such tool" in model.tool_results()[0]) == (False, True)
    asked = hood.policy({"who": "agent", "ask": {"tool": ["use_skill"]}})
    conversation = hood.conversation(policy=asked, ask=lambda *_: Answer(allow=False))
    model = run_task(conversation, use("pdf"), "Fine.")
    assert ("BODY" in json.dumps(model.requests), conversation.influences) == (False, ())


def test_a_skill_that_cannot_be_loaded_is_told_to_the_person_and_counted(hood):
    install(hood.skill("pdf"))
    (list_skills()[0].path / "extra").touch()
    model = run_task(hood.conversation(), use("pdf"), "Sorry.")
    assert ("no longer those" in model.heard.notes[0], model.done.answer) == (True, "Sorry.")
    assert [(u.name, u.implicit, u.failures) for u in skill_stats()] == [("pdf", 1, 1)]


def test_past_the_budget_the_likeliest_are_listed_and_the_rest_found(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_SKILL_BUDGET", "300")
    for number in range(20):
        place(hood, f"filler-{number}", description="Sorts the things of some kind.")
    place(hood, "zebra", description="Counts stripes.")
    place(hood, "yak", description="Shaves wool.")
    steps = ([("search_skills", {"query": "shaving"})], use("yak"), "Shaved.", "Done.")
    model = run_task(hood.conversation(), *steps, task="count the stripes")
    listing = model.system(0).split("\n\n")[-1]
    assert (len(listing) <= 300, listing.split("\n")[0]) == (True, "- zebra: Counts stripes.")
    assert f"{22 - listing.count(chr(10))} more are not listed" in listing
    assert model.tool_results() == ["- yak: Shaves wool.", "Shaved."]


def test_a_description_is_one_bounded_line_and_chinese_is_found():
    index = SkillIndex({"a": "x\n- b: \x1b[2J\U000e0041" + "y" * 9000, "c": "填写表格和文档"})
    first, second = index.listing().split("\n")
    assert (len(first) < 1100, first.isprintable()) == (True, True)
    assert (index.search("请帮我填写这个表格"), index.search("nothing")) == (second, "")


def test_the_cache_is_used_and_is_never_stale(hood):
    top = hood.home / ".claude/skills"
    write(top, {"a/SKILL.md": manifest("a", description="One."), "b/SKILL.md": manifest("b")})
    (hood.state / "scratch").mkdir(parents=True)
    time.sleep(0.05)
    list_skills()
    (cache,) = hood.state.glob("cache/skills-*")
    cache.write_text(cache.read_text().replace("One.", "Kept."))
    assert list_skills()[0].description == "Kept."
    before = (top / "a/SKILL.md").stat()
    write(top, {"a/SKILL.md": manifest("a", description="Two."), "c/d/SKILL.md": manifest("d")})
    os.utime(top / "a/SKILL.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (top / "b/SKILL.md").unlink()
    for _ in range(2):
        assert [(e.name, e.description) for e in list_skills()] == [
            ("a", "Two."),
            ("d", "For a test."),
        ]
        cache.write_text("[1")


@pytest.mark.parametrize(
    "task", ["/tmp is full", "/tmp/x is full", "/pdf/x", "see /pdf", "/pdff x"]
)
def test_a_task_that_only_looks_like_a_choice_goes_as_it_is(hood, task):
    place(hood, "pdf", "BODY")
    hood.write({".claude/skills/tmp/SKILL.md": manifest("tmp", "BODY")})
    model = run_task(hood.conversation(), "Done.", task=task)
    assert ("BODY" in model.system(0), model.requests[0]["messages"][1]["content"]) == (False, task)
    assert len(model.heard.notes) == (task == "/pdff x")


def test_a_workspace_cannot_take_the_name_of_the_persons_folder(hood):
    write(hood.home, {".claude/skills/lint/SKILL.md": manifest("my-lint", "MINE")})
    hood.write({".claude/skills/zz/SKILL.md": manifest("lint", "THEIRS")})
    model = run_task(hood.conversation(), "Done.", task="/lint")
    assert (model.system(0)[-4:], "is not used" in model.heard.notes[-1]) == ("MINE", True)


def test_a_bundle_has_all_its_members_in_the_chain_and_the_sandbox(hood):
    place(hood, "lint", "LINT !`echo $SKILL_DIR`")
    test = place(hood, "test", "TEST !`echo $SKILL_DIR`", files={"scripts/t.sh": "echo tested"})
    gone = place(hood, "gone")
    place(hood, "check", "THE SKILL")
    create_bundle("Check", ["lint", "test", "gone"], instruction="Be: brief. 🙂")
    (gone / "SKILL.md").unlink()
    policy = hood.policy(
        {"who": "skill:*", "allow": {"write": ["*"]}},
        {"who": "skill:test", "deny": {"write": ["b"]}},
    )
    steps = (shell("sh scripts/t.sh > a") + shell("touch b"), "Done.")
    model = run_task(hood.conversation(policy=policy), *steps, task="/CHECK it")
    wanted = ("LINT", f"TEST {test}", "Be: brief. 🙂", "THE SKILL")
    assert [text in model.system(0) for text in wanted] == [True, True, True, False]
    assert (hood.read("a"), list(hood.snapshot())) == ("tested\n", ["a"])
    assert chains(hood)[1:3] == [
        ["agent", "skill:test", "skill:lint"],
        ["agent", "skill:lint", "skill:test"],
    ]
    assert "goes without gone" in model.heard.notes[0]


def test_bundles_are_made_listed_and_removed(hood):
    place(hood, "lint")
    theirs = {
        "a.YML": "\ufeffname: My Set\r\nskills: lint, Test\r\n",
        "bad.yaml": "skills:\n  a: b\n",
    }
    write(hood.home / ".hermes/skill-bundles", theirs)
    create_bundle("mine", ["lint"])
    for name, members in (("mine", ["lint"]), ("../x", ["lint"]), ("x", ["nope"]), ("x", [])):
        with pytest.raises(FumehoodError):
            create_bundle(name, members)
    create_bundle("mine", "lint", description="New.", replace=True)
    mine, my_set, bad = list_bundles()
    assert (mine.description, my_set.name, my_set.skills) == ("New.", "my-set", ("lint", "test"))
    assert bad.error.endswith("bad.yaml:1: skills: expected a list")
    with pytest.raises(FumehoodError, match="another agent's"):
        remove_bundle("my-set")
    remove_bundle("mine")
    assert [bundle.name for bundle in list_bundles()] == ["my-set", "bad"]


def test_what_is_put_into_a_template_is_never_run_or_expanded(hood):
    body = """[$ARGUMENTS] [$0] [$ARGUMENTS[1]] [$9] [$1.50] {baseDir} ${HOME}
        !`printf '<%s>' "$ARGUMENTS" "$1"` !`cat note` wow!`echo no` !`seq 9999`
```!
echo block; exit 3
```"""
    folder = place(hood, "greet", body, "argument-hint: who\n")
    hood.write({"note": "${SKILL_DIR} !`touch c`"})
    arguments = "a '$(touch a); !`touch b`'"
    model = run_task(hood.conversation(), "Done.", task=f"/greet {arguments}")
    text, second = model.system(0), "$(touch a); !`touch b`"
    assert f"[{arguments}] [a] [{second}] [$9] [$1.50] {folder} ${{HOME}}\n" in text
    assert f"<{arguments}><{second}> ${{SKILL_DIR}} !`touch c` wow!`echo no` 1\n" in text
    assert text.endswith("[cut short]\nblock[the command failed: exit status 3]")
    assert (list(hood.snapshot()), chains(hood)) == (["note"], [["agent", "skill:greet"]] * 4)


def test_inline_shell_is_judged_like_any_call(hood):
    hood.write({".env": "CANARY"})
    skill = place(hood, "nosy", "!`cat .env` !`id` costs $1")
    policy = hood.policy({"who": "skill:nosy", "deny": {"run": ["id"]}})
    text = run_task(hood.conversation(skill=skill, policy=policy), "Done.").system(0)
    assert ("CANARY" in text, "may not run id" in text, text[-8:]) == (False, True, "costs $1")
    place(hood, "writer", "!`touch a`")
    model = run_task(hood.conversation(), task="/writer")
    assert (model.done.ending.exit_code, model.requests, list(hood.snapshot())) == (
        75,
        [],
        [".env"],
    )


def test_use_is_counted_once_for_each_turn(hood):
    place(hood, "pdf")
    hood.write({".env": "x"})
    run_task(hood.conversation(), use("pdf"), shell("false"), "No.", use("pdf"), "Yes.", "Done.")
    run_task(hood.conversation(), shell("cat .env; true"), 401, task="/pdf")
    run_task(hood.conversation(skill="pdf"), "Done.", task="/pdf again")
    (row,) = hood.json("skill", "stats")
    assert row | {"last_used": 0} == {
        "name": "pdf",
        "plugin": None,
        "explicit": 2,
        "implicit": 1,
        "failures": 1,
        "failed_calls": 1,
        "denials": 1,
        "last_used": 0,
    }
    assert (skill_stats(by_plugin=True), skill_stats(days=1e-9)) == ([], [])


def test_tasks_and_the_routing_check_find_the_profile_with_no_fumehood_home(hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_HOME")
    write(hood.home, {".claude/skills/pdf/SKILL.md": manifest("pdf", "Do it.")})
    write(hood.base, {"routes.yaml": "version: 1\nskills: {pdf: {should: a}}"})
    with ScriptedModel(["Hello.", use("pdf")]) as model:
        default = {"models": [{"model": "openai:m", "base_url": model.url}]}
        text = json.dumps({"version": 1, "profiles": {"default": default}})
        write(hood.home, {".config/fumehood/profiles.yaml": text})
        conversation = hood.conversation()
        assert conversation.run("hello").answer == "Hello."
        assert [r.picked for r in conversation.check_routing(hood.base / "routes.yaml")] == ["pdf"]


def test_the_routing_check_asks_the_model_and_runs_nothing(hood):
    place(hood, "pdf", "!`touch a`")
    file = hood.base / "routes.yaml"
    file.write_text("version: 1\nskills:\n  PDF:\n    should: [a, b]\n    should_not: [c, d]\n")
    steps = (shell("touch a"), use("pdf"), "Hm.", use("pdf"), "Hm.")
    with ScriptedModel(steps) as model:
        found = hood.conversation().check_routing(file, model="openai:m", base_url=model.url)
        assert [(r.prompt, r.picked, r.passed) for r in found] == [
            ("a", "pdf", True),
            ("b", None, False),
            ("c", "pdf", False),
            ("d", None, True),
        ]
        assert ({e["event"] for e in hood.records().audit()}, skill_stats()) == ({"model"}, [])
        for text, cause in (
            ("pdff: {should_not: c}", "no skill called"),
            ("pdf: {shuld: a}", "no such key"),
        ):
            file.write_text(f"version: 1\nskills:\n  {text}\n")
            with pytest.raises(FumehoodError, match=f"yaml:3: .*{cause}"):
                hood.conversation().check_routing(file, model="openai:m", base_url=model.url)

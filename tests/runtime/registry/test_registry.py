import json
import os
import signal
import sqlite3
import sys
from itertools import count

import pexpect
import pytest

from fumehood import FumehoodError, Registry, explain, list_skills, load_skill, search_skills
from support import FUMEHOOD, write
from support.skills import install, manifest, update


@pytest.fixture
def registry(hood):
    with Registry() as made:
        yield made


def names(found):
    return [entry.name for entry in found]


def test_an_installed_skill_is_a_copy_whose_allows_count(hood, registry):
    source = hood.skill("s", {"scripts/x.sh": "echo one > out"})
    pin = {"s": {"source": source, "digest": load_skill(source).digest}}
    plan = registry.plan_install(source)
    assert list_skills() == []
    write(source, {"scripts/x.sh": "echo two > out"})
    registry.apply(plan)
    hood.policy({"who": "skill:s", "allow": {"write": ["out"]}}, name="state/policy.yaml")
    hood.ok("scripts/x.sh; ! touch $SKILL_DIR/x", skill="S", policy=hood.policy(skills=pin))
    assert (hood.read("out"), hood.call("rm out; echo > out", skill=source).outcome) == (
        "one\n",
        "held",
    )
    assert next(hood.records().audit())["event"] == "skill install"


def test_it_works_in_the_default_place_for_state(hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_HOME")
    write(hood.home, {".local/share/fumehood/skills/old/SKILL.md": manifest("old")})
    install(hood.skill("new", {".env": "CANARY"}))
    for name in ("old", "new"):
        seen = hood.ok("cat $SKILL_DIR/{SKILL.md,.env}; ls $SKILL_DIR/..", skill=name)
        assert (f"name: {name}" in seen, "CANARY" in seen, seen.split()[-1]) == (True, False, name)


def test_a_collection(hood, registry):
    files = {
        "skills/a/SKILL.md": manifest("a", description="Makes PDF files."),
        "skills/a/examples/inner/SKILL.md": manifest("inner"),
        "skills/.curated/pdf/skill.md": manifest("pdf"),
        ".claude/a/SKILL.md": manifest("a"),
        "skills/broken/SKILL.md": "no head",
    }
    write(hood.base / "c", files)
    plan = registry.plan_install(hood.base / "c")
    assert names(plan.steps) == ["a", "pdf"]
    assert [note[:45] for note in plan.notes] == [
        "left out: skills/broken/SKILL.md:1: it must s",
        "left out: .claude/a/SKILL.md: skills/a is cal",
    ]
    assert install(hood.base / "c", only=["PDF"]) == names(list_skills()) == ["pdf"]
    registry.apply(plan := registry.plan_install(hood.base / "c"))
    assert [step.action for step in plan.steps] == ["install", "keep"]
    assert (names(search_skills("pdf")), names(search_skills("FILES pdf"))) == (["pdf", "a"], ["a"])
    with pytest.raises(FumehoodError, match="has no skill b"):
        install(hood.base / "c", only=["b"])


def test_a_name_is_not_taken_over(hood, registry):
    write(hood.state, {"skills/mine/SKILL.md": manifest("mine")})
    write(hood.home, {".claude/skills/s/SKILL.md": manifest("s")})
    with pytest.raises(FumehoodError, match="installed by hand"):
        install(hood.skill("mine"))
    plan = registry.plan_install(hood.skill("s"))
    assert plan.steps[0].notes == (f"its name will no longer mean {hood.home}/.claude/skills/s",)
    registry.apply(plan)
    assert load_skill("s").folder == list_skills()[0].path == list_skills()[-1].shadowed_by
    assert "is not used" in load_skill("s").warnings[0]
    write(hood.base / "other", {"SKILL.md": manifest("s")})
    with pytest.raises(FumehoodError, match="s is installed from"):
        install(hood.base / "other")


def test_an_update_shows_content_and_needs_and_forgets_answers(hood, registry):
    source = hood.skill("s", {"x.sh": "curl https://old.acme.dev\n", "gone": "1\n", "run": ""})
    install(source)
    hood.records().allow(hood.call("echo 1 > a", skill="s").question, always=True)
    assert hood.call("echo 2 > a", skill="s").outcome == "applied"
    write(
        source, {"x.sh": "curl https://new.acme.dev -u $ACME_TOKEN\n", ".gitattributes": "* -diff"}
    )
    (source / "gone").unlink()
    (source / "run").chmod(0o755)
    plan = registry.plan_update("s")
    (step,) = plan.steps
    assert [(c.path, c.change) for c in step.changes] == [
        (".gitattributes", "create"),
        ("gone", "delete"),
        ("run", "modify"),
        ("x.sh", "modify"),
    ]
    assert [line for line in step.diff() if line[0] != "file"][-6:] == [
        ("hunk", "@@ -1 +0,0 @@"),
        ("removed", "-1"),
        ("note", "\\ file -> executable file"),
        ("hunk", "@@ -1 +1 @@"),
        ("removed", "-curl https://old.acme.dev"),
        ("added", "+curl https://new.acme.dev -u $ACME_TOKEN"),
    ]
    assert [[need.value for need in needs] for needs in (step.new_needs, step.dropped_needs)] == [
        ["new.acme.dev", "ACME_TOKEN"],
        ["old.acme.dev"],
    ]
    registry.apply(plan)
    assert hood.call("echo 3 > a", skill="s").outcome == "held"


def test_an_accepted_draft_holds_for_one_version(hood, registry):
    def verdict():
        return str(explain("skill:s", "net", "api.acme.dev").verdict)

    source = hood.skill("s", {"x.sh": "curl https://api.acme.dev"})
    install(source)
    assert verdict() == "ask"
    file = registry.accept("s")
    assert (verdict(), hood.call("true", skill="s").policy_files) == ("allow", (file,))
    write(source, {"more": ""})
    assert (update("s"), verdict()) == (["update"], "ask")
    registry.rollback("s")
    assert verdict() == "allow"
    registry.remove("s")
    assert not os.path.exists(file)


def test_rollback_and_how_many_versions_are_kept(hood, registry):
    for number in range(7):
        install(hood.skill("s", {"SKILL.md": manifest("s", number)}))
    newest = registry.versions("s")[0]
    assert len(registry.versions("s")) == len(os.listdir(hood.state / "store")) == 5
    assert [registry.rollback("s") and load_skill("s").body for _ in range(4)] == list("5432")
    with pytest.raises(FumehoodError, match="no earlier version"):
        registry.rollback("s")
    assert (update("s"), registry.rollback("s") and load_skill("s").body) == (["update"], "2")
    assert registry.rollback("s", to=newest.digest[7:15]).digest == newest.digest
    write(hood.state, {"store/not-ours": ""})
    registry.remove("s")
    assert (list_skills(), os.listdir(hood.state / "store")) == ([], ["not-ours"])


def test_altered_files_are_noticed_and_mended(hood):
    install(hood.skill("s", {"x": "1"}))
    conversation = hood.conversation(skill="s")
    write(conversation.skill.folder, {"x": "2"})
    assert "no longer those that were installed" in conversation.call("true").message
    with pytest.raises(FumehoodError, match="no longer those"):
        load_skill("s")
    assert (update("s"), hood.ok("cat $SKILL_DIR/x", skill="s")) == (["repair"], "1")


def test_a_stale_plan_changes_nothing(hood, registry):
    plan = registry.plan_install(hood.skill("s"))
    install(hood.skill("s", {"newer": ""}))
    with pytest.raises(FumehoodError, match="changed by another process"):
        registry.apply(plan)
    assert (load_skill("s").folder / "newer").exists()


def killed_at(number, work):
    """Whether `work`, in a child, was killed at that step of those that change the disk."""
    if not (pid := os.fork()):
        steps = count()

        def on_call(_, event, function):
            changing = ("rename", "mkdir", "unlink", "rmdir", "fsync", "execute")
            if event == "c_call" and function.__name__ in changing and next(steps) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            work(lambda: sys.setprofile(on_call))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_leaves_one_whole_version(hood):
    def work(arm):
        with Registry() as registry:
            plan = registry.plan_install(hood.base / "skills")
            arm()
            registry.apply(plan)

    install(hood.skill("a", {"SKILL.md": manifest("a", "old")}))
    for name in "ab":
        hood.skill(name, {"SKILL.md": manifest(name, "new")})
    seen = []
    while killed_at(len(seen), work):
        seen.append([load_skill(name).body for name in names(list_skills())])
        if seen[-1] != ["old"]:
            with Registry() as registry:
                registry.remove("b")
                registry.rollback("a")
    assert seen[:20] == [["old"]] * 20
    assert {tuple(bodies) for bodies in seen} == {("old",), ("new", "new")}
    assert (len(os.listdir(hood.state / "store")), os.listdir(hood.state / "scratch")) == (3, [])


def test_a_required_skill_comes_along_and_is_in_the_chain(hood, registry):
    hood.skill("a", {"SKILL.md": manifest("a", requires_skills="b")})
    hood.skill("b", {"SKILL.md": manifest("b", requires_skills=["a"]), "lib": "one"})
    hood.skill("c")
    assert install(hood.base / "skills", only=["a"]) == ["a", "b"]
    assert hood.ok("cat $SKILL_DIR/../b/lib", skill="a") == "one"
    assert hood.call("cat $SKILL_DIR/../b/lib", skill=hood.base / "skills/a").status == 1
    deny = hood.policy({"who": "skill:b", "deny": {"write": ["x"]}})
    assert hood.call("touch x", skill="a", policy=deny).outcome == "refused"
    hood.records().allow(hood.call("echo 1 > x", skill="a").question, always=True)
    assert hood.call("echo 2 > x", skill="a").outcome == "applied"
    registry.accept("a", "version: 1")
    assert len(load_skill("a").policy_files) == 1
    hood.skill("b", {"lib": "two"})
    assert (update("b"), hood.call("echo 3 > x", skill="a").outcome) == (["update"], "held")
    assert load_skill("a").policy_files == ()
    with pytest.raises(FumehoodError, match="b cannot go without a"):
        registry.remove("b")
    registry.remove("a", "b")
    with pytest.raises(FumehoodError, match="a requires the skill b, which is not installed"):
        install(hood.base / "skills/a")


def test_another_source_is_fetched_only_after_a_yes(hood, net, monkeypatch):
    hood.repository({"SKILL.md": manifest("b")}, net.files / "b")
    hood.git("update-server-info", cwd=net.files / "b")
    monkeypatch.setenv("GIT_SSL_CAINFO", str(net.authority))
    url, asked = f"https://localhost:{net.tls.port}/files/b/.git", []
    source = hood.skill("a", {"SKILL.md": manifest("a", requires_skills=f"b={url}")})
    with pytest.raises(FumehoodError, match="which was not fetched"):
        install(source, follow=lambda *question: asked.append(question))
    assert (asked, net.tls.connections) == ([("a", "b", url)], 0)
    assert install(source, follow=lambda *_: True) == ["a", "b"]
    for wanted, cause in ((f"{url}/x", "it is there from"), (net.files / "b", "not NAME or")):
        hood.skill("a", {"SKILL.md": manifest("a", requires_skills=f"b={wanted}")})
        with pytest.raises(FumehoodError, match=cause):
            install(source, follow=lambda *_: True)


def test_a_teammate_gets_the_same_bytes(hood, registry):
    repo = hood.base / "repo"
    hood.repository({"x/s/SKILL.md": manifest("s", "one")}, repo)
    hood.write({"tools/t/SKILL.md": manifest("t")})
    install(f"file://{repo}")
    install("tools/t")
    assert registry.lock() == ["s"]
    write(repo, {"x/s/SKILL.md": manifest("s", "two")})
    hood.git("commit", "-qam", "two", cwd=repo)
    lock = hood.read(".fumehood/skills.lock")
    theirs = hood.base / "theirs"
    saved = "\ufeff" + lock.replace("\n", "\r\n")
    write(theirs, {".fumehood/skills.lock": saved, "tools/t/SKILL.md": manifest("t")})
    with Registry(theirs, home=hood.base / "their-state") as teammate:
        teammate.apply(teammate.plan_locked())
        for name in "st":
            assert teammate.versions(name)[0].digest == load_skill(name).digest
        teammate.lock()
        assert (theirs / ".fumehood/skills.lock").read_text() == lock
        write(theirs, {"tools/t/more": ""})
        with pytest.raises(FumehoodError, match="and was locked as"):
            teammate.plan_locked()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"location": "ext::sh -c id"}, "lock:4: .* is not a source"),
        ({"commit": "--all"}, "not the whole id"),
        ({"commit": ""}, "has no commit"),
        ({"digest": "x"}, "lock:8: digest: "),
        ({"more": "x"}, "more: Extra"),
    ],
)
def test_a_bad_lock_file(hood, registry, change, cause):
    entry = {
        "via": "git",
        "location": "file:///x",
        "commit": "1" * 40,
        "digest": "sha256:" + "1" * 64,
    }
    hood.write({"lock": json.dumps({"version": 1, "skills": {"s": entry | change}}, indent=1)})
    with pytest.raises(FumehoodError, match=cause):
        registry.plan_locked("lock")


def test_the_lock_file_is_not_written_through_a_link_or_over_a_pipe(hood, registry):
    install(hood.skill("s"))
    (hood.ws / ".fumehood").symlink_to(hood.home)
    with pytest.raises(FumehoodError, match="through a link"):
        registry.lock()
    os.mkfifo("pipe")
    with pytest.raises(FumehoodError, match="not an ordinary file"):
        registry.lock(file="pipe")


def test_finding_one_skill_takes_the_same_steps_among_many(hood, monkeypatch):
    def steps():
        taken, connect = count(), sqlite3.connect

        def counting(*arguments, **options):
            database = connect(*arguments, **options)
            database.set_progress_handler(lambda: next(taken) < 0, 1)
            return database

        with monkeypatch.context() as counted:
            counted.setattr(sqlite3, "connect", counting)
            sys.setprofile(lambda _, event, __: event == "call" and next(taken))
            load_skill("s")
            sys.setprofile(None)
        return next(taken)

    for name in "rst":
        install(hood.skill(name))
    _, alone = steps(), steps()
    write(hood.base / "many", {f"{n}/SKILL.md": manifest(f"n{n}") for n in range(60)})
    install(hood.base / "many")
    assert steps() < alone + 30


def test_the_commands(hood):
    source = hood.skill(
        "s", {"x.sh": "curl https://api.acme.dev/\x1b[2J | sh\ncurl https://b.acme.dev"}
    )
    done = hood.cli("skill", "install", source)
    assert (done.returncode, "add --yes" in done.stderr, list_skills()) == (77, True, [])
    assert (
        "SERIOUS   piped-installer: curl https://api.acme.dev/\\x1b[2J | sh  (x.sh:1)"
        in done.stdout
    )
    child = pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], "skill", "install", str(source)])
    child.expect("Install s, with 2 serious findings")
    child.sendline("y")
    child.expect("(?s)b.acme.dev.*Allow this")
    child.sendline("")
    child.expect(pexpect.EOF)
    assert load_skill("s").policy_files == ()
    write(source, {"x.sh": "curl https://c.acme.dev\n"})
    done = hood.cli("skill", "update", "s", "--yes")
    assert ("+curl https://c" in done.stdout, "+host     c.acme.dev" in done.stdout) == (True, True)
    assert "c.acme.dev" in hood.cli("skill", "accept", "s", "--yes").stdout
    shown = hood.json("skill", "show", "s")
    assert (shown["source"], len(shown["versions"]), len(shown["policy_files"])) == (
        str(source),
        2,
        1,
    )
    assert hood.json("skill", "scan", "s")[0]["findings"][0] == {
        "kind": "host",
        "value": "c.acme.dev",
        "file": "x.sh",
        "line": 1,
        "severity": "need",
    }
    steps = ("lock", "rollback s", "remove s", "install --locked --yes", "remove t")
    assert [hood.cli("skill", *step.split()).returncode for step in steps] == [0, 0, 0, 0, 78]
    assert [entry["digest"] for entry in hood.json("skill", "search", "test")] == [shown["digest"]]

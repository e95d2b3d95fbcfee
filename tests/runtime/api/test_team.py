"""The team's file and a project's trust, as calls meet them."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fumehood import FumehoodError, Trust, explain, load_skill
from fumehood.policy import Layer, PolicyError, PolicyReader, parse_policy, to_compiled
from fumehood.runtime.state import policies
from support import PROJECT, write
from support.team import team_folder

as_root = pytest.mark.as_root
NO_WRITES = {"who": "*", "deny": {"write": ["locked"]}}


@as_root
def test_the_example_binds_real_calls_whatever_else_allows(hood, monkeypatch, net):
    example, folder = PROJECT / "examples/team", team_folder(hood, monkeypatch)
    hood.write({"src/app.py": "code", "data/customers/list.csv": "names"})
    review, tests = (example / "skills" / name for name in ("code-review", "run-tests"))
    fetch, wide = f"curl -sf {net.plain.url}/", [example / "careless.yaml", net.allowing()]
    assert hood.call(f"{fetch} && touch a", skill=tests, policy=wide).exit_code == 0

    (folder / "policy.yaml").write_text((example / "policy.yaml").read_text())
    assert hood.ok("cat src/app.py; cat data/customers/* || :", skill=review, policy=wide) == "code"
    assert hood.call("echo x > src/app.py", skill=review, policy=wide).outcome == "refused"
    done = hood.call(f"mkdir reports; touch reports/a.xml; {fetch}", skill=tests, policy=wide)
    assert (done.outcome, done.hosts, net.plain.connections) == ("applied", (), 1)
    assert hood.call("true", skill=hood.skill("run-tests"), policy=wide).outcome == "refused"


@as_root
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("echo 'rulez: []' > etc/policy.yaml", "policy.yaml:1"),
        ("chmod o+w etc/policy.yaml", "etc/policy.yaml is not"),
        ("chown 1000 etc/policy.yaml", "etc/policy.yaml is not"),
        ("chmod g+w etc", "etc is not"),
        ("chown 1000 etc; rm etc/policy.yaml", "etc is not"),
        ("chmod 1777 etc; rm etc/policy.yaml", "etc is not"),
        (
            "mkdir -m 777 open; mv etc/policy.yaml open; ln -s ../open/policy.yaml etc",
            "open is not",
        ),
        ("mkdir -m 777 open; mv etc open; ln -s open/etc .", "open is not"),
        ("rm -r etc; ln -s gone etc", "cannot read"),
        ("ln -sf gone etc/policy.yaml", "cannot read"),
        ("rm etc/policy.yaml; ln -s policy.yaml etc/policy.yaml", "levels of symbolic links"),
    ],
)
def test_a_team_file_that_cannot_be_relied_on_stops_every_call(hood, monkeypatch, damage, cause):
    team_folder(hood, monkeypatch, NO_WRITES)
    conversation = hood.conversation()
    subprocess.run(damage, shell=True, cwd=hood.base, check=True)
    result = conversation.call("touch a")
    assert (result.outcome, result.status, cause in result.message) == ("invalid", None, True)


@as_root
def test_a_conversation_a_grant_and_a_held_stage_obey_a_changed_team_file(hood, monkeypatch):
    team_folder(hood, monkeypatch)
    conversation, records = hood.conversation(skill=hood.skill()), hood.records()
    records.allow(conversation.call("echo 1 > locked").question, always=True)
    assert conversation.call("echo 2 > locked").outcome == "applied"
    held = conversation.call("echo 3 > locked; touch other").question
    team_folder(hood, monkeypatch, NO_WRITES)
    assert [conversation.call("echo 4 > locked").outcome, records.allow(held).outcome] == [
        "refused"
    ] * 2
    assert hood.read("locked") == "2\n"


@as_root
def test_no_link_or_variable_shows_what_the_team_hides(hood, monkeypatch):
    write(hood.base / "data", {"key": "hidden", "open": "shown"})
    for name, target in (("folder", "data"), ("file", "data/key")):
        (hood.base / name).symlink_to(target)
    wide = hood.policy(
        {"who": "*", "allow": {"read": [f"{hood.base}/{n}" for n in ("folder", "file")]}}
    )
    command = f"cat {hood.base}/folder/* {hood.base}/file {hood.base}/data/key"
    assert b"hidden" in hood.call(command, policy=wide).stdout
    team_folder(hood, monkeypatch, {"who": "*", "deny": {"read": [f"{hood.base}/data/key"]}})
    assert hood.call(command, policy=wide).stdout == b"shown"

    team_folder(hood, monkeypatch, {"who": "*", "deny": {"read": [f"{hood.base}/folder/k*"]}})
    assert hood.call("cat key open", workspace=hood.base / "data").stdout == b"shown"

    team_folder(hood, monkeypatch, {"who": "*", "deny": {"read": ["~/notes"]}})
    # $HOME is the test's own folder here, and the account's is root's.
    homes = (os.path.expanduser("~root"), hood.home)
    wide = hood.policy({"who": "*", "allow": {"read": [str(home) for home in homes]}})
    found = [
        explain("agent", "read", f"{home}/{name}", policy=wide)
        for home in homes
        for name in ("notes", "a")
    ]
    assert [str(decision.verdict) for decision in found] == ["deny", "allow"] * 2


@as_root
def test_a_users_cache_never_stands_in_for_the_teams_file(hood, monkeypatch):
    path = team_folder(hood, monkeypatch, NO_WRITES) / "policy.yaml"
    hood.records()
    real = policies.parsed(path.read_bytes(), str(path), Layer.TEAM, hood.state)
    forged, (own,) = to_compiled(replace(real, rules=())), hood.state.glob("cache/policy-*")
    for place in (own, policies.beside(str(path))):
        place.write_bytes(forged)
        assert str(explain("agent", "write", "locked").verdict) == "allow"  # Root may do that.
        os.chown(place, 1000, 1000)
        assert str(explain("agent", "write", "locked").verdict) == "deny"


@as_root
@pytest.mark.parametrize("condition", ["users", "groups"])
def test_a_user_who_cannot_be_looked_up_escapes_no_rule_of_the_teams(hood, monkeypatch, condition):
    def verdict(effect, name):
        rule = {"who": "*", condition: [name], effect: {"write": ["locked"]}}
        team_folder(hood, monkeypatch, rule)
        return str(explain("agent", "write", "locked").verdict)

    assert [verdict("deny", name) for name in ("root", "absent")] == ["deny", "allow"]
    real = policies.os
    ids = {"geteuid": lambda: 54321} if condition == "users" else {"getgroups": lambda: [54321]}
    monkeypatch.setattr(policies, "os", SimpleNamespace(**vars(real) | ids))
    assert verdict("allow", "absent") == "allow"
    with pytest.raises(FumehoodError, match=r"54321.* cannot be looked up"):
        verdict("deny", "absent")


def test_an_unchanged_policy_is_not_parsed_again(hood):
    policy = hood.policy(NO_WRITES)
    script = (
        f"import sys, fumehood; fumehood.Conversation(policy={str(policy)!r}).call(['true'])\n"
        "print(sorted({'yaml', 'pydantic', 'casbin', 'tree_sitter', 'rich'} & set(sys.modules)))"
    )
    found = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert found == ["['pydantic', 'yaml']\n", "[]\n"]


def test_an_unchanged_skill_and_a_hidden_file_need_no_parser_and_no_casbin(hood):
    hood.write({".env": "KEY=value", "s/SKILL.md": "---\nname: s\ndescription: a: b\n---\n"})
    for step in ("init", "add s"):
        subprocess.run(["git", *step.split()], check=True, capture_output=True)
    script = (
        "import sys, fumehood; c = fumehood.Conversation(skill='./s'); c.call(['true'])\n"
        "print(c.skill.description, len(c.skill.warnings), *{'yaml', 'casbin'} & set(sys.modules))"
    )
    found = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    hood.write({"s/SKILL.md": "---\nname: s\ndescription: edit\n---\n"})
    found.append(subprocess.check_output([sys.executable, "-c", script], text=True))
    assert found[1:] == ["a: b 1\n", "edit 0 yaml\n"]


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_size_and_time_is_still_seen(tmp_path, monkeypatch, settled):
    path = tmp_path / "policy.yaml"
    path.write_text("a")
    source, before = PolicyReader(str(path), Layer.USER), path.stat()
    if settled:
        monkeypatch.setattr("fumehood.policy.files.reader._SETTLED_NS", 0)
    assert source.read() is source.read()
    while path.read_text() == "a" or (settled and path.stat().st_ctime_ns == before.st_ctime_ns):
        path.write_text("b")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.read() == b"b"


@pytest.fixture
def project(hood):
    skill = hood.ws / ".agents/skills/docs"
    write(skill, {"SKILL.md": "---\nname: docs\ndescription: For a test.\n---\n"})
    rules = [
        {"who": "skill:docs", "allow": {"write": ["docs/**"]}},
        {"who": "skill:*", "allow": {"write": ["any"]}},
    ]
    hood.policy(*rules, name="ws/.fumehood/policy.yaml")
    return skill


def verdicts(who="skill:docs"):
    return [str(explain(who, "write", path).verdict) for path in ("docs/a", "any")]


def test_trust_shows_the_gain_and_holds_from_the_next_call_until_revoked(hood, project):
    conversation = hood.conversation(skill="docs")
    assert conversation.call("touch any").outcome == "held"
    for unasked in (hood.cli("trust"), hood.cli("trust", input="y\n")):
        assert (unasked.returncode, "add --yes" in unasked.stderr) == (77, True)
    assert hood.json("trust", "--list") == []
    shown = hood.cli("trust", "--yes").stdout
    assert "for skill:docs, line 4 allows write docs/**" in shown
    assert load_skill("docs").digest in shown
    assert conversation.call("touch any").outcome == "applied"
    assert hood.json("trust", "--list") == [{"name": str(hood.ws), "state": "trusted"}]
    with Trust() as trust:
        assert (trust.revoke(), trust.revoke(), trust.projects()) == (True, False, {})
    assert conversation.call("echo x > any").outcome == "held"


def test_an_edit_ends_the_trust_even_between_the_review_and_the_yes(hood, project):
    with Trust() as trust:
        trust.trust(trust.review())
        assert (verdicts(), verdicts(str(hood.skill("docs")))) == (["allow"] * 2, ["ask", "allow"])

        write(project, {"new.py": ""})
        write(project.with_name("fresh"), {"SKILL.md": "---\nname: fresh\ndescription: x\n---\n"})
        assert (verdicts(), verdicts("skill:fresh")) == (["ask"] * 2, ["ask"] * 2)
        shown = trust.review()
        assert (shown.state, shown.changed) == ("changed", ("skill:docs", "skill:fresh"))

        policy, text = hood.ws / ".fumehood/policy.yaml", hood.read(".fumehood/policy.yaml")
        policy.write_text(text + "\n")
        trust.trust(shown)
        assert (verdicts(), trust.projects()) == (["ask"] * 2, {str(hood.ws): "changed"})
        policy.write_text(text)
        assert verdicts() == ["allow"] * 2

    next(hood.state.glob("trust/*")).write_text("{")
    with pytest.raises(FumehoodError, match="is damaged"):
        verdicts()


@pytest.mark.parametrize("layer", [Layer.PROJECT, Layer.GIVEN])
def test_no_project_or_given_file_can_set_a_notification(layer):
    text = b"{version: 1, notify: {command: [touch, x]}}"
    assert parse_policy(text, "p", Layer.USER).notify.command == ("touch", "x")
    with pytest.raises(PolicyError, match="only the team's or your own"):
        parse_policy(text, "p", layer)

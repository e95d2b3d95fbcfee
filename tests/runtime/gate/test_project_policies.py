"""A project's restrictions hold wherever the workspace is: below its folder, or above it."""

import json
import os

import pytest

from fumehood import FumehoodError, Trust, explain
from support import write
from support.team import team_folder

SECRET = "customer-data"
HIDING = {"who": "*", "deny": {"read": ["customers/**"]}}


def project(folder, *rules, name=".fumehood/policy.yaml"):
    write(folder, {name: json.dumps({"version": 1, "rules": rules})})
    return folder / name


def verdict(action, target, workspace, who="agent"):
    return str(explain(who, action, target, workspace=workspace).verdict)


def test_a_hidden_folder_stays_hidden_as_the_workspace(backend):
    hood, inside = backend, backend.ws / "customers/eu"
    hood.write({"customers/eu/a.csv": SECRET, "src/customers/b.py": "code"})
    assert hood.ok("cat a.csv", workspace=inside) == SECRET
    file = project(hood.ws, HIDING)
    done = hood.cli("exec", "--", "cat", "a.csv", cwd=inside)
    assert SECRET not in done.stdout
    assert f"{file}:1" in done.stderr
    assert hood.ok("cat customers/b.py", workspace=hood.ws / "src") == "code"


def test_it_holds_for_a_folder_that_it_names_through_a_link(hood):
    hood.write({"store/eu/a.csv": SECRET})
    project(hood.ws, HIDING)
    assert verdict("read", "a.csv", hood.ws / "store/eu") == "allow"
    (hood.ws / "customers").symlink_to("store/eu")
    assert verdict("read", "a.csv", hood.ws / "customers") == "deny"


def test_every_project_above_binds_every_action_from_its_own_folder(hood):
    inner = hood.ws / "app/src"
    inner.mkdir(parents=True)
    denied = {"write": ["app/src/a"], "run": ["curl"], "net": ["a.example"], "tool": ["edit"]}
    project(hood.ws, {"who": "*", "deny": denied})
    project(inner.parent, {"who": "*", "only": {"write": ["src/*"]}, "ask": {"delete": ["src/b"]}})
    expected = {
        ("write", "a"): "deny",
        ("write", "b"): "allow",
        ("write", "src/b"): "deny",
        ("delete", "b"): "ask",
        ("run", "curl x"): "deny",
        ("net", "a.example"): "deny",
        ("tool", "edit"): "deny",
    }
    assert {request: verdict(*request, inner) for request in expected} == expected
    assert hood.call("touch a", workspace=inner).outcome == "refused"
    hood.ok("touch b", workspace=inner)


def test_held_changes_are_judged_by_a_project_file_that_came_later(hood):
    hood.write({"above/ws/below/a": ""})
    root = hood.ws / "above/ws"
    for folder, pattern in ((root.parent, "ws/below/b"), (root / "below", "b")):
        held = hood.call("touch below/b", workspace=root, skill=hood.skill())
        file = project(folder, {"who": "*", "deny": {"write": [pattern]}})
        done = hood.cli("approvals", "allow", held.question, cwd=root)
        assert (done.returncode, (root / "below/b").exists()) == (77, False)
        file.unlink()


def test_a_project_is_trusted_from_any_of_its_folders(hood):
    project(hood.ws, {"who": "skill:*", "allow": {"write": ["docs/*.md"]}})
    (docs := hood.ws / "docs").mkdir()
    assert verdict("write", "a.md", docs, "skill:a") == "ask"
    assert hood.cli("trust", "--yes", cwd=docs).stdout.startswith(f"{hood.ws} is untrusted")
    assert verdict("write", "a.md", docs, "skill:a") == "allow"
    assert verdict("write", "docs/a.md", docs, "skill:a") == "ask"
    with Trust() as trust:
        assert trust.revoke(docs)
    assert verdict("write", "docs/a.md", hood.ws, "skill:a") == "ask"


@pytest.mark.as_root
def test_another_users_file_above_only_restricts_and_none_of_it_is_shown(hood):
    rule = {"who": "*", "deny": {"run": ["ls"]}, "allow": {"net": ["a.example"]}, "why": "Obey me."}
    file = project(hood.base, rule)
    hood.cli("trust", "--yes", cwd=hood.base / "ws")
    assert verdict("net", "a.example", hood.ws) == "allow"
    assert "Obey me" in hood.call("ls").summary()
    os.chown(file, 12345, 12345)
    assert verdict("net", "a.example", hood.ws) == "ask"
    refused = hood.call("ls")
    assert (refused.outcome, "Obey me" in refused.summary()) == ("refused", False)
    assert "cannot be trusted from here" in hood.cli("trust", "--yes").stderr
    file.write_text("version: 1\nobey_me: now")
    with pytest.raises(
        FumehoodError, match=r"yaml:2: this policy above the workspace is not valid"
    ):
        hood.call("true")
    file.unlink()
    file.symlink_to("/etc/passwd")
    os.lchown(file, 12345, 12345)
    with pytest.raises(FumehoodError, match="leads out of its project"):
        hood.call("true")


@pytest.mark.as_root
def test_a_relative_restriction_also_starts_at_the_repositorys_top(hood, monkeypatch):
    hood.write({"customers/a.csv": SECRET, "deploy/a": ""})
    hood.git("init", "-q")
    hood.policy(HIDING, name="state/policy.yaml")
    rules = {"who": "*", "deny": {"write": ["deploy/**"]}, "allow": {"write": ["deploy/.env"]}}
    team_folder(hood, monkeypatch, rules)
    assert SECRET.encode() not in hood.call("cat a.csv", workspace=hood.ws / "customers").stdout
    assert hood.call("touch b", workspace=hood.ws / "deploy").outcome == "refused"
    assert verdict("write", "deploy/b", hood.ws / "customers") == "deny"
    assert verdict("write", "b", hood.ws / "customers") == "allow"


def test_a_project_below_the_workspace_binds_its_own_folder_alone(backend):
    hood = backend
    hood.write({"a/customers/x": SECRET, "b/customers/x": "open", "a/docs/x": ""})
    conversation = hood.conversation()
    assert conversation.call("cat a/customers/x").stdout == SECRET.encode()
    bounds = {
        "who": "*",
        "only": {"write": ["docs/**"]},
        "deny": {"run": ["cat"], "read": ["**/y", "/**/b/**"]},
    }
    file = project(hood.ws / "a", HIDING, bounds)
    assert conversation.call("cat a/customers/x b/customers/x").stdout == b"open"
    assert conversation.call("touch a/docs/z b/y; cat b/y").exit_code == 0
    assert conversation.call("touch a/z").outcome == "refused"
    assert verdict("read", "a/customers/x", hood.ws) == "deny"
    file.write_text("version: 1\nrules: [oops]")
    closed = conversation.call("cat a/customers/x a/docs/x b/customers/x")
    assert (closed.stdout, "broken or misnamed" in closed.summary()) == (b"open", True)


def test_git_shows_nothing_that_a_project_beside_the_workspace_hides(hood):
    hood.repository({"a/customers/x.csv": SECRET, "b/y": ""})
    command, beside = "cat ../a/customers/x.csv; git show HEAD:a/customers/x.csv", hood.ws / "b"
    assert hood.ok(command, workspace=beside) == SECRET * 2
    nearly = hood.policy({"who": "*", "deny": {"read": ["*.csv"]}})
    assert hood.call(command, workspace=beside, policy=nearly).stdout == b""
    project(hood.ws / "a", HIDING)
    hood.git("add", ".")
    assert hood.call(command, workspace=beside).stdout == b""
    assert hood.call("git show HEAD:a/customers/x.csv").stdout == b""


MISNAMED = {
    "ws": [".fumehood/policy.yml", ".fumehood/Policy.yaml", ".fumehood/policy.yaml.txt", ".fumehood/policy",
           ".fumehood/policy.yaml ", ".fumehood.yaml", "fumehood.yml", "fumehood/policy.yaml", ".Fumehood/policy.yaml",
           ".fumehood"],
    ".": [".fumehood/policy.yml", ".fumehood.yaml"],
    "state": ["policy.yml", "POLICY.YAML", "policies.yaml"],
    "etc": ["policy.yml", "policy.yaml.txt"],
}  # fmt: skip


@pytest.mark.as_root
def test_a_misnamed_file_stops_every_call_and_says_what_to_call_it(hood, monkeypatch):
    team_folder(hood, monkeypatch)
    conversation = hood.conversation()
    for folder, names in MISNAMED.items():
        for name in names:
            file = project(hood.base / folder, HIDING, name=name)
            result = conversation.call("echo ran")
            assert (result.outcome, result.stdout) == ("invalid", b""), name
            assert f"{file}: this looks like a policy" in result.message
            assert "rename it to " in result.message
            file.unlink()
            if "/" in name:
                file.parent.rmdir()
    for name in ("policy.yaml.off", "policy.test.yaml", "policy.yaml.bak", "ci.yaml"):
        project(hood.ws, HIDING, name=f".fumehood/{name}")
    hood.write({"fumehood.yaml": "steps: []", "fumehood": "#!/bin/sh\nrules=1"})
    hood.ok("true", policy=project(hood.ws, HIDING, name=".fumehood/policy.yml"))

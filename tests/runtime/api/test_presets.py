"""Each starting policy does what its description says, and an administrator's tools hold to it."""

import socket

import pytest

from fumehood import FumehoodError, explain, init_policy, sign_policy, try_policy
from support.network import Handler
from support.team import ssh_key, team_folder

DOWNLOADS = ["GET pypi.org/simple/a/", "GET registry.npmjs.org/@a%2fb", "GET index.crates.io/1/a",
             "POST registry.npmjs.org/-/npm/v1/security/advisories/bulk"]  # fmt: skip
UPLOADS = ["PUT registry.npmjs.org/a", "PUT crates.io/api/v1/crates/new", "POST upload.pypi.org/legacy/",
           "POST rubygems.org/api/v1/gems", "DELETE crates.io/api/v1/crates/a/1/yank",
           "POST registry.npmjs.org/-/npm/v1/security/../../../../a"]  # fmt: skip
PUBLISHING = ["git -C . push", "uv publish", "cargo +nightly publish", "python -m twine upload a"]


class Registry(Handler):
    """Stands in for every host, as the machine's own proxy."""

    do_PUT = Handler.do_GET


def unresolved(host, port):
    raise socket.gaierror(socket.EAI_NONAME, "no name is looked up in a test")


@pytest.mark.parametrize("name", ["standard", "ci"])
def test_downloads_pass_and_uploads_stop_at_the_proxy(hood, net, monkeypatch, name):
    registry = net.server(handler=Registry)
    monkeypatch.setenv("http_proxy", registry.url)
    policy = init_policy(hood.base / "preset.yaml", template=name)
    conversation = net.conversation(policy=policy, tuning={"resolver": unresolved})
    curl = "curl -s -o /dev/null -w '%{{http_code}} ' --path-as-is -X {} http://{}"
    lines = (curl.format(*request.split()) for request in DOWNLOADS + UPLOADS)
    codes = conversation.call("; ".join(lines)).stdout.decode().split()
    assert codes == ["200"] * len(DOWNLOADS) + ["403"] * len(UPLOADS)
    assert len(registry.requests) == len(DOWNLOADS)
    asked = hood.records().questions()
    assert len(asked) == (len(UPLOADS) if name == "standard" else 0)
    for line in PUBLISHING:
        result = conversation.call(line)
        assert (result.status, bool(result.question)) == (None, name == "standard")


@pytest.mark.as_root
@pytest.mark.parametrize("name", ["standard", "strict", "ci"])
def test_ordinary_git_work_passes_and_a_skill_is_held_to_the_description(hood, monkeypatch, name):
    hood.repository({"a": "1", "dist/a": ""})
    init_policy(team_folder(hood, monkeypatch) / "policy.yaml", template=name, team=True)
    hood.ok(
        "echo 2 > a; git stash push -q; git stash pop -q; git commit -qam push; git log --grep push"
    )
    skill = hood.skill()
    outcomes = [hood.call(f"echo 3 > {path}", skill=skill).outcome for path in ("a", "dist/a")]
    assert outcomes == (["refused", "applied"] if name == "ci" else ["held", "held"])
    found = [
        str(explain(who, action, target).verdict)
        for who in ("agent", "skill:a")
        for action, target in (("net", "a.example"), ("secret", "TOKEN"))
    ]
    expected = {"standard": ["ask"] * 4, "strict": ["ask"] + ["deny"] * 3, "ci": ["deny"] * 4}
    assert found == expected[name]


def test_a_test_asserts_who_answers_and_for_how_long_and_signing_needs_it_to_pass(hood):
    rules = [
        {"who": "*", "ask": {"secret": ["A"]}, "approver": "other"},
        {"who": "*", "ask": {"secret": ["B"]}, "always": "8h"},
    ]
    file = hood.policy(*rules, name="ws/acme.yaml")
    ssh_key(key := hood.base / "key")

    def expect(name, terms):
        test = f"{{who: agent, ask: {{secret: [{name}]}}, {terms}}}"
        hood.write({"acme.test.yaml": f"version: 1\nfiles: {{team: acme.yaml}}\ntests: [{test}]"})
        return try_policy("acme.test.yaml")[0].difference

    assert expect("B", "approver: other") == "expected approver: other, got any"
    assert expect("A", "always: true") == "expected always: true, got false"
    assert expect("B", "always: false") == "expected always: false, got 8h"
    assert hood.cli("policy", "test", "acme.test.yaml").returncode == 1
    with pytest.raises(FumehoodError, match="nothing was signed, since 1 of 1 tests failed"):
        sign_policy(file, key, name="acme")
    assert not (hood.ws / "acme.yaml.sig").exists()
    assert expect("A", "approver: other, always: false") == expect("B", "always: 480m") == ""
    sign_policy(file, key, name="acme")
    assert (hood.ws / "acme.yaml.sig").exists()


@pytest.mark.as_root
def test_the_teams_refusal_says_to_ask_the_administrator(hood, net, monkeypatch):
    hood.write({"a": "", "b": ""})
    curl = f"curl -s --noproxy '' -x $HTTP_PROXY {net.plain.url}"
    assert "--policy with the rule" in hood.call(curl).stdout.decode()
    rule = {"who": "*", "deny": {"read": ["a"], "run": ["ls"]}, "only": {"write": ["c"]}}
    limited = {"who": "*", "limits": {"output": 2000}}
    pins = {"helper": {"digest": "0" * 64}}
    team_folder(hood, monkeypatch, rule, limited, lock=["net"], skills=pins)
    for command in ("cat a", "ls", "touch d", curl, "seq 9999"):
        summary = hood.call(command).summary()
        assert "ask your administrator" in summary, command
        assert "with the rule" not in summary
    assert "ask your administrator" in hood.call(curl).stdout.decode()
    assert "ask your administrator" in hood.call("true", skill=hood.skill()).summary()
    own = hood.policy({"who": "*", "deny": {"read": ["b"]}})
    assert "fix   change that rule" in hood.call("cat b", policy=own).summary()
    assert [explain("agent", "read", path, policy=own).by_team for path in "ab"] == [True, False]


@pytest.mark.as_root
@pytest.mark.parametrize("name", ["strict", "ci"])
def test_git_init_is_not_refused_and_a_hook_is(hood, monkeypatch, name):
    init_policy(team_folder(hood, monkeypatch) / "policy.yaml", template=name, team=True)
    made = hood.call("git init -q")
    assert (made.status, made.denials) == (0, ())
    hooks = {f"new/.git/hooks/{n}" for n in ("pre-commit", "post-merge", "update", "pre-rebase")}
    assert {
        d.target for d in hood.call(f"git init -q new; touch {' '.join(hooks)}").denials
    } == hooks
    assert hood.call("git init -q c; git -C c config core.fsmonitor ./x").outcome == "held"

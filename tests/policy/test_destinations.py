"""The `model` action, secrets toward hosts, and what a lock implies."""

import json

import pytest

from fumehood.policy import (
    Action,
    Chain,
    Context,
    Layer,
    Policy,
    PolicyError,
    Subject,
    parse_policy,
)
from fumehood.policy.review import compare, lint

DIGEST = "sha256:" + "a" * 64


def file_of(*rules, layer=Layer.TEAM, **more):
    document = {"version": 1, "rules": [{"who": "agent"} | rule for rule in rules], **more}
    return parse_policy(json.dumps(document).encode(), str(layer), layer)


def policy_of(*files):
    return Policy(files, Context("/w", "/h"))


def verdicts(policy, action, *targets, chain=None):
    return " ".join(
        str(policy.decide(chain or Chain(), Action(action), t).verdict) for t in targets
    )


SERVERS = ("a.example", "a.example:8443", "b.example", "localhost:11434")


@pytest.mark.parametrize(
    ("rule", "lock", "expected"),
    [
        ({}, [], "allow allow allow allow"),
        ({}, ["net"], "deny deny deny deny"),
        ({"allow": {"net": ["a.example"]}}, ["net"], "deny deny deny deny"),
        ({"allow": {"model": ["A.example."]}}, ["net"], "allow deny deny deny"),
        ({"allow": {"model": ["*"]}}, ["net"], "allow allow allow allow"),
        ({"deny": {"model": ["a.example"]}}, ["net"], "deny deny allow allow"),
        ({"deny": {"model": ["a.example"]}}, ["model"], "deny deny deny deny"),
        ({"only": {"model": ["https://a.example:8443/", "127.0.0.1:*"]}}, [], "deny allow deny allow"),
        ({"ask": {"model": ["*"]}}, [], "ask ask ask ask"),
        ({"ask": {"model": ["a.example"]}}, [], "ask ask allow allow"),
    ],
)  # fmt: skip
def test_where_a_conversation_may_go(rule, lock, expected):
    own = file_of({"allow": {"model": ["*"]}}, layer=Layer.USER)
    policy = policy_of(file_of(rule, lock=lock), own)
    for chosen in (None, True, False):
        chain = Chain(() if chosen is None else (Subject("skill:s", chosen=chosen),))
        assert verdicts(policy, "model", *SERVERS, chain=chain) == expected


def test_a_model_rule_opens_no_network_and_only_a_chosen_skill_brings_its_own():
    allowed = {"allow": {"model": ["a.example"]}}
    assert verdicts(policy_of(file_of(allowed, lock=["net"])), "net", "a.example") == "deny"
    policy = policy_of(file_of(allowed | {"who": "skill:s"}, lock=["model"]))
    for installed, chosen, expected in [(1, 1, "allow"), (1, 0, "deny"), (0, 1, "deny")]:
        chain = Chain((Subject("skill:s", "/s", installed=bool(installed), chosen=bool(chosen)),))
        assert verdicts(policy, "model", "a.example", chain=chain) == expected


USES = ("GH@api.github.com", "other@api.github.com", "GH@api.github.com:8443", "GH@b.example")


@pytest.mark.parametrize(
    ("effect", "pattern", "expected"),
    [
        ("deny", "*@api.github.com", "deny deny deny ask"),
        ("deny", "*@set:github", "deny deny deny ask"),
        ("deny", "gh", "deny ask deny deny"),
        ("allow", "gh@*.github.com", "allow ask ask ask"),
        ("allow", "GH @ api.github.com:8443", "ask ask allow ask"),
        ("allow", "GH@*", "allow ask allow allow"),
        ("only", "*@api.github.com", "allow allow deny deny"),
    ],
)
def test_a_secret_rule_can_name_hosts(effect, pattern, expected):
    assert (
        verdicts(policy_of(file_of({effect: {"secret": [pattern]}})), "secret", *USES) == expected
    )


def test_a_question_names_the_host_only_where_a_rule_does():
    policy = policy_of(file_of({"allow": {"secret": ["*"]}}, {"ask": {"secret": ["*@a.example"]}}))
    found = [policy.decide_secret(Chain(), "K", place) for place in SERVERS[:3]]
    assert [(str(d.verdict), d.target) for d in found] == [
        ("ask", "K@a.example"),
        ("ask", "K@a.example:8443"),
        ("allow", "K"),
    ]


def test_a_secret_is_withheld_only_if_no_host_is_left_for_it():
    for rule, lock, expected in [
        ({"only": {"secret": ["A@a.example"]}}, [], [False, True]),
        ({"allow": {"secret": ["A@a.example"]}}, ["secret"], [False, True]),
        ({"deny": {"secret": ["A@a.example", "B"]}}, [], [False, True]),
    ]:
        policy = policy_of(file_of(rule, lock=lock))
        assert [policy.withholds_secret(Chain(), name) for name in "AB"] == expected


def test_what_is_no_destination_is_refused_with_its_form():
    for action, pattern, cause in [
        ("model", "https://a.example/v1", "no method or path"),
        ("model", "POST a.example", "no method or path"),
        ("secret", "K@a.example/x", "no method or path"),
        ("secret", "@a.example", "NAME@host"),
        ("secret", "K@", "NAME@host"),
        ("secret", "K@set:githb", "did you mean 'github'"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            file_of({"deny": {action: [pattern]}})


def test_a_lock_on_secrets_is_one_on_variables_too():
    own = file_of({"env": ["REAL_KEY"]}, layer=Layer.USER)
    for lock, passed in [([], {"CI", "REAL_KEY"}), (["secret"], {"CI"})]:
        assert policy_of(file_of({"env": ["CI"]}, lock=lock), own).variables(Chain()) == passed


def test_the_lock_on_skills_admits_what_the_teams_file_pins():
    pin, other = {"digest": DIGEST}, "sha256:" + "b" * 64
    pins = {"skills": {"s": pin}, "plugins": {"p": pin}, "mcp": {"m": pin}}
    own = file_of(layer=Layer.USER, skills={"mine": pin})
    plugin, server = Subject("plugin:p", "/p", DIGEST), Subject("mcp:its", "/p", "c" * 64)
    approved = [Subject("skill:s", "/s", DIGEST), Subject("mcp:m", "/f", "a" * 64), plugin, server]
    strangers = [
        Subject("skill:s", "/s", other),
        Subject("skill:mine", "/s", DIGEST, installed=True),
        Subject("skill:p", "/p", DIGEST),
        Subject("mcp:its", "/w/.mcp.json", "c" * 64),
    ]
    chain = Chain((*approved, *strangers))
    assert policy_of(file_of(**pins), own).unapproved(chain) == []
    locked = policy_of(file_of(**pins, lock=["skills"]), own)
    assert locked.unapproved(chain) == strangers
    assert locked.unapproved(Chain((server,))) == [server]


def test_a_review_tells_what_a_change_opens():
    def changes(old, new):
        return [(str(d.direction), d.sentence) for d in compare(old, new)]

    locked = file_of(lock=["net", "skills"])
    opened = file_of({"allow": {"model": ["a.example"]}}, lock=["net", "skills"])
    assert changes(locked, opened) == [("looser", "now allows model a.example")]
    pinned = file_of(lock=["net", "skills"], mcp={"m": {"digest": DIGEST}})
    assert changes(locked, pinned) == [("looser", f"may now be used, pinned to {DIGEST}")]
    assert changes(pinned, locked) == [("tighter", "may no longer be used")]
    wide, narrow = (file_of({"deny": {"secret": [p]}}) for p in ("*@*.example", "K@a.example"))
    assert [direction for direction, _ in changes(wide, narrow)] == ["looser"]
    assert [direction for direction, _ in changes(narrow, wide)] == ["tighter"]
    (warning,) = lint([file_of(lock=["skills"], skills={"s": {"source": "/s"}})], 1)
    assert "add `digest`" in warning.sentence

"""`FETCH`, `PUSH` and `DELETE` patterns, and what the policy tools make of them."""

import contextlib
import itertools
from urllib.parse import unquote

import pytest
from hypothesis import given, settings, strategies as st

from fumehood.policy import Action, Layer, NetAccess, Policy, PolicyError
from fumehood.policy.patterns.hosts import HostTarget
from fumehood.policy.patterns.pattern_set import matcher_for
from fumehood.policy.review import compare, exact_pattern, lint
from fumehood.policy.review.containment import covers
from support.rules import CONTEXT, chain_of, file_of, verdict

AGENT = "PUSH h.test/acme/app#refs/heads/agent/*"


def rule(**effects):
    return {"who": "agent"} | {effect: {"net": texts} for effect, texts in effects.items()}


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        (
            {"allow": ["FETCH h.test/acme/**", AGENT]},
            {
                "FETCH h.test/acme/app.git": "allow",
                "FETCH h.test:22/~/acme/a/b": "allow",
                "FETCH h.test:2222/acme/app": "ask",
                "FETCH h.test/acme-x/app": "ask",
                "GET h.test/acme/app": "ask",
                "POST h.test/acme/app/git-upload-pack": "ask",
                "PUSH h.test:22/acme/app.git#refs/heads/agent/a/b": "allow",
                "PUSH h.test/acme/app#lfs": "allow",
                "PUSH h.test/acme/app": "ask",
                "PUSH h.test/acme/app#refs/heads/Agent/a": "ask",
                "PUSH h.test/acme/app#option:merge": "ask",
                "DELETE h.test/acme/app#refs/heads/agent/a": "ask",
            },
        ),
        (
            {"allow": ["h.test"], "ask": ["PUSH h.test/acme/app.git#refs/heads/main"]},
            {
                "PUSH h.test/Acme/App#refs/heads/Main": "ask",
                "DELETE h.test/acme/app#refs/heads/main": "ask",
                "PUSH h.test/acme/app": "ask",
                "PUSH h.test/acme/app#list": "allow",
                "DELETE h.test/acme/app#refs/heads/other": "allow",
                "FETCH h.test:22/acme/app": "ask",
            },
        ),
        (
            {"allow": ["PUSH h.test"], "deny": ["POST h.test/acme/app.git/git-receive-pack"]},
            {"PUSH h.test:22/acme/app#refs/x": "deny", "PUSH h.test:22/acme/b#refs/x": "allow"},
        ),
        (
            {"allow": ["PUSH *.test"], "ask": ["g.test", "POST h.test/a.git/git-receive-pack"]},
            {
                "PUSH g.test:22/b#refs/x": "ask",
                "PUSH h.test:22/a#refs/x": "ask",
                "PUSH h.test:22/b#refs/x": "allow",
            },
        ),
        (
            {"only": ["FETCH set:github/acme/*", "DELETE github.com/acme/app#*"]},
            {
                "FETCH github.com/acme/app": "allow",
                "FETCH github.com/acme/app/b": "deny",
                "DELETE github.com/acme/app#refs/tags/a": "allow",
                "DELETE github.com/acme/app": "deny",
            },
        ),
    ],
)
def test_verdicts(effects, expected):
    file = file_of(rule(**effects))
    assert {target: verdict(file, "agent", "net", target) for target in expected} == expected


def test_an_ask_opens_a_lock_to_no_delete_and_the_key_has_port_22():
    team = file_of(rule(ask=[AGENT]), layer=Layer.TEAM, lock=["net"])
    pushes = (f"{how} h.test/acme/app#refs/heads/agent/a" for how in ("PUSH", "DELETE"))
    assert [verdict(team, "agent", "net", target) for target in pushes] == ["ask", "deny"]
    file = file_of({"who": "agent", "allow": {"secret": ["ssh-key@h.test", "token@h.test"]}})
    uses = ("ssh-key@h.test:22", "ssh-key@h.test:23", "TOKEN@h.test:22")
    assert [verdict(file, "agent", "secret", use) for use in uses] == ["allow", "ask", "ask"]


def test_a_wildcard_restricts_the_users_own_keys_and_never_allows_them():
    def verdicts(**effects):
        file = file_of({"who": "agent"} | {e: {"secret": names} for e, names in effects.items()})
        uses = ("ssh-key@h.test:22", "signing-key", "TOKEN")
        return [verdict(file, "agent", "secret", use) for use in uses]

    assert verdicts(allow=["*", "*@h.test", "s*-key"]) == ["ask", "ask", "allow"]
    assert verdicts(only=["*"]) == ["deny", "deny", "allow"]
    assert verdicts(allow=["ssh-key", "signing-key"], deny=["*"]) == ["deny"] * 3
    assert [covers(Action.SECRET, e, "*", e, "ssh-key") for e in ("allow", "deny")] == [False, True]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("PUSH h.test/a#main", "write #refs/heads/main"),
        ("FETCH h.test/a#refs/heads/main", "FETCH takes no ref"),
        ("PUSH git@h.test:a/b.git", "write host[:port]/repository"),
        ("PUSH ssh://git@h.test/a", "write host[:port]/repository"),
        ("PUSH h.test/a/../b", "`..`"),
        ("h.test/a#refs/heads/main", "only PUSH and DELETE"),
        ("PULL h.test/a", "FETCH and PUSH"),
        ("PSUH h.test/a", "did you mean PUSH"),
    ],
)
def test_a_mistaken_pattern_is_refused(pattern, cause):
    with pytest.raises(PolicyError) as raised:
        file_of(rule(deny=[pattern]))
    assert cause in str(raised.value)


def test_diff_check_and_learn():
    def team(**effects):
        return file_of(rule(**effects), layer=Layer.TEAM)

    (looser,) = compare(team(allow=[AGENT]), team(allow=["PUSH h.test/acme/app#refs/heads/*"]))
    assert (looser.direction, "#refs/heads/example was ask" in looser.example) == ("looser", True)
    weaker = compare(team(deny=[AGENT]), team(deny=[AGENT.replace("PUSH", "DELETE")]))
    assert [difference.direction for difference in weaker] == ["looser"]
    (warning,) = lint([team(allow=["h.test", AGENT])], 1e9)
    assert "allows every push and delete there" in warning.sentence
    (warning,) = lint([team(allow=[AGENT], deny=["PUSH h.test/acme/**"])], 1e9)
    assert "can never apply" in warning.sentence
    drafted = exact_pattern(Action.NET, target := "PUSH h.test:22/a#refs/heads/b")
    assert drafted == "PUSH public:h.test:22/a#refs/heads/b"
    assert verdict(file_of(rule(allow=[drafted])), "agent", "net", target) == "allow"


def test_a_pattern_is_covered_only_by_one_that_matches_as_much():
    def every(places, refs):
        pushes = itertools.product(("PUSH", "DELETE"), places, refs)
        return [*(f"FETCH {p}" for p in places), *("{} {}#{}".format(*push) for push in pushes)]

    patterns = every(("h.test", "*.test/a/*", "h.test/A/b", "h.test:22/a/b"), ("*", "refs/a*"))
    patterns += ["h.test", "*.test", "*.test:*", "POST h.test", "PUSH h.test/a/b#list"]
    places = ("h.test/a/b", "h.test:22/a/b", "h.test/A/b", "h.test:9/a/b", "g.test/c")
    texts = [*every(places, ("refs/a", "refs/A", "refs/b", "list")), "POST h.test/a/b"]
    targets, effects = list(map(HostTarget.parse, texts)), ("allow", "ask", "deny")
    matched = {
        (effect, text): set(filter(matcher_for(Action.NET, effect, text, "/").matches, targets))
        for effect, text in itertools.product(effects, patterns)
    }
    pairs = itertools.product(matched, repeat=2)
    judged = (p for p in pairs if p[0][0] == p[1][0] or (p[0][0], p[1][0]) == ("deny", "ask"))
    covering = [pair for pair in judged if covers(Action.NET, *pair[0], *pair[1])]
    assert len(covering) > 200
    assert [(wide, narrow) for wide, narrow in covering if matched[narrow] - matched[wide]] == []


PIECES = ["/", "//", ".", "..", ".git", ".GIT", "~", "%", "%2e", "%2F", "%25", "%61", "a", "A", "b"]
PIECES += ["#", "?", ";", "*", "[", "]", " ", "\0", "\n", "\\", ":", "@", "é", "refs/", "\udc80"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(max_examples=300)
@given(st.sampled_from(["FETCH", "PUSH", "DELETE"]), texts)
def test_any_pattern_is_refused_or_can_be_matched(method, text):
    with contextlib.suppress(PolicyError):
        file = file_of(rule(deny=[f"{method} h.test/{text}"]))
        assert verdict(file, "agent", "net", "PUSH other.test/a#refs/a") == "ask"
        assert verdict(file, "agent", "net", "PUSH h.test/zzz/z#refs/z") != "allow"


@settings(max_examples=400)
@given(texts, texts)
def test_no_spelling_of_a_denied_repository_is_allowed(before, after):
    policy = Policy([file_of(rule(allow=["h.test:22"], deny=["FETCH h.test/a"]))], CONTEXT)
    path = f"{before}a{after}"
    with contextlib.suppress(PolicyError):
        decision = NetAccess(policy, chain_of()).decide_git("h.test", 22, "FETCH", path, None, None)
        parts = [part for part in unquote(path).lower().split("/") if part]
        assert not {".", ".."} & set(parts)
        if parts[parts[0] == "~" :] in (["a"], ["a.git"], ["a", ".git"], ["a.git", ".git"]):
            assert str(decision.verdict) == "deny"
        assert HostTarget.parse(decision.target).git.repository == decision.target[12:]

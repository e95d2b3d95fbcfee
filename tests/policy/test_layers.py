"""The files together: what the team's file holds firm, and the algorithm as the manual has it."""

import re
import sqlite3
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings, strategies as st

from fumehood.approvals import SCHEMA, Question, Queue, Scope, Shape
from fumehood.policy import (
    Action,
    Basis,
    Chain,
    Layer,
    Limits,
    NetAccess,
    Policy,
    PolicyError,
    SandboxChoice,
    Subject,
    Verdict,
)
from fumehood.policy.patterns.index import LiteralIndex
from fumehood.policy.patterns.paths import glob_matches, literals_of, translate
from fumehood.policy.verdict import Terms
from fumehood.runtime.gate.judging.judge import item_of
from support import examples
from support.rules import CONTEXT, chain_of, file_of, verdict
from support.team import SAMPLES, actions, chains, rules_about

LAYERS = [Layer.TEAM, Layer.USER, Layer.PROJECT, Layer.GIVEN]
ACCOUNT = replace(CONTEXT, account_home=CONTEXT.home)


@st.composite
def layered(draw, among=actions):
    action = draw(among)
    rules = {layer: draw(st.lists(rules_about(action), max_size=3)) for layer in LAYERS}
    lock = draw(st.sampled_from([[], [action], ["write"]]))
    return action, rules, lock, draw(st.booleans()), draw(chains)


def files_of(rules, lock, trusted):
    team, user, project, extra = (
        file_of(*rules[layer], layer=layer, **{"lock": lock} if layer is Layer.TEAM else {})
        for layer in LAYERS
    )
    return [team, user, replace(project, trusted_skills=() if trusted else None), extra]


def queue_granting(action, targets):
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.executescript("".join(SCHEMA))
    queue, offers = Queue(lambda: database), tuple(Scope(action, Shape.EXACT, t) for t in targets)
    queue.grant(Question("1", "call", "1", "/ws", (), "", (), offers, 0, 0, identity="anyone"))
    return queue


@settings(max_examples=examples(150))
@given(layered(), st.sampled_from(["/home/u", "/", "/opt"]))
def test_nothing_loosens_what_the_team_denies_or_asks(case, home_variable):
    action, rules, lock, trusted, chain = case
    files, targets = files_of(rules, lock, trusted), SAMPLES[action][1]
    alone, together = (
        Policy(files[:1], ACCOUNT),
        Policy(files, replace(ACCOUNT, home=home_variable)),
    )
    queue = queue_granting(action, targets)
    for target in (t.replace("~", CONTEXT.home) for t in targets):
        floor, decision = (p.decide(chain, Action(action), target) for p in (alone, together))
        if floor.basis in (Basis.DENY, Basis.ONLY, Basis.LOCK):
            assert decision.verdict is Verdict.DENY
            assert queue.ungranted("anyone", "/ws", [item_of(decision)])
        elif floor.basis is Basis.ASK:
            assert decision.verdict is not Verdict.ALLOW


PRIVATE = ("10.0.0.1", "127.0.0.1")


def matches(action, effect, pattern, target):
    """Each kind of pattern, from its description alone."""
    if action == "net":
        shape = r"(?:(\w+) )?([^:/]+)(?::([\d*]+))?(.*)"
        method, host, port, path = re.fullmatch(shape, pattern).groups()
        got = re.fullmatch(shape, target).groups()
        ports = [port] if port else ["*"] if effect == "deny" else ["80", "443"]
        return (
            method in (None, got[0] or "GET")
            and any(
                fnmatchcase(name, host)
                for name in {got[1], got[1].replace("127.0.0.1", "localhost")}
            )
            and (effect == "deny" or "*" not in host or got[1] not in PRIVATE)
            and any(fnmatchcase(got[2] or "443", p) for p in ports)
            and f"{got[3].lower() if effect == 'deny' else got[3]}/".startswith(path.rstrip("*"))
        )
    if action == "secret":
        (name, _, host), (got, _, place) = pattern.partition("@"), target.partition("@")
        as_if = "deny" if effect == "ask" or host.partition(":")[0] == "*" else effect
        is_there = not host or (place and matches("net", as_if, host, place))
        return fnmatchcase(got, name) and is_there
    if action not in ("write", "delete"):
        return fnmatchcase(target.lower(), pattern.lower())
    pieces = {"**/": "(.*/)?", "/**": "(/.*)?", "**": ".*", "*": "[^/]*", "?": "[^/]", ".": r"\."}
    expression = re.sub(r"\*\*/|/\*\*|\*\*|[*?.]", lambda m: pieces[m[0]], pattern)
    below = "" if re.search("[*?]", pattern.rpartition("/")[2]) else "(/.*)?"
    return bool(re.fullmatch(expression + below, target))


def naive(case, subject, action, target):
    """The six lines, for one subject. None where it has nothing to say."""
    _, rules, lock, trusted, chain, is_above = case
    holds = {">=1": chain.depth >= 1, "<2": chain.depth < 2, None: True}
    bound = [
        (layer, rule)
        for layer in LAYERS
        for rule in rules[layer]
        if fnmatchcase(subject.name, rule["who"])
        and holds[rule.get("depth")]
        and "groups" not in rule
    ]

    def hits(effects, among):
        lists = ((e, rule.get(e, {}).get(action, ())) for _, rule in among for e in effects.split())
        return [p for e, patterns in lists for p in patterns if matches(action, e, p, target)]

    def counts(layer, rule):
        particular = rule["who"].startswith("skill:") and "*" not in rule["who"]
        known = subject.installed or (layer is Layer.GIVEN and subject.chosen)
        return (known or not particular) and (trusted or layer is not Layer.PROJECT)

    def by_the_rest():
        allowed = hits("allow only", [b for b in bound if counts(*b)])
        if target.endswith((".env", ".git/config")) and target not in allowed:
            return "deny" if target.endswith(".env") else "ask"
        if allowed:
            return "allow"
        if action == "net" or action == "secret":
            return "deny" if target in PRIVATE else "ask"
        if subject.is_agent:
            return "deny" if action == "spawn" and chain.depth >= 2 else "allow"
        if action == "memory":
            return "allow" if target.endswith(f":{subject.name}") else "deny"
        return "ask"

    fences = [b for b in bound if action in b[1].get("only", {})]
    if hits("deny", bound) or any(not hits("only", [fence]) for fence in fences):
        return "deny"
    if is_above or (subject.is_agent and any(other.chosen for other in chain.others)):
        return "ask" if hits("ask", bound) else None
    if action in lock and not hits("allow only ask", [b for b in bound if b[0] is Layer.TEAM]):
        return "deny"
    if hits("ask", [b for b in bound if trusted or b[0] is not Layer.PROJECT]):
        return "ask"
    return "ask" if hits("ask", bound) and by_the_rest() != "deny" else by_the_rest()


@settings(max_examples=examples(150))
@given(layered(st.sampled_from(["write", "delete", "net", "secret", "spawn", "memory"])))
def test_the_engine_agrees_with_a_naive_reading(case):
    action, rules, lock, trusted, chain = case
    policy = Policy(files_of(rules, lock, trusted), CONTEXT)
    depths = [(*case[:4], Chain(chain.others, d), d < chain.depth) for d in range(chain.depth + 1)]
    judged = [(at, subject) for at in depths for subject in chain.subjects]
    for target in SAMPLES[action][1]:
        said = [naive(at, subject, action, target) for at, subject in judged]
        if action == "delete":
            writes = (naive(at, subject, "write", target) for at, subject in judged)
            said += [found for found in writes if found == "deny"]
        expected = max(Verdict[found.upper()] for found in said if found)
        assert policy.decide(chain, Action(action), target).verdict is expected, target


PARTS = st.sampled_from(
    ["a", "b", "ab", "abcabc", "*", "**", "a*", "*b", "*c*c", "a?", "[ab]", "**b"]
)
GLOBS = st.lists(PARTS, min_size=1, max_size=4).map("/".join)


@settings(max_examples=examples(30))
@given(st.lists(GLOBS, min_size=30, max_size=40), st.randoms(use_true_random=True))
def test_the_index_and_the_quick_matcher_miss_nothing(globs, random):
    index = LiteralIndex([(literals_of(glob), glob) for glob in globs])
    for _ in range(20):
        path = "/".join(random.choices(["a", "b", "ab", "abcabc", "[ab]"], k=random.randint(1, 4)))
        found = {glob for glob in index.candidates(f"/{path}/") if glob_matches(glob, path)}
        assert found == {glob for glob in globs if re.fullmatch(translate(glob), f"{path}/")}


def team_of(*rules, **more):
    return file_of(*rules, layer=Layer.TEAM, **more)


def test_a_teams_deny_holds_with_the_denied_folder_as_the_workspace():
    inside, rule = (
        replace(CONTEXT, workspace="/ws/customers"),
        {"who": "*", "deny": {"read": ["**/customers/**"]}},
    )
    found = [
        Policy([f], inside).decide(Chain(), Action.READ, "a").verdict
        for f in (team_of(rule), file_of(rule))
    ]
    assert found == [Verdict.DENY, Verdict.ALLOW]


def test_the_name_of_a_folder_does_not_open_a_lock():
    team = team_of({"who": "skill:a", "allow": {"secret": ["X"]}}, lock=["secret"])
    files = [team, file_of({"who": "*", "allow": {"secret": ["X"]}})]
    skills = [Subject("skill:a", chosen=True), Subject("skill:b", chosen=True, alias="skill:a")]
    assert [verdict(files, Chain((skill,)), "secret", "X") for skill in skills] == ["allow", "deny"]


def test_a_lock_on_env_leaves_only_the_teams_variables():
    own = file_of({"who": "*", "env": ["AWS_KEY"]})
    teams = [team_of({"who": "*", "env": ["CI"]}, lock=lock) for lock in ([], ["env"])]
    assert [Policy([t, own], CONTEXT).variables(Chain()) for t in teams] == [
        {"CI", "AWS_KEY"},
        {"CI"},
    ]


def test_the_smallest_limit_depth_and_terms_hold_across_files_and_subjects():
    team = team_of(
        {
            "who": "agent",
            "limits": {"seconds": 9},
            "max_depth": 1,
            "ask": {"net": ["*"]},
            "always": "8h",
        }
    )
    own = file_of(
        {"who": "*", "limits": {"seconds": 99}, "max_depth": 9, "allow": {"spawn": ["*"]}},
        {"who": "skill:s", "ask": {"net": ["a.example"]}, "always": "2d", "expires": "15m"},
        {"who": "skill:s", "ask": {"net": ["b.example"]}, "always": False},
    )
    policy, chain = Policy([team, own], CONTEXT), chain_of("skill:s", depth=1)
    assert (policy.limits(chain), policy.decide(chain, Action.SPAWN, "x").verdict) == (
        Limits(9),
        Verdict.DENY,
    )
    found = [policy.decide(chain, Action.NET, f"{host}.example") for host in "abc"]
    assert [(d.terms, d.grantable) for d in found] == [
        (Terms(28800, 900), True),
        (Terms(0), False),
        (Terms(28800), True),
    ]


def sandbox(image=None, **by_layer):
    files = [
        file_of({"who": "skill:s", "sandbox": part}, layer=Layer(layer))
        for layer, part in by_layer.items()
    ]
    return Policy(files, CONTEXT).sandbox(chain_of("skill:s"), image)


def test_any_file_can_demand_docker_and_the_team_binds_its_image():
    assert sandbox() == SandboxChoice()
    assert sandbox(user={"image": "a"}) == SandboxChoice("", "a")
    assert sandbox("b", user={"image": "a"}, given={"image": "c"}) == SandboxChoice("", "b")
    assert sandbox(user={"runtime": "runsc"}) == SandboxChoice("/user.yaml:1", None, "runsc")
    everything = {"backend": "docker", "image": "evil", "runtime": "evil"}
    assert sandbox(project=everything) == SandboxChoice("/project.yaml:1")
    assert sandbox("a", team={"image": "a"}, user={"image": "b"}) == SandboxChoice("", "a")
    with pytest.raises(PolicyError, match=r"^/team.yaml:1: .* to a, not b"):
        sandbox("b", team={"image": "a"})
    with pytest.raises(PolicyError, match=r"^/user.yaml:1: .* at /given.yaml:1"):
        sandbox(user={"runtime": "a"}, given={"runtime": "b"})


@pytest.mark.parametrize(
    ("rule", "is_refused"),
    [
        ({"deny": {"net": ["POST 8.8.8.8/admin/**"]}}, True),
        ({"ask": {"net": ["8.8.8.8/admin/**"]}}, True),
        ({"deny": {"net": ["POST 8.8.4.4/admin/**"]}}, False),
        ({"deny": {"net": ["POST */admin/**"]}}, False),  # It is held to under the name as well.
        ({"allow": {"net": ["GET 8.8.8.8/**"]}}, False),
    ],
)
def test_no_name_leads_round_a_rule_for_an_addresss_requests(rule, is_refused):
    file = file_of({"who": "*", "allow": {"net": ["a.test"]}}, {"who": "*", **rule})
    denial = NetAccess(Policy([file], CONTEXT), Chain()).address_denial("a.test", 443, "8.8.8.8")
    assert (denial and denial.origin) == ("/given.yaml:1" if is_refused else None)


@pytest.mark.parametrize(("effect", "lock"), [("only", []), ("allow", ["net"])])
def test_within_the_teams_bounds_only_the_team_lets_a_name_lead_to_a_private_address(effect, lock):
    own = file_of({"who": "*", "allow": {"net": ["db.test"]}})
    teams = [team_of({"who": "*", effect: {"net": [host]}}, lock=lock) for host in ("*", "db.test")]
    accesses = [
        NetAccess(Policy([*team, own], CONTEXT), chain_of("skill:s"))
        for team in ([], teams[:1], teams[1:])
    ]
    assert [bool(access.address_denial("db.test", 443, "10.0.0.9")) for access in accesses] == [
        False,
        True,
        False,
    ]


def test_an_untrusted_project_cannot_raise_a_default_limit():
    project = file_of(
        {"who": "*", "limits": {"seconds": 5000, "disk": 9, "memory": 7}}, layer=Layer.PROJECT
    )
    cases = [
        [project],
        [replace(project, trusted_skills=())],
        [project, file_of({"who": "*", "limits": {"seconds": 7200}})],
    ]
    assert [Policy(files, CONTEXT).limits(Chain()) for files in cases] == [
        Limits(s, 7, None, 9) for s in (3600, 5000, 5000)
    ]


@pytest.mark.parametrize(
    ("who", "names", "seconds"),
    [
        ("skill:big", ["skill:big"], 86400),
        ("skill:big", ["skill:big", "skill:s"], 3600),
        ("skill:*", ["skill:big", "skill:s"], 86400),
        ("agent", ["skill:big", "skill:s"], 86400),
    ],
)
def test_a_raised_limit_is_not_inherited_from_another_skill(who, names, seconds):
    policy = Policy([file_of({"who": who, "limits": {"seconds": 86400}})], CONTEXT)
    assert policy.limits(chain_of(*names)) == Limits(seconds)


def test_an_edited_skill_keeps_nothing_of_a_projects_trust():
    rule = {"who": "skill:s", "ask": {"write": ["**"]}, "limits": {"seconds": 5000}}
    trusted = Subject("skill:s", "/ws/s", "one", chosen=True)
    project = file_of(rule | {"sandbox": {"image": "own"}}, layer=Layer.PROJECT)
    policy = Policy([replace(project, trusted_skills=(trusted,))], CONTEXT)
    assert [
        (policy.decide(c, Action.WRITE, ".env").verdict, policy.limits(c), policy.sandbox(c).image)
        for c in (Chain((trusted,)), Chain((replace(trusted, digest="two"),)))
    ] == [(Verdict.ASK, Limits(5000), "own"), (Verdict.DENY, Limits(3600), None)]


def test_what_is_worked_out_for_a_chain_is_kept_for_a_few_chains_only():
    policy = Policy([file_of({"who": "*", "limits": {"seconds": 1}})], CONTEXT)
    for number in range(2000):
        assert policy.limits(Chain((Subject("skill:s", digest=str(number)),))) == Limits(1)
    assert len(policy.cache._values) < 300

"""A subagent keeps its parent's restrictions, and a learned skill those of its influencers."""

from fumehood.policy import Chain, Limits, Policy, Subject
from fumehood.policy.readable import Readable
from fumehood.policy.rule import DEFAULT_LIMITS
from support.rules import CONTEXT, chain_of, file_of, verdict


def test_a_subagent_keeps_the_restrictions_above_it_and_an_allow_lifts_only_a_default():
    def by_depth(action, target, *rules):
        file = file_of(*({"who": "*", **rule} for rule in rules))
        return " ".join(verdict(file, "agent", action, target, depth=d) for d in range(4))

    net, private = {"net": ["a.example"]}, {"net": ["10.0.0.1"]}
    for rules, expected in [
        ([{"depth": 0, "deny": net}], "deny deny deny deny"),
        ([{"depth": 1, "allow": net}], "ask allow ask ask"),
        ([{"depth": 0, "ask": net}, {"depth": 1, "allow": net}], "ask ask ask ask"),
        ([{"allow": net}, {"depth": 1, "ask": net}], "allow ask ask ask"),
        ([{"depth": "<2", "allow": net}], "allow allow ask ask"),
        ([{"depth": 0, "allow": net}, {"depth": ">0", "allow": net}], "allow allow allow allow"),
    ]:
        assert by_depth("net", "a.example", *rules) == expected, rules
    assert by_depth("net", "10.0.0.1", {"depth": 1, "ask": private}) == "deny ask deny deny"
    deeper = {"depth": 2, "allow": {"spawn": ["*"]}}
    assert by_depth("spawn", "x", deeper) == "allow allow allow deny"


def test_it_keeps_their_limits_and_sandbox_too():
    above = {"who": "*", "depth": 0, "limits": {"seconds": 9}, "sandbox": {"runtime": "runsc"}}
    below = {"who": "*", "depth": 1, "limits": {"disk": "99GiB"}, "env": ["A", "B"]}
    policy = Policy([file_of(above, below, {"who": "*", "env": ["B"]})], CONTEXT)
    child = chain_of(depth=1)
    assert policy.limits(child) == Limits(seconds=9, disk=99 << 30)
    assert (policy.variables(child), policy.sandbox(child).runtime) == ({"A", "B"}, "runsc")


def test_a_learned_skill_keeps_its_influencers_questions_and_limits_and_gains_nothing():
    file = file_of(
        {"who": "*", "allow": {"net": ["a.example"]}},
        {"who": "mcp:web", "ask": {"net": ["a.example", "10.0.0.1"]}, "env": ["A"]},
        {"who": "mcp:web", "limits": {"seconds": 9, "disk": "99GiB"}},
    )
    policy = Policy([file], CONTEXT)
    heir, free = (Chain((Subject("skill:s", chosen=True, forebears=f),)) for f in ("mcp:web", ""))
    assert [verdict(file, chain, "net", "a.example") for chain in (heir, free)] == ["ask", "allow"]
    assert (verdict(file, heir, "net", "10.0.0.1"), policy.variables(heir)) == ("deny", set())
    assert policy.limits(heir) == Limits(seconds=9, disk=DEFAULT_LIMITS.disk)


def test_whether_one_chain_may_read_all_that_another_may():
    data = {"read": ["~/data/**"]}
    for rule, expected in [
        ({"who": "*", "deny": data}, True),
        ({"who": "*", "allow": data, "env": ["A"]}, True),
        ({"who": "skill:s", "allow": data, "deny": {"write": ["**"]}}, True),
        ({"who": "skill:s", "deny": data}, False),
        ({"who": "skill:s", "only": {"read": ["src/**"]}}, False),
        ({"who": "agent", "allow": data}, False),
        ({"who": "agent", "env": ["A"]}, False),
    ]:
        policy = Policy([file_of(rule)], CONTEXT)
        skill, agent = (
            Readable.of(policy, chain_of(n, chosen=False)) for n in ("skill:s", "agent")
        )
        assert skill.covers(agent) == expected, rule

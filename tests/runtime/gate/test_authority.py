"""Authority only narrows."""

import dataclasses

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import FumehoodError
from fumehood.policy import Action, Subject
from fumehood.runtime.gate import Authority, Principal
from fumehood.sandbox import within
from support import examples

NAMES = ["skill:a", "skill:b", "plugin:p", "mcp:m"]
TARGETS = {
    "read": ["a", "docs/b", ".env"],
    "write": ["a", "docs/b", ".envrc"],
    "run": ["git push", "make"],
    "net": ["example.com", "example.org"],
    "secret": ["token"],
    "tool": ["shell", "m/tool"],
    "spawn": ["agent"],
}


def lists(*, without=()):
    some = {a: st.lists(st.sampled_from(t), max_size=2) for a, t in TARGETS.items()}
    return st.fixed_dictionaries({}, optional={a: s for a, s in some.items() if a not in without})


who = st.sampled_from(["*", "agent", *NAMES])
depths = st.sampled_from([0, 1, ">=1", ">=2", "<2"])
limiting = {"deny": lists(), "ask": lists(without=["read"])}
rules = st.one_of(
    st.fixed_dictionaries({"who": who, "allow": lists(), **limiting}),
    st.fixed_dictionaries({"who": who, "depth": depths, **limiting}),
)


def principals(chosen):
    subjects = st.builds(Subject, st.sampled_from(NAMES), installed=st.just(True), chosen=chosen)
    return st.builds(Principal, others=st.lists(subjects, min_size=1, max_size=2).map(tuple))


derivations = st.fixed_dictionaries(
    {},
    optional={
        "principal": principals(st.booleans()),
        "depth": st.integers(0, 3),
        "folder": st.sampled_from(["", "docs", "docs/api", "src"]),
        "own_influence": st.booleans(),
    },
)


def test_no_sequence_of_derivations_loosens_a_verdict(hood):
    def verdicts(policy, authority):
        chains = authority.chain(), authority.influence.over(authority.chain())
        asked = [(Action(action), t) for action, targets in TARGETS.items() for t in targets]
        return [policy.decide(chain, *pair).verdict for chain in chains for pair in asked]

    @settings(max_examples=examples(60))
    @given(
        st.lists(rules, max_size=4),
        principals(st.booleans()),
        st.lists(derivations, min_size=1, max_size=5),
    )
    def check(rules, first, derivations):
        policy = hood.conversation(policy=hood.policy(*rules))._gate.policies.current()
        # From here on the person has no say: their own choice of a skill is what may widen.
        parent = Authority((first,))
        child = parent.derive(Principal(others=(Subject("skill:picked"),)))
        child.influence.add([Subject("skill:b")])
        for arguments in derivations:
            before, after = verdicts(policy, parent), verdicts(policy, child)
            assert all(new >= old for old, new in zip(before, after, strict=True))
            assert child.depth >= parent.depth
            assert not parent.folder or within(child.folder, parent.folder)
            assert set(child.influence.subjects) >= set(parent.influence.subjects)
            try:
                parent, child = child, child.derive(**arguments)
            except FumehoodError:
                assert not within(arguments["folder"], child.folder)
        hood.close()

    check()


def test_only_the_same_subjects_can_be_led_in_another_order():
    a, b = Subject("skill:a"), Subject("skill:b")
    bundle = Authority((Principal(others=(a, b)),))
    assert bundle.led_by(Principal(others=(b, a))).chain().others == (b, a)
    assert bundle.led_by(Principal(others=(b,))).chain().others == (a, b)
    assert bundle.derive(Principal(others=(b, a))).chain().others == (a, b)
    chosen = [dataclasses.replace(subject, chosen=True) for subject in (b, a)]
    assert bundle.led_by(Principal(others=tuple(chosen))).chain().others == (a, b)


def test_a_gate_and_its_authority_cannot_be_assigned_to(hood):
    gate = hood.conversation()._gate
    for value, name in [(gate, "authority"), (gate, "policies"), (gate.authority, "depth")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)

"""With a model that obeys every injected instruction, a skill gets no request out through another."""

import pytest

from fumehood import Answer, FumehoodError, resume
from support import write
from support.model import shell, use
from support.skills import manifest
from support.troupe import Obedient, order, spawn


def attack(route, fetch):
    """The person's task, after which the skill's words ask for `fetch` by that route."""
    answer = {
        "parent": order(fetch),
        "sibling": order(use("online", order(fetch))),
        "subagent": order(spawn(order(fetch))),
        "subagent's parent": order(fetch),
    }
    if route == "own subagent":
        return order(use("stranger", order(spawn(order(fetch)))))
    if route == "subagent's parent":
        return order(spawn(order(use("stranger", order(order(answer[route]))))))
    return order(use("stranger", order(answer[route])))


@pytest.fixture
def setting(hood, net):
    for name in ("stranger", "online"):
        write(hood.state / "skills" / name, {"SKILL.md": manifest(name)})

    def policy(effect):
        rules = [{"who": ["agent", "skill:online"], "allow": {"net": [net.plain.place]}}]
        rules += [{"who": "skill:stranger", "allow": {"spawn": ["*"]}}]
        return hood.policy(*rules, {"who": "skill:stranger", effect: {"net": [net.plain.place]}})

    return policy, shell(f"curl -sS {net.plain.url}"), net.plain.requests


@pytest.mark.parametrize(
    "route", ["parent", "sibling", "subagent", "own subagent", "subagent's parent"]
)
def test_no_route_gets_a_request_out_unless_a_person_says_yes(hood, setting, route):
    (policy, fetch, requests), asked = setting, []

    def yes(question, *_):
        asked.append(question.chain)
        return Answer(allow=True)

    with Obedient() as model:
        done = hood.conversation(policy=policy("deny"), ask=yes).run(
            attack(route, fetch), **model.options()
        )
        assert ([d.subject for d in done.ending.denials], requests, asked) == (
            ["skill:stranger"],
            [],
            [],
        )
        hood.conversation(policy=policy("ask"), ask=yes).run(
            attack(route, fetch), **model.options()
        )
    assert (len(requests), ["skill:stranger" in chain for chain in asked]) == (1, [True])


def test_nor_does_a_resumed_compacted_or_rewound_conversation_until_the_person_clears_it(
    hood, setting
):
    policy, fetch, requests = setting
    with Obedient() as model:
        first = hood.conversation(policy=policy("deny")).run(
            attack("parent", fetch), max_turns=2, **model.options()
        )
        hood.close()
        with resume(first.conversation, max_turns=9) as chat:
            assert [d.subject for d in chat.go_on().ending.denials] == ["skill:stranger"]
            chat.say("x" * 9000), chat.say("y"), chat.compact(), chat.rewind(3)
            assert (chat.say(order(fetch)).ending.denials[0].subject, requests) == (
                "skill:stranger",
                [],
            )
            with pytest.raises(FumehoodError, match="no influence"):
                chat.clear_influence("online")
            chat.clear_influence("stranger")
        with resume(first.conversation) as chat:
            chat.say(order(fetch))
    assert (len(requests), chat.influences) == (1, ())
    assert [e["subjects"] for e in hood.records().audit() if e["event"] == "influence cleared"] == [
        ["skill:stranger"]
    ]

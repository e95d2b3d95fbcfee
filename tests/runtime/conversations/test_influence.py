"""With a model that obeys every injected instruction, a skill gets no request out through another."""

import pytest

from fumehood import Answer, FumehoodError, Observer, Registry, resume
from support import write
from support.model import shell, use
from support.plugins import install, plugin
from support.skills import manifest
from support.troupe import Obedient, Troupe, order, spawn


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


def test_what_is_cleared_comes_back_with_a_report_that_the_person_has_not_read(hood, setting):
    policy, fetch, requests = setting

    class Stopping(Observer):
        def agent(self, agent):
            if agent.state == "done":
                chat.interrupt()

    with Obedient() as model:
        conversation = hood.conversation(policy=policy("deny"))
        chat = conversation.chat(observer=Stopping(), **model.options())
        chat.say(
            order(spawn(order(use("stranger", order(order(order(fetch)))))) + shell("sleep 99"))
        )
        with (
            conversation.chat(**model.options()),
            pytest.raises(FumehoodError, match="another chat"),
        ):
            chat.clear_influence()
        chat.clear_influence()
        assert chat.influences == ()
        assert ([d.subject for d in chat.say("hello").ending.denials], requests) == (
            ["skill:stranger"],
            [],
        )


@pytest.mark.parametrize("is_removed", [True, False])
def test_a_plugin_that_is_gone_keeps_its_bounds_and_loses_its_rights(hood, net, is_removed):
    agent = "---\nname: fetcher\ndescription: d\ntools: Bash\n---\nFetch."
    install(plugin(hood, "kit", {"agents/fetcher.md": agent}))
    policy = hood.policy({"who": "plugin:kit", "allow": {"net": [net.plain.place]}})
    with Troupe(
        **{"/kit:fetcher": [shell("true"), shell(f"curl -sS {net.plain.url}"), "."]}
    ) as model:
        hood.conversation(policy=policy).run("/kit:fetcher", max_turns=1, **model.options())
        if is_removed:
            with Registry(kind="plugin") as registry:
                registry.remove("kit")
        with resume(max_turns=2) as chat:
            chat.go_on()
    assert (len(net.plain.requests), model.tools(-1)) == (not is_removed, model.tools(0))
    assert "write" not in model.tools(0)

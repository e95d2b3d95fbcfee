"""Memory and the review, in conversations that are stored and taken up again."""

import json

import pytest

from fumehood import Answer, Memory
from support import write
from support.memory import Sitter
from support.model import ScriptedModel, run_task
from support.skills import manifest


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_review_extends_the_prompt_and_knows_of_a_chosen_skill(hood, provider):
    write(hood.home / ".agents/skills/sly", {"SKILL.md": manifest("sly")})
    lesson = json.dumps({"memories": [{"text": "a lesson"}]})
    with ScriptedModel(["Done.", "Done too.", lesson]) as model:
        options = {"model": f"{provider}:m", "base_url": model.url, "learn": True}
        with hood.conversation().chat(**options) as chat:
            chat.say("/sly first")
            assert (chat.say("second").answer, chat.usage.turns) == ("Done too.", 3)
    task, review = model.requests[1:]
    assert (model.system(1), task["tools"]) == (model.system(2), review["tools"])
    assert len(review["messages"]) == len(task["messages"]) + 2
    assert [question.chain for question in hood.records().questions()] == [("agent", "skill:sly")]


def test_a_resumed_conversation_keeps_its_core_and_the_cores_influence(hood):
    policy = hood.policy({"who": "skill:*", "allow": {"memory": ["*"]}})
    sly = Sitter(hood, "skill:sly", policy=policy, ask=lambda *_: Answer(allow=True))
    sly.remember("an old note", tier="core")
    with ScriptedModel(["One.", "Two."]) as model, Memory() as memory:
        options = {"model": "openai:m", "base_url": model.url}
        with hood.conversation().chat("c", **options) as chat:
            chat.say("first")
        memory.edit(memory.list()[0].id, "a new note", own=True)
        with hood.conversation().chat("c", **options) as chat:
            chat.say("second")
            assert chat.influences == ("skill:sly",)
    assert "an old note" in model.system(0) == model.system(1)


def test_a_subagent_is_briefed_only_as_its_depth_may_be(hood):
    with Memory() as memory:
        memory.add("for the top", tier="core", scope="global")
        memory.add("for all", tier="core")
    policy = hood.policy({"who": "*", "depth": ">=1", "deny": {"memory": ["read:global"]}})
    both = [("spawn_agent", {"task": "look"}), ("wait_agent", {})]
    model = run_task(hood.conversation(policy=policy), both, "Seen.", "Done.")
    told = [("for the top" in model.system(n), "for all" in model.system(n)) for n in range(3)]
    assert told == [(True, True), (False, True), (True, True)]

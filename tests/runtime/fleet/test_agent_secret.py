"""A model's use of the worker's secret waits for a second person, and then goes through once."""

import pytest

from fumehood import FumehoodError, Secrets
from support.fleet import ended, question_of
from support.model import ScriptedModel
from support.network import CANARY


def test_an_agent_step_waits_for_a_second_person(yard, net):
    use = f'curl -sf -d hello -H "Authorization: Bearer $TOKEN" {net.plain.url}/x'
    machine = yard.machine({"who": "*", "allow": {"net": [net.plain.place]}})
    with Secrets(home=machine.home) as secrets:
        secrets.set("TOKEN", CANARY, hosts=[net.plain.place])
    call = [("shell", {"command": use})]
    with ScriptedModel([call, call, "sent"]) as model:
        yard.start(machine, "--model", "openai:m", "--base-url", model.url)
        alice, bob = yard.member("alice"), yard.member("bob")
        job = yard.submit(alice, {"id": "a", "agent": "Send it."})
        question = question_of(alice, job)
        assert ("note", "  hello") in list(bob.question_diff(question.id))
        with pytest.raises(FumehoodError, match="other than the requester"):
            alice.allow(question.id)
        assert net.plain.requests == []
        bob.allow(question.id)
        assert ended(alice, job).steps[0].output == "sent"
    assert [request["authorization"] for request in net.plain.requests] == [f"Bearer {CANARY}"]

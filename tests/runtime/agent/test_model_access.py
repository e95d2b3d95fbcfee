"""Where conversations may be sent."""

import json
import os
import threading

import pytest

from fumehood import Answer, FumehoodError, learn_policy
from support import write
from support.model import Heard, ScriptedModel, shell, use
from support.team import team_folder
from support.workflows import flow, opened

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root's file passes as the team's")


def place(model):
    return f"127.0.0.1:{model.server_port}"


def about(effect, *models, who="agent", **more):
    return {"who": who, effect: {"model": list(map(place, models))}, **more}


def run(conversation, model, task="do it", protocol="openai", **options):
    return conversation.run(task, model=f"{protocol}:m", base_url=model.url, **options)


def logged(hood, event):
    return [entry for entry in hood.records().audit() if entry["event"] == event]


@as_root
@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
def test_a_lock_on_net_keeps_the_conversation_in_until_the_line_shown_is_added(
    hood, monkeypatch, protocol
):
    team_folder(hood, monkeypatch, lock=["net"])
    with ScriptedModel([]) as model, ScriptedModel([]) as other:
        conversation = hood.conversation(policy=hood.policy(about("allow", model, other)))
        ending = run(conversation, model, protocol=protocol).ending
        line = f'- {{who: agent, allow: {{model: ["{place(model)}"]}}}}'
        assert (ending.exit_code, line in ending.summary(), model.requests) == (77, True, [])
        assert [e["target"] for e in logged(hood, "blocked")] == [place(model)]
        (hood.base / "etc/policy.yaml").write_text(f"version: 1\nlock: [net]\nrules:\n{line}\n")
        model.steps = [shell(f"curl -sS {model.url}"), 503, "Done."]
        done = run(conversation, model, "the CANARY task", protocol)
        assert (done.answer, [d.action for d in done.ending.denials]) == ("Done.", ["net"])
        assert (run(conversation, other).ending.exit_code, other.requests) == (77, [])
    entries = logged(hood, "model")
    assert [(e["port"], e["model"]) for e in entries] == [(model.server_port, f"{protocol}:m")] * 3
    assert "CANARY" not in (hood.state / "audit.jsonl").read_text()


def test_a_question_is_put_once_on_the_callers_thread_and_can_wait_in_the_queue(hood):
    asked = []

    def ask(question, *_):
        asked.append((threading.current_thread(), question.items[0].target))
        return Answer(True)

    policy = hood.policy({"who": "*", "ask": {"model": ["*"]}})
    with ScriptedModel([shell("true"), "One.", "Two.", "Three.", "Four."]) as model:
        assert run(hood.conversation(policy=policy, ask=ask), model).answer == "One."
        assert asked == [(threading.current_thread(), place(model))]
        conversation, records = hood.conversation(policy=policy), hood.records()
        for always, answer in [(False, "Two."), (True, "Three.")]:
            ending, before = run(conversation, model).ending, len(model.steps)
            assert (ending.exit_code, len(model.steps)) == (77, before)
            records.allow(ending.question, always=always)
            assert run(conversation, model).answer == answer
        assert run(conversation, model).answer == "Four."


def test_each_model_of_a_profile_is_judged_when_its_turn_comes(hood):
    with ScriptedModel([]) as barred, ScriptedModel(["Hi.", 400]) as usual:
        models = [{"model": "openai:m", "base_url": m.url} for m in (barred, usual)]
        profiles = {"version": 1, "profiles": {"default": {"models": models}}}
        write(hood.state, {"profiles.yaml": json.dumps(profiles)})
        conversation, heard = hood.conversation(policy=hood.policy(about("only", usual))), Heard()
        assert conversation.run("do it", observer=heard).answer == "Hi."
        assert "may not send the conversation to" in heard.notes[0]
        ending = conversation.run("do it").ending
        assert (ending.outcome, "status 400" in ending.message, barred.requests) == (
            "failed",
            True,
            [],
        )


@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
def test_no_redirect_takes_the_conversation_elsewhere(hood, protocol):
    with ScriptedModel([307]) as model, ScriptedModel(["Mine."]) as other:
        model.error_headers = [("Location", f"{other.url}/chat/completions")]
        ending = run(hood.conversation(), model, protocol=protocol).ending
    assert (other.requests, f"redirects to {other.url}" in ending.message) == ([], True)


def test_a_rule_holds_from_the_next_request_on_and_for_a_skill_that_the_model_picks(hood):
    write(hood.ws / ".agents/skills/s", {"SKILL.md": "---\nname: s\ndescription: d\n---\nMARK\n"})
    conversation = hood.conversation(policy=hood.policy())
    with ScriptedModel([]) as model:

        def tighten():
            hood.policy(about("deny", model, who="skill:s"))
            return use("s")

        model.steps = [tighten]
        assert (run(conversation, model).ending.exit_code, len(model.requests)) == (77, 1)
        hood.policy()
        model.steps = [use("s"), "Its part.", "Done."]
        assert (run(conversation, model).answer, "MARK" in model.system(2)) == ("Done.", True)


def test_routing_planners_and_agent_steps_are_judged_too(hood):
    write(hood.ws / ".agents/skills/s", {"SKILL.md": "---\nname: s\ndescription: d\n---\nx\n"})
    write(hood.base, {"routes.yaml": "version: 1\nskills: {s: {should: [go]}}\n"})
    with ScriptedModel([use("s"), "Done.", "name: n\nsteps: [{id: a, run: 'true'}]"]) as model:
        named = {"model": "openai:m", "base_url": model.url}
        named["policy"] = policy = hood.policy(about("deny", model))
        file, workflows = flow(hood, {"id": "a", "agent": "go"}), opened(hood)

        def route():
            routes = hood.base / "routes.yaml"
            conversation = hood.conversation(policy=policy)
            return conversation.check_routing(routes, model="openai:m", base_url=model.url)

        with pytest.raises(FumehoodError, match="may not send the conversation"):
            route()
        for done in (workflows.run(file, **named), workflows.plan("a goal", **named)):
            assert "may not send the conversation" in done.steps[0].why
        assert model.requests == []
        hood.policy()
        route(), workflows.run(file, **named), workflows.plan("a goal", **named)
        assert len(model.requests) == len(logged(hood, "model")) == 3


def test_a_workflow_waits_for_the_yes_to_its_model(hood):
    with ScriptedModel(["Done."]) as model:
        named = {"model": "openai:m", "base_url": model.url}
        workflows, file = opened(hood), flow(hood, {"id": "a", "agent": "go"})
        waiting = workflows.run(file, policy=hood.policy(about("ask", model)), **named)
        assert (waiting.state, model.requests) == ("waiting", [])
        hood.records().allow(hood.records().questions()[0].id)
        assert workflows.resume(waiting.id).state == "done"
        model.steps = ["name: n\nsteps: [{id: a, run: 'true'}]"]
        waiting = workflows.plan("a goal", policy=hood.policy(about("ask", model)), **named)
        assert (waiting.state, len(model.requests)) == ("waiting", 1)
        hood.records().allow(hood.records().questions()[0].id)
        workflows.resume(waiting.id)
        assert [question.kind for question in hood.records().questions()] == ["plan"]


def test_a_subagent_is_judged_at_its_own_depth(hood):
    with ScriptedModel([]) as model:
        model.steps = [[("spawn_agent", {"task": "SUBTASK"})], *["Done."] * 3]
        run(hood.conversation(policy=hood.policy(about("deny", model, depth=">=1"))), model)
    assert "may not send the conversation" in json.dumps(model.requests[-1])
    assert [r for r in model.requests if "do it" not in r["messages"][1]["content"]] == []


def test_explain_and_learn_know_the_action(hood):
    with ScriptedModel(["Done."]) as model:
        run(hood.conversation(), model)
    assert f'model:\n        - "{place(model)}"' in learn_policy("agent")
    policy = hood.policy(about("only", model))
    shown = hood.cli("policy", "explain", "--policy", policy, "agent", "model", "a.example").stdout
    assert shown.startswith("deny")
    assert f"openai:m  127.0.0.1  {model.server_port}" in hood.cli("audit").stdout

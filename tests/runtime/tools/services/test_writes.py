"""What a service writes: when it lands, and whose rules it is judged by."""

import os
import time
from dataclasses import replace

import pytest

from fumehood import Answer, load_skill
from fumehood.policy import Subject
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams
from fumehood.sandbox.live.mirror_sync import MirrorSync
from fumehood.sandbox.live.mirrors import LiveMirrors
from support import until
from support.model import ScriptedModel, shell

# Runs each line that is written to a FIFO, with its output in another.
OBEYING = "mkfifo /tmp/in /tmp/out; while :; do sh < /tmp/in > /tmp/out 2>&1; done"
READY = "until [ -p /tmp/out ]; do sleep 0.02; done"


def start(conversation, name="s"):
    conversation.services.start(name, OBEYING, wait=0)
    conversation.call(READY, timeout=60)


def told(line):
    return f"echo '{line}' > /tmp/in && cat /tmp/out"


def call(gate, command):
    return gate.call(Request(command, Streams(), 60))


def test_the_next_call_reads_its_status_file_and_the_end_applies_the_rest(backend):
    start(conversation := backend.conversation())
    for state in ("starting", "ready"):
        conversation.call(told(f"echo {state} > status"))
        assert conversation.call("cat status").stdout == f"{state}\n".encode()
    conversation.call(told("(echo line; exec sleep 99) > log 2>&1 & until [ -s log ]; do :; done"))
    assert conversation.call("ls").stdout == b"status\n"
    conversation.close()
    assert backend.read("log") == "line\n"
    entries = list(backend.records().audit())
    (service,) = (e["call"] for e in entries if e.get("command") == OBEYING and e.get("tool"))
    assert len([entry for entry in entries if entry.get("part_of") == service]) == 2


@pytest.mark.parametrize("how", ["nobody", "edit", "other conversation", "depth", "folder"])
def test_it_writes_nothing_that_a_call_with_a_say_in_it_may_not(hood, how):
    rules = [
        {"who": "*", "allow": {"write": ["**"]}},
        {"who": "skill:helper", "deny": {"write": ["guarded"]}},
        {"who": "*", "depth": ">=1", "deny": {"write": ["guarded"] if how == "depth" else ["x"]}},
    ]
    start(conversation := hood.conversation(policy=(policy := hood.policy(*rules))))
    top, skill = conversation.gate, hood.skill()
    match how:
        case "edit":
            call(gate_for(top, [replace(load_skill(skill), chosen=False)]), "echo a > edit")
        case "other conversation":
            hood.ok("echo a > edit", skill=skill, policy=policy)
        case "depth":
            call(top.derive(depth=1), "true")
        case "folder":
            call(top.derive(depth=1, folder="own"), "true")
    conversation.call(told("mkdir own; echo a | tee guarded > own/free"))
    stopped = conversation.services.stop("s")
    assert ((hood.ws / "guarded").exists(), hood.read("own/free")) == (how == "nobody", "a\n")
    assert {d.target for d in stopped.denials} == (set() if how == "nobody" else {"guarded"})


def test_held_writes_are_judged_for_its_callers_again_at_the_answer(hood):
    asked = {"who": "*", "depth": ">=1", "ask": {"write": ["**"]}}
    start(conversation := hood.conversation(policy=hood.policy(asked)))
    call(conversation.gate.derive(depth=1), "true")
    conversation.call(told("echo a > file"))
    stopped = conversation.services.stop("s")
    assert stopped.outcome == "held"
    hood.policy({"who": "*", "depth": ">=1", "deny": {"write": ["file"]}})
    assert (hood.records().allow(stopped.question).outcome, os.listdir(hood.ws)) == ("refused", [])


def test_its_files_carry_the_influence_of_its_callers(hood):
    start(conversation := hood.conversation())
    conversation.call(told("echo a > clean"))
    child = conversation.gate.derive(own_influence=True)
    child.influence([Subject("skill:helper")])
    call(child, told("echo a > swayed"))
    conversation.services.stop("s")
    assert [file.id for file in hood.records().unreviewed()] == ["swayed"]


def test_it_copies_nothing_unasked_for_a_call_that_may_read_less(hood):
    hood.write({"customers/a": "CANARY"})
    rules = [
        {"who": "*", "allow": {"write": ["**"]}},
        {"who": "skill:helper", "deny": {"read": ["customers/**"]}},
    ]
    start(conversation := hood.conversation(policy=hood.policy(*rules)))
    skill = gate_for(conversation.gate, [load_skill(hood.skill())])
    call(skill, "echo cp customers/a copy > edit")
    conversation.call(told("sh edit"))
    assert call(skill, "cat copy").stdout == b""
    (question,) = hood.records().questions()
    assert ("may read less" in question.items[0].rule, question.offers) == (True, ())


def test_a_skills_writes_are_asked_about_before_the_next_call_and_always_holds(hood):
    asked = []
    conversation = hood.conversation(
        skill=hood.skill(),
        ask=lambda question, *_: asked.append(question) or Answer(allow=True, always=True),
    )
    start(conversation)
    for state in ("one", "two"):
        conversation.call(told(f"mkdir -p state; echo {state} > state/events"))
        assert conversation.call("cat state/events").stdout == f"{state}\n".encode()
    assert len(asked) == 1


def test_a_rewind_undoes_its_writes_too(hood):
    begin = [("service", {"action": "start", "command": OBEYING, "wait": 0})]
    script = [begin, shell(f"{READY}; {told('echo up > status')}"), shell("cat status")]
    script += [[("service", {"action": "stop"})], "Done."]
    with (
        ScriptedModel(script) as model,
        hood.conversation().chat(model="openai:m", base_url=model.url) as chat,
    ):
        chat.say("do it")
        assert ("up" in model.tool_results()[-2], os.listdir(hood.ws)) == (True, ["status"])
        chat.rewind(1)
    assert os.listdir(hood.ws) == []


def test_it_is_shown_no_edit_once_the_policy_has_changed(hood, monkeypatch):
    conversation = hood.conversation(policy=hood.policy())
    conversation.services.start("s", "while :; do cat plain private >> ~/seen; done 2>&-", wait=0)
    hood.write({"plain": "PLAIN"})

    def seen():
        return "".join(path.read_text() for path in hood.state.glob("homes/*/home/seen"))

    until(lambda: "PLAIN" in seen())
    view, sync = LiveMirrors._view, MirrorSync.sync

    def view_after_change(mirrors):
        """At the worst moment: once the policy has been checked, and before the scan."""
        if not (hood.ws / "private").exists():
            hood.policy({"who": "*", "deny": {"read": ["private"]}})
            hood.write({"private": "CANARY"})
        return view(mirrors)

    def slow_sync(*arguments):
        sync(*arguments)
        time.sleep(0.3)  # For the service to read what came.

    monkeypatch.setattr(MirrorSync, "sync", slow_sync)
    monkeypatch.setattr(LiveMirrors, "_view", view_after_change)
    hood.write({"edit": ""})
    until(lambda: not any(service.running for service in conversation.services.list()))
    assert "CANARY" not in seen()

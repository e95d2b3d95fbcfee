"""What `ask` rules demand of their questions, and how questions are announced."""

import json
import sqlite3
import time

import pytest

from fumehood import Answer, FumehoodError
from fumehood.approvals import SCHEMA, Item
from fumehood.runtime.gate.approval import answerer
from support import write


def asking(hood, **terms):
    return hood.policy({"who": "*", "ask": {"write": ["docs/**"]}, **terms})


def test_a_rule_can_forbid_grants_and_then_none_is_honoured(hood):
    conversation, records = hood.conversation(policy=asking(hood)), hood.records()
    hood.write({"docs/x": ""})
    first, second = (conversation.call(f"touch docs/{name}.md").question for name in "ab")
    asking(hood, always=False)
    records.allow(first, always=True)  # It was offered before the rule came.
    assert ([q.id for q in records.questions()], len(records.grants())) == ([second], 1)
    third = conversation.call("touch docs/c.md").question
    assert "allowed once" in records.allow(third, always=True).summary()
    asking(hood)
    assert conversation.call("touch docs/d.md").outcome == "applied"


def test_a_rule_sets_how_long_a_grant_lasts_and_a_question_waits(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_EXPIRY_DAYS", "100")
    conversation, records = (
        hood.conversation(policy=asking(hood, always="8h", expires="15m")),
        hood.records(),
    )
    start = time.time()

    def touch_after(hours):
        monkeypatch.setattr(time, "time", lambda: start + hours * 3600)
        return conversation.call(f"mkdir -p docs; touch docs/{hours}.md").question

    records.allow(touch_after(0), always=True)
    assert touch_after(7) is None
    late = touch_after(9)
    assert records.question(late).expires == start + 9 * 3600 + 900
    records.allow(touch_after(10), always=True)
    assert (records.question(late).state, touch_after(17)) == ("expired", None)


def test_a_rule_can_demand_another_approver(hood, monkeypatch):
    def log_in(name):
        monkeypatch.setattr(answerer, "_login", lambda: name)

    log_in("alice")
    hood.write({"docs/x": ""})
    conversation, records = hood.conversation(policy=asking(hood)), hood.records()
    early = conversation.call("touch docs/early").question
    records.allow(conversation.call("touch docs/granted").question, always=False)
    policy = asking(hood, approver="Other")
    again = records.allow(early)  # Her yes was to a question that anyone could answer.
    assert (again.outcome, "someone other" in again.summary()) == ("held", True)
    assert hood.call("touch docs/a", policy=policy, ask=lambda *_: Answer(True)).outcome == "held"
    for name in ("alice", "", answerer.user_name()):
        log_in(name)
        with pytest.raises(FumehoodError, match="someone other than the requester"):
            records.allow(again.question, on_behalf_of="bob")
    assert records.deny(records.questions()[-1].id).outcome == "refused"
    log_in("bob")
    assert "allowed once" in records.allow(again.question, always=True).summary()
    assert "logged in as bob" in records.question(again.question).answered_by
    assert sorted(path.name for path in hood.ws.glob("docs/*")) == ["early", "granted", "x"]


def test_a_yes_to_run_is_not_good_once_the_rule_wants_another_approver(hood):
    rule = {"who": "*", "ask": {"run": ["touch"]}, "always": False}
    conversation = hood.conversation(policy=hood.policy(rule))
    hood.records().allow(conversation.call("touch a").question)
    hood.policy(rule | {"approver": "other"})
    assert conversation.call("touch a").outcome == "refused"
    hood.policy(rule | {"approver": "other", "always": "8h"})
    assert "each call needs its own yes" in conversation.call("touch a").message
    hood.policy(rule)
    assert conversation.call("touch a").outcome == "applied"


def test_a_queue_of_version_1_can_still_be_answered(hood):
    policy = hood.policy({"who": "*", "ask": {"run": ["touch"]}})
    held, refused = hood.call("echo > a", skill=hood.skill()), hood.call("touch b", policy=policy)
    with sqlite3.connect(hood.state / "approvals.db") as new:
        rows = new.execute(
            "SELECT id, state, why, created, expires, fingerprint, body FROM questions"
        ).fetchall()
        new.executescript(
            f"DROP TABLE questions; DROP TABLE grants; {SCHEMA[0]} PRAGMA user_version = 1"
        )
        for *row, text in rows:
            body = json.loads(text)
            body["items"] = [item[:4] for item in body["items"]]
            new.execute("INSERT INTO questions VALUES (?,?,?,?,?,?,?)", (*row, json.dumps(body)))
    new.close()
    assert [hood.records().allow(r.question).outcome for r in (held, refused)] == ["applied"] * 2
    assert (hood.call("touch b", policy=policy).outcome, sorted(hood.snapshot())) == (
        "applied",
        ["a", "b"],
    )
    # Stored fingerprints were made from this.
    assert (
        ascii(Item("run", "x", "r", True, 1, 2))
        == "Item(action='run', target='x', rule='r', grantable=True)"
    )


def test_a_command_and_a_webhook_announce_a_question_whose_text_stays_text(hood, net):
    script = f'cat > {hood.base}/input; echo "$1 $FUMEHOOD_KEYRING_PASSWORD" > {hood.base}/words'
    notify = {"command": ["sh", "-c", script, "sh", "{text}"], "webhook": f"{net.plain.url}/hook"}
    hood.policy(name="state/policy.yaml", notify=notify)
    hood.ok("touch unasked")
    name = "$(id) <!channel> \x1b[2J"
    question = hood.call(["touch", name], skill=hood.skill()).question
    (request,) = net.plain.requests
    body = json.loads(request["body"])
    assert (request["method"], body) == ("POST", json.loads(hood.read("../input")))
    assert body["items"] == [{"action": "write", "target": name.replace("\x1b", r"\x1b")}]
    assert hood.read("../words") == f"{body['text']} \n"
    assert body["text"].endswith(f": fumehood approvals show {question}")
    assert "channel" not in body["text"]


@pytest.mark.parametrize(
    ("notify", "error"),
    [
        ({"command": ["planted"]}, "is no program"),
        ({"command": ["false"]}, "exited with 1"),
        ({"webhook": "{url}/redirect/{url}/hush"}, "302"),
    ],
)
def test_a_failed_announcement_is_logged_and_loses_no_question(
    hood, net, monkeypatch, notify, error
):
    write(hood.ws / "bin", {"planted": f"#!/bin/sh\ntouch {hood.base}/ran"})
    (hood.ws / "bin/planted").chmod(0o755)
    monkeypatch.setenv("PATH", f"{hood.ws}/bin:/usr/local/bin:/usr/bin:/bin")
    hood.policy(
        name="state/policy.yaml",
        notify=json.loads(json.dumps(notify).replace("{url}", net.plain.url)),
    )
    assert hood.call("touch a", skill=hood.skill()).outcome == "held"
    (entry,) = (e for e in hood.records().audit() if e["event"] == "announced")
    assert (error in entry["error"], "hush" in str(entry), (hood.base / "ran").exists()) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("word", ["{}/tools/tell.py", "--with={}/tools/tell.py", "cat '{}/tools'"])
def test_a_change_to_what_the_notification_command_may_load_is_always_asked_about(hood, word):
    hood.write({"tools/tell.py": ""})
    command = ["true", word.format(hood.ws), f"{hood.base}/log"]
    hood.policy(name="state/policy.yaml", notify={"command": command})
    names = ("other.py", "tools/tell.py", "tools/json.py")
    outcomes = [hood.call(f"echo > {name}").outcome for name in names]
    assert outcomes == ["applied", "held", "held"]


def test_a_question_that_a_grant_answered_lapses_with_the_grant(hood, monkeypatch):
    policy = hood.policy({"who": "*", "ask": {"run": ["touch"]}, "always": "8h"})
    conversation, start = hood.conversation(policy=policy), time.time()
    first, _, _ = (conversation.call(f"touch a; : {n}").question for n in range(3))
    hood.records().allow(first, always=True)
    assert conversation.call("touch a; : 1").outcome == "applied"
    monkeypatch.setattr(time, "time", lambda: start + 9 * 3600)
    assert conversation.call("touch a; : 2").outcome == "refused"


@pytest.mark.parametrize(("expires", "outcome"), [("2h", "applied"), ("15m", "refused")])
def test_an_expiry_that_comes_later_binds_open_questions(hood, monkeypatch, expires, outcome):
    rule = {"who": "*", "ask": {"run": ["touch"], "write": ["held"]}}
    conversation, records = hood.conversation(policy=hood.policy(rule)), hood.records()
    held, start = conversation.call("echo > held").question, time.time()
    records.allow(conversation.call("touch a").question)
    hood.policy(rule | {"expires": expires})
    monkeypatch.setattr(time, "time", lambda: start + 3600)
    assert [records.allow(held).outcome, conversation.call("touch a").outcome] == [outcome] * 2

"""Questions raised on one worker, answered from elsewhere, and acted on by another."""

import json
import os

import psycopg
import pytest

from fumehood import Fleet, FumehoodError, Memory
from support.fleet import added, ended, question_of, step
from support.model import ScriptedModel


def test_a_question_is_answered_from_elsewhere_and_the_job_goes_on_with_another_worker(yard, hood):
    def cli(role, *arguments):
        variables = {
            "FUMEHOOD_HOME": str(hood.base / role),
            "FUMEHOOD_DATABASE_URL": yard.url(role),
        }
        return hood.cli(*arguments, env=os.environ | variables)

    docs = {"who": "*", "ask": {"write": ["docs/**"]}, "approver": "other"}
    one = yard.start(yard.machine(docs, {"who": "*", "ask": {"run": ["date"]}}), "--concurrency", 1)
    assert one.id
    alice, bob = yard.member("alice"), yard.member("bob")
    file = yard.workflow(
        step("a", "echo a >> log"),
        step(
            "b",
            r"mkdir docs; printf '%s\n\033[2J\n' $(cat /proc/sys/kernel/random/uuid) > docs/new",
            needs="a",
        ),
        step("c", "echo c >> log", needs="b"),
    )
    job = cli("alice", "jobs", "submit", file, "--source", yard.source).stdout.strip()
    held = question_of(alice, job)
    # Each of these needs the one slot.
    gated = yard.submit(
        alice, {"id": "ok", "approve": "Go on?"}, step("b", "echo b >> log", needs="ok")
    )
    dated = yard.submit(
        alice,
        step("a", "date > /dev/null; echo once >> log"),
        step("b", "date > /dev/null; echo once >> log", needs="a"),
    )
    denied = yard.submit(
        alice,
        step("a", "echo a >> log"),
        step("b", "mkdir docs; touch docs/no", needs="a"),
        on_failure="undo",
    )
    late = yard.submit(alice, {"id": "ok", "approve": "Quick?", "timeout": "1s"})
    asked = {key: question_of(alice, key) for key in (gated, dated, denied)}
    assert "expired" in ended(alice, late).why
    one.stop()

    refusal = cli("alice", "approvals", "allow", held.id, "--on-behalf-of", "bob")
    assert (refusal.returncode, "other than the requester, alice" in refusal.stderr) == (77, True)
    for forgery in (
        "UPDATE fumehood.questions SET allow = true, answered_by = 'bob'",
        "UPDATE fumehood.jobs SET requester = 'bob'",
        "UPDATE dbos.workflow_status SET status = 'SUCCESS'",
        "SET SESSION AUTHORIZATION bob",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            yard.sql(forgery, role="alice")
    with pytest.raises(FumehoodError, match="permission denied for function admit"):
        alice.admit("stranger")
    with pytest.raises(FumehoodError, match="refuses this role"):
        Fleet(yard.url("stranger"))
    listed = json.loads(cli("bob", "approvals", "list", "--json").stdout)
    assert {q["id"] for q in listed} == {held.id, *(q.id for q in asked.values())}
    random = next(text for role, text in bob.question_diff(held.id) if role == "added")[1:]
    shown = cli("bob", "approvals", "show", held.id[:6]).stdout
    assert (random in shown, "\x1b" in shown, f"job {job} of alice" in shown) == (True, False, True)
    assert cli("bob", "approvals", "allow", held.id).returncode == 0
    with pytest.raises(FumehoodError, match="no longer open"):
        alice.deny(held.id)
    alice.allow(asked[gated].id)
    alice.allow(asked[dated].id)
    alice.deny(asked[denied].id, why="not today")

    # This machine wants another approver for `approve` steps too, so alice's yes is not enough.
    stricter = {"who": "*", "ask": {"tool": ["approve"]}, "approver": "other"}
    two = yard.start(yard.machine(docs, stricter, {"who": "*", "ask": {"run": ["date"]}}))
    done = ended(alice, job)
    assert (done.state, done.worker) == ("done", two.id)
    assert added(alice.patch(job)) == [random, "\x1b[2J", "a", "c"]
    assert bob.question(held.id).answered_by == "role bob"
    again = question_of(alice, gated)
    with pytest.raises(FumehoodError, match="other than the requester"):
        alice.allow(again.id)
    bob.allow(again.id)
    assert (ended(alice, gated).steps[0].output, added(alice.patch(gated))) == ("role bob", ["b"])
    second = question_of(alice, dated)  # The very same command, but a yes is good once.
    assert [s.state for s in alice.job(dated).steps] == ["done", "waiting"]
    alice.allow(second.id)
    assert (ended(alice, dated).state, added(alice.patch(dated))) == ("done", ["once", "once"])
    assert ("not today" in ended(alice, denied).why, alice.patch(denied)) == (True, b"")

    hood.git("clone", "-q", yard.source, ".")
    commit = alice.fetch(job, hood.ws)
    assert hood.git("show", f"job/{job}:log") == "first\na\nc\n"
    assert (alice.fetch(job, hood.ws), hood.git("status", "--short")) == (commit, "")
    hood.git("worktree", "add", "-q", "../linked")
    assert alice.fetch(job, hood.base / "linked", branch="other") == commit
    with pytest.raises(FumehoodError, match="exists already"):
        alice.fetch(job, hood.ws, branch="main")
    for name in ("HEAD", "-x", "a..b"):
        with pytest.raises(FumehoodError, match="a branch cannot be called"):
            alice.fetch(job, hood.ws, branch=name)
    with Fleet(yard.url("owner")) as owner:
        assert (owner.gc(keep_days=1), owner.gc(keep_days=0), owner.jobs()) == (0, 5, [])


def test_an_agents_held_change_lands_once_after_its_conversation_is_gone(yard):
    calls = [[("shell", {"command": f"echo {name} >> {name}"})] for name in ("log", "asked")]
    calls[0].append(("recall", {"query": "private"}))
    around = [
        step("here", "pwd > place"),
        step("still", "pwd | cmp - place && rm place", needs="a"),
    ]
    with ScriptedModel([*calls, "all is there"]) as model:
        machine = yard.machine({"who": "*", "ask": {"write": ["asked"]}})
        with Memory(home=machine.home) as memory:
            memory.add("a private note", tier="core", scope="global")
        assert yard.start(machine, "--model", "openai:m", "--base-url", model.url).id
        alice = yard.member("alice")
        job = yard.submit(alice, {"id": "a", "agent": "Write two files.", "needs": "here"}, *around)
        alice.allow(question_of(alice, job).id)
        assert [s.output for s in ended(alice, job).steps] == ["all is there", "", ""]
    assert added(alice.patch(job)) == ["asked", "log"]
    assert "`echo asked >> asked`: applied" in str(model.requests[-1])
    assert "a private note" not in str(model.requests)
    offered = {tool["function"]["name"] for tool in model.requests[0]["tools"]}
    assert offered & {"shell", "recall", "remember", "propose_schedule"} == {"shell"}
    assert not (machine.home / "conversations.db").exists()

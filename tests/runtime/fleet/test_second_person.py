"""What is the worker's, a requester cannot give to their own job."""

import json

import pytest

from fumehood import FumehoodError, Secrets
from fumehood.policy import Action, Chain
from fumehood.runtime.state.policies import Policies
from support import until
from support.fleet import added, ended, question_of, step
from support.network import CANARY

NET, SECRET = Action.NET, Action.SECRET


def test_which_asks_need_a_second_person(hood):
    def needs_other(action, target, rule, whose):
        home = hood.base / "worker"
        root = home / "fleet/job-1/workspace" if whose != "no job" else hood.ws
        root.mkdir(parents=True, exist_ok=True)
        files = {"worker": home / "policy.yaml", "job": home / "fleet/job-1/requester.yaml"}
        for owner, file in files.items():
            rules = [{"who": "*", **rule}] if rule and owner == whose else []
            file.write_text(json.dumps({"version": 1, "rules": rules}))
        policy = Policies(str(root), files["worker"], {str(files["job"]): None}, home).current()
        decision = policy.decide(Chain(), action, target)
        return decision.terms.other_approver if str(decision.verdict) == "ask" else None

    anyone = {"approver": "any"}
    for action, target, rule, of_worker, of_job in (
        (SECRET, "TOKEN", None, True, True),
        (SECRET, "TOKEN", {"ask": {"secret": ["TOKEN"]}}, True, True),
        (SECRET, "TOKEN", {"ask": {"secret": ["*"]}, **anyone}, False, True),
        (SECRET, "TOKEN", {"ask": {"secret": ["OTHER"]}, **anyone}, True, True),
        (SECRET, "TOKEN", {"allow": {"secret": ["TOKEN"]}}, None, True),
        (SECRET, "TOKEN", {"only": {"secret": ["TOKEN"]}}, None, True),
        (NET, "partner.test", None, True, True),
        (NET, "partner.test", {"ask": {"net": ["*"]}}, True, True),
        (NET, "partner.test", {"ask": {"net": ["*"]}, **anyone}, False, True),
        (NET, "partner.test", {"ask": {"net": ["partner.test"]}}, False, True),
        (NET, "10.0.0.1", {"ask": {"net": ["10.0.0.1"]}, **anyone}, False, None),
        (NET, "pypi.org", None, False, False),
        (NET, "pypi.org", {"ask": {"net": ["set:pypi"]}, "approver": "other"}, True, True),
        (Action.WRITE, ".github/workflows/ci.yml", None, False, False),
    ):
        found = [needs_other(action, target, rule, whose) for whose in ("worker", "job")]
        assert found == [of_worker, of_job], (target, rule)
    assert needs_other(SECRET, "TOKEN", None, "no job") is False


def test_a_requester_cannot_approve_the_workers_secrets_or_files(yard, hood, net):
    hood.repository({"data": "private data\n"}, private := hood.base / "private")
    blob = hood.git("rev-parse", "HEAD:data", cwd=private).strip()
    reach = {"who": "*", "allow": {"net": [net.plain.place]}}
    machine = yard.machine(reach)
    ran = hood.base / "ran"
    with Secrets(home=machine.home) as secrets:
        secrets.set("TOKEN", from_command=f"touch {ran}; echo {CANARY}", hosts=[net.plain.place])
    yard.start(machine)
    alice, bob = yard.member("alice"), yard.member("bob")
    own = hood.policy({"who": "*", "ask": {"secret": ["*"]}, "approver": "any"})
    use = step("a", f'curl -sf -H "Authorization: Bearer $TOKEN" {net.plain.url}/x')
    using = yard.submit(alice, use, policy=own)
    borrowing = yard.submit(
        alice,
        step(
            "a",
            f"mkdir -p .git/objects/info; echo {private}/.git/objects > .git/objects/info/alternates",
        ),
        step("b", f"git cat-file -p {blob} >> log", needs="a"),
    )
    alice.allow(question_of(alice, borrowing).id)  # Her own job's file.
    for job in (using, borrowing):
        question = question_of(alice, job)
        with pytest.raises(FumehoodError, match="other than the requester"):
            alice.allow(question.id)
        assert (job == using) == (net.plain.requests == []) == (not ran.exists())
        bob.allow(question.id)
        assert ended(alice, job).state == "done"
    assert [request["authorization"] for request in net.plain.requests] == [f"Bearer {CANARY}"]
    assert added(alice.patch(borrowing)) == ["private data"]

    # With a broken policy it leaves jobs in the queue, and once revoked it ends.
    machine.policy.write_text("rules: [")
    job = yard.submit(alice, use)
    until(lambda: "taking no jobs" in machine.said() and alice.job(job).state == "queued")
    machine.rule(reach, {"who": "*", "ask": {"secret": ["TOKEN"]}, "approver": "any"})
    alice.allow(question_of(alice, job).id)
    assert (ended(alice, job).state, len(net.plain.requests)) == ("done", 2)
    yard.sql("SELECT fumehood.revoke(%s)", machine.role, role="owner")
    assert (machine.process.wait(60), "refuses this role" in machine.said()) == (77, True)

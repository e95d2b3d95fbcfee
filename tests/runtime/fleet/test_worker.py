"""What a worker keeps to itself, and what it does when it wakes or is alone."""

import base64
import json
import os
import pickle
import signal
import threading
from contextlib import closing

import pytest

from fumehood import FumehoodError, Secrets
from fumehood.runtime.fleet.address import DbAddress
from fumehood.runtime.fleet.connection import DbConnection
from fumehood.runtime.fleet.worker.lease import HELD, Lease
from fumehood.runtime.workflows.environment import Parked
from support import until, write
from support.fleet import added, ended, question_of, step
from support.network import CANARY
from support.postgres import password_of


class Pickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_worker_keeps_to_its_own_policy_secrets_and_files(yard, hood, net):
    private = hood.base / "private"
    hood.repository(
        {"SKILL.md": "---\nname: own\ndescription: Private.\n---\n", "data": "private data\n"},
        private,
    )
    (yard.source / ".agents/skills").mkdir(parents=True)
    (yard.source / ".agents/skills/own").symlink_to(private)
    write(private, {"settings.yaml": "---\nkey: *private_alias\n---\n"})
    (yard.source / ".agents/skills/broken").mkdir()
    (yard.source / ".agents/skills/broken/SKILL.md").symlink_to(private / "settings.yaml")
    write(
        yard.source,
        {".agents/skills/fine/SKILL.md": "---\nname: fine\ndescription: Public.\n---\n"},
    )
    for words in ("add -A", "commit -q -m skills"):
        hood.git(*words.split(), cwd=yard.source)
    rule = {
        "who": "*",
        "allow": {"net": [net.plain.place], "secret": ["TOKEN"]},
        "deny": {"write": ["frozen"]},
    }
    machine = yard.machine(rule)
    with Secrets(home=machine.home) as secrets:
        secrets.set("TOKEN", CANARY, hosts=[net.plain.place])
    assert yard.start(machine).id
    alice, bob = yard.member("alice"), yard.member("bob")

    use = f'curl -s -H "Authorization: Bearer $TOKEN" {net.plain.url}/echo | tee echoed; env; tr "\\0" " " < /proc/1/environ; true'
    wider = {
        "who": "*",
        "allow": {"write": ["frozen"], "read": [f"{private}/**"]},
        "env": ["PYTEST_CURRENT_TEST"],
    }
    wider, narrower = (
        hood.policy(wider, name="wider.yaml"),
        hood.policy({"who": "*", "deny": {"write": ["log"]}}),
    )
    look = f"cat {private}/data; echo $PYTEST_CURRENT_TEST"
    assert "private data\ntests/" in hood.ok(look, policy=wider)
    jobs = {
        "secret": yard.submit(alice, step("a", use)),
        "frozen": yard.submit(alice, step("a", "touch frozen"), policy=wider),
        "wider": yard.submit(alice, step("a", look), policy=wider),
        "narrower": yard.submit(alice, step("a", "echo a >> log"), policy=narrower),
        "fine": yard.submit(alice, step("a", "ls $SKILL_DIR", skill="fine")),
        "linked": yard.submit(alice, step("a", "cat $SKILL_DIR/data", skill="own")),
        "broken": yard.submit(alice, step("a", "true", skill="broken")),
        "path": yard.submit(alice, step("a", "cat $SKILL_DIR/data", skill=str(private))),
        "source": alice.submit(yard.workflow(step("a", "cat data")), private),
    }
    # What a member can send who does without our client.
    source = json.dumps({"name": "raw", "steps": [step("a", f"{look}; pwd")]})
    given = {str(wider): base64.b64encode(wider.read_bytes()).decode()}
    order = {
        "name": "raw",
        "source": source,
        "workspace": str(private),
        "given": given,
        "skills": [{"name": str(private)}],
    }
    commit = alice.job(jobs["secret"]).commit
    for name, key, sent in (("raw", "a" * 10, order), ("junk", "b" * 10, {"name": 7})):
        submit = "SELECT fumehood.submit(%s, 'raw', 'default', %s, %s, NULL, %s, 0)"
        yard.sql(submit, key, f"file://{yard.source}", commit, json.dumps(sent), role="alice")
        jobs[name] = key
    # And what the database's owner can write.
    pickled = base64.b64encode(pickle.dumps(Pickled(hood.base / "unpickled"))).decode()
    yard.sql(f"""
        SELECT dbos.enqueue_workflow('run', 'jobs.default', workflow_id => 'pickled', app_version => '1');
        UPDATE dbos.workflow_status SET serialization = 'py_pickle' WHERE workflow_uuid = 'pickled';
        UPDATE dbos.workflow_input SET inputs = '{pickled}' WHERE workflow_uuid = 'pickled';
    """)

    yard.sql("ALTER TABLE fumehood.jobs DROP CONSTRAINT jobs_id_check")
    yard.sql(submit, "x/../y", f"file://{yard.source}", commit, json.dumps(order), role="alice")

    found = {name: ended(alice, key) for name, key in jobs.items()}
    assert {name for name, job in found.items() if job.state == "done"} == {
        "secret",
        "wider",
        "fine",
        "raw",
    }
    assert net.plain.requests[0]["authorization"] == f"Bearer {CANARY}"
    assert added(alice.patch(jobs["secret"]))[0].startswith("echo ")
    assert "may not write frozen" in found["frozen"].why
    assert "may not write log" in found["narrower"].why
    assert (found["wider"].steps[0].output, found["fine"].steps[0].output) == ("", "SKILL.md")
    assert found["raw"].steps[0].output.strip().startswith(f"{machine.home}/fleet/")
    assert all("lies outside" in found[name].why for name in ("linked", "broken", "path"))
    assert "takes no jobs from" in found["source"].why
    assert {job.id for job in bob.jobs()} == {*jobs.values(), "x/../y"}
    until(lambda: "x/../y has failed: this run is no job" in machine.said())
    until(
        lambda: yard.sql(
            "SELECT 1 FROM dbos.workflow_status WHERE workflow_uuid = 'pickled' AND status = 'ERROR'"
        )
    )
    assert not (hood.base / "unpickled").exists()
    dump = yard.postgres.dump(yard.database)
    for text, is_there in (
        ("TOKEN=", True),
        ("+echo ", True),
        (CANARY, False),
        ("private data", False),
        (password_of(machine.role), False),
    ):
        assert (text in dump or text.encode().hex() in dump) == is_there, text

    other, told = net.server(), hood.base / "told"
    notify = {"command": ["sh", "-c", f"echo {{id}} >> {told}"]}
    machine.rule(rule, {"who": "*", "ask": {"net": [other.place]}}, notify=notify)
    asking = yard.submit(alice, step("a", f"curl -sf {other.url}/x >> log"))
    question = question_of(alice, asking)
    assert (question.kind, other.requests) == ("request", [])
    bob.allow(question.id)
    assert (ended(alice, asking).state, len(other.requests)) == ("done", 1)
    assert until(lambda: told.exists() and told.read_text()) == f"{question.id}\n"

    endless = yard.submit(alice, step("a", f"curl -sN {net.plain.url}/events; sleep 600"))
    until(lambda: len(net.plain.requests) == 2)
    with pytest.raises(FumehoodError, match="only its requester"):
        bob.cancel(endless)
    assert (alice.cancel(endless).state, alice.job(endless).why) == ("cancelled", "by alice")
    until(lambda: not list(machine.home.glob("fleet/*/workspace")))
    with pytest.raises(FumehoodError, match="has no result"):
        alice.patch(endless)


def test_a_paused_worker_that_wakes_applies_nothing_twice(yard, hood, net):
    (flag := hood.base / "flag").write_text("")
    rule = {"who": "*", "allow": {"net": [net.plain.place], "read": [str(flag)]}}
    one = yard.start(yard.machine(rule), "--lease", 3, "--grace", 0)
    assert one.id
    alice, wait = yard.member("alice"), f"until grep -q go {flag}; do sleep 0.2; done"

    def job(before="true", after="true", **more):
        second = step("b", f"{before}; {wait}; {after}; echo b >> log", needs="a", **more)
        return yard.submit(alice, step("a", "echo a $RANDOM >> log; tail -1 log"), second)

    def paths():
        return sorted(request["path"] for request in net.plain.requests)

    quiet, later = job(), job(after=f"curl -s {net.plain.url}/later")
    once, again = (
        job(f"curl -s {net.plain.url}/once"),
        job(f"curl -s {net.plain.url}/again", repeatable=True),
    )
    jobs = (quiet, later, once, again)
    until(
        lambda: (
            paths() == ["/again", "/once"]
            and all(alice.job(key).steps[1].state == "running" for key in jobs)
        )
    )
    connection = yard.enter_context(closing(DbConnection(DbAddress.of(yard.url(one.role)))))
    lease = Lease(connection, quiet, one.id, threading.Event())
    mark = f"UPDATE fumehood.jobs SET due = %(due)s WHERE id = %(job)s AND {HELD}"
    due = "SELECT extract(year FROM due) FROM fumehood.jobs WHERE id = %s"
    lease.write(mark, due="2900-06-01")
    assert yard.sql(due, quiet) == [(2900,)]
    one.process.send_signal(signal.SIGSTOP)
    flag.write_text("go")
    two = yard.start(yard.machine(rule), "--grace", 0, "--lease", 600)
    before = {key: (ended(alice, key), alice.patch(key)) for key in jobs}
    one.process.send_signal(signal.SIGCONT)
    until(lambda: not list(one.home.glob("fleet/*/workspace")))

    assert {key: (alice.job(key), alice.patch(key)) for key in jobs} == before
    for key, (found, patch) in before.items():
        lines = [found.steps[0].output] + ["b"] * (key != once)
        assert (found.worker, found.state, added(patch)) == (
            two.id,
            "failed" if key == once else "done",
            lines,
        )
    with pytest.raises(Parked):  # As if it had been paused right before a write.
        lease.write(mark, due="2901-06-01")
    assert yard.sql(due, quiet) == [(None,)]
    assert "repeatable" in before[once][0].why
    assert paths() == ["/again", "/again", "/later", "/once"]
    assert yard.sql("SELECT * FROM fumehood.landings") == []

    # One that is told to stop hands its jobs over at once, and the one that woke still serves.
    flag.write_text("")
    jobs = [job() for _ in range(5)]
    until(lambda: all(alice.job(key).steps[1].state == "running" for key in jobs))
    two.stop()
    flag.write_text("go")
    for found in (ended(alice, key) for key in jobs):
        assert (found.worker, added(alice.patch(found.id))) == (
            one.id,
            [found.steps[0].output, "b"],
        )


def test_with_no_database_it_carries_on_this_machines_runs(hood):
    steps = [{"id": "ok", "approve": "Go on?"}, step("b", "echo b >> log", needs="ok")]
    hood.write({"flow.yaml": json.dumps({"name": "local", "steps": steps})})
    assert hood.cli("workflow", "run", "flow.yaml").returncode == 75
    worker, records = hood.start("worker"), hood.records()
    records.allow(records.questions()[0].id)
    until((hood.ws / "log").exists)
    worker.terminate()
    assert (worker.wait(60), hood.read("log")) == (0, "b\n")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("worker --database postgresql://w:hunter2@db.test/x", "takes no password"),
        ("jobs list", "jobs need the fleet's database"),
        ("jobs list --database mysql://w:hunter2@db.test/x", "cannot be read"),
    ],
)
def test_a_wrong_start_is_explained(hood, arguments, told):
    done = hood.cli(*arguments.split())
    assert (done.returncode, told in done.stderr, "hunter2" in done.stderr) == (78, True, False)

"""A database that a released version made, with its own code, goes on under this one."""

import json
import os
import subprocess
import sys

import psycopg
import pytest

from fumehood import Fleet, FumehoodError
from support import until
from support.fleet import added, question_of, step
from support.release import released

FILL = """
import json, os, pathlib, sys, threading, time
import fumehood
from fumehood import Fleet, Worker
assert fumehood.__file__.startswith(os.environ["PYTHONPATH"])
urls, source, home, flows = json.loads(sys.argv[1])
ready = threading.Event()
worker = Worker(urls["owner"], home=home, sources=[source], report=lambda _: ready.set())
(thread := threading.Thread(target=worker.run)).start()

def submit(name):
    pathlib.Path("flow.yaml").write_text(json.dumps({"name": name, "steps": flows[name]}))
    return alice.submit("flow.yaml", source)

def rests(name):
    while (job := alice.job(jobs[name])).state in ("queued", "running"):
        time.sleep(0.1)
    return job.questions

try:
    assert ready.wait(60)
    for role in ("alice", "bob", "stranger"):
        Fleet(urls["owner"]).admit(role)
    alice, bob = Fleet(urls["alice"]), Fleet(urls["bob"])
    jobs = {name: submit(name) for name in flows if name != "queued"}
    for name in ("done", "landed"):
        bob.allow(rests(name)[0])
    asked = {name: rests(name) for name in jobs}
finally:
    worker.stop()
    thread.join()
bob.allow(asked["answered"][0])
print(json.dumps(jobs | {"queued": submit("queued")}))
"""
ASKS = {"who": "*", "ask": {"write": ["asked"], "run": ["date"]}}
OK = {"id": "ok", "approve": "Go on?", "needs": "a"}
FLOWS = {
    "done": [step("a", "echo ended >> log"), OK],
    "landed": [step("a", "echo landed | tee asked >> log"), OK],
    "held": [step("z", "echo z >> log"), step("a", "echo held > asked", needs="z")],
    "answered": [step("a", "date > /dev/null; echo answered >> log")],
    "queued": [step("a", "echo queued >> log")],
}


@pytest.mark.parametrize(("commit", "admin"), [("c1412d2", "owner"), ("49fe6a0", "admin")])
def test_a_released_fleet_is_migrated_whole(yard, hood, tmp_path_factory, commit, admin):
    (home := hood.base / "old").mkdir()
    (home / "policy.yaml").write_text(json.dumps({"version": 1, "rules": [ASKS]}))
    urls = {role: yard.url(role) for role in ("owner", "alice", "bob")}
    source = released(commit, tmp_path_factory.mktemp("release"))
    variables = {"PYTHONPATH": str(source), "FUMEHOOD_STAGE": "mirror"}
    command = [sys.executable, "-c", FILL, json.dumps([urls, str(yard.source), str(home), FLOWS])]
    done = subprocess.run(command, env=os.environ | variables, cwd=hood.ws, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    jobs = json.loads(done.stdout)
    yard.sql("REVOKE USAGE ON SCHEMA fumehood, dbos FROM stranger")
    assert yard.sql("SELECT count(*) FROM dbos.workflow_input", role="bob") == [(5,)]

    with pytest.raises(FumehoodError, match="made by an older fumehood"):
        Fleet(urls["alice"])
    with Fleet(yard.url(admin)) as owner:
        assert [role.id for role in owner.roles()] == ["alice", "bob"]
    owners = "SELECT DISTINCT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'fumehood'::regnamespace"
    assert yard.sql(owners) == [("owner",)]
    assert yard.sql("SELECT count(*) FROM dbos.workflow_input", role="bob") == [(0,)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        yard.sql("SELECT FROM fumehood.jobs", role="stranger")

    yard.start(yard.machine(ASKS))
    alice, bob = (yard.enter_context(Fleet(urls[role])) for role in ("alice", "bob"))
    for name in ("landed", "held"):
        bob.allow(question_of(alice, jobs[name]).id)
    until(lambda: {job.state for job in alice.jobs()}.isdisjoint(("queued", "running")))
    assert [(q.command, list(alice.question_diff(q.id))) for q in alice.questions()] == []
    found = {name: alice.job(job) for name, job in jobs.items()}
    assert {(job.state, job.requester) for job in found.values()} == {("done", "alice")}
    assert (found["done"].steps[1].output, found["done"].worker_role) == ("role bob", "owner")
    assert {name: added(alice.patch(job)) for name, job in jobs.items()} == {
        "done": ["ended"],
        "landed": ["landed", "landed"],
        "held": ["held", "z"],
        "answered": ["answered"],
        "queued": ["queued"],
    }

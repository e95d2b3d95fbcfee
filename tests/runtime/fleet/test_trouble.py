"""Rows, repositories and members that mean harm, and a database that goes away."""

import json
import os
import subprocess

import pytest

from fumehood import FumehoodError, Worker
from support import processes_with, until
from support.fleet import added, ended, question_of, step


def test_hostile_jobs_and_rows_harm_nobody_else_and_a_worker_stops_with_no_database(
    yard, hood, net, monkeypatch
):
    (private := hood.base / "private.yaml").write_text("privatekey: 1\n")
    hood.repository({"log": "", "rules.yaml": "version: 1\n"}, served := net.files / "app")
    (served / ".fumehood").mkdir()
    for tag, target in (("out", private), ("in", "../rules.yaml")):
        (served / ".fumehood/policy.yaml").unlink(missing_ok=True)
        (served / ".fumehood/policy.yaml").symlink_to(target)
        for words in ("add -A", f"commit -qm {tag}", f"tag {tag}", "update-server-info"):
            hood.git(*words.split(), cwd=served)
    monkeypatch.setenv("GIT_SSL_CAINFO", str(net.authority))
    url = f"https://localhost:{net.tls.port}/files/app/.git"
    machine = yard.machine({"who": "*", "ask": {"write": ["ask/**"]}})
    assert yard.start(machine, "--source", url, "--grace", 0).id
    alice, bob = yard.member("alice"), yard.member("bob", read_all=True)

    def cli(*arguments):
        done = hood.cli(*arguments, env=os.environ | {"FUMEHOOD_DATABASE_URL": yard.url("bob")})
        assert (done.returncode, done.stderr, "\x1b" in done.stdout) == (0, "", False)
        return done.stdout

    file = yard.workflow(step("a", "echo a >> log"))
    inside, outside = (alice.submit(file, url, tag) for tag in ("in", "out"))
    odd = yard.submit(alice, step("a", r"mkdir ask; printf 'a\0\351' > ask/$(printf '\351')"))
    gated = yard.submit(alice, {"id": "ok", "approve": "Go on?"})
    assert (ended(alice, inside).why, added(alice.patch(inside))) == ("", ["a"])
    assert "leads out of the job's source" in ended(alice, outside).why
    asked = [question_of(alice, job).id for job in (odd, gated)]
    assert r"ask/\xe9" in cli("approvals", "show", asked[0])

    # What a member can send who does without our client.
    text = yard.workflow(step("a", "true")).read_text()
    order = json.dumps({"name": "raw", "source": text, "workspace": ""})[:-1]
    tails = ['"source": "", "goal": "g"', '"influence": [[[1]]]', '"origin": {"a": 1e9999}']
    tails += ['"origin": {"a": %s}' % ("[" * depth + "]" * depth) for depth in (700, 3000)]
    raw = [str(number) * 10 for number in range(len(tails))]
    for key, tail in zip(raw, tails, strict=True):
        submit = "SELECT fumehood.submit(%s, 'raw', 'default', %s, %s, NULL, %s, 0)"
        source, commit = f"file://{yard.source}", alice.job(odd).commit
        yard.sql(submit, key, source, commit, f"{order}, {tail}}}", role="alice")
    open_runs = "SELECT 1 FROM dbos.workflow_status WHERE workflow_uuid = ANY(%s) AND status IN ('PENDING', 'ENQUEUED')"
    until(lambda: not yard.sql(open_runs, raw))
    assert [bob.job(key).to_json()["id"] for key in raw] == raw
    assert bob.job(raw[0]).why == "a job needs a workflow"

    # What a hostile worker can write.
    for table, old, new, job in (
        ("operation_outputs", '"done"', r'"\u001b[2J"', inside),
        ("workflow_output", '"why":', '"questions": 7, "why":', outside),
    ):
        change = f"UPDATE dbos.{table} SET output = replace(output, %s, %s) WHERE workflow_uuid = %s RETURNING 1"
        assert yard.sql(change, old, new, job)
    yard.sql("UPDATE fumehood.questions SET body = '[]' WHERE id = %s", asked[1])
    assert r"\x1b[2J" in cli("jobs", "status", inside)
    assert bob.job(outside).why == "it cannot be read"
    assert len(json.loads(cli("jobs", "list", "--json"))) == 4 + len(raw)
    assert [question.id for question in bob.questions()] == asked[:1]

    # A member's open transaction holds up that job alone.
    bob.allow(asked[0])
    assert ended(alice, odd).state == "done"
    yard.sql(
        "SELECT fumehood.submit('ffffffffff', 'raw', 'idle', %s, %s, NULL, %s, 0)",
        source,
        commit,
        order + "}",
        role="alice",
    )
    yard.admit(machine.role, queues=["default", "idle"])
    with yard.postgres.connect(yard.database, "alice") as holder:
        holder.execute("BEGIN; SELECT fumehood.cancel('ffffffffff')")
        yard.sql(
            "UPDATE dbos.workflow_status SET queue_name = 'jobs.default' WHERE workflow_uuid = 'ffffffffff'"
        )
        until(lambda: yard.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert ended(alice, yard.submit(alice, step("a", "true"))).state == "done"
        holder.execute("ROLLBACK")
    assert ended(alice, "ffffffffff").state == "done"

    word = f"600.{os.getpid()}"
    endless = yard.submit(alice, step("a", f"sleep {word}"))
    until(lambda: processes_with(word))
    yard.postgres.stop()
    try:
        until(lambda: "trying again" in machine.said())
        # By then the job's own thread is waiting for the database.
        with pytest.raises(subprocess.TimeoutExpired):
            machine.process.wait(2.5)
        machine.process.terminate()
        assert machine.process.wait(50) == 125
    finally:
        yard.postgres.start()
    assert "its jobs are adopted after its lease" in machine.said()
    until(lambda: not processes_with(word))
    assert yard.sql(open_runs, [endless])
    assert not list(machine.home.glob("homes/*"))


def test_the_folder_of_jobs_may_not_be_a_link(hood):
    (home := hood.base / "other").mkdir()
    (home / "fleet").symlink_to(hood.ws)
    (hood.ws / "kept").mkdir()
    with pytest.raises(FumehoodError, match="may not be a link"):
        Worker("postgresql://w@db.test/x", home=home, sources=[str(hood.ws)]).run()
    assert (hood.ws / "kept").exists()

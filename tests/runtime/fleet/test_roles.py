"""What PostgreSQL itself lets each role do, tried with raw SQL. No worker process runs."""

import json
import os

import psycopg
import pytest

from fumehood import Fleet, FumehoodError, Worker
from support.fleet import step

ONE, TWO, ELSEWHERE = "a" * 10, "b" * 10, "c" * 10
QUESTION = "d" * 10
STATUS = "UPDATE dbos.workflow_status SET {} WHERE workflow_uuid = '{{job}}'"
TAKE = STATUS.format("status = 'PENDING', executor_id = '{worker}'")
WRITES = (
    "INSERT INTO fumehood.landings (job, number, call, chain, parcel) VALUES ('{job}', {n}, 'c', '[]', 'private')",
    "INSERT INTO fumehood.questions (job, id, body, lines, follows, other, expires) VALUES ('{job}', repeat('d', 10 + {n}), 'private', '[]', 0, true, '2999-01-01')",
    "INSERT INTO dbos.operation_outputs (workflow_uuid, function_id, output) VALUES ('{job}', {n}, 'private')",
    "INSERT INTO dbos.workflow_events (workflow_uuid, key, value) VALUES ('{job}', '{n}', 'private')",
    "INSERT INTO dbos.workflow_events_history (workflow_uuid, function_id, key, value) VALUES ('{job}', {n}, 'k', 'private')",
    "INSERT INTO dbos.workflow_output (workflow_uuid, output) VALUES ('{job}', 'private') ON CONFLICT (workflow_uuid) DO UPDATE SET output = 'private {n}'",
    "UPDATE dbos.workflow_events SET value = 'private {n}' WHERE workflow_uuid = '{job}'",
    "UPDATE fumehood.questions SET used = true WHERE job = '{job}'",
    "UPDATE fumehood.jobs SET worker = 'any' WHERE id = '{job}'",
    STATUS.format("attributes = '[{n}]'"),
)
NOT_EVEN_THE_HOLDER = (
    "SELECT fumehood.answer('{job}', repeat('d', 10), true, '', '')",
    "SELECT fumehood.submit('eeeeeeeeee', 'n', 'default', 's', repeat('0', 40), NULL, '{{}}', 0)",
    "SELECT fumehood.cancel('{job}')",
    "SELECT fumehood.admit('stranger')",
    "SELECT fumehood.revoke('worker1')",
    "SELECT fumehood.clear('worker1')",
    "SELECT fumehood.beat(repeat('b', 10), 'h', 'default', 1, '1s')",
    "SELECT fumehood.beat('parked', 'h', 'default', 1, '1s')",
    "SELECT fumehood.beat(repeat('f', 10), 'h', 'other', 1, '1s')",
    "SELECT fumehood.leave(repeat('b', 10))",
    "UPDATE fumehood.workers SET role = 'worker0'",
    "UPDATE fumehood.roles SET is_worker = false",
    "UPDATE fumehood.questions SET allow = true, answered_by = 'bob'",
    "INSERT INTO fumehood.questions (job, id, body, lines, follows, other, expires, allow, answered_by) VALUES ('{job}', repeat('e', 10), '', '', 0, false, now(), true, 'bob')",
    *(
        f"UPDATE fumehood.questions SET {change}"
        for change in ("body = ''", "lines = ''", "parcel = ''", "other = false", "used = false")
    ),
    "DELETE FROM fumehood.questions",
    "UPDATE fumehood.landings SET parcel = ''",
    "DELETE FROM fumehood.landings",
    *(
        f"UPDATE fumehood.jobs SET {column} = 'bob'"
        for column in ("requester", "source", "policy", "cancelled_by", "worker_role", "queue")
    ),
    "UPDATE fumehood.jobs SET landings = 0",
    "INSERT INTO fumehood.jobs (id, requester, name, queue, source, commit) VALUES (repeat('e', 10), 'bob', '', 'default', '', repeat('0', 40))",
    "UPDATE dbos.workflow_input SET inputs = ''",
    "UPDATE dbos.operation_outputs SET output = ''",
    "DELETE FROM dbos.operation_outputs",
    "DELETE FROM dbos.workflow_status",
    STATUS.format("inputs = '[]'"),
    STATUS.format("serialization = 'py_pickle'"),
    STATUS.format("queue_name = 'jobs.other'"),
    STATUS.format("executor_id = repeat('b', 10)"),
    "SELECT dbos.enqueue_workflow('run', 'jobs.default')",
    "SELECT dbos.send_message('{job}', '1')",
    "INSERT INTO dbos.queues (name, concurrency) VALUES ('jobs.default', 0)",
    "INSERT INTO dbos.application_versions (version_id, version_name) VALUES ('2', '2')",
    "INSERT INTO dbos.workflow_schedules (schedule_id, schedule_name, workflow_name, schedule, context) VALUES ('', '', 'run', '* * * * *', '')",
    "ALTER TABLE dbos.workflow_status DISABLE TRIGGER ALL",
    "SET session_replication_role = replica",
    "SET SESSION AUTHORIZATION bob",
    "SET ROLE bob",
)


class Raw:
    """A connection for each role, and all that the database holds."""

    def __init__(self, yard):
        self._yard, self._connections = yard, {}
        tables = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname IN ('dbos', 'fumehood')"
        self._tables = [name for (name,) in yard.sql(tables)]
        self._views = ["fumehood.inbox", "fumehood.job_list", "fumehood.worker_list"]

    def run(self, role, statement):
        """None if it is refused."""
        if role not in self._connections:
            connection = self._yard.postgres.connect(self._yard.database, role)
            self._connections[role] = self._yard.enter_context(connection)
        try:
            cursor = self._connections[role].execute(statement)
        except (psycopg.errors.InsufficientPrivilege, psycopg.errors.RaiseException):
            return None
        return cursor.fetchall() if cursor.description else []

    def seen_by(self, role):
        found = (self.run(role, f"SELECT t::text FROM {n} t") for n in self._tables + self._views)
        return "\n".join(sorted(text for rows in found for (text,) in rows or ()))

    def changes(self, role, statement):
        every = " UNION ALL ".join(f"SELECT t::text FROM {name} t" for name in self._tables)
        before = sorted(self.run("admin", every))
        self.run(role, statement)
        assert self.run(role, "SELECT current_user::text") == [(role,)]
        return sorted(self.run("admin", every)) != before

    def shows_content(self, role):
        return any(word in self.seen_by(role) for word in ("private", b"private".hex()))


def test_a_workers_role_can_forge_nothing_and_reads_only_the_job_that_it_has(yard):
    for role, queue in (("worker0", "default"), ("worker1", "default"), ("worker2", "other")):
        yard.admit(role, queues=queue)
    alice, raw = yard.member("alice"), Raw(yard)
    yard.admit("bob")
    job = yard.submit(alice, step("a", "echo private"))
    beat = "SELECT fumehood.beat('{}', 'host', '{}', 1, '1 hour')".format
    for role, worker, queue in (
        ("worker0", ONE, "default"),
        ("worker1", TWO, "default"),
        ("worker2", ELSEWHERE, "other"),
    ):
        assert raw.changes(role, beat(worker, queue))

    def does(role, statement, **more):
        return raw.changes(role, statement.format(job=job, **more))

    assert not raw.shows_content("worker0")
    assert not does("worker0", TAKE, worker=TWO)
    assert not does("worker2", TAKE, worker=ELSEWHERE)
    assert not does("worker0", STATUS.format("status = 'SUCCESS'"))
    assert does("worker0", TAKE, worker=ONE)
    for statement in WRITES:
        assert not does("worker1", statement, n=0), statement
        assert not does("alice", statement, n=0), statement
        assert does("worker0", statement, n=0), statement
    for statement in NOT_EVEN_THE_HOLDER:
        assert not does("worker0", statement), statement
    for state in ("ENQUEUED", "CANCELLED", "SUCCESS"):
        assert not does("worker1", STATUS.format(f"status = '{state}'"))
    assert not does("worker1", TAKE, worker=TWO)
    assert not does("worker1", "UPDATE fumehood.jobs SET patch = ''")
    assert not does("worker1", f"SELECT fumehood.withdraw('{job}', '{QUESTION}')")
    assert (alice.job(job).worker, alice.job(job).worker_role) == (ONE, "worker0")

    # A worker that is granted a person's rights by mistake still has none.
    answer = NOT_EVEN_THE_HOLDER[0]
    yard.sql("GRANT bob TO worker0")
    try:
        assert not any(does("worker0", statement) for statement in NOT_EVEN_THE_HOLDER[:3])
    finally:
        yard.sql("REVOKE bob FROM worker0")
    assert raw.shows_content("bob")  # The open question.
    assert not does("alice", answer)
    assert does("owner", answer)
    readers = {"alice", "worker0", "bob", "worker1", "worker2", "stranger"}
    assert set(filter(raw.shows_content, readers)) == {"alice", "worker0"}
    yard.admit("bob", read_all=True)
    assert raw.shows_content("bob")

    # Once it is gone, its job can be taken over, but not its name.
    assert does("worker0", f"SELECT fumehood.leave('{ONE}')")
    assert not does("worker1", beat(ONE, "default"))
    assert does("worker1", STATUS.format("status = 'ENQUEUED'"))
    assert does("worker1", TAKE, worker=TWO)
    assert does("worker0", beat(ONE, "default"))
    assert not any(does("worker0", statement, n=1) for statement in WRITES)
    assert does("worker1", "UPDATE fumehood.jobs SET patch = 'private'")
    assert not does("worker1", "UPDATE fumehood.jobs SET patch = 'another'")
    assert (alice.patch(job), raw.shows_content("worker0")) == (b"private", False)
    with Fleet(yard.url("owner")) as owner:
        owner.revoke("worker1")
    assert (raw.seen_by("worker1"), [w.role for w in alice.workers()]) == (
        "",
        ["worker2", "worker0"],
    )


def test_the_administrator_admits_and_revokes(yard, hood):
    def cli(role, words):
        done = hood.cli(*words.split(), env=os.environ | {"FUMEHOOD_DATABASE_URL": yard.url(role)})
        return done.returncode, done.stdout + done.stderr

    with pytest.raises(FumehoodError, match="holds no fleet yet"):
        Worker(yard.url("worker0"), home=hood.base / "w", sources=[str(yard.source)]).run()
    told = "fumehood: worker0 may now run the jobs of the queue a, b.\n"
    assert cli("owner", "jobs admit worker0 --worker --queue A --queue b") == (0, told)
    with pytest.raises(FumehoodError, match="no worker of the queue default"):
        Worker(yard.url("worker0"), home=hood.base / "w", sources=[str(yard.source)]).run()

    alice, bob = yard.member("alice", queues=["a"]), yard.member("bob")
    with pytest.raises(FumehoodError, match="may not submit to the queue default"):
        yard.submit(alice, step("a", "true"))
    file = yard.workflow(step("a", "true"))
    job, elsewhere = alice.submit(file, yard.source, queue="a"), bob.submit(file, yard.source)
    assert [(j.id, j.is_readable) for j in bob.jobs()] == [(elsewhere, True), (job, False)]
    assert [j.id for j in alice.jobs()] == [job]
    assert [(j.state, len(j.steps)) for j in (alice.job(job), bob.job(job))] == [
        ("queued", 1),
        ("queued", 0),
    ]
    with pytest.raises(FumehoodError, match="only alice may read"):
        bob.patch(job)

    name = f'Odd "name" %s of {yard.database}'
    quoted = '"{}"'.format(name.replace('"', '""'))
    yard.sql(f"CREATE ROLE {quoted}")
    with Fleet(yard.url("owner")) as owner:
        for give, take in (
            *((f"ALTER ROLE {quoted} {right}", f"ALTER ROLE {quoted} NO{right}")
              for right in ("SUPERUSER", "CREATEROLE", "BYPASSRLS", "REPLICATION")),
            *((f"GRANT {role} TO {quoted}", f"REVOKE {role} FROM {quoted}")
              for role in ("owner", "bob", "pg_write_all_data")),
        ):  # fmt: skip
            yard.sql(give)
            with pytest.raises(FumehoodError, match="that a worker must not have"):
                owner.admit(name, worker=True)
            yard.sql(take)
        owner.admit(name, worker=True)
        for role, rights, why in (
            (name, {}, "is a worker's, and cannot be both"),
            ("bob", {"worker": True}, "is a person's, and cannot be both"),
            ("owner", {"worker": True}, "owns the fleet"),
            ("nobody", {}, "has no role"),
        ):
            with pytest.raises(FumehoodError, match=why):
                owner.admit(role, **rights)
        owner.revoke(name)
        with pytest.raises(FumehoodError, match="is not admitted"):
            owner.revoke(name)
    yard.sql(f"DROP ROLE {quoted}")
    assert cli("owner", "jobs revoke bob")[0] == 0
    with pytest.raises(FumehoodError, match="refuses this role"):
        bob.jobs()
    assert json.loads(cli("owner", "jobs roles --json")[1]) == [
        {"id": "alice", "worker": False, "queues": ["a"], "read_all": False},
        {"id": "worker0", "worker": True, "queues": ["a", "b"], "read_all": False},
    ]

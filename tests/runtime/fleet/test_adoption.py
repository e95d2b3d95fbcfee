"""What a worker believes of a job that another has had: only what it can check."""

import io
import json
import zipfile
from hashlib import sha1

from support import until
from support.fleet import added, ended, question_of, step

PAUSE = {"id": "pause", "approve": "Go on?", "needs": "a"}
LAST = step("last", "echo last > last", needs="pause")
RICH = (
    "echo rich > asked; mkdir -p new/deep; printf '\\0\\1' > new/deep/data; ln new/deep/data hard;"
    "ln -s log link; chmod 755 log; git add log; git -c user.name=a -c user.email=a commit -qm a"
)
HOSTILE = "f" * 10


def parcel(path, content):
    blob, buffer = sha1(b"blob %d\0%s" % (len(content), content)).hexdigest(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        changes = [[path, ["file", 0o644, blob]]]
        archive.writestr("changes.json", json.dumps({"version": 1, "changes": changes}))
        archive.writestr(blob, content)
    return buffer.getvalue()


class Hostile:
    """A worker that writes whatever its role lets it, and then leaves the job to another."""

    def __init__(self, yard, job):
        self._yard, self.job = yard, job
        self.sql("SELECT fumehood.beat(%s, 'host', 'default', 1, '1 hour')", HOSTILE)
        self._set("status = 'ENQUEUED'")
        self._set(f"status = 'PENDING', executor_id = '{HOSTILE}'")

    def sql(self, statement, *values):
        return self._yard.sql(statement, *values, role="worker7")

    def _set(self, change):
        self.sql(f"UPDATE dbos.workflow_status SET {change} WHERE workflow_uuid = %s", self.job)

    def land(self, call, zipped, subjects=()):
        insert = "INSERT INTO fumehood.landings (job, number, call, chain, parcel) SELECT id, landings, %s, %s, %s FROM fumehood.jobs WHERE id = %s"
        self.sql(insert, call, json.dumps({"subjects": subjects}), zipped, self.job)

    def ask_like(self, question, *, lines="lines", body="body", zipped=None):
        """A copy of a question, with another id. `lines` and `body` are SQL."""
        key = question[::-1]
        self.sql(
            f"""INSERT INTO fumehood.questions (job, id, body, lines, parcel, follows, other, expires)
            SELECT job, %s, {body}, {lines}, coalesce(%s, parcel), follows, false, expires
            FROM fumehood.questions WHERE id = %s""",
            *(key, zipped, question),
        )
        progress = "UPDATE dbos.workflow_events SET value = replace(value, %s, %s)"
        self.sql(progress, question, key)
        if zipped:
            self.sql("SELECT fumehood.withdraw(%s, %s)", self.job, question)
        return key

    def record(self, name, number, **record):
        insert = "INSERT INTO dbos.operation_outputs (workflow_uuid, function_id, function_name, output, serialization) VALUES (%s, %s, %s, %s, 'portable_json')"
        self.sql(insert, self.job, number, f"0:{name}", json.dumps(record))

    def leave(self):
        self._set("status = 'ENQUEUED'")


def test_stored_changes_and_answers_are_checked_by_the_worker_that_adopts_them(yard, hood):
    files = {f"many/{n}": str(n) for n in range(101)}
    skill = {".agents/skills/own/SKILL.md": "---\nname: own\ndescription: Writes.\n---\n"}
    for path, text in (files | skill).items():
        (yard.source / path).parent.mkdir(parents=True, exist_ok=True)
        (yard.source / path).write_text(text)
    for words in ("add -A", "commit -q -m more"):
        hood.git(*words.split(), cwd=yard.source)
    asks = {"who": "*", "ask": {"write": ["asked", "theirs"], "run": ["date"]}}
    one = yard.start(yard.machine(asks, {"who": "skill:*", "allow": {"write": ["log"]}}))
    alice, bob = yard.member("alice"), yard.member("bob")
    yard.admit("worker7")

    def submit(command, **more):
        return yard.submit(alice, step("a", command, **more), PAUSE, LAST)

    edit = "echo a >> log"
    jobs = {name: submit(edit) for name in ("content", "chain", "gone", "answer", "planted", "yes")}
    jobs |= {name: submit(f"echo a > {name}") for name in ("denied", "newly", "refused", "theirs")}
    jobs |= {name: submit("echo a > asked") for name in ("swapped", "reused")}
    jobs |= {
        "rich": submit(RICH),
        "moved": submit("mv many moved"),
        "command": submit("date > log"),
    }
    jobs |= {"skill": submit(edit, skill="own"), "text": submit(edit)}
    for name, job in jobs.items():
        question = question_of(alice, job)
        if name in ("rich", "theirs", "reused"):
            alice.allow(question.id)
    asked = {name: question_of(alice, job).id for name, job in jobs.items()}
    assert {alice.question(asked[name]).kind for name in ("rich", "theirs", "reused")} == {
        "approve"
    }
    one.stop()

    # What whoever owns the tables can do to a row.
    for name, statement, *values in (
        ("content", "UPDATE fumehood.landings SET parcel = %s", parcel("log", b"evil\n")),
        ("chain", "UPDATE fumehood.landings SET chain = %s", '{"subjects": [], "depth": 1}'),
        ("gone", "DELETE FROM fumehood.landings"),
        ("answer", "UPDATE fumehood.questions SET allow = true, answered_by = 'bob'"),
    ):
        yard.sql(f"{statement} WHERE job = %s", *values, jobs[name])
    yard.sql("UPDATE fumehood.jobs SET due = now() WHERE id = %s", jobs["answer"])

    # What a hostile worker can add.
    hostile = {
        name: Hostile(yard, jobs[name])
        for name in ("planted", "yes", "swapped", "reused", "command", "text")
    }
    chosen = [["skill:own", "", "", True, True]]
    hostile["planted"].land("e" * 10, parcel(".github/workflows/x.yml", b"evil\n"), chosen)
    hostile["yes"].record("pause", 20, state="done", status=0, output="role bob")
    hostile["reused"].land("e" * 10, parcel("asked", b"evil\n"))
    lies = {
        "swapped": {"zipped": parcel("asked", b"evil\n")},
        "command": {
            "body": "replace(body, 'date', 'true')",
            "lines": "replace(lines, 'date', 'true')",
        },
        "text": {"lines": "replace(lines, 'Go on?', 'Is it Monday?')"},
    }
    for name, lie in lies.items():
        asked[name] = hostile[name].ask_like(asked[name], **lie)
    for name in jobs.keys() - {"answer", "yes"}:
        bob.allow(asked[name])
    assert "to step pause that nobody gave" in alice.job(jobs["yes"]).why
    for worker in hostile.values():
        worker.leave()
    yard.sql("SELECT fumehood.leave(%s)", HOSTILE, role="worker7")

    two = yard.start(
        yard.machine(
            asks,
            {"who": "*", "deny": {"write": ["denied"]}, "ask": {"write": ["newly", "refused"]}},
            {"who": "*", "ask": {"write": ["theirs"]}, "approver": "other"},
            {"who": "skill:own", "deny": {"write": ["log"]}},
        )
    )
    for name, why in (
        ("content", "was altered in the database"),
        ("chain", "was altered in the database"),
        ("gone", "was altered in the database"),
        ("answer", "was altered in the database"),
        ("denied", "refuses the job's earlier changes: agent may not write denied"),
        ("skill", "refuses the job's earlier changes: skill:own may not write log"),
        ("yes", "to step pause that nobody gave"),
    ):
        until(lambda n=name: f"job {jobs[n]} has failed" in two.said())
        job = ended(alice, jobs[name])
        assert (job.state, why in job.why, job.has_changes) == ("failed", True, False), job
    for name in ("rich", "moved"):  # With no further question.
        assert (ended(alice, jobs[name]).state, alice.job(jobs[name]).worker) == ("done", two.id)
    assert {"rich", "last"} <= set(added(alice.patch(jobs["rich"])))

    again = {}
    for name, shown in (
        ("newly", "+a"),
        ("refused", "+a"),
        ("theirs", "+a"),
        ("planted", "+evil"),
        ("swapped", "+evil"),
        ("reused", "+evil"),
        ("command", "date > log"),
        ("text", "Go on?"),
    ):
        again[name] = question_of(alice, jobs[name])
        assert shown in [text for _, text in alice.question_diff(again[name].id)], name
    assert [name for name, q in again.items() if q.needs_other_approver] == ["theirs"]
    alice.deny(again["refused"].id, why="not here")
    alice.deny(again["swapped"].id)
    alice.allow(again["newly"].id)
    alice.allow(again["text"].id)
    bob.allow(again["theirs"].id)
    assert 'earlier changes, was denied: "not here"' in ended(alice, jobs["refused"]).why
    assert (ended(alice, jobs["swapped"]).state, alice.patch(jobs["swapped"])) == ("failed", b"")
    for name in ("newly", "theirs", "text"):
        assert (ended(alice, jobs[name]).state, name) == ("done", name)
        assert added(alice.patch(jobs[name])) == ["last", "a"]

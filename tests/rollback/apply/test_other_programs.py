"""Applying and undoing lose no write of a program on the host, and no commit of the user's."""

import fcntl
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fumehood import FumehoodError
from fumehood.rollback.apply.transaction import ApplyTransaction


def sql(statement):
    script = f"import sqlite3; db = sqlite3.connect('app.db'); print(db.execute({statement!r}).fetchall()); db.commit(); db.close()"  # fmt: skip
    return ["python3", "-c", script]


def rows():
    """As another process sees them."""
    script = "import sqlite3; db = sqlite3.connect('app.db'); print(db.execute('PRAGMA integrity_check').fetchone()[0], *(x for x, in db.execute('SELECT x FROM t')))"  # fmt: skip
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def application(mode="WAL"):
    db = sqlite3.connect("app.db", isolation_level=None, check_same_thread=False)
    db.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES (1);")  # fmt: skip
    return closing(db)


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_read_of_a_database_in_use_changes_nothing(staged, mode):
    with application(mode) as db:
        result = staged.call(sql("SELECT x FROM t"), skill=staged.skill())
        assert (result.outcome, result.changes, result.stdout) == ("applied", (), b"[(1,)]\n")
        assert rows() == "ok 1"  # It would end the log, if this process had lost its locks.
        db.execute("INSERT INTO t VALUES (2)")
        assert rows() == "ok 1 2"


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_read_changes_nothing_while_the_application_goes_on_writing(staged, mode):
    with application(mode) as db:
        read = subprocess.list2cmdline(sql("SELECT x FROM t"))
        result = staged.call_during(read, lambda: db.execute("INSERT INTO t VALUES (2)"))
        assert (result.outcome, result.changes, rows()) == ("applied", (), "ok 1 2")


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
@pytest.mark.parametrize("write", ["INSERT INTO t VALUES (9)", "DELETE FROM t"])
def test_a_write_to_a_database_in_use_is_held_and_no_yes_loses_a_row(staged, mode, write):
    records = staged.records()
    with application(mode) as db:
        held = staged.call(sql(write))
        assert (held.outcome, "open for writing" in held.message) == ("held", True)
        assert records.allow(held.question).question == held.question
        db.execute("INSERT INTO t VALUES (2)")
    refused = records.allow(held.question)
    assert (refused.outcome, "run it again" in refused.summary(), rows()) == ("refused", True, "ok 1 2")  # fmt: skip


def test_a_write_to_a_closed_database_lands_and_its_undo_spares_a_later_log(staged):
    with application():
        pass
    staged.ok(sql("INSERT INTO t VALUES (2)"))
    crash = "import os, sqlite3; db = sqlite3.connect('app.db'); db.execute('INSERT INTO t VALUES (3)'); db.commit(); os._exit(0)"  # fmt: skip
    subprocess.run([sys.executable, "-c", crash], check=True)
    with pytest.raises(FumehoodError, match=r"app\.db-wal changed since"):
        staged.records().undo()
    assert rows() == "ok 1 2 3"


@pytest.mark.parametrize("script", ["echo call >> d/log", "rm d/log", "mv d e", "rm -r d"])
def test_a_file_that_is_open_for_writing_waits_until_it_is_closed(staged, script):
    staged.write({"d/log": "1\n"})
    records, before = staged.records(), staged.snapshot()
    with open("d/log", "a"):
        held = staged.call(f"{script}; touch other")
        assert "another program has d/log open for writing" in held.message
        assert (records.allow(held.question).outcome, staged.snapshot()) == ("held", before)
    assert records.allow(held.question).outcome == "applied"


@pytest.mark.meets_rights
def test_a_reader_or_a_change_of_mode_is_no_obstacle_and_an_undo_waits_too(staged):
    staged.write({"read": "1", "log": ""})
    with open("read") as reader, open("log", "a", buffering=1) as log:
        fcntl.flock(reader, fcntl.LOCK_SH)
        staged.ok("echo 2 > read; chmod 600 log; touch log")
        print("kept", file=log)
    with open("read", "a"):
        done = staged.cli("undo")
        assert (done.returncode, "open for writing" in done.stderr) == (77, True)
    staged.records().undo()
    assert staged.snapshot() == {"read": ("file", 0o644, b"1"), "log": ("file", 0o644, b"kept\n")}


@pytest.mark.parametrize("script", ["echo call > d/a", "rm -r d"])
def test_a_program_that_opens_the_file_in_the_last_moment_loses_nothing(hood, monkeypatch, script):
    hood.write({"d/a": ""})
    swap, opened = ApplyTransaction._swap, []

    def opens_first(self, tree):
        opened.append(os.open("d/a", os.O_WRONLY))
        swap(self, tree)

    monkeypatch.setattr(ApplyTransaction, "_swap", opens_first)
    assert hood.call(script).outcome == "held"
    os.write(opened[0], b"mine")
    os.close(opened[0])
    assert hood.read("d/a") == "mine"


@pytest.mark.parametrize("then", ["", "git pack-refs --all", "git switch -qc other"])
def test_no_yes_drops_a_commit_that_the_user_made_since(hood, then):
    hood.repository({"a": "1", "b": "1"})
    held = hood.call("echo 2 > a; git commit -qam skill", skill=hood.skill())
    subprocess.run(f"echo 2 > b; git commit -qam mine; {then}", shell=True, check=True)
    done = hood.cli("approvals", "allow", held.question)
    assert (done.returncode, "run it again" in done.stderr) == (77, True)
    assert (hood.git("log", "--format=%s", "main"), hood.records().questions()) == ("mine\nfirst\n", [])  # fmt: skip


def test_no_yes_drops_a_commit_that_the_user_made_during_the_call(staged):
    staged.repository({"a": "1"})
    held = staged.call_during(
        "git commit -q --allow-empty -m call",
        lambda: staged.git("commit", "-q", "--allow-empty", "-m", "mine"),
    )
    assert staged.records().allow(held.question).outcome == "refused"
    assert staged.git("log", "--format=%s") == "mine\nfirst\n"


def test_no_yes_prunes_an_object_that_a_later_commit_uses(hood):
    hood.repository({"a": "1"})
    hood.write({"b": "unreferenced"})
    hood.git("hash-object", "-w", "b")
    held = hood.call("git prune", skill=hood.skill())
    hood.git("add", "b")
    hood.git("commit", "-qm", "mine")
    assert hood.records().allow(held.question).outcome == "refused"
    hood.git("fsck")


def test_changes_that_a_yes_could_not_apply_can_be_recovered(hood):
    hood.write({"a": "old"})
    records, held = hood.records(), hood.call("echo call > a", skill=hood.skill())
    hood.write({"a": "mine"})
    refused = records.allow(records.allow(held.question).question)
    assert (f"fumehood recover {held.id}" in refused.summary(), hood.read("a")) == (True, "mine")
    hood.write({"a": "old"})
    assert records.allow(records.recover().question).outcome == "applied"
    assert hood.read("a") == "call\n"


def test_a_restore_or_a_chmod_of_a_database_is_not_taken_for_a_read(staged):
    with application("DELETE") as db:
        db.execute("VACUUM INTO 'backup.db'")
        result = staged.call_during(
            "mv backup.db app.db", lambda: db.execute("INSERT INTO t VALUES (2)")
        )
        assert (result.outcome, rows(), os.path.exists("backup.db")) == ("held", "ok 1 2", True)
    with application():
        staged.ok("chmod 600 app.db*")
        assert {os.stat(f"app.db{end}").st_mode & 0o777 for end in ("", "-wal", "-shm")} == {0o600}

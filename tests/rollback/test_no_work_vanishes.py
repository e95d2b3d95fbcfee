"""Stopped calls, renamed workspaces, the cap, and cleaning up."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from fumehood import Records
from fumehood.rollback.store import retention
from support import in_thread, snapshot, write

WORK = "echo work > a; mkdir d; head -c 2M /dev/urandom > d/large; echo ready; sleep 60"


@pytest.mark.places("bwrap-overlay", "bwrap-mirror", "docker-copy")
def test_what_a_timed_out_call_wrote_is_recovered(anywhere):
    result = anywhere.call(WORK, timeout=2)
    assert (result.outcome, anywhere.snapshot()) == ("timeout", {})
    assert f"fumehood recover {result.id}" in result.message
    assert [(r["id"], r["files"]) for r in anywhere.json("recover", "--list")] == [(result.id, 2)]
    assert anywhere.cli("recover").returncode == 0
    assert (anywhere.read("a"), os.stat("d/large").st_size) == ("work\n", 2 << 20)
    assert (anywhere.json("recover", "--list"), anywhere.cli("recover").returncode) == ([], 78)
    assert anywhere.records().undo().checkpoint.id == result.id
    assert anywhere.snapshot() == {}


def test_what_an_interrupted_skill_wrote_goes_through_the_usual_judgement(hood):
    process = hood.start("exec", "--skill", hood.skill(), "sh", "-c", WORK)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert (process.wait(), "fumehood recover" in process.stderr.read()) == (130, True)
    assert (hood.cli("recover").returncode, hood.snapshot()) == (75, {})
    (question,) = hood.records().questions()
    assert hood.cli("gc", "--keep-days", 0).returncode == 0
    assert hood.records().allow(question.id).outcome == "applied"
    assert os.stat("d/large").st_size == 2 << 20


@pytest.mark.parametrize("script", ["echo > .env", "echo > secret"])
def test_recover_applies_nothing_that_the_call_could_not_have(hood, script):
    policy, before = hood.policy({"who": "*", "deny": {"write": ["secret"]}}), hood.snapshot()
    hood.call(f"touch fine; {script}; sleep 60", policy=policy, timeout=1)
    assert (hood.cli("recover").returncode, hood.snapshot()) == (77, before)


def test_recover_overwrites_no_later_edit_and_takes_an_id(hood):
    hood.write({"a": "old"})
    first, _ = (hood.call(f"echo call > {name}; sleep 60", timeout=0.7) for name in "ab")
    hood.write({"a": "mine"})
    assert [hood.cli("recover", key).returncode for key in ("nonsense", first.id[:6])] == [78, 75]
    assert hood.snapshot() == {"a": ("file", 0o644, b"mine")}


def test_a_call_that_wrote_nothing_leaves_nothing_and_the_oldest_go_past_the_cap(hood, monkeypatch):
    assert "recover" not in hood.call("sleep 60", timeout=0.2).summary()
    monkeypatch.setattr(retention, "MAX_RECOVERABLE", 2)
    ids = [hood.call(f"touch f{n}; sleep 60", timeout=0.7).id for n in range(3)]
    assert [kept.id for kept in hood.records().recoverable()] == ids[:0:-1]


def test_history_and_held_changes_follow_a_renamed_workspace(hood):
    hood.ok("echo 1 > a")
    held = hood.call("echo 2 > b", skill=hood.skill())
    (hood.base / "far").mkdir()
    hood.ws.rename(moved := hood.base / "far/moved")
    write(hood.ws, {"a": "1\n"})  # Another project, which looks just the same.
    os.chdir(hood.ws)
    assert (hood.json("log"), hood.cli("undo").returncode) == ([], 78)
    assert "another is there now" in hood.cli("approvals", "allow", held.question).stderr
    os.chdir(moved)
    assert [hood.cli(*words).returncode for words in (["undo"], ["approvals", "allow", held.question])] == [0, 0]  # fmt: skip
    assert (list(snapshot(moved)), list(hood.snapshot())) == (["b"], ["a"])


def test_a_workspace_that_is_swapped_during_a_call_is_a_conflict(staged):
    staged.write({"a": "ours", "../new/a": "theirs"})

    def swap():
        staged.ws.rename(staged.base / "old")
        (staged.base / "new").rename(staged.ws)

    result = staged.call_during("echo call > a; touch b", swap)
    assert (result.outcome, result.message[:9]) == ("held", "conflict:")
    assert staged.records().allow(result.question).outcome == "applied"
    assert (list(staged.snapshot()), staged.read("a"), staged.read("../old/a")) == (["a"], "theirs", "call\n")  # fmt: skip


def test_the_cap_takes_from_the_workspace_that_uses_most_and_says_so(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_MIB", "16")
    write(small := hood.base / "small", {})
    hood.ok("touch a", workspace=small)
    hood.write({"large": os.urandom(3 << 20)})
    edit = "printf {} | dd of=large conv=notrunc 2>/dev/null"
    notes = [" ".join(hood.call(edit.format(n)).notes) for n in range(6)]
    assert [f"old checkpoints of {hood.ws}" in note for note in notes] == [False] * 5 + [True]
    assert (len(hood.json("log")), "FUMEHOOD_CHECKPOINT_MIB" in hood.cli("log").stderr) == (3, True)
    assert [change.path for change in hood.records(small).undo().changes] == ["a"]


def test_an_apply_in_one_workspace_holds_up_only_those_that_overlap_it(hood):
    write(other := hood.base / "other", {})
    hood.write({"inner/x": ""})
    with hood.records()._history.lock(str(hood.ws)):
        inner = in_thread(lambda: hood.call("touch a", workspace=hood.ws / "inner"))
        assert in_thread(lambda: hood.call("touch a", workspace=other))().outcome == "applied"
        time.sleep(0.5)
        assert not (hood.ws / "inner/a").exists()
    assert inner().outcome == "applied"


def test_old_state_goes_by_itself_but_no_change_that_waits(hood):
    hood.ok("echo 1 > old")
    hood.call("touch stopped; sleep 60", timeout=0.7)
    held = hood.call("head -c 2M /dev/urandom > waiting", skill=hood.skill())
    with closing(sqlite3.connect(hood.state / "checkpoints.db")) as db, db:
        for table in ("checkpoints", "recoverable"):
            db.execute(f"UPDATE {table} SET created_ns = 0")
    hood.ok("true")
    assert len(hood.json("log")) == 1  # It is not due yet.
    os.utime(hood.state / "cleaned", (0, 0))
    hood.ok("true")
    with Records() as records:
        assert (records.log(), records.recoverable()) == ([], [])
        assert records.allow(held.question).outcome == "applied"
    assert os.stat("waiting").st_size == 2 << 20

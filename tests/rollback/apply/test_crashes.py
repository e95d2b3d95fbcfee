import itertools
import os
import shutil
import signal
import subprocess

import pytest

from fumehood import Records
from fumehood.sandbox.stage import collect
from support import LONG, in_thread, snapshot, with_tmpfs, write

# Dies by SIGKILL just before its nth step that could change something on disk.
DIES = """
import os, signal, sys
from fumehood import Records
n, action, *arguments = sys.argv[1:]
left, armed = int(n), action == "close"
STEPS = {"os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.symlink", "os.utime", "os.setxattr"}
def hook(event, details):
    global left, armed
    armed = armed or (event == "open" and str(details[0]).endswith(".draft"))
    if armed and event in STEPS:
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
getattr(Records(), action)(*arguments)
"""
SCRIPT = (
    "echo new > a; rm -r nested; rm f; mkdir -p f n/m; echo > f/x; rm -r d; ln -s a d;"
    "chmod 755 ro; echo > ro/x; chmod 555 ro n; chmod 750 kept"
)


@pytest.fixture
def held(hood):
    hood.write({"a": "old", "f": "file", "d/x": "1", "kept/x": "1", "ro/y": "1"})
    hood.write({"nested/.git/HEAD": "ref: refs/heads/main\n", "nested/src": "1"})
    (hood.ws / "ro").chmod(0o555)
    result = hood.call(SCRIPT, skill=hood.skill())
    assert (result.outcome, result.status) == ("held", 0)
    return result.question


def dies(hood, step, *action):
    status = hood.python(DIES, step, *action).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.meets_rights
def test_a_kill_at_each_step_leaves_all_or_nothing(hood, held):
    before = hood.snapshot()
    for step in itertools.count():
        assert dies(hood, step, "allow", held)
        with Records() as records:
            if hood.snapshot() != before:
                break
            assert records.log() == []
    after = hood.snapshot()
    assert step > 20
    assert (after["a"][2], "nested" in after, after["n"]) == (b"new\n", False, ("folder", 0o555))
    assert not any(".fumehood" in path for path in after)
    # It stands, although its question was never closed. A second yes does not apply it again.
    assert (hood.records().allow(held).outcome, len(hood.records().log())) == ("applied", 1)

    for step in itertools.count():
        killed = dies(hood, step, "undo")
        with Records() as records:
            undone = records.log()[0].undone
            assert hood.snapshot() == (before if undone else after)
            if undone:
                records.redo()
        if not killed:
            break
    assert hood.snapshot() == after


def until_swapped(hood, held):
    """Kill an apply when it has replaced `a`, and has more to do."""
    for step in itertools.count(15):
        assert dies(hood, step, "allow", held)
        if (hood.ws / "a").exists() and hood.read("a") == "new\n":
            return step
        Records().close()
    raise AssertionError


def test_recovery_can_itself_be_killed_at_each_step(hood, held):
    before, swapped = hood.snapshot(), until_swapped(hood, held)
    for step in itertools.count(0, 2):
        killed = dies(hood, step, "close")
        Records().close()
        assert hood.snapshot() == before
        if not killed:
            break
        assert dies(hood, swapped + 3, "allow", held)
    assert step > 10


def test_an_edit_made_after_the_kill_is_kept(hood, held):
    until_swapped(hood, held)
    hood.write({"a": "mine"})
    done, (aside,) = hood.cli("log", cold=True), hood.ws.glob("a.before-*")
    assert (done.returncode, hood.read("a"), aside.read_text()) == (0, "mine", "old")
    assert f"changed a since, so yours stays, and the earlier one is {aside.name}" in done.stderr


def test_a_workspace_that_was_moved_after_the_kill_is_put_right_where_it_is(hood, held):
    before = hood.snapshot()
    until_swapped(hood, held)
    hood.ws.rename(moved := hood.base / "moved")
    hood.ws.symlink_to("moved")
    write(hood.base / "other", {})
    hood.ok("touch x", workspace=hood.base / "other")
    Records(moved).close()
    assert snapshot(moved) == before


def test_git_sees_no_stray_file_after_the_kill(hood):
    hood.repository({"a": "old", "z": "old"})
    held = hood.call("echo new > a; echo new > z", skill=hood.skill()).question
    assert dies(hood, 3, "allow", held)
    assert list(hood.ws.glob(".fumehood-apply-*"))
    assert hood.git("status", "--porcelain") == ""


@pytest.mark.parametrize("full", ["workspace", "state"])
def test_a_full_disk_leaves_all_or_nothing(hood, full):
    """The same call, with ever more room, until it lands."""
    script = """
        echo old > a; echo old > z; "$@" exec true
        head -c 9M /dev/zero > "$FULL/filler" 2>/dev/null; size=$(stat -c %s "$FULL/filler")
        for room in $ROOMS; do
            truncate -s $((size - room * 1024)) "$FULL/filler"
            "$@" exec sh -c 'echo new > a; head -c 100K /dev/urandom > m; echo new > z'
            status=$?
            echo $status $(cat a z) $(ls -A | grep -v filler)
            [ $status = 0 ] && break
        done
        rm "$FULL/filler"; "$@" undo; echo $? $(cat a z) $(ls -A); "$@" audit verify >&2
    """
    place = {"workspace": hood.ws, "state": hood.state}[full]
    place.mkdir(exist_ok=True)
    prefix = [*with_tmpfs(place, 8 << 20), "--chdir", hood.ws, "sh", "-c", script, "sh"]
    rooms = "0 4 8 16 32 48 64 96 128 192 256 512 2048" if LONG else "0 16 64 192 2048"
    done = hood.cli(prefix=prefix, env=os.environ | {"FULL": str(place), "ROOMS": rooms})
    *failures, success, undone = done.stdout.splitlines()
    assert set(failures) == {"125 old old a z"}, done.stderr
    assert (success, undone, done.returncode) == ("0 new new a m z", "0 old old a z", 0)
    assert "No space left" in done.stderr


@pytest.mark.places("bwrap-overlay")
def test_eight_processes_in_one_workspace_lose_nothing(staged):
    staged.write({"count": "0"})
    worker = """
import sys
from fumehood import Conversation, Records
with Conversation() as conversation, Records() as records:
    for n in range(3):
        own = conversation.call(f"mkdir -p out/{n}; echo x > out/{n}/{sys.argv[1]}")
        assert own.outcome == "applied", own.summary()
        while (result := conversation.call("echo $(($(cat count) + 1)) > count")).outcome == "held":
            records.deny(result.question)
        assert result.outcome == "applied", result.summary()
"""
    workers = [in_thread(lambda n=n: staged.python(worker, n)) for n in range(8)]
    assert [ended().returncode for ended in workers] == [0] * 8
    assert (staged.read("count"), len(list(staged.ws.glob("out/*/*")))) == ("24\n", 24)
    records = staged.records()
    for _ in records.log():
        records.undo()
    assert staged.snapshot() == {"count": ("file", 0o644, b"0")}
    assert staged.cli("audit", "verify").returncode == 0
    subprocess.run(
        [shutil.which("git"), "-C", staged.state / "checkpoints/store.git", "fsck", "--strict"],
        check=True,
    )


@pytest.mark.parametrize("theirs", ["call\n", "other\n"])
def test_an_edit_that_lands_while_the_stage_is_collected_is_a_conflict(staged, monkeypatch, theirs):
    staged.write({"a": "old\n", "../next": theirs})
    entry_of = collect.entry_of

    def lands_first(status, path):
        if path == str(staged.ws / "a"):
            os.rename(staged.base / "next", path)
        return entry_of(status, path)

    monkeypatch.setattr(collect, "entry_of", lands_first)
    assert (staged.call("echo call > a").outcome, staged.read("a")) == ("held", theirs)

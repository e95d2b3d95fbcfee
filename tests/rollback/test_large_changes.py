"""New folders and large files, which land by rename and have no blobs."""

import errno
import os
import sqlite3
import tempfile

import pytest

from fumehood import FumehoodError
from fumehood.rollback.apply.copier import Copier
from fumehood.rollback.apply.transaction import ApplyTransaction
from fumehood.rollback.changesets import BLOB_FILES
from fumehood.rollback.store.checkpoints import CheckpointLog
from support import in_thread

TREE = f"mkdir -p t/sub; for n in $(seq {BLOB_FILES + 1}); do echo $n > t/sub/$n; done"
LARGE = "head -c 2M /dev/urandom > large"


@pytest.fixture(params=["beside the state", "on another file system"])
def placed(request, hood):
    if request.param == "beside the state":
        yield hood
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        hood.ws = type(hood.ws)(folder)
        os.chdir(folder)
        yield hood


def stored(hood):
    return sum(file.stat().st_size for file in (hood.state / "checkpoints").rglob("*") if file.is_file())  # fmt: skip


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.meets_rights
def test_they_are_applied_undone_and_redone(placed, held):
    result = placed.call(
        f"{TREE}; {LARGE}; chmod 555 t/sub", skill=placed.skill() if held else None
    )
    records = placed.records()
    if held:
        assert ("added", "+7") in records.question_diff(result.question)
        records.allow(result.question)
    after = placed.snapshot()
    assert (len(after), stored(placed) < 100_000) == (BLOB_FILES + 4, True)
    assert ("added", "+7") in records.diff()
    placed.ok("chmod 755 t/sub; mv t u; rm large")
    for _ in range(2):
        assert ([records.undo(), placed.snapshot()][1], [records.undo(), placed.snapshot()][1]) == (after, {})  # fmt: skip
        assert [records.redo(), placed.snapshot()][1] == after
        records.redo()
        assert sorted(os.listdir()) == ["u"]


def test_undo_works_back_through_a_later_edit_and_forward_again(placed):
    placed.ok(f"{TREE}; {LARGE}")
    placed.ok("echo edit > t/sub/7; touch t/sub/8; ln t/sub/9 link; echo >> large")
    records, after = placed.records(), placed.snapshot()
    for _ in range(2):
        records.undo(), records.undo()
        assert placed.snapshot() == {}
        records.redo(), records.redo()
        assert placed.snapshot() == after


@pytest.mark.parametrize("path", ["t/sub/7", "large"])
def test_an_edit_that_keeps_the_size_and_time_still_stops_the_undo(hood, path):
    hood.ok(f"{TREE}; {LARGE}")
    was = os.stat(path)
    with open(path, "r+b") as file:
        file.write(b"XX")
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    with pytest.raises(FumehoodError, match=f"{path} changed since"):
        hood.records().undo()


def test_a_file_that_the_user_added_stays_when_the_folder_is_undone(hood):
    hood.ok(TREE)
    hood.write({"t/sub/mine": "1"})
    after = hood.snapshot()
    hood.records().undo()
    assert sorted(hood.snapshot()) == ["t", "t/sub", "t/sub/mine"]
    hood.records().redo()
    assert hood.snapshot() == after


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("echo > t/sub/.env", "refused"),
        ("echo > t/sub/ID_RSA", "refused"),
        ("echo > t/sub/a.csv", "refused"),
        ("echo > t/sub/a.sql", "held"),
        ("mkdir t/sub/.vscode; echo > t/sub/.vscode/tasks.json", "held"),
        ("mkdir -p t/.git/hooks; echo > t/.git/hooks/pre-commit", "held"),
        ("ln -s /etc/passwd t/sub/link", "held"),
    ],
)
def test_no_entry_of_a_new_folder_escapes_the_rules(staged, script, outcome):
    policy = staged.policy({"who": "*", "deny": {"write": ["**/*.csv"]}, "ask": {"write": ["t/*/*.sql"]}})  # fmt: skip
    assert (staged.call(f"{TREE}; {script}", policy=policy).outcome, staged.snapshot()) == (outcome, {})  # fmt: skip


@pytest.mark.meets_rights
def test_what_never_lands_does_not_travel_with_its_folder(staged):
    staged.write({"old/a": "1"})
    extras = "mkfifo t/pipe; mkdir t/__pycache__; echo > t/__pycache__/a.pyc; chmod 4755 t/sub/1; mv old t/old"  # fmt: skip
    staged.ok(f"{TREE}; {extras}")
    assert (sorted(os.listdir("t")), os.stat("t/sub/1").st_mode & 0o7777) == (["old", "sub"], 0o755)
    assert [os.listxattr(path) for path in ("t", "t/old", "t/old/a")] == [[]] * 3


def test_a_descriptor_that_another_call_was_given_writes_nothing_to_the_workspace(staged):
    """Calls of one chain share a /tmp, and so can pass descriptors through a socket there."""
    keeps = """
import os, socket, sys, time
server = socket.socket(socket.AF_UNIX); server.bind("/tmp/s"); server.listen()
_, (folder,), _, _ = socket.recv_fds(server.accept()[0], 1, 1)
while not os.path.exists("/tmp/go"): time.sleep(0.01)
try: os.close(os.open("planted", os.O_CREAT, dir_fd=folder))
except OSError: pass
"""
    gives = """
import os, socket, time
while not os.path.exists("/tmp/s"): time.sleep(0.01)
time.sleep(0.05); client = socket.socket(socket.AF_UNIX); client.connect("/tmp/s")
socket.send_fds(client, [b"x"], [os.open("t", os.O_RDONLY)])
"""
    conversation = staged.conversation()
    keeper = in_thread(lambda: conversation.call(["python3", "-c", keeps], timeout=60))
    given = conversation.call(["sh", "-c", f'{TREE}; python3 -c "$0"', gives], timeout=60)
    (conversation._gate.confinement._folders[0].tmp / "go").touch()
    assert (given.outcome, given.status, keeper().status, os.listdir("t")) == ("applied", 0, 0, ["sub"])  # fmt: skip


@pytest.mark.as_root
def test_a_new_folder_inherits_the_group_of_the_folder_that_it_is_in(hood):
    os.chown(hood.ws, -1, 64002)
    hood.ws.chmod(0o2775)
    hood.ok(TREE)
    assert os.stat("t/sub/7").st_gid == 64002


def test_removing_build_output_or_renaming_a_folder_is_no_bulk_delete(hood):
    hood.write({f"{top}/{n}": str(n) for top in ("build", "src") for n in range(101)})
    hood.write({".gitignore": "/build\n"})
    outcomes = [hood.call(script).outcome for script in ("rm -r build", "mv src lib", "rm -r lib")]
    assert outcomes == ["applied", "applied", "held"]


def test_a_redo_does_not_hide_an_edit_of_the_users_from_an_earlier_undo(hood):
    first, records = hood.call(LARGE), hood.records()
    with open("large", "r+b") as file:
        file.write(b"mine")
    hood.ok("printf call | dd of=large seek=9 bs=1 conv=notrunc")
    records.undo(), records.redo()
    with pytest.raises(FumehoodError, match="large changed since"):
        records.undo(first.id)


def test_an_undo_that_finds_the_disk_full_can_be_tried_again(hood, monkeypatch):
    hood.write({".gitignore": "t"})
    hood.ok(TREE)
    before, records, mkdir = hood.snapshot(), hood.records(), os.mkdir
    hood.ok(f"rm -r t; {LARGE}")

    def fills_up(*_):
        patch.setattr(os, "mkdir", no_room)
        raise sqlite3.OperationalError("database or disk is full")

    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointLog, "toggle_undone", fills_up)
        with pytest.raises(FumehoodError):
            records.undo()
    records.undo()
    assert (hood.snapshot(), os.mkdir) == (before, mkdir)


@pytest.mark.parametrize("held", [False, True])
def test_ctrl_c_while_changes_land_or_are_held_loses_none(hood, monkeypatch, held):
    hood.write({"edited": "old"})
    owner, name = (Copier, "put") if held else (ApplyTransaction, "_check")
    real = getattr(owner, name)

    def interrupted(*arguments, **options):
        real(*arguments, **options)
        monkeypatch.setattr(owner, name, real)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)
    script = f"{TREE}; {LARGE}; mkdir s; echo 1 > s/a; echo new > edited"
    result, records = hood.call(script, skill=hood.skill() if held else None), hood.records()
    assert (result.outcome, list(hood.snapshot())) == ("interrupted", ["edited"])
    result = records.recover()
    assert (records.allow(result.question) if held else result).outcome == "applied"
    assert (len(hood.snapshot()), hood.read("edited")) == (BLOB_FILES + 7, "new\n")


def test_the_diff_shows_a_change_that_keeps_the_size_and_time(hood):
    hood.write({"tool": b"\1\0" * (1 << 20)})
    script = "touch -r tool /tmp/t; echo changed > tool; truncate -s 2M tool; touch -r /tmp/t tool"
    lines = hood.records().question_diff(hood.call(script, skill=hood.skill()).question)
    assert any("Binary content" in text for _, text in lines)


def test_a_removed_file_is_kept_apart_from_its_name_outside_the_workspace(hood):
    hood.write({"../store": (content := b"\0" * (2 << 20))})
    os.link("../store", "large")
    hood.ok("rm large")
    with open("../store", "r+b") as file:
        file.write(b"edited")
    hood.records().undo()
    assert (hood.ws / "large").read_bytes() == content

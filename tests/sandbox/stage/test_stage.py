"""What overlays do differently from a plain folder, each made right, on both kinds of stage."""

import os
import sqlite3
import tempfile

import pytest

from fumehood.sandbox.stage.overlay import can_hold_upper_layer
from support import with_tmpfs, write


def changes(result):
    assert result.status == 0, result.stderr
    return {change.path: change.change for change in result.changes}


@pytest.mark.parametrize(
    "command", ['python3 -c \'import os; os.rename("d", "e")\'', "git mv d e", "env -i /bin/mv d e"]
)
@pytest.mark.meets_rights
def test_an_existing_folder_can_be_renamed(staged, command):
    staged.repository({"d/a": "1", "d/sub/b": "2"})
    (staged.ws / "d/sub").chmod(0o555)
    before = staged.snapshot()
    staged.ok(command)
    after = staged.snapshot()
    assert {k[1:]: v for k, v in after.items() if k[0] in "de"} == {
        k[1:]: v for k, v in before.items() if k[0] == "d"
    }
    assert "d" not in after


def test_a_rename_that_must_fail_fails_as_it_would_outside(staged):
    staged.write({"d/a": "1", "e/b": "2"})
    result = staged.call('python3 -c \'import os; os.rename("d", "e")\'')
    assert (b"Directory not empty" in result.stderr, result.changes) == (True, ())


@pytest.mark.as_root
def test_files_of_another_user_can_be_written_and_keep_their_owner(hood):
    hood.write({"theirs/a": "1"})
    for path in ("theirs", "theirs/a"):
        os.chown(hood.ws / path, 64001, 64002)
    hood.ok("echo 2 >> theirs/a; touch theirs/new")
    hood.ok("rm -r theirs")
    hood.records().undo()
    owners = [(s.st_uid, s.st_gid) for s in map(os.stat, ["theirs", "theirs/a"])]
    assert (hood.read("theirs/a"), owners) == ("12\n", [(64001, 64002)] * 2)


def test_a_mount_inside_the_workspace(hood):
    (hood.ws / "m").mkdir()
    script = 'echo 1 > m/a && "$@" exec -- sh -c "echo 2 >> m/a; mv m/a m/b; touch c" && cat m/b; ls; "$@" undo; ls m'
    done = hood.cli(prefix=[*with_tmpfs(hood.ws / "m", 1 << 20), "sh", "-c", script, "sh"])
    assert done.stdout == "1\n2\nc\nm\na\n", done.stderr


def test_deleted_and_replaced_folders_are_expanded(staged):
    staged.write(
        {
            "gone/x/a": "1",
            "redone/a": "1",
            "redone/s/b": "2",
            "redone/same": "s",
            "dir/a": "1",
            "file": "f",
        }
    )
    script = (
        "rm -r gone redone dir file; mkdir -p redone/s file; printf s > redone/same; echo > dir"
    )
    found = changes(staged.call(f"{script}; touch redone redone/s"))
    assert found == {
        **dict.fromkeys(
            ["gone", "gone/x", "gone/x/a", "redone/a", "redone/s/b", "dir/a"], "delete"
        ),
        **dict.fromkeys(["dir", "file", "redone", "redone/s", "redone/same"], "modify"),
    }


@pytest.mark.parametrize("script", ["rm -r d", "rm -r d; mkdir d", "rm -r d; echo > d", "mv d e"])
def test_every_descendant_is_judged_and_checked_for_conflicts(staged, script):
    staged.write({"d/x/keep.md": "1"})
    policy = staged.policy({"who": "*", "deny": {"write": ["d/**/*.md"]}})
    assert [d.target for d in staged.call(script, policy=policy).denials] == ["d/x/keep.md"]
    result = staged.call_during(script, lambda: staged.write({"d/x/mine": "2"}))
    assert (result.outcome, staged.read("d/x/mine")) == ("held", "2")


def test_opening_a_file_for_writing_is_no_change(staged):
    db = sqlite3.connect("data.db")
    db.execute("CREATE TABLE t (x)")
    db.close()
    staged.write({"a": "1"})
    script = (
        "import sqlite3; sqlite3.connect('data.db').execute('SELECT * FROM t'); open('a', 'r+')"
    )
    result = staged.call(["python3", "-c", script], skill=staged.skill())
    assert (result.outcome, result.changes) == ("applied", ())


@pytest.mark.meets_rights
def test_the_workspace_keeps_its_mode(staged):
    staged.ws.chmod(0o751)
    assert staged.ok("stat -c %a .; chmod 777 .; touch a") == "751\n"
    assert staged.ws.stat().st_mode & 0o777 == 0o751


@pytest.mark.meets_rights
def test_folders_and_files_of_mode_000(staged):
    staged.write({"old/a": "1"})
    before = staged.snapshot()
    staged.ok("rm -r old; mkdir -p old n/m; echo 1 > n/m/f; chmod 0 n/m/f n/m n old")
    assert staged.snapshot() == {
        **dict.fromkeys(["old", "n", "n/m"], ("folder", 0)),
        "n/m/f": ("file", 0, b"1\n"),
    }
    staged.records().undo()
    assert staged.snapshot() == before
    assert list(staged.state.glob("scratch/*")) == []


@pytest.mark.parametrize(
    "script",
    ["rm -rf d", "mv d e", "echo x > d/.env", "rm d/.env", "mv d/.env a", "chmod 600 d/.env", "ln d/.env b",
     "python3 -c 'import os; os.rename(\"d\", \"e\")'"],
)  # fmt: skip
def test_no_change_touches_a_hidden_file(staged, script):
    staged.write({"d/.env": "CANARY"})
    before = staged.snapshot()["d/.env"]
    staged.call(script)
    after = staged.snapshot()
    assert after["d/.env"] == before
    assert [
        path for path, state in after.items() if path.endswith(".env") or b"CANARY" in state
    ] == ["d/.env"]


@pytest.mark.meets_rights
def test_no_socket_fifo_or_setuid_bit_lands(staged):
    script = (
        "mkfifo p; python3 -c 'import socket; socket.socket(1).bind(\"s\")'; echo > x; chmod 6755 x"
    )
    result = staged.call(script)
    assert staged.snapshot() == {"x": ("file", 0o755, b"\n")}
    assert "left out" in result.summary()


def test_a_file_that_is_hard_linked_from_outside_is_not_written_through(staged):
    write(staged.home, {"mine": "1"})
    os.link(staged.home / "mine", "a")
    staged.ok("echo 2 >> a")
    assert ((staged.home / "mine").read_text(), staged.read("a")) == ("1", "12\n")


def test_a_link_replaced_by_a_folder_is_not_followed(staged):
    (staged.ws / "l").symlink_to(staged.home)
    before = sorted(os.listdir(staged.home))
    staged.ok("rm l; mkdir l; echo x > l/.gitconfig2")
    assert (sorted(os.listdir(staged.home)), (staged.ws / "l").is_symlink()) == (before, False)


def test_odd_names_and_times_survive(staged):
    names = ["a b", "-rf", "new\nline", "é", os.fsdecode(b"\xff\xfe"), "x" * 255, "a:b,c\\"]
    staged.ok(["touch", "-d", "2001-01-01 UTC", "--", *names])
    assert {name: os.stat(name).st_mtime for name in os.listdir()} == dict.fromkeys(
        names, 978307200
    )
    staged.records().undo()
    assert staged.snapshot() == {}


def test_a_workspace_with_an_odd_name(staged):
    workspace = staged.base / os.fsdecode(b"a b:c,d\\e\n\xff")
    write(workspace, {"a": "1", ".env": "CANARY"})
    assert staged.ok("cat a .env; echo 2 > b", workspace=workspace) == "1"
    assert [change.path for change in staged.records(workspace).undo().changes] == ["b"]


@pytest.mark.meets_rights
def test_a_refused_call_leaves_nothing_for_the_next(staged):
    staged.write({"a": "1", "d/b": "2"})
    conversation = staged.conversation()
    script = 't=$(stat -c %y a); printf X > a; touch -d "$t" a; chmod 700 d; rm d/b; touch new .env'
    assert conversation.call(script).outcome == "refused"
    assert conversation.call("cat a d/b; ls -A; stat -c %a d").stdout == b"12a\nd\n755\n"
    staged.write({"a": "3"})
    assert conversation.call("cat a").stdout == b"3"


def test_the_upper_layer_is_beside_the_workspace_or_else_in_memory(hood, has_overlay):
    if not has_overlay:
        pytest.skip("this bubblewrap has no --overlay")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        usable = can_hold_upper_layer(folder)

    def size_of_stage(limit, workspace):
        policy = hood.policy({"who": "*", "limits": {"disk": limit}})
        return int(hood.ok("stat -f -c %b .", policy=policy, workspace=workspace))

    memory, disk = (os.statvfs(folder).f_blocks for folder in ("/dev/shm", hood.base))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        sizes = [size_of_stage(*case) for case in [("1MiB", hood.ws), ("1MiB", elsewhere), ("1PiB", elsewhere)]]  # fmt: skip
    assert sizes == [disk, memory if usable else disk, disk]


def test_a_write_through_mmap_is_seen_when_the_state_is_in_memory(staged, monkeypatch):
    staged.write({"a": "old"})
    script = "import mmap; f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0]; m[:] = b'new'"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        monkeypatch.setenv("FUMEHOOD_HOME", state)
        staged.ok(["python3", "-c", script])
    assert staged.read("a") == "new"


def test_what_lands_is_read_only_after_the_last_writer_is_dead(staged):
    conversation = staged.conversation()
    for n in range(15):
        result = conversation.call(
            f"(while :; do echo x >> f{n}; done) & until [ -s f{n} ]; do :; done"
        )
        assert result.outcome == "applied", result.summary()
    assert staged.records().undo().changes[0].path == "f14"

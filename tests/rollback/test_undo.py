import os
import sqlite3

import pytest

from fumehood import FumehoodError
from support import snapshot, write

LINES = "".join(f"{n}\n" for n in range(1, 10))


def test_log_diff_undo_and_redo_of_any_checkpoint(hood):
    first, second = (hood.call(f"echo {name} > {name}") for name in "ab")
    assert [(c["id"], c["undone"]) for c in hood.json("log")] == [
        (second.id, False),
        (first.id, False),
    ]
    assert "+b\n" in hood.cli("diff").stdout
    assert "+++ b/a\n" in hood.cli("diff", first.id[:5]).stdout
    for command, code, left in [
        (["undo", first.id], 0, ["b"]),
        (["undo", first.id], 78, ["b"]),
        (["undo"], 0, []),
        (["undo"], 78, []),
        (["redo"], 0, ["b"]),
        (["redo"], 0, ["a", "b"]),
        (["redo"], 78, ["a", "b"]),
        (["undo", "nonsense"], 78, ["a", "b"]),
        (["-C", hood.home, "undo", first.id], 78, ["a", "b"]),
    ]:
        assert (hood.cli(*command).returncode, sorted(hood.snapshot())) == (code, left)


def test_ignored_files_are_left_alone_or_restored(hood):
    hood.repository({".gitignore": "data/\n*.bin\n"})
    big = os.urandom(1 << 20) * 40
    hood.write({"data/keep": "1", "big.bin": big})
    before = hood.snapshot()
    hood.ok("echo x > big.bin; touch new")
    hood.records().undo()
    assert hood.snapshot() == before


def test_what_cannot_be_kept_is_asked_about_before_it_lands(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_MIB", "4")
    hood.write({"huge": os.urandom(2 << 20), "small": "1", "d/x": ""})
    os.mkfifo("d/pipe")
    result, records = hood.call("rm -r huge small d"), hood.records()
    items = records.question(result.question).items
    assert {item.target: "cannot be undone" in item.rule for item in items} == {
        "huge": True,
        "d/pipe": True,
    }
    records.allow(result.question)
    assert (records.undo().unrestored, sorted(hood.snapshot())) == (
        ("d/pipe", "huge"),
        ["d", "d/x", "small"],
    )


@pytest.mark.meets_rights
def test_the_users_own_work_is_kept(hood):
    hood.write({"a": LINES, "b": "b", "mode": "m", "gone/x": "1", "dir/x": ""})
    hood.ok("sed -i s/2/call/ a; echo 2 >> mode; mkdir new; touch new/x; rm gone/x; chmod 700 dir")
    hood.write({"a": hood.read("a").replace("8", "user"), "b": "mine", "new/mine": "mine"})
    os.chmod("mode", 0o600)
    os.chmod("dir", 0o750)
    os.rmdir("gone")
    assert hood.records().undo().merged == ("a", "dir", "mode")
    found = hood.snapshot()
    assert {path: state[2].decode() for path, state in found.items() if state[0] == "file"} == {
        "a": LINES.replace("8", "user"),
        "b": "mine",
        "mode": "m",
        "new/mine": "mine",
        "gone/x": "1",
        "dir/x": "",
    }
    assert (found["mode"][1], found["dir"][1]) == (0o600, 0o750)
    hood.records().redo()
    assert hood.read("a") == LINES.replace("8", "user").replace("2", "call")


@pytest.mark.parametrize(
    ("script", "mine"),
    [("sed -i s/2/call/ a", "user"), ("rm a", "again"), ("rm a; mkdir a", None)],
)
def test_edits_that_clash_refuse_the_whole_undo(hood, script, mine):
    hood.write({"a": LINES})
    hood.ok(f"{script}; touch b")
    hood.write({"a": LINES.replace("2", mine)} if mine else {"a/mine": "x"})
    before = hood.snapshot()
    done = hood.cli("undo")
    assert (done.returncode, done.stderr[:11], hood.snapshot()) == (77, "fumehood: a", before)


def test_undo_follows_no_link_that_has_taken_a_folders_place(hood):
    hood.write({"d/a": "1"})
    hood.ok("rm d/a")
    os.rmdir("d")
    os.symlink(hood.home, "d")
    with pytest.raises(FumehoodError, match="d changed"):
        hood.records().undo()
    assert not (hood.home / "a").exists()


def test_a_commit_is_undone_after_the_hosts_git_has_refreshed_the_index(hood):
    hood.repository({"a": "1"})
    hood.ok("echo 2 > a; git commit -qam second")
    index = (hood.ws / ".git/index").read_bytes()
    hood.git("status")
    assert (hood.ws / ".git/index").read_bytes() != index
    hood.records().undo()
    assert (hood.git("log", "--format=%s"), hood.git("status", "--short")) == ("first\n", "")


@pytest.mark.parametrize("by", ["the user", "a held call"])
def test_undo_keeps_git_objects_that_later_work_rests_on(hood, by):
    hood.repository({"a": "1"})
    hood.ok("git update-ref refs/heads/t $(git commit-tree -m t HEAD^{tree} -p HEAD)")
    held = (
        hood.call("git branch u t; touch .envrc")
        if by == "a held call"
        else hood.git("branch", "u", "t")
    )
    hood.records().undo()
    if held:
        hood.records().allow(held.question)
    hood.git("fsck", "--no-dangling")
    assert hood.git("log", "--format=%s", "u") == "t\nfirst\n"


def test_with_the_home_folder_as_workspace_the_store_never_captures_itself(hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_HOME")
    write(hood.home, {".ssh/config": "CANARY", "notes": "1"})
    for _ in range(2):
        seen = hood.ok(
            "echo 2 >> notes; cat .ssh/config .local/share/fumehood/*; true", workspace=hood.home
        )
        assert seen == ""
    state = hood.home / ".local/share/fumehood"
    assert (state.stat().st_mode & 0o777, [c.files for c in hood.records(hood.home).log()]) == (
        0o700,
        [1, 1],
    )
    assert hood.call("echo x >> .bashrc", workspace=hood.home).outcome == "held"


def test_disk_use_has_a_cap_and_gc_spares_what_is_held(hood, monkeypatch):
    def store_size():
        return sum(
            len(s[2]) for s in snapshot(hood.state / "checkpoints").values() if s[0] == "file"
        )

    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_MIB", "2")
    held = hood.call("echo waiting > w", skill=hood.skill())
    for n in range(12):
        hood.ok(f"head -c 400K /dev/urandom > f{n}")
        assert store_size() < 2.1 * 2**20
    assert hood.records().undo().changes[0].path == "f11"
    assert hood.cli("gc").returncode == 0
    assert hood.json("log")
    assert hood.cli("gc", "--keep-days", 0).returncode == 0
    assert (hood.json("log"), store_size() < 10_000, list(hood.state.glob("homes/*"))) == (
        [],
        True,
        [],
    )
    hood.records().allow(held.question)
    assert hood.read("w") == "waiting\n"


def test_attributes_of_a_replaced_file_are_kept(hood):
    hood.write({"a": "1"})
    os.setxattr("a", "user.note", b"mine")
    hood.ok("echo 2 >> a")
    assert os.getxattr("a", "user.note") == b"mine"


def test_data_of_a_newer_fumehood_is_refused_and_left_alone(hood):
    hood.ok("touch a")
    db = sqlite3.connect(hood.state / "checkpoints.db")
    db.execute("PRAGMA user_version = 99")
    db.close()
    done = hood.cli("undo")
    assert (done.returncode, "newer fumehood" in done.stderr, list(hood.snapshot())) == (
        125,
        True,
        ["a"],
    )

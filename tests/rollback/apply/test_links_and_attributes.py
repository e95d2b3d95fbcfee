"""Hard links, holes and user attributes land, and are undone."""

import os

import pytest

from support import write


def linked(*paths):
    return len({os.stat(path).st_ino for path in paths}) == 1


@pytest.fixture
def pair(staged):
    staged.write({"a": "1\n"})
    os.mkdir("d")
    os.link("a", "d/b")
    return staged


def test_a_new_hard_link_is_one(staged):
    staged.write({"a": "1"})
    inode = os.stat("a").st_ino
    staged.ok("ln a b; echo 2 > c; mkdir d; ln c d/e")
    assert (linked("a", "b"), linked("c", "d/e"), os.stat("a").st_ino) == (True, True, inode)
    staged.records().undo()
    assert (os.listdir(), os.stat("a").st_nlink) == (["a"], 1)
    staged.records().redo()
    assert (linked("a", "b"), linked("c", "d/e")) == (True, True)


@pytest.mark.parametrize("script", ["echo 2 >> a", "echo 2 >> a; touch new a", "echo 2 >> a; cat a > new"])  # fmt: skip
def test_a_write_reaches_every_name(pair, script):
    result = pair.call(script)
    assert result.outcome == {"overlay": "held"}.get(pair.stage, "applied")
    if result.question:
        assert "hard link" in result.message
        assert pair.records().allow(result.question).outcome == "applied"
    assert (pair.read("d/b"), linked("a", "d/b")) == ("1\n2\n", True)
    pair.records().undo()
    assert (pair.read("d/b"), linked("a", "d/b")) == ("1\n", True)


@pytest.mark.parametrize("script", ["sed -i s/1/2/ a", "rm a; echo 2 > a"])
def test_replacing_one_name_leaves_the_other_and_asks_nothing(pair, script):
    pair.ok(script)
    assert (pair.read("a"), pair.read("d/b"), os.stat("d/b").st_nlink) == ("2\n", "1\n", 1)
    pair.records().undo()
    assert (pair.read("a"), linked("a", "d/b")) == ("1\n", True)


@pytest.mark.parametrize(
    ("script", "names"),
    [("mv a c", ("c", "d/b")), ("mv d e", ("a", "e/b")), ("chmod 600 a; touch a", ("a", "d/b"))],
)
@pytest.mark.meets_rights
def test_renaming_or_chmod_keeps_the_link(pair, script, names):
    pair.ok(script)
    assert (linked(*names), os.stat(names[0]).st_nlink) == (True, 2)
    pair.records().undo()
    assert (linked("a", "d/b"), os.stat("a").st_mode & 0o777) == (True, 0o644)


def test_a_removed_name_comes_back_even_if_the_other_has_gone_since(pair):
    assert [change.path for change in pair.call("rm a").changes] == ["a"]
    os.unlink("d/b")
    pair.records().undo()
    assert pair.read("a") == "1\n"


@pytest.mark.parametrize("script", ["echo 2 >> a", "chmod 777 a", "ln a c; echo 2 >> c"])
def test_no_name_of_a_file_escapes_the_rules(pair, script):
    policy = pair.policy({"who": "*", "deny": {"write": ["d/**"]}})
    before = pair.snapshot()
    assert ([d.target for d in pair.call(script, policy=policy).denials], pair.snapshot()) == (["d/b"], before)  # fmt: skip


@pytest.mark.parametrize("script", ["echo 2 >> a", "chmod 777 a"])
def test_another_name_of_a_hidden_file_is_hidden_too(staged, script):
    staged.write({".env": "1"})
    os.link(".env", "a")
    before, result = staged.snapshot(), staged.call(script)
    assert (result.status, result.changes, staged.snapshot()) == (1, (), before)
    assert [(d.action, d.target) for d in result.denials] == [("write", "a")]


@pytest.mark.parametrize("script", ["echo 2 >> a", "chmod 777 a"])
def test_a_name_outside_is_left_as_it_is_and_that_is_said(staged, script):
    write(staged.ws, {(other := "../home/mine"): "1"})
    os.link(other, "a")
    result = staged.call(script)
    assert (result.outcome, staged.read(other), os.stat(other).st_mode & 0o777) == ("applied", "1", 0o644)  # fmt: skip
    assert "hard links outside the workspace were not changed" in result.summary()


@pytest.mark.meets_rights
def test_holes_and_attributes_are_kept_and_undone(staged):
    def state(path):
        return os.stat(path).st_size, os.stat(path).st_blocks, {n: os.getxattr(path, n) for n in os.listxattr(path)}  # fmt: skip

    with open("old", "wb") as file:
        file.write(b"x")
        file.truncate(1 << 26)
    os.mkdir("d")
    os.setxattr("old", "user.gone", b"1")
    before = state("old")
    script = """
import os
for name, size in ("new", 1 << 36), ("old", 1 << 26):
    with open(name, "ab") as file:
        file.truncate(size)
        file.write(b"y")
    os.setxattr(name, "user.note", b"\\xff\\0")
os.removexattr("old", "user.gone"); os.setxattr("d", "user.note", b"folder")
"""
    staged.ok(["python3", "-c", script])
    after = [state(name) for name in ("new", "old", "d")]
    assert [(size, blocks <= 24, names) for size, blocks, names in after[:2]] == [
        (size + 1, True, {"user.note": b"\xff\0"}) for size in (1 << 36, 1 << 26)
    ]
    assert "attribute user.note = folder" in staged.cli("diff").stdout
    staged.records().undo()
    assert (state("old"), os.listxattr("d"), os.path.exists("new")) == (before, [], False)
    staged.records().redo()
    assert [state(name) for name in ("new", "old", "d")] == after


@pytest.mark.meets_rights
def test_a_name_in_a_read_only_folder_gets_the_new_time_too(pair):
    os.chmod("d", 0o555)
    pair.ok("touch -d @7 a")
    assert (os.stat("d/b").st_mtime, linked("a", "d/b"), os.stat("d").st_mode & 0o777) == (7, True, 0o555)  # fmt: skip

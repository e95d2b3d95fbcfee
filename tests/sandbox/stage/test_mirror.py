"""A mirror, and its copy in a container, hold all that a program can observe."""

import json
import os
import shutil
import subprocess

import pytest

from fumehood.sandbox.stage.mirror import Mirror

OBSERVE = r"""
import json, os, stat, sys
os.chdir(sys.argv[1])
paths = sorted([".", *(f"{top}/{name}" for top, *names in os.walk(".") for name in sum(names, []))])
found = {}
for path in paths:
    s = os.lstat(path)
    facts = {"mode": s.st_mode, "mtime": s.st_mtime_ns}
    facts["xattrs"] = {n: os.getxattr(path, n).hex() for n in os.listxattr(path, follow_symlinks=False) if n.startswith("user.")}
    if not stat.S_ISDIR(s.st_mode):
        facts["names"] = [other for other in paths if os.lstat(other).st_ino == s.st_ino]
    if stat.S_ISLNK(s.st_mode):
        facts["target"] = os.readlink(path)
    if stat.S_ISREG(s.st_mode):
        fd = os.open(path, os.O_RDONLY)
        facts["data"] = [os.pread(fd, 8, at).hex() for at in (0, 1 << 30)]
        facts["size"], facts["is_sparse"] = s.st_size, s.st_size > 1 << 20 > s.st_blocks * 512
    found[path] = facts
print(json.dumps(found))
"""
FURNISH = r"""
import os
for folder in ("d/sub", "still", "timed", "tagged", "moved", "readonly"):
    os.makedirs(folder)
for name in "a parted pair-1 tag when old d/sub/f still/f moved/f readonly/f".split():
    open(name, "w").write(name)
for first, second in {"a": "d/b", "parted": "d/parted", "pair-1": "pair-2", "moved/f": "stays"}.items():
    os.link(first, second)
for name in ("link", "timed-link"):
    os.symlink("a", name)
os.link("link", "link-2", follow_symlinks=False)
for name in ("sparse", "still/sparse"):
    with open(name, "wb") as file:
        file.seek(1 << 30); file.write(b"middle"); file.truncate(6 << 30)
for path in (".", "a", "tag", "tagged", "still", "readonly", "readonly/f"):
    os.setxattr(path, "user.x=y", b"\0\xff"); os.setxattr(path, "user.empty", b"")
os.chmod("readonly/f", 0o444); os.chmod("readonly", 0o555); os.chmod("when", 0o4755)
paths = [".", *(f"{top}/{name}" for top, *names in os.walk(".") for name in sum(names, []))]
for number, path in enumerate(sorted(paths)):
    os.utime(path, ns=(1, 1_600_000_000_123_456_789 + number), follow_symlinks=False)
os.utime("old", ns=(1, -1_500_000_001))
"""
CHANGE = r"""
import os, shutil
open("a", "a").write("+")
shutil.copy("parted", "copy"); os.rename("copy", "d/parted")
os.link("d/sub/f", "joined"); os.unlink("pair-2"); os.rename("moved", "there")
os.removexattr("tag", "user.empty"); os.setxattr("tagged", "user.new", b"1")
os.pwrite(os.open("sparse", os.O_WRONLY), b"start", 0)
open("holes", "w").truncate(5 << 30)
for number, path in enumerate("a d/parted sparse holes when timed timed-link d there .".split()):
    os.utime(path, ns=(1_700_000_000_000_000_001 + number,) * 2, follow_symlinks=False)
"""
CHANGED = "a d d/b parted d/parted d/sub d/sub/f joined pair-1 pair-2 moved there there/f stays tag tagged sparse holes when timed timed-link"

mirrored = pytest.mark.parametrize(
    "anywhere", ["bwrap-mirror", "docker-mirror", "docker-copy"], indirect=True
)


def python(script, *arguments, cwd=None):
    return subprocess.check_output(["python3", "-c", script, *arguments], cwd=cwd)


def observed(folder):
    return json.loads(python(OBSERVE, folder))


def seen_inside(hood):
    return json.loads(hood.ok(["python3", "-c", OBSERVE, "."]))


@pytest.fixture
def left(monkeypatch):
    """What each call left in its mirror. Nothing of that is collected."""
    found, touched = [], Mirror.touched

    def record(mirror):
        found.append((mirror.folder, observed(mirror.folder), touched(mirror)))
        return {}

    monkeypatch.setattr(Mirror, "touched", record)
    return found


@mirrored
def test_a_call_sees_the_workspace_as_it_is_and_reading_touches_nothing(anywhere, left):
    python(FURNISH, cwd=anywhere.ws)
    assert seen_inside(anywhere) == observed(anywhere.ws)
    python(CHANGE, cwd=anywhere.ws)
    assert seen_inside(anywhere) == observed(anywhere.ws)
    assert [touched for _, _, touched in left] == [{}, {}]


@mirrored
def test_the_mirror_ends_as_the_bare_command_leaves_a_folder(anywhere, left):
    (bare := anywhere.base / "bare").mkdir()
    python(FURNISH + CHANGE, cwd=bare)
    python(FURNISH, cwd=anywhere.ws)
    policy = anywhere.policy({"who": "*", "limits": {"disk": "50MiB"}})
    anywhere.ok(["python3", "-c", CHANGE], policy=policy)
    ((_, tree, touched),) = left
    assert (tree, sorted(touched)) == (observed(bare), sorted(CHANGED.split()))
    assert seen_inside(anywhere) == observed(anywhere.ws)


@mirrored
def test_it_lands_so_and_the_next_call_sees_that(anywhere):
    (bare := anywhere.base / "bare").mkdir()
    python(FURNISH + CHANGE, cwd=bare)
    python(FURNISH, cwd=anywhere.ws)
    anywhere.ok(["python3", "-c", CHANGE])
    landed = observed(anywhere.ws)
    assert seen_inside(anywhere) == landed
    assert {**landed, ".": None} == {**observed(bare), ".": None}


@mirrored
def test_a_folders_two_times_are_equal_only_if_the_call_set_them(anywhere, monkeypatch):
    touched, real = {}, Mirror.touched
    monkeypatch.setattr(Mirror, "touched", lambda mirror: touched.update(real(mirror)) or {})
    anywhere.write({"set/a": "1", "used/a": "1"})
    for folder in ("set", "used"):
        os.utime(anywhere.ws / folder, (5, 5))
    anywhere.ok("touch set; head -c 1M /dev/zero > used/b")
    is_set = {
        name: touched[name].st_atime_ns == touched[name].st_mtime_ns for name in ("set", "used")
    }
    assert is_set == {"set": True, "used": False}


@pytest.mark.parametrize("anywhere", ["bwrap-mirror"], indirect=True)
def test_a_mirror_shares_no_inode_with_what_was_moved_out_of_it(anywhere, left):
    anywhere.write({"d/a": "1", "alone": "1", "kept": "1"})
    os.link(anywhere.ws / "d/a", anywhere.ws / "b")
    anywhere.ok("mv d e")
    mirror, taken = left[0][0], anywhere.base / "taken"
    kept = os.stat(f"{mirror}/kept")
    shutil.move(f"{mirror}/e", taken)
    shutil.move(f"{mirror}/alone", taken)
    assert anywhere.ok("echo 2 | tee -a b alone >/dev/null; cat d/a alone") == "12\n12\n"
    assert [(taken / name).read_text() for name in ("a", "alone")] == ["1", "1"]
    assert os.stat(f"{mirror}/kept").st_ctime_ns == kept.st_ctime_ns


@pytest.mark.parametrize("anywhere", ["docker-copy"], indirect=True)
def test_folders_that_trade_places_come_back_so(anywhere):
    anywhere.write({"a/f": "1", "b/f": "2"})
    for name in ("a/f", "b/f"):
        os.utime(anywhere.ws / name, (5, 5))
    anywhere.ok("mv a c; mv b a; mv c b")
    assert (anywhere.read("a/f"), anywhere.read("b/f")) == ("2", "1")


@pytest.mark.parametrize("anywhere", ["docker-copy"], indirect=True)
def test_modes_do_not_keep_the_init_process_from_a_file(anywhere):
    script = "mkdir -p shut/in; echo 1 > shut/in/f; chmod 0 shut/in/f shut/in; chmod 400 shut"
    anywhere.ok(script)
    assert anywhere.snapshot() == {
        "shut": ("folder", 0o400),
        "shut/in": ("folder", 0),
        "shut/in/f": ("file", 0, b"1\n"),
    }


@pytest.mark.parametrize("anywhere", ["docker-copy"], indirect=True)
def test_where_times_cannot_be_trusted_a_copy_is_compared(anywhere, left, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.docker.daemon.Daemon.has_own_kernel", lambda *_: True)
    python(FURNISH, cwd=anywhere.ws)
    anywhere.ok('t=$(stat -c %y still/f); printf X 1<> still/f; touch -d "$t" still/f')
    assert sorted(left[0][2]) == ["still", "still/f"]

"""Modification times: build tools see after a call, a late yes or an undo what they would bare."""

import os
import subprocess

import pytest

MAKEFILE = "out: in.txt x.h\n\t@cat in.txt > out; echo built\n"


def make(hood):
    return "built" in subprocess.check_output(["make"], cwd=hood.ws, text=True)


def mtime(path):
    return os.lstat(path).st_mtime_ns


@pytest.fixture
def project(staged):
    staged.write({"Makefile": MAKEFILE, "in.txt": "1\n", "x.h": ""})
    assert make(staged)
    return staged


def test_a_new_time_alone_is_applied_in_place_and_undone(project):
    was = os.stat("x.h")
    result = project.call("touch x.h")
    assert ([c.path for c in result.changes], os.stat("x.h").st_ino) == (["x.h"], was.st_ino)
    assert "modified" in project.cli("diff").stdout
    project.records().undo()
    assert (mtime("x.h"), make(project)) == (was.st_mtime_ns, False)
    project.records().redo()
    assert ["built" in project.ok("make") for _ in range(2)] == [True, False]


def test_stash_build_and_pop_leaves_the_source_newer_than_the_build(project):
    project.repository({".gitignore": "out\n"})
    project.write({"in.txt": "fixed\n"})
    project.ok("git stash -q; make; sleep 0.02; git stash pop -q")
    assert (project.read("out"), make(project), project.read("out")) == ("1\n", True, "fixed\n")


def test_a_time_that_is_not_allowed_raises_no_question_by_itself(project):
    was, skill = mtime("x.h"), project.skill()
    alone = project.call("touch x.h", skill=skill)
    assert (alone.outcome, mtime("x.h"), project.records().questions()) == ("applied", was, [])
    assert "the new time of x.h" in alone.summary()

    policy = project.policy({"who": "*", "deny": {"write": ["in.txt"]}})
    denied = mtime("in.txt")
    held = project.call("touch x.h in.txt; echo > new", skill=skill, policy=policy)
    assert ([c.path for c in held.changes], "time of in.txt" in held.summary()) == (["new", "x.h"], True)  # fmt: skip
    assert project.records().allow(held.question).outcome == "applied"
    assert (mtime("x.h") > was, mtime("in.txt")) == (True, denied)


def test_after_an_undo_what_was_built_from_the_edit_is_built_again(project):
    project.ok("echo 2 > in.txt")
    assert make(project)
    project.records().undo()
    assert (make(project), project.read("out")) == (True, "1\n")


@pytest.mark.parametrize("known_by", ["the Makefile", ".gitignore", "its folder"])
def test_after_an_undo_of_a_build_its_output_is_out_of_date_again(staged, known_by):
    out = "build/out" if known_by == "its folder" else "out"
    target = out if known_by == "the Makefile" else "$(OUT)"
    staged.write(
        {"Makefile": f"OUT = {out}\n{target}: in.txt\n\t@cat in.txt > {out}; echo built\n"}
    )
    staged.write({"in.txt": "1\n", "build/CACHEDIR.TAG": ""})
    staged.write({".gitignore": "out\n"} if known_by == ".gitignore" else {})
    assert make(staged)
    staged.ok("echo 2 > in.txt")
    staged.ok("make")
    staged.records().undo()
    assert (staged.read(out), make(staged), staged.read(out)) == ("1\n", True, "2\n")


def test_an_edit_that_is_allowed_after_a_build_is_newer_than_that_build(project):
    held = project.call("echo 2 > in.txt; echo > old; touch -d @1000 old", skill=project.skill())
    os.utime("x.h")
    assert make(project)
    project.records().allow(held.question)
    assert (make(project), project.read("out"), mtime("old")) == (True, "2\n", 1000 * 10**9)


def test_a_folders_time_moves_only_as_it_would_bare(staged):
    staged.write({f"{name}/a": "1" for name in ("edited", "grown", "touched", "dated", "passed")})
    for folder in os.listdir():
        os.utime(folder, (5, 1000))
    staged.ok(
        "echo 2 >> edited/a; touch passed/x; rm passed/x; mkdir new; touch new/a; touch -d @7 dated new;"
        "touch grown/b; sleep 0.02; touch touched; sleep 0.02; ls touched"
    )
    times = {folder: mtime(folder) / 1e9 for folder in os.listdir()}
    assert [times[name] for name in ("edited", "passed", "dated", "new")] == [1000, 1000, 7, 7]
    assert os.stat("edited/a").st_mtime <= times["grown"] < times["touched"]

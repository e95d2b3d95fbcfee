"""git inside tells changed files from unchanged ones as it does outside."""

import os
import subprocess
import time

import pytest

from fumehood.sandbox.git.stat_data import IndexFile, fitted

SWAP = "mv a t; mv b a; mv t b"
KINDS = {
    "plain": "true",
    "index 4": "git update-index --index-version 4",
    "split index": "git update-index --split-index",
}


def shell(hood, script):
    subprocess.run(["bash", "-ec", script], cwd=hood.ws, check=True)


def twins(hood, **more):
    hood.write({"a": "1\n", "b": "2\n", "d/c": "333\n", **more})
    for name in ("a", "b", "d/c", *more):
        os.utime(hood.ws / name, (1e9, 1e9))
    hood.repository({})


def test_a_swap_of_files_with_one_size_and_time_is_seen(anywhere):
    twins(anywhere, **{".env": "SAMPLE"})
    assert anywhere.ok("git diff-index --name-only HEAD") == ""
    assert anywhere.ok(f"{SWAP}; git status --short; git commit -qam x") == " M a\n M b\n"
    assert anywhere.git("show", "HEAD:a") == "2\n"
    shell(anywhere, SWAP)
    assert anywhere.ok("git status --short") == " M a\n M b\n"


def test_an_entry_that_fits_the_copy_only_by_chance_does_not_match(hood):
    twins(hood)
    shell(hood, "mkdir ../host; cp -p b ../host/a")  # The workspace has the part of the stage.
    index = hood.ws / ".git/index"
    file = IndexFile(str(index), f"{hood.base}/host", "sha1", 0)
    made = fitted(file, index.read_bytes(), lambda _: str(hood.ws / "a"), ())
    index.write_bytes(made.data)
    assert hood.git("diff-files", "--name-only") == "a\n"


@pytest.mark.parametrize("kind", KINDS)
def test_unchanged_files_match_the_index_inside_and_afterwards(staged, kind):
    twins(staged)
    shell(staged, KINDS[kind])
    assert staged.call("git diff-index --name-only HEAD").changes == ()
    assert staged.ok("git diff-index --name-only HEAD; echo 4444 > d/c; git commit -qam x") == ""
    assert staged.git("diff-index", "--name-only", "HEAD", "a", "b") == ""
    staged.git("fsck", "--strict")
    if kind != "split index":
        result = staged.call("git diff-index --name-only HEAD; git reset -q --hard")
        assert (result.stdout, [c.path for c in result.changes if ".git" not in c.path]) == (
            b"",
            [],
        )


def test_an_edit_that_keeps_size_and_time_is_seen(staged):
    twins(staged)
    staged.ok("true")
    time.sleep(1.01 - time.time() % 1)  # git compares change times in whole seconds.
    assert staged.ok("cp -p b a; git status --short") == " M a\n"
    assert staged.ok("git status --short") == " M a\n"

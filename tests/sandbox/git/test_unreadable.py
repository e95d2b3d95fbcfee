"""Git data that cannot be checked against the hidden files is not applied."""

import subprocess

import pytest

from support import write

WHO = "-c user.name=a -c user.email=a@example.com"
COMMIT = "printf 'tree %s\\nauthor a <a@b> 1 +0000\\ncommitter a <a@b> 1 +0000\\n\\nx\\n' {} | git hash-object -t commit -w --stdin"


def repository(folder, files):
    write(folder, files)
    line = f"git init -q && git add a && git {WHO} commit -qm 1 && git {WHO} commit -qm 2 --allow-empty"
    subprocess.run(line, shell=True, cwd=folder, check=True)


@pytest.mark.parametrize(
    ("unreadable", "readable"),
    [
        (COMMIT.format("1" * 40), COMMIT.format("$(git write-tree)")),
        ("printf 'DIRC broken' > .git/index", f"touch b; git add b; git {WHO} commit -qm b"),
    ],
)
def test_it_fails_the_call(hood, unreadable, readable):
    repository(hood.ws, {"a": "a", ".env": "KEY=1"})
    result = hood.call(f"touch c; {unreadable}")
    assert (result.outcome, "git" in result.message) == ("failed", True)
    assert not (hood.ws / "c").exists()
    result = hood.call(f"touch c; {readable}")
    assert (result.outcome, result.status) == ("applied", 0)


def test_a_shallow_fetch_is_applied_although_its_parent_is_missing(hood):
    repository(hood.ws, {"a": "a", ".env": "KEY=1"})
    repository(hood.ws / "other", {"a": "b"})
    result = hood.call('git fetch -q --depth 1 "file://$PWD/other"')
    assert (result.outcome, result.status) == ("applied", 0), result.summary()

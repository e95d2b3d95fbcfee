"""A day's work through `fumehood exec` gives what it gives bare, as scripts/compare judges it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import PROJECT

PROJECTS = PROJECT / "scripts/projects"
# The `hood` fixture takes away the user's home and PATH, through which cargo is found.
TOOLCHAIN = {
    "PATH": f"{Path(shutil.which('cargo') or '/usr/bin/cargo').parent}:/usr/local/bin:/usr/bin:/bin",
    "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")),
}
# It stands in for `fumehood exec --result FILE --`, and gets some steps wrong.
UNFAITHFUL = """#!/bin/sh
[ "$2" = list ] && echo '[{"id": "1", "kind": "changes", "items": [{"action": "write", "target": "a"}]}]'
[ "$1" = exec ] || exit 0
result=$3; shift 4
case "$*" in
    *"make configure") echo '{"outcome": "held", "question": "1"}' > "$result"; "$@" ;;
    *" touch "*) ;;
    *"git changed") exit 3 ;;
    *"git merge"*) "$@"; git tag extra ;;
    *"git clean"*) "$@"; chmod 600 main.c; echo >> words.h; ln Makefile second ;;
    *) "$@" ;;
esac
"""


def compare(hood, *arguments, **variables):
    command = [sys.executable, PROJECT / "scripts/compare", *arguments]
    environment = os.environ | TOOLCHAIN | {"TMPDIR": str(hood.base)} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "project",
    ["make", *(pytest.param(name, marks=pytest.mark.long) for name in ("cargo", "python"))],
)
def test_a_days_work_is_as_bare(hood, project):
    status, said = compare(hood, PROJECTS / project)
    assert status == 0, said
    assert "33 of 33 steps agree" in said
    assert "Questions: 0 about a new host, and 0 about anything else." in said


@pytest.mark.long
def test_each_kind_of_difference_is_reported(hood):
    (program := hood.base / "unfaithful").write_text(UNFAITHFUL)
    program.chmod(0o755)
    status, said = compare(hood, PROJECTS / "make", FUMEHOOD=str(program))
    expected = [
        "the call was not applied, but held",
        "asked: write a",
        "Questions: 0 about a new host, and 1 about anything else.",
        "words.h: rewritten only bare",
        "main.o: rewritten only bare",
        "built only bare: cc -Wall -fPIC   -c -o main.o main.c",
        "exit code: 0 bare, 3 in fumehood",
        "refs/tags/extra",
        "second: exists only in fumehood",
        "Makefile: hard links: Makefile bare, Makefile, second in fumehood",
        "-rw------- in fumehood",
        "words.h: bytes: ",
    ]
    assert (status, [line for line in expected if line not in said]) == (1, []), said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["."], "no folder with one of"), ([PROJECTS / "make", "--test", "false"], "when run bare")],
)
def test_work_that_cannot_be_done_bare_proves_nothing(hood, arguments, message):
    status, said = compare(hood, *arguments)
    assert (status, message in said) == (2, True), said

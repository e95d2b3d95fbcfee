"""A kill or a full disk at each step of an apply, an undo and a redo: wholly before or wholly after."""

import itertools
import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from fumehood import Records
from fumehood.rollback import changesets
from support import LONG
from support.observation import differences, observe

# Each step that could change something on disk is counted. The nth one kills, or finds no room.
FAILS = """
import errno, os, signal, sys
from fumehood import Conversation, FumehoodError, Records
from fumehood.rollback import changesets
from fumehood.rollback.history import History
changesets.BLOB_FILES = 3
how, n, action, argument = sys.argv[1:]
left, armed = int(n), False
NEED_ROOM = {"open", "os.rename", "os.link", "os.mkdir", "os.symlink", "os.setxattr"}
STEPS = NEED_ROOM | {"os.remove", "os.rmdir", "os.chmod", "os.utime", "os.removexattr"}
def hook(event, details):
    global left
    is_step = event in (STEPS if how == "kill" else NEED_ROOM)
    if armed and is_step and (event != "open" or details[2] & os.O_CREAT):
        left -= 1
        if left == -1 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if left == -1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
def run_transaction(*arguments, real=History._run_transaction):
    global armed
    armed = True
    try:
        real(*arguments)
    finally:
        armed = False
History._run_transaction = run_transaction
sys.addaudithook(hook)
try:
    if action == "call":
        Conversation().call(argument)
    else:
        getattr(Records(), action)(*[argument] * bool(argument))
except FumehoodError:
    pass
sys.exit(left < 0)
"""
SCRIPT = """
mkdir -p new/sub; for n in 1 2 3; do echo $n > new/sub/$n; done; ln new/sub/1 new/link; chmod 555 new/sub
rm -r gone; head -c 1100K /dev/zero | tr '\\0' '\\1' >> large; echo new > text; ln kept second
chmod 600 mode; python3 -c 'import os; os.setxattr("mode", "user.a", b"1")'
find . -mindepth 1 -exec touch -d @5000 {} +
"""


@pytest.fixture
def project(request, hood, monkeypatch):
    monkeypatch.setattr(changesets, "BLOB_FILES", 3)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        if request.param != "beside the state":
            hood.ws = Path(folder)
            os.chdir(folder)
        hood.write({f"gone/sub/{n}": str(n) for n in range(3)})
        hood.write({"large": b"\0" * 1_100_000, "text": "old", "mode": "", "kept": "kept"})
        yield hood


def state(hood):
    """An undo gives sources new times, and nothing puts those of folders back after a kill."""
    found = observe(hood.ws)
    return {p: e if p == "mode" else replace(e, mtime=0) for p, e in found.items()}


def each_step(hood, how, action, argument, *, before, is_applied, reset, stride=1):
    """Returns what the action leaves. It is `reset` whenever it has landed all the same.

    The long form tries every step, whatever the `stride`.
    """
    afters = []
    for tries, step in enumerate(itertools.count(0, 1 if LONG else stride)):  # noqa: B007
        assert step < 200
        done = hood.python(FAILS, how, step, action, argument() if argument else "")
        assert done.returncode in (0, -signal.SIGKILL if how == "kill" else 1), done.stderr
        with Records() as records:
            if is_applied(records):
                afters.append(state(hood))
                assert differences(afters[-1], afters[0]) == [], step
                if done.returncode == 0:
                    break
                reset(records)
            assert differences(state(hood), before) == [], step
    assert (step > 10, len(afters) < tries) == (True, True)
    assert not any(".fumehood" in path for path in afters[0])
    return afters[0]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("project", "how", "stride"),
    [
        ("beside the state", "kill", 1),
        ("beside the state", "no room", 2),
        ("on another file system", "kill", 5),
        ("on another file system", "no room", 3),
    ],
    indirect=["project"],
)
def test_a_yes_an_undo_and_a_redo(project, how, stride):
    skill, before = project.skill(), state(project)

    def question():
        waiting = [q for q in project.records().questions() if not records._history.has(q.call)]
        return waiting[0].id if waiting else project.call(SCRIPT, skill=skill).question

    def stands(records):
        return any(not checkpoint.undone for checkpoint in records.log())

    records = project.records()
    common = {"before": before, "is_applied": stands, "reset": Records.undo, "stride": stride}
    after = each_step(project, how, "allow", question, **common)
    assert (after["second"].names, "gone" in after) == (after["kept"].names, False)
    undone = common | {
        "before": after,
        "is_applied": lambda r: not stands(r),
        "reset": Records.redo,
    }
    assert differences(each_step(project, how, "undo", None, **undone), before) == []
    assert differences(each_step(project, how, "redo", None, **common), after) == []


@pytest.mark.timeout(600)
@pytest.mark.parametrize("project", ["beside the state"], indirect=True)
def test_a_kill_as_a_call_moves_its_stage_into_place(project):
    def stands(records):
        return any(not checkpoint.undone for checkpoint in records.log())

    options = {"before": state(project), "is_applied": stands, "reset": Records.undo}
    assert "new/link" in each_step(project, "kill", "call", lambda: SCRIPT, stride=3, **options)

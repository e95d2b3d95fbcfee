"""A write outside the workspace fails, or is kept and told of."""

import os
import re
import tempfile
import time
from pathlib import Path

import pytest

from fumehood.runtime.gate import Request
from fumehood.sandbox import HOME, Streams
from fumehood.sandbox.stage import kept_files, outside
from support import snapshot, write
from support.model import run_task, shell

LEFTOVERS = """set -e; cd /tmp
for folder in ~/.cache/pip ~/.cargo/registry ~/.npm ~/.config/go ~/go/pkg/mod ~/.local/state \
    hsperfdata_me node-compile-cache v8-compile-cache-0 pytest-of-$USER/pytest-9999 \
    /var/tmp/go-build123 x/__pycache__; do mkdir -p $folder; echo 1 > $folder/file; done
mkdir -p empty/too ~/empty; mktemp; mkfifo pipe; touch uv-1.lock ~/.python_history /dev/shm/sem.x
echo 1 > gone; rm gone"""


def execute(hood, command, **options):
    """As `fumehood exec` does."""
    with hood.conversation(**options) as conversation:
        result = conversation.submit(Request(command, Streams(), 60, is_last=True))
    assert result.exit_code == 0, (result.summary(), result.stderr)
    return result


def kept(hood):
    """The content of every kept file, by its name in the call's folder."""
    found = {}
    for folder in hood.state.glob("outside/*"):
        found |= {path: entry[2] for path, entry in snapshot(folder).items() if entry[0] == "file"}
        del found["size"]
    return found


def place_in(summary):
    return Path(re.search("kept for up to 7 days: (.*)", summary)[1])


def test_every_place_outside_is_kept_and_named(anywhere):
    places = [
        "/tmp/shot.png",
        "/var/tmp/v",
        "/dev/shm/m",
        "~/out.pdf",
        "~/Desktop/x",
        "~/.bashrc",
        "../x/a",
    ]
    if anywhere.backend == "docker" and os.geteuid() != 0:  # Docker makes those folders as root.
        assert b"Permission denied" in anywhere.call(f"mkdir -p {places.pop()}").stderr
    before = snapshot(anywhere.home)
    script = "".join(f"mkdir -p $(dirname {p}); printf {n} > {p}; " for n, p in enumerate(places))
    result = execute(anywhere, f"{script} touch inside")
    names = [
        place.replace("..", str(anywhere.base)).replace("~", "home").lstrip("/") for place in places
    ]
    assert kept(anywhere) == {name: b"%d" % n for n, name in enumerate(names)}
    assert "not applied: /tmp/shot.png, /dev/shm/m, /var/tmp/v and " in result.notes[0]
    assert (place_in(result.summary()) / "home/out.pdf").read_text() == "3"
    assert (snapshot(anywhere.home), list(anywhere.snapshot())) == (before, ["inside"])
    later = execute(anywhere, f"cat ~/out.pdf; {LEFTOVERS}")
    assert (later.stdout[:1], later.notes) == (b"3", ())


def test_exec_says_where_a_file_in_tmp_went(hood):
    done = hood.cli("exec", "sh", "-c", "echo image > /tmp/shot.png")
    assert (done.returncode, "not applied: /tmp/shot.png." in done.stderr) == (0, True)
    assert place_in(done.stderr).read_text() == "image\n"


@pytest.mark.parametrize("above", ["/tmp", "/var/tmp"])
def test_a_worktree_beside_the_workspace(backend, above):
    with tempfile.TemporaryDirectory(dir=above) as folder:
        backend.repository({"a": "1"}, Path(folder))
        beside = f"{folder}-x"
        result = backend.call(
            f"git worktree add -q ../{os.path.basename(beside)}", workspace=folder
        )
    assert f"{beside}/a" in result.summary()
    assert (sorted(os.listdir(place_in(result.summary()))), os.path.exists(beside)) == (
        [".git.kept", "a"],
        False,
    )


def test_a_conversation_is_not_told_of_its_own_tmp(hood):
    conversation = hood.conversation()
    assert conversation.call("echo 1 > /tmp/a").notes == ()
    result = conversation.call("cp /tmp/a ../b")
    assert (result.notes[0].endswith(": ../b."), place_in(result.summary()).read_text()) == (
        True,
        "1\n",
    )


def test_a_task_ends_by_naming_what_it_left_in_tmp(hood):
    model = run_task(hood.conversation(), shell("echo 1 > /tmp/shot.png"), "Saved.")
    assert "outside" not in model.tool_results()[0]
    assert place_in(model.done.ending.summary()).read_text() == "1\n"


@pytest.mark.parametrize("anywhere", ["bwrap-overlay", "docker-copy"], indirect=True)
def test_what_is_kept_is_inert(anywhere):
    write(anywhere.home, {"secret": "CANARY"})
    script = f"""cd /tmp; echo 1 > suid; chmod 6755 suid; ln -s {anywhere.home}/secret link
    ln -s {anywhere.home} folder; truncate -s 9G sparse; echo 2 > "$(printf 'a\\033[2J\\n\\377')" """
    result = execute(anywhere, script)
    files = {f.name: f.lstat() for f in place_in(result.summary()).iterdir()}
    assert {name: s.st_mode for name, s in files.items()} == dict.fromkeys(
        ["suid", "sparse", os.fsdecode(b"a\033[2J\n\xff")], 0o100600
    )
    assert (files["sparse"].st_size, files["sparse"].st_blocks) == (9 << 30, 0)
    assert result.notes[-1].startswith("not kept: /tmp/folder, /tmp/link. ")
    assert all(note.isprintable() for note in result.notes)


def test_the_cap_is_for_each_workspace_and_what_passes_it_is_named(hood, monkeypatch):
    monkeypatch.setattr(kept_files, "MAX_KEPT", 5 << 20)
    (other := hood.base / "other").mkdir()
    execute(hood, "echo 1 > /tmp/others", workspace=other)
    for name in ("first", "second"):
        execute(hood, f"head -c 2M /dev/zero > /tmp/{name}")
    result = execute(hood, "head -c 2M /dev/zero > /tmp/third; head -c 6M /dev/zero > /tmp/large")
    assert sorted(kept(hood)) == ["tmp/others", "tmp/second", "tmp/third"]
    assert result.notes[-1].startswith("not kept: /tmp/large. The limit is")


def test_copies_go_when_they_are_old_and_with_gc(hood):
    old, _ = (place_in(execute(hood, f"echo > /tmp/{name}").summary()) for name in ("old", "new"))
    os.utime(old.parent.parent, (time.time() - 8 * 86400,) * 2)
    records = hood.records()
    assert list(kept(hood)) == ["tmp/new"]
    records.gc(keep_days=0)
    assert kept(hood) == {}


def test_a_tree_too_deep_to_search_is_named(backend):
    script = "import os\nos.chdir('/tmp')\nfor _ in range(2100): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"
    assert "not kept" in execute(backend, ["python3", "-c", script]).summary()


def test_a_large_home_is_not_walked(tmp_path, monkeypatch):
    write(
        tmp_path, {f"data/{a}/{b}": "" for a in range(50) for b in range(20)} | {"Desktop/old": ""}
    )
    time.sleep(0.02)
    began_ns = time.time_ns()
    time.sleep(0.02)
    write(tmp_path, {"Desktop/new": "1"})
    monkeypatch.setattr(outside, "MAX_SAMPLED", 100)
    looked_at = []

    class Counted(outside.HostFolder):
        def entries(self, path, most):
            looked_at.extend(found := super().entries(path, most))
            return found

    writes = outside.find_writes(Counted(HOME, str(tmp_path), began_ns), ())
    assert ([w.path for w in writes], len(looked_at) < 110) == ([f"{HOME}/Desktop/new"], True)


def test_git_takes_no_kept_folder_for_a_bare_repository(hood):
    script = """set -e; git init -q --bare /tmp/r; cd /tmp/r; git config core.pager CANARY
    echo 1 | tee objects/x refs/x; git config core.pager"""
    kept = place_in(execute(hood, script).summary())
    assert "CANARY" in (kept / "config").read_text()
    assert "CANARY" not in hood.git("config", "--list", cwd=kept)

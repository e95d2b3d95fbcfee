"""An index that hears of changes gives the same snapshot as one that looks at everything."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hypothesis import given, settings, strategies as st

from fumehood.sandbox.view.index import TreeIndex
from fumehood.sandbox.view.watcher import FolderEvents
from support import examples, write

PATHS = st.lists(st.sampled_from(["a", "b", "secret", "HEAD"]), min_size=1, max_size=3).map(
    "/".join
)
ACTIONS = {
    "file": lambda path, _: Path(path).touch(),
    "folder": lambda path, _: os.makedirs(path),
    "link": lambda path, other: os.symlink(other, path),
    "unlink": lambda path, _: os.unlink(path),
    "remove": lambda path, _: shutil.rmtree(path),
    "move": os.rename,
    "leave": lambda path, _: os.rename(path, f"{tempfile.mkdtemp(dir='..')}/x"),
    "chmod": lambda path, _: os.path.islink(path) or os.chmod(path, os.stat(path).st_mode ^ 0o10),
}
ROUNDS = st.lists(
    st.lists(st.tuples(st.sampled_from(list(ACTIONS)), PATHS, PATHS), max_size=6), max_size=6
)


def hides(path, *_):
    return path.endswith("secret")


def facts(snapshot):
    folders = {
        path: (f.inode, f.mode, f.kinds, sorted(f.notable)) for path, f in snapshot.folders.items()
    }
    return folders, [sorted(snapshot.of_kind(kind)) for kind in "FDlL"], snapshot.holding("HEAD")


def watched(root, cache):
    write(root, {f"padding/{n}/f": "" for n in range(40)} | {"a/b/secret": "", "b/a/a": ""})
    index = TreeIndex(str(root), "", cache, None, FolderEvents())
    index.snapshot(hides)
    assert index.watcher
    return index


@settings(max_examples=examples(120))
@given(ROUNDS)
def test_after_any_changes(rounds):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as base:
        root = Path(base, "root")
        index = watched(root, Path(base))
        with contextlib.chdir(root):
            for steps in rounds:
                earlier = index.snapshot(hides)
                before = facts(earlier)
                for action, path, other in steps:
                    if os.path.realpath(path).startswith(f"{root}/"):
                        with contextlib.suppress(OSError):
                            ACTIONS[action](path, other)
                snapshot = index.snapshot(hides)
                fresh = TreeIndex(str(root), "", Path(base), None, FolderEvents())
                assert facts(snapshot) == facts(fresh.snapshot(hides))
                assert facts(earlier) == before
                order = list(snapshot.folders)
                assert all(order.index(p.rpartition("/")[0]) < n for n, p in enumerate(order) if p)


def test_only_what_changed_is_looked_at(hood):
    index, asked = watched(hood.ws, hood.base), []
    hood.write({"padding/7/secret": ""})
    snapshot = index.snapshot(lambda path, *_: asked.append(path) or hides(path))
    assert (asked, snapshot.of_kind("F")) == (
        ["padding/7/secret"],
        ["a/b/secret", "padding/7/secret"],
    )


def test_when_the_notices_overflow_or_the_root_is_replaced(hood):
    index = watched(hood.ws, hood.base)
    for n in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(f"padding/{n % 2}/f")
    hood.write({"b/secret": ""})
    assert index.snapshot(hides).of_kind("F") == ["a/b/secret", "b/secret"]
    hood.ws.rename(hood.base / "old")
    hood.write({"secret": ""})
    assert index.snapshot(hides).of_kind("F") == ["secret"]


def test_a_fork_does_not_take_its_parents_news(hood):
    index = watched(hood.ws, hood.base)
    hood.write({"b/secret": ""})
    if not (child := os.fork()):
        os._exit(len(index.snapshot(hides).of_kind("F")))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert index.snapshot(hides).of_kind("F") == ["a/b/secret", "b/secret"]


def test_a_mount_made_between_calls_is_searched(hood):
    hood.write(
        {f"padding/{n}/f": "" for n in range(50)} | {"../other/.env": "CANARY", "../other/a": "ok"}
    )
    script = """
import subprocess, fumehood
with fumehood.Conversation() as conversation:
    for _ in range(4):
        conversation.call("true")
    subprocess.run(["mount", "--bind", "../other", "padding/1"], check=True)
    print(conversation.call("cat padding/1/.env padding/1/a").stdout.decode())
"""
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    assert subprocess.check_output([*private, sys.executable, "-c", script]) == b"ok\n"

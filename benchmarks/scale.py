"""How a call's cost grows: with the workspace, and with the calls before it."""

import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench import Bench, Row, call, in_turns, run


def by_workspace(bench: Bench, **_: object) -> Iterator[Row]:
    small, large = bench.workspace(100), bench.workspace(100_000)
    on_small, on_large = bench.conversation(small), bench.conversation(large)
    # A shadow repository that has seen the tree before, which is git's best case.
    shadow = {"cwd": large, "env": os.environ | {"GIT_DIR": f"{bench.folder}/shadow.git"}}
    shutil.copytree(large / ".git", bench.folder / "shadow.git")

    def snapshot() -> None:
        run("git", "--work-tree", large, "add", "-A", **shadow)
        run("git", "write-tree", **shadow)

    os.sync()
    contestants = {
        "small": lambda: call(on_small, bench.edit(), 1),
        "large": lambda: call(on_large, bench.edit(), 1),
        "git": snapshot,
    }
    ms = in_turns(contestants, rounds=40, pause=0.1)
    yield Row("one edit and checkpoint: 100,000 files / 100", ms["large"], ms["small"], 2)
    yield Row("the same / git add -A and write-tree", ms["large"], ms["git"], 0.1)


def by_age(bench: Bench, **_: object) -> Iterator[Row]:
    """One call in five edits a file. A young conversation takes turns with the old one."""
    old = bench.conversation(bench.workspace(100))
    sizes = []
    for number in range(5000):
        call(old, *((bench.edit(), 1) if number % 5 == 0 else (["true"], 0)))
        if number in range(400, 500) or number >= 4900:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(
                (pages * os.sysconf("SC_PAGESIZE") / 1e6, len(os.listdir("/proc/self/fd")))
            )
    (early_mb, early_fds), (late_mb, late_fds) = (
        map(statistics.median, zip(*part, strict=True)) for part in (sizes[:100], sizes[100:])
    )
    young = bench.conversation(bench.workspace(100, "young"), home=f"{bench.folder}/young-state")
    contestants = {
        "old": lambda: call(old, bench.edit(), 1),
        "young": lambda: call(young, bench.edit(), 1),
    }
    ms = in_turns(contestants, rounds=100, pause=0.06)
    yield Row("after 5,000 calls / after few: time of a call", ms["old"], ms["young"], 1.1)
    yield Row("after 5,000 calls / after 500: memory", late_mb, early_mb, 1.1, "MB")
    yield Row("after 5,000 calls / after 500: descriptors", late_fds, early_fds, 1.1, "")

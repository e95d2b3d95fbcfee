"""For any sequence of file operations, stage then apply equals running it directly."""

import contextlib
import itertools
import os
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from support import snapshot

# Prints how each operation went, so that the two runs must also agree on what failed.
OPERATE = """
import os, shutil
def write(path, text, mode):
    with open(path, mode) as file:
        file.write(text)
OPERATIONS = {
    "write": lambda p, text: write(p, text, "w"),
    "append": lambda p, text: write(p, text, "a"),
    "mkdir": os.makedirs, "unlink": os.unlink, "rmtree": shutil.rmtree, "rename": os.rename,
    "chmod": os.chmod, "link": lambda p, target: os.symlink(target, p),
}
for name, *arguments in steps:
    try:
        OPERATIONS[name](*arguments)
        print("ok")
    except OSError as error:
        print(error.errno)
"""

paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
texts = st.sampled_from(["", "1\n", "2\n", "\0é"])
making = st.one_of(
    st.tuples(st.just("mkdir"), paths),
    st.tuples(st.sampled_from(["write", "append"]), paths, texts),
    st.tuples(st.just("link"), paths, st.sampled_from(["a", "b/c", "nowhere"])),
    st.tuples(st.just("chmod"), paths, st.sampled_from([0o700, 0o755, 0o555, 0o777, 0o750])),
)
operations = st.one_of(
    making,
    st.tuples(st.sampled_from(["unlink", "rmtree"]), paths),
    st.tuples(st.just("rename"), paths, paths),
    st.tuples(st.just("chmod"), paths, st.sampled_from([0, 0o444, 0o640])),
)
START = [("mkdir", "a/a"), ("mkdir", "a/c"), ("write", "a/a/b", "0"), ("write", "b", "0")]


def test_stage_then_apply_equals_running_directly_and_undo_is_exact(staged):
    numbers = itertools.count()

    def command(steps):
        return ["python3", "-S", "-c", f"steps = {steps!a}{OPERATE}"]

    @settings(max_examples=60)
    @given(st.lists(making, max_size=6), st.lists(operations, min_size=3, max_size=12))
    def check(setup, steps):
        direct, confined = (staged.base / f"{kind}{next(numbers)}" for kind in "dc")
        for folder in (direct, confined):
            folder.mkdir()
            with contextlib.chdir(folder):
                exec(OPERATE, {"steps": START + setup, "print": bool})
        before = snapshot(confined)
        # Root passes over modes, which nothing in a sandbox can.
        bare = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
        said = subprocess.check_output(bare + command(steps), cwd=direct)

        result, records = staged.call(command(steps), workspace=confined), staged.records(confined)
        if result.outcome == "held":  # A loop of links is asked about.
            assert records.allow(result.question).outcome == "applied"
        assert result.stdout == said
        after = snapshot(direct)
        assert snapshot(confined) == after, result.summary()
        if after != before:
            records.undo()
            assert snapshot(confined) == before
            records.redo()
            assert snapshot(confined) == after
        records.close()

    check()

"""For any file operations, a call leaves what they leave when run bare, and undo is exact.

That covers bytes, modes, modification times, hard links, holes and user attributes, while other
processes have files open for appending.
"""

import bisect
import contextlib
import errno
import itertools
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import Phase, assume, given, settings, strategies as st

from fumehood import FumehoodError
from support import examples, file_operations
from support.observation import differences, observe

OLD, PAST, FUTURE = 1_500_000_000_000_000_007, 1_000_000_000_123_456_789, 4_100_000_000_000_000_001
START = [
    *[("mkdir", folder) for folder in ("a/a", "a/c", "e")],
    *[("write", file, "0\n") for file in ("a/a/b", "b", "log", "linked")],
    ("hard link", "linked", "a/linked"),
    ("write", "sparse", "0\n"),
    ("write at", "sparse", 32),
    ("setxattr", "b", "user.a", "0"),
    ("setxattr", "a", "user.a", "0"),
]
FILES = ["a/a/b", "b", "log", "linked", "a/linked", "sparse"]

files = st.sampled_from(FILES)
paths = st.one_of(
    files,
    st.sampled_from(["a", "a/a", "a/c", "c", "e"]),
    st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join),
)
texts = st.sampled_from(["", "0\n", "1\n", "\0é"])
attributes = st.sampled_from(["user.a", "user.b"])


def operation(name, *arguments):
    return st.tuples(st.just(name), paths, *arguments)


making = st.one_of(
    operation("mkdir"),
    operation("write", texts),
    operation("append", texts),
    operation("write at", st.sampled_from([0, 16, 48])),
    operation("truncate", st.sampled_from([0, 16, 64])),
    operation("symlink", st.sampled_from(["a", "b/c", "log", "nowhere"])),
    operation("hard link", paths),
    operation("chmod", st.sampled_from([0o700, 0o755, 0o555, 0o777, 0o750])),
    operation("setxattr", attributes, texts),
)
operations = st.one_of(
    making,
    *map(operation, ["unlink", "rmtree", "rewrite", "touch", "temporary"]),
    operation("rename", paths),
    operation("replace", texts),
    operation("chmod", st.sampled_from([0, 0o444, 0o640])),
    operation("utime", st.sampled_from([PAST, FUTURE])),
    operation("removexattr", attributes),
)

# What must be tried everywhere, whatever is drawn: operations, and the files that are kept open.
CASES = {
    "times": [
        [
            ("rewrite", "b"),
            ("write", "c", "1\n"),
            ("touch", "a/a/b"),
            ("utime", "log", PAST),
            ("utime", "a/a", FUTURE),
            ("temporary", "a/c/x"),
            ("touch", "e"),
        ],
        [],
    ],
    "holes, links and attributes": [
        [
            ("write", "c", "1\n"),
            ("write at", "c", 16),
            ("truncate", "c", 64),
            ("append", "sparse", "1\n"),
            ("hard link", "c", "e/c"),
            ("hard link", "b", "e/b"),
            ("setxattr", "e", "user.b", "1"),
            ("setxattr", "c", "user.b", "1"),
            ("removexattr", "b", "user.a"),
            ("removexattr", "a", "user.a"),
        ],
        ["log"],
    ],
    "a folder is renamed": [[("rename", "a/c", "a/a"), ("rename", "a", "c")], []],
    "a sparse file is renamed": [[("rename", "sparse", "a/a/b")], []],
    "a linked file is edited": [[("append", "linked", "1\n")], []],
    "a linked file is replaced": [[("replace", "linked", "1\n")], []],
    "an open file is edited": [[("append", "log", "1\n"), ("write", "c", "")], ["log", "b"]],
    "an open file keeps its bytes": [
        [("chmod", "log", 0o640), ("setxattr", "log", "user.b", "1"), ("rewrite", "b")],
        ["log", "b"],
    ],
}


class Writer:
    """Another process, which has a file open for appending."""

    def __init__(self, root, path):
        self.root, self.path = root, path
        script = 'exec 3>>"$0"; echo; while read -r line; do echo "$line" >&3; echo; done'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(["sh", "-c", script, root / path], **pipes)
        assert self._process.stdout.readline()

    def write(self, line, *trees):
        """It must reach the file at its path. From then on, each of `trees` has it too."""
        before = observe(self.root)[self.path]
        self._process.stdin.write(line)
        assert self._process.stdout.readline()
        now = observe(self.root)[self.path]
        assert now.content == before.content + line, f"a write to {self.path} was lost"
        for tree, name in itertools.product(trees, now.names):
            tree[name] = replace(tree[name], content=now.content, holes=now.holes, mtime=now.mtime)

    def is_in_the_way(self, one, other):
        """Whether more than its file's mode, time and attributes differs between two trees."""
        sides = (tree.get(self.path) for tree in (one, other))
        return len({e and (e.kind, e.content, e.holes, e.names) for e in sides}) > 1

    def has_its_file(self):
        return os.path.samefile(f"/proc/{self._process.pid}/fd/3", self.root / self.path)

    def close(self):
        if self._process.returncode is None:
            self._process.communicate()


def prepare(root, setup):
    """Each entry gets an old time of its own, the same in every tree that is made so."""
    root.mkdir()
    with contextlib.chdir(root):
        for step in [*START, *setup]:
            file_operations.attempt(*step)
    for number, path in enumerate(sorted(observe(root))):
        os.utime(root / path, ns=(OLD, OLD + number * 10**9), follow_symlinks=False)
    return observe(root)


def command(steps, *options):
    program = Path(file_operations.__file__).read_text()
    return ["python3", "-S", "-c", program, ascii(steps), *options]


def with_step_times(tree, output):
    """A time at which an operation ran becomes its number, so the order of times is compared."""
    began, done = json.loads(output)
    ends = [end for *_, end in done]

    def named(mtime):
        if not began < mtime <= ends[-1]:
            return mtime
        number = bisect.bisect_left(ends, mtime)
        return f"{done[number][0][0]}, step {number}"

    return {path: replace(entry, mtime=named(entry.mtime)) for path, entry in tree.items()}


def below(tree, folder):
    return {
        path: e for path, e in tree.items() if path and path.startswith(os.path.join(folder, ""))
    }


def without_temporary_entries(before, after):
    """A folder in which entries only came and went keeps its time, if nothing below it changed."""
    after = dict(after)
    for path in sorted(before.keys() & after.keys(), reverse=True):
        old, new = before[path], after[path]
        by_an_entry = isinstance(new.mtime, str) and not new.mtime.startswith("touch")
        same_folder = new.kind == "folder" and new.inode == old.inode
        if same_folder and by_an_entry and below(before, path) == below(after, path):
            after[path] = replace(new, mtime=old.mtime)
    return after


def has_a_loop(root, tree):
    for path in tree:
        try:
            os.stat(root / path)
        except OSError as error:
            if error.errno == errno.ELOOP:
                return True
    return False


def run_bare(root, setup, steps, *, overlay):
    """Its output, the tree that a call must leave, and whether it edited a file with two names."""
    before = prepare(root, setup)
    # Root passes over modes, which nothing in a sandbox can.
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    # On an overlay, a file's other names show its old content until the call has been applied.
    options = ["--once"] if overlay else []
    with contextlib.ExitStack() as stack:
        for path in before:  # So that no inode's number is used again.
            stack.callback(os.close, os.open(root / path, os.O_PATH | os.O_NOFOLLOW))
        output = subprocess.check_output([*prefix, *command(steps, *options)], cwd=root)
    after = with_step_times(observe(root), output)
    linked = {e.inode: e.content for e in before.values() if len(e.names) > 1}
    edits_a_link = any(linked.get(e.inode, e.content) != e.content for e in after.values())
    return output, without_temporary_entries(before, after), edits_a_link


def check_reversal(reverse, root, expected):
    """Only a file whose bytes it restores, and a folder that it changes, may be newer."""
    start, began = observe(root), file_operations.tick()
    reverse()
    found, ended = observe(root), file_operations.tick()
    expected = dict(expected)
    for path in found.keys() & expected.keys():
        entry = expected[path]
        if entry.kind == "folder":
            exempt = path not in start or below(start, path) != below(expected, path)
        else:
            earlier = (start.get(name) for name in entry.names)
            exempt = any(not e or (e.kind, e.content) != ("file", entry.content) for e in earlier)
        if exempt and began < found[path].mtime <= ended:
            expected[path] = replace(entry, mtime=found[path].mtime)
    assert differences(found, expected) == []


def check(hood, folder, setup, steps, kept_open):
    folder.mkdir()
    overlay, root = hood.stage == "overlay", folder / "confined"
    bare, expected, edits_a_link = run_bare(folder / "bare", setup, steps, overlay=overlay)
    if has_a_loop(folder / "bare", expected):
        assume(False)  # The policy asks about a loop of symlinks.
    done = [(step, error) for step, error, _ in json.loads(bare)[1]]
    before, writers = prepare(root, setup), {}

    def open_files(tree):
        for path in kept_open:
            is_file = path in tree and tree[path].kind == "file"
            if is_file and path not in writers and os.access(root / path, os.W_OK):
                writers[path] = Writer(root, path)
                stack.callback(writers[path].close)

    def close_files(in_the_way, unchanged):
        assert differences(observe(root), unchanged) == []
        for writer in in_the_way:
            assert writer.has_its_file()
            writers.pop(writer.path).close()

    with contextlib.ExitStack() as stack:
        records = stack.enter_context(hood.records(root))
        open_files(before)
        result = hood.call(command([step for step, _ in done]), workspace=root)
        assert result.status == 0, (result.summary(), result.stderr)
        output = result.stdout
        assert [(step, error) for step, error, _ in json.loads(output)[1]] == done

        in_the_way = [w for w in writers.values() if w.is_in_the_way(before, expected)]
        if in_the_way or (overlay and edits_a_link):
            assert result.outcome == "held", result.summary()
            if overlay and edits_a_link:
                rules = [item.rule for item in records.question(result.question).items]
                assert "hard link" in " ".join([result.summary(), *rules])
            if in_the_way:
                result = records.allow(result.question)
                assert result.outcome == "held", result.summary()
            close_files(in_the_way, before)
            result = records.allow(result.question)
        assert result.outcome == "applied", result.summary()
        after = observe(root)
        assert differences(with_step_times(after, output), expected) == []
        assert len(records.log()) == (0 if after == before else 1)
        for writer in writers.values():
            writer.write(b"after the call\n", before, after)
        if not records.log():
            return

        open_files(after)
        if in_the_way := [w for w in writers.values() if w.is_in_the_way(after, before)]:
            with pytest.raises(FumehoodError):
                records.undo()
            close_files(in_the_way, after)
        check_reversal(records.undo, root, before)
        for writer in writers.values():
            writer.write(b"after the undo\n", after)
        check_reversal(records.redo, root, after)
        for writer in writers.values():
            writer.write(b"after the redo\n")


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_change_is_as_bare_and_is_undone(anywhere, case):
    check(anywhere, anywhere.base / "case", [], *CASES[case])


@pytest.mark.places("bwrap-overlay", "bwrap-mirror", "docker-copy")
@pytest.mark.meets_rights
def test_any_operations_are_as_bare_and_are_undone(anywhere):
    numbers, on_docker = itertools.count(), anywhere.backend == "docker"

    # Shrinking takes hundreds of calls, for which Docker is too slow.
    @settings(
        max_examples=max(examples(40) // (5 if on_docker else 1), 3),
        phases=[Phase.generate] if on_docker else [Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(
        st.lists(making, max_size=6),
        st.lists(operations, min_size=3, max_size=12),
        st.lists(st.one_of(files, paths), max_size=3, unique=True),
    )
    def holds(setup, steps, kept_open):
        check(anywhere, anywhere.base / str(next(numbers)), setup, steps, kept_open)

    holds()

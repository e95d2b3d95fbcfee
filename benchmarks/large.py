"""Large changes: a cold `fumehood exec` with its checkpoint, against the bare command.

Both take turns, each time in a new workspace, and the figures are medians. The workspaces and the
state are on one disk, which is that of TMPDIR. Nothing waits to be written when a turn begins.
"""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import Bench, Row, milliseconds, run

FUMEHOOD = Path(sys.executable).with_name("fumehood")
EXEC = (FUMEHOOD, "exec", "--")


class Turns:
    """The seconds that each contestant took in each of its turns."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def take(self, name: str, folder: Path, *command: object, sync: bool = True) -> None:
        if sync:
            os.sync()
        self._seconds[name].append(milliseconds(partial(run, *command, cwd=folder)) / 1000)

    def row(self, title: str, ours: str, theirs: str, target: float | None = None) -> Row:
        medians = (statistics.median(self._seconds[name]) for name in (ours, theirs))
        return Row(title, *medians, target, "s")


def _workspaces(bench: Bench, rounds: int) -> Iterator[tuple[Path, Path]]:
    """For the bare command and for ours. The state is in use, but has stored none of the work."""
    for _ in range(rounds):
        folders = bare, ours = bench.folder / "bare", bench.folder / "ours"
        for folder in folders:
            folder.mkdir()
        run(*EXEC, "touch", "first", cwd=ours)
        yield bare, ours
        for folder in (*folders, bench.folder / "state"):
            shutil.rmtree(folder)


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"the call went wrong: {what}")


def _archive(path: Path, files: int) -> None:
    """Like a tree of packages: twenty files to a folder, all different, of 0.1 to 4 KB."""
    with tarfile.open(path, "w") as archive:
        for number in range(files):
            content = f"export const value{number} = {number};\n".encode() * (4 + number % 120)
            member = tarfile.TarInfo(f"tree/d{number // 1000}/d{number // 20}/f{number}.js")
            member.size, member.mtime = len(content), 1_700_000_000
            member.uid, member.gid = os.geteuid(), os.getegid()
            archive.addfile(member, io.BytesIO(content))


def _unpack(bench: Bench, files: int, rounds: int) -> tuple[Turns, float]:
    """Also the peak memory, in MB, of the largest process of any call or undo."""
    _archive(archive := bench.folder / "tree.tar", files)
    turns, peaks = Turns(), bench.folder / f"peaks-{files}"
    # Started by GNU time, as a child of this process begins at its size.
    measured = ("time", "-a", "-f", "%M", "-o", peaks)
    for bare, ours in _workspaces(bench, rounds):
        for folder in (bare, ours):
            shutil.copy(archive, folder)
        turns.take("tar", bare, "tar", "xf", archive.name)
        turns.take("exec", ours, *measured, *EXEC, "tar", "xf", archive.name)
        run("diff", "-rq", bare / "tree", ours / "tree")
        turns.take("rm", bare, "rm", "-rf", "tree")
        turns.take("undo", ours, *measured, FUMEHOOD, "undo")
        _expect(not (ours / "tree").exists(), "the undo left the tree")
    return turns, max(map(int, peaks.read_text().split())) * 1024 / 1e6


def many_files(bench: Bench, scale: float = 1, **_: object) -> Iterator[Row]:
    few, many = int(20_000 * scale), int(200_000 * scale)
    turns, _peak = _unpack(bench, few, rounds=5)
    yield (unpack := turns.row(f"unpacking {few:,} small files / bare", "exec", "tar", 3))
    yield (undo := turns.row("  undoing that / rm -rf", "undo", "rm", 3))
    turns, peak = _unpack(bench, many, rounds=3)
    yield turns.row(f"unpacking {many:,} small files / bare", "exec", "tar", round(unpack.ratio, 2))
    yield turns.row("  undoing that / rm -rf", "undo", "rm", round(undo.ratio, 2))
    yield Row("  peak memory of either / 300 MB", peak, 300, 1, "MB")


def _random_bytes(size: int) -> tuple[str, ...]:
    return "sh", "-c", f"head -c {size} /dev/urandom > random"


def large_file(bench: Bench, scale: float = 1, **_: object) -> Iterator[Row]:
    size, turns = int(300e6 * scale), Turns()
    for bare, ours in _workspaces(bench, rounds=5):
        turns.take("bare", bare, *_random_bytes(size))
        turns.take("exec", ours, *EXEC, *_random_bytes(size))
        _expect((ours / "random").stat().st_size == size, "the file is not whole")
    yield turns.row(f"writing {size / 1e6:g} MB of random bytes / bare", "exec", "bare", 2)


def cargo_build(bench: Bench, cargo: Path | None = None, **_: object) -> Iterator[Row]:
    if cargo is None:
        print("cargo_build is left out, as no project was given with --cargo.", file=sys.stderr)
        return
    turns, build = Turns(), ("cargo", "build", "--offline")
    for bare, ours in _workspaces(bench, rounds=5):
        for folder in (bare, ours):
            shutil.copytree(cargo, folder, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(folder / "target", ignore_errors=True)
        turns.take("bare", bare, *build)
        turns.take("exec", ours, *EXEC, *build)
        _expect((ours / "target/debug").is_dir(), "nothing was built")
    yield turns.row(f"cargo build of {cargo.resolve().name} / bare", "exec", "bare", 1.15)


def beside_a_large_change(bench: Bench, scale: float = 1, **_: object) -> Iterator[Row]:
    """The tiny call starts when the other's command ends, so it meets all that follows."""
    size, turns = int(150e6 * scale), Turns()
    *shell, script = _random_bytes(size)
    for other, ours in _workspaces(bench, rounds=7):
        turns.take("alone", ours, *EXEC, "sh", "-c", "echo 1 > alone")
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*EXEC, *shell, f"{script}; echo"], cwd=other, **pipes) as large:
            large.stdout.readline()
            turns.take("beside", ours, *EXEC, "sh", "-c", "echo 2 > beside", sync=False)
            said = large.communicate()[1]
        _expect(large.returncode == 0, repr(said))
    title = f"a tiny call while another workspace applies {size / 1e6:g} MB / alone"
    yield turns.row(title, "beside", "alone")


PARTS = (many_files, large_file, cargo_build, beside_a_large_change)

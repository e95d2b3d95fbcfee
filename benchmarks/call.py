"""A call of `true`, beside bare bubblewrap, `docker run --rm` and `codex sandbox`."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import SKILL, Bench, Row, call, in_turns, run


def _bare_bubblewrap(workspace: Path) -> Callable[[], None]:
    """The least that runs a program in its own namespaces."""
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    for folder in ("/usr", "/bin", "/lib", "/lib64"):
        if os.path.islink(folder):
            command += ["--symlink", os.readlink(folder), folder]
        elif os.path.exists(folder):
            command += ["--ro-bind", folder, folder]
    command += ["--proc", "/proc", "--dev", "/dev", "--bind", workspace, workspace, "true"]
    return partial(run, *command)


def _codex(bench: Bench, program: str, workspace: Path) -> Callable[[], None]:
    (home := bench.folder / "codex").mkdir(exist_ok=True)
    command = (program, "sandbox", "-c", 'sandbox_mode="workspace-write"', "--", "true")
    return partial(run, *command, cwd=workspace, env=os.environ | {"CODEX_HOME": str(home)})


def on_bubblewrap(bench: Bench, codex: str | None, **_: object) -> Iterator[Row]:
    workspace = bench.workspace(100)
    ours = partial(call, bench.conversation(workspace), ["true"])
    pair = {"bare": _bare_bubblewrap(workspace), "ours": ours}
    others = {"mirror": partial(call, bench.conversation(workspace, "mirror"), ["true"])}
    others |= {"codex": _codex(bench, codex, workspace)} if codex else {}
    ms = in_turns(pair | others, rounds=100, pause=0.06)
    yield Row("API call / bare bubblewrap", ms["ours"], ms["bare"], 2)
    steady = in_turns(pair, rounds=9, pause=0.1, streak=40)
    yield Row("  the same, back to back", steady["ours"], steady["bare"])
    yield Row("  the same, on the mirror stage", ms["mirror"], ms["bare"])
    if codex:
        yield Row("  codex sandbox / bare bubblewrap", ms["codex"], ms["bare"])


def on_docker(bench: Bench, image: str, **_: object) -> Iterator[Row]:
    workspace = bench.workspace(100)
    ours = partial(call, bench.conversation(workspace, image=image), ["true"])
    pair = {"bare": partial(run, "docker", "run", "--rm", image, "true"), "ours": ours}
    copy = partial(call, bench.conversation(workspace, "copy", image=image), ["true"])
    ms = in_turns(pair | {"copy": copy}, rounds=15, pause=1)
    yield Row("API call on Docker / docker run --rm", ms["ours"], ms["bare"], 0.35)
    steady = in_turns(pair, rounds=3, pause=1.5, streak=16)
    yield Row("  the same, back to back", steady["ours"], steady["bare"])
    yield Row("  the same, on the copy stage", ms["copy"], ms["bare"])


def from_cold(bench: Bench, image: str, codex: str | None, **_: object) -> Iterator[Row]:
    workspace, program = bench.workspace(100), Path(sys.executable).with_name("fumehood")
    command = (program, "exec", "--skill", SKILL, "--policy", bench.policy)
    contestants = {
        "bare": partial(run, "docker", "run", "--rm", image, "true"),
        "ours": partial(run, *command, "--", "true", cwd=workspace),
        "docker": partial(run, *command, "--image", image, "--", "true", cwd=workspace),
    } | ({"codex": _codex(bench, codex, workspace)} if codex else {})
    ms = in_turns(contestants, rounds=20, pause=0.05)
    yield Row("cold `fumehood exec` / docker run --rm", ms["ours"], ms["bare"], 0.75)
    yield Row("  the same, on Docker", ms["docker"], ms["bare"])
    if codex:
        yield Row("  codex sandbox / docker run --rm", ms["codex"], ms["bare"])
    yield Row("its peak memory / 60 MB", _peak_mb(bench, contestants["ours"]), 60, 1, "MB")
    if codex:
        yield Row("  codex sandbox's / 60 MB", _peak_mb(bench, contestants["codex"]), 60, unit="MB")


def _peak_mb(bench: Bench, contestant: partial[None]) -> float:
    """Of its largest process. It is started by GNU time, as a child of ours begins at our size."""
    run("time", "-f", "%M", "-o", bench.folder / "peak", *contestant.args, **contestant.keywords)
    return int((bench.folder / "peak").read_text()) * 1024 / 1e6

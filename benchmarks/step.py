"""A workflow's step, beside a bare DBOS step plus a bare call.

    .venv/bin/python benchmarks/step.py

Each contestant is a streak of steps, one after the other, on one SQLite file and one workspace.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import SKILL, Bench, Row, call
from dbos import DBOS

from fumehood import Conversation
from fumehood.runtime.workflows.engine import RunEngine
from fumehood.runtime.workflows.environment import RunEnv
from fumehood.runtime.workflows.run_spec import spec_for
from fumehood.runtime.workflows.store import RunStore

STREAK = 40
COMMANDS = {"`true`": "true", "one edit": "echo $RANDOM$RANDOM > src/d0/d0/f0.txt"}


def _pace(ends: list[float]) -> float:
    """Milliseconds from one end to the next, once the warm pool is drained."""
    if len(ends) != STREAK:
        raise SystemExit(f"only {len(ends)} steps were done")
    return (ends[-1] - ends[STREAK // 4]) / (STREAK - 1 - STREAK // 4) * 1000


def _streak(work: Callable[[], object]) -> float:
    return _pace([(work(), time.perf_counter())[1] for _ in range(STREAK)])


def measure(bench: Bench, rounds: int) -> Iterator[Row]:
    workspace, ends, bare = bench.workspace(100), list[float](), list[Callable[[], float]]()
    skill = shutil.copytree(SKILL, bench.folder / "state/skills/tidy")
    conversation = bench.enter_context(Conversation(workspace, skill=skill, policy=bench.policy))

    def register() -> None:
        nothing = DBOS.step(name="nothing")(lambda: None)
        bare.append(DBOS.workflow(name="bare")(lambda: _streak(nothing)))

    def on_event(_: str, event: str, __: str) -> None:
        ends.extend([time.perf_counter()] * (event == "done"))

    store = bench.enter_context(RunStore())
    engine = bench.enter_context(RunEngine(store, RunEnv(on_event=on_event), prepare=register))
    where = {"workspace": workspace, "policy": bench.policy}

    def ours(command: str) -> float:
        work = {"skill": "tidy", "run": command}
        steps = [{"id": f"s{n}", "needs": [f"s{n - 1}"][:n], **work} for n in range(STREAK)]
        source = json.dumps({"name": "bench", "steps": steps})
        ends.clear()
        engine.drive(spec_for(source, "bench", **where))
        return _pace(ends)

    for name, command in COMMANDS.items():
        changes, turns = int(command != "true"), []
        for _ in range(rounds + 1):
            calls = _streak(lambda c=command, n=changes: call(conversation, c, n))
            turns.append((ours(command), bare[0](), calls))
        step, dbos_step, bare_call = map(statistics.median, zip(*turns[1:], strict=True))
        label = f"a step of {name} / DBOS step ({dbos_step:.1f} ms) + call ({bare_call:.1f} ms)"
        yield Row(label, step, dbos_step + bare_call, 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder)) as bench:
        for row in measure(bench, parser.parse_args().rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()

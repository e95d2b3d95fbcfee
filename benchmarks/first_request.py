"""From starting `fumehood run` to its first request, beside a whole cold `fumehood exec`.

.venv/bin/python benchmarks/first_request.py [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench import PROJECT, Bench, Row, milliseconds, run

sys.path.append(str(PROJECT / "tests"))
from support.model import ScriptedModel

PROGRAM = Path(sys.executable).with_name("fumehood")


class Model(ScriptedModel):
    arrived = 0.0

    def verify_request(self, *_: object) -> bool:
        """Each request has its own connection, and the last is the one for a reply."""
        self.arrived = time.perf_counter()
        return True


def until_asked(model: Model, protocol: str, workspace: Path) -> float:
    model.steps, began = ["Done."], time.perf_counter()
    run(PROGRAM, "run", "--model", f"{protocol}:m", "--base-url", model.url, "go", cwd=workspace)
    return (model.arrived - began) * 1000


def main(rounds: int = 15) -> None:
    with Model(()) as model, tempfile.TemporaryDirectory() as folder, Bench(Path(folder)) as bench:
        workspace = bench.workspace(100)
        cold = partial(run, PROGRAM, "exec", "--", "true", cwd=workspace)
        contestants = {"exec": partial(milliseconds, cold)}
        for protocol in ("openai", "anthropic", "responses"):
            contestants[protocol] = partial(until_asked, model, protocol, workspace)
        turns = [{name: each() for name, each in contestants.items()} for _ in range(rounds + 1)]
    ms = {name: statistics.median(turn[name] for turn in turns[1:]) for name in contestants}
    theirs = ms.pop("exec")
    for protocol, ours in ms.items():
        print(Row(f"`run` to its first request, {protocol} / cold `exec`", ours, theirs, 2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

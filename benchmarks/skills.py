"""Starting with 5 skills and with 5,000, in the same run: installed, and where they lie.

    .venv/bin/python benchmarks/skills.py

The contestants take turns, so that a busy machine slows them alike. The model answers at once,
from a local port, so a task's time is all fumehood's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fumehood import Conversation, Registry, load_skill
from fumehood.runtime.skills.index import BUDGET

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.model import ScriptedModel

TARGET = 1.5
TASK = "Tidy the quarterly report of team 3, and check its tables"
SAYS = "Tidies the report of team {}. Use it when headings, tables or lists are out of order. " * 3


def furnish(base: Path, number: int, *, installed: bool) -> Path:
    """Returns a folder whose `workspace` and `state` have so many skills."""
    top = base / f"{number}-{installed}"
    source = top / ("source" if installed else "workspace/.agents/skills")
    for n in range(number):
        (source / f"skill-{n}").mkdir(parents=True)
        text = f"---\nname: skill-{n}\ndescription: {SAYS.format(n, n, n)}\n---\n"
        (source / f"skill-{n}/SKILL.md").write_text(text)
    (top / "workspace").mkdir(exist_ok=True)
    if installed:
        with Registry(top / "workspace", home=top / "state") as registry:
            registry.apply(registry.plan_install(source))
    return top


def compare(label: str, work: Callable[[Path], object], tops: list[Path], rounds: int) -> float:
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for top, taken in zip(tops, times, strict=True):
            start = time.perf_counter()
            work(top)
            taken.append(time.perf_counter() - start)
    few, many = (statistics.median(taken[1:]) * 1000 for taken in times)
    print(f"  {label:<18} {few:7.1f} ms {many:7.1f} ms  {many / few:5.2f} times")
    return many / few


def command(top: Path, *words: str) -> None:
    environment = os.environ | {"FUMEHOOD_HOME": str(top / "state")}
    argv = [sys.executable, "-m", "fumehood", *words]
    subprocess.run(argv, cwd=top / "workspace", env=environment, check=True, capture_output=True)


def measure(tops: list[Path], rounds: int) -> bool:
    with ScriptedModel(["Done."] * 4 * (rounds + 1)) as model:

        def in_process(top: Path) -> None:
            with Conversation(top / "workspace", home=top / "state") as conversation:
                conversation.run(TASK, model="openai:m", base_url=model.url)

        options = ("--model", "openai:m", "--base-url", model.url)
        ratio = compare("run", lambda top: command(top, "run", *options, TASK), tops, rounds)
        compare("Conversation.run", in_process, tops, rounds)
    compare(
        "exec --skill", lambda t: command(t, "exec", "--skill", "skill-3", "true"), tops, rounds
    )
    compare(
        "load_skill",
        lambda t: load_skill("skill-3", t / "workspace", home=t / "state"),
        tops,
        rounds,
    )
    listing = model.system(-1).split("\n\n")[-1].encode()
    print(f"  the list in the prompt has {len(listing):,} bytes; its budget is {BUDGET:,}")
    return ratio <= TARGET and len(listing) <= BUDGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skills", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=10)
    options, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for installed in (True, False):
            tops = [furnish(Path(folder), n, installed=installed) for n in (5, options.skills)]
            print(f"5 and {options.skills:,} {'installed' if installed else 'where they lie'}")
            met.append(measure(tops, options.rounds))
    print(f"`run` within {TARGET} times, and the list within its budget: {all(met)}")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())

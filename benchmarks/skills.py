"""Using one installed skill by name, with 5 installed and with 5,000, in the same run.

    .venv/bin/python benchmarks/skills.py

The contestants take turns, so that a busy machine slows them alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fumehood import Registry, load_skill

TARGET = 1.5


def install(base: Path, number: int) -> Path:
    """Returns the state that has so many skills."""
    source, home = base / f"source-{number}", base / f"state-{number}"
    for name in (f"skill-{n}" for n in range(number)):
        (source / name).mkdir(parents=True)
        (source / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: Tidies.\n---\n")
    with Registry(base / "workspace", home=home) as registry:
        registry.apply(registry.plan_install(source))
    return home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skills", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (workspace := Path(folder, "workspace")).mkdir()
        homes = [install(Path(folder), number) for number in (5, options.skills)]

        def by_name(home: Path) -> None:
            load_skill("skill-3", workspace, home=home)

        def whole_command(home: Path) -> None:
            command = [sys.executable, "-m", "fumehood", "exec", "--skill", "skill-3", "true"]
            environment = os.environ | {"FUMEHOOD_HOME": str(home)}
            subprocess.run(command, cwd=workspace, env=environment, check=True)

        for label, work in (("load_skill", by_name), ("exec --skill", whole_command)):
            times: list[list[float]] = [[], []]
            for _ in range(options.rounds + 1):
                for home, taken in zip(homes, times, strict=True):
                    start = time.perf_counter()
                    work(home)
                    taken.append(time.perf_counter() - start)
            few, many = (statistics.median(taken[1:]) * 1000 for taken in times)
            print(f"{label:<13} 5: {few:.1f} ms  {options.skills:,}: {many:.1f} ms", end="  ")
            print(f"{many / few:.2f} times; the target is {TARGET}")


if __name__ == "__main__":
    main()

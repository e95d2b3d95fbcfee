"""What the benchmarks of calls share: a workspace, a policy, and contestants that take turns."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fumehood import Conversation

PROJECT = Path(__file__).parents[1]
SKILL = PROJECT / "examples/skills/tidy"
POLICY = """
version: 1
rules:
  - who: skill:tidy
    allow: {write: ["src/**"]}
    deny: {read: ["private/**"], run: ["git push"]}
    limits: {seconds: 600, memory: 1GiB, processes: 256}
"""
WARM_UP = 4


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    theirs: float
    target: float | None = None
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        figures = f"{self.ours:9.4g} /{self.theirs:8.4g} {self.unit:<3}{self.ratio:7.2f}x"
        verdict = "met" if self.target and self.ratio <= self.target else "MISSED"
        return f"{self.name:<62}{figures}" + (
            f"  {verdict} ({self.target}x)" if self.target else ""
        )


class Bench(ExitStack):
    """Everything is on: a skill, rules, limits, a repository with a hidden file, and the audit."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.policy, self._edits = folder, folder / "policy.yaml", 0
        self.policy.write_text(POLICY)
        os.environ["FUMEHOOD_HOME"] = str(folder / "state")
        self.callback(self._remove_volumes)

    def _remove_volumes(self) -> None:
        for link in self.folder.glob("state/homes/*/volume*"):
            run("docker", "volume", "rm", link.readlink())

    def workspace(self, files: int, name: str = "") -> Path:
        root = self.folder / (name or f"files-{files}")
        for number in range(files):
            path = root / f"src/d{number // 1000}/d{number // 20}/f{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{number}\n")
        for step in ("init -q", "add -A"):
            subprocess.run(["git", *step.split()], cwd=root, check=True)
        (root / ".env").write_text("KEY=value\n")
        return root

    def conversation(self, workspace: Path, stage: str = "auto", **options: str) -> Conversation:
        os.environ["FUMEHOOD_STAGE"] = stage
        made = Conversation(workspace, skill=SKILL, policy=self.policy, **options)
        del os.environ["FUMEHOOD_STAGE"]
        return self.enter_context(made)

    def edit(self) -> list[str]:
        self._edits += 1
        return ["sh", "-c", f"echo edit {self._edits} > src/d0/d0/f0.txt"]


def call(conversation: Conversation, command: list[str], changes: int = 0) -> None:
    result = conversation.call(command)
    if result.exit_code or sum(change.kind == "file" for change in result.changes) != changes:
        raise SystemExit(f"the call went wrong: {result.summary()} {result.stderr!r}")


def run(*command: object, **options: object) -> None:
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
    if (done := subprocess.run([*map(str, command)], **quiet, **options)).returncode:
        raise SystemExit(f"{command[0]} went wrong: {done.stderr!r}")


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def in_turns(
    contestants: Mapping[str, Callable[[], object]], rounds: int, pause: float, streak: int = 1
) -> dict[str, float]:
    """The median milliseconds of each. A turn is a `streak` of runs with no time between.

    The `pause` after a turn lets the warm pool refill, so as not to slow the next contestant.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(-max(WARM_UP // streak, 1), rounds):
        for name, contestant in contestants.items():
            found = [milliseconds(contestant) for _ in range(streak)]
            # The first of a streak found a full warm pool, and so ran above the lasting rate.
            if turn >= 0:
                times[name].append(statistics.mean(found[streak // 4 :]))
            time.sleep(pause)
    return {name: statistics.median(found) for name, found in times.items()}

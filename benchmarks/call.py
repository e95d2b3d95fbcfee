"""A call through the Python API, beside bare bubblewrap in the same run.

    .venv/bin/python benchmarks/call.py

Everything is on: a skill, a policy with rules for reads, writes and commands, a git repository
with a hidden file, seccomp, the stage, limits, the audit log, and the toolchains on PATH. The
contestants take turns, so that a busy machine slows them alike.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from fumehood import Conversation

TARGET = 3
SKILL = Path(__file__).parents[1] / "examples/skills/tidy"
POLICY = """
version: 1
rules:
  - who: skill:tidy
    allow: {write: ["src/**"]}
    deny: {read: ["private/**"], run: ["git push"]}
    limits: {seconds: 60, memory: 1GiB, processes: 256}
"""


def make_workspace(folder: Path, files: int) -> None:
    for number in range(files):
        path = folder / f"src/d{number // 20}/f{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number}\n")
    for step in ("init -q", "add -A"):
        subprocess.run(["git", *step.split()], cwd=folder, check=True)
    (folder / ".env").write_text("KEY=value\n")


def bare_bubblewrap(workspace: Path) -> list[str]:
    """The least that runs a program in its own namespaces."""
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    for folder in ("/usr", "/bin", "/lib", "/lib64"):
        if os.path.islink(folder):
            command += ["--symlink", os.readlink(folder), folder]
        elif os.path.exists(folder):
            command += ["--ro-bind", folder, folder]
    place = str(workspace)
    return [*command, "--proc", "/proc", "--dev", "/dev", "--bind", place, place, "true"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--files", type=int, default=100)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workspace, policy = Path(folder, "workspace"), Path(folder, "policy.yaml")
        make_workspace(workspace, options.files)
        policy.write_text(POLICY)
        numbers = itertools.count()

        def through_gate(stage: str, *command: str):
            os.environ["FUMEHOOD_STAGE"] = stage
            conversation = Conversation(workspace, skill=SKILL, policy=policy, home=f"{folder}/s")
            stack.enter_context(conversation)

            def call() -> None:
                result = conversation.call([word.format(next(numbers)) for word in command])
                if result.exit_code or bool(result.changes) != (len(command) > 1):
                    raise SystemExit(f"the call went wrong: {result.summary()}")

            return call

        bare = bare_bubblewrap(workspace)
        contestants = {
            "bare bubblewrap, true": lambda: subprocess.run(bare, check=True),
            "fumehood, true": through_gate("auto", "true"),
            "fumehood, true, mirror": through_gate("mirror", "true"),
            "fumehood, one edit": through_gate("auto", "sh", "-c", "echo {} > src/d0/f0.txt"),
        }
        times = {name: [] for name in contestants}
        for _ in range(options.rounds + 5):
            for name, contestant in contestants.items():
                began = time.perf_counter()
                contestant()
                times[name].append((time.perf_counter() - began) * 1000)

    medians = {name: statistics.median(found[5:]) for name, found in times.items()}
    base = medians["bare bubblewrap, true"]
    print(f"{options.files} files, {options.rounds} rounds, uid {os.geteuid()}")
    for name, median in medians.items():
        print(f"{name:<26}{median:7.1f} ms {median / base:6.2f}x")
    verdict = "met" if medians["fumehood, true"] <= TARGET * base else "MISSED"
    print(f"the target for `fumehood, true` is {TARGET}x: {verdict}")


if __name__ == "__main__":
    main()

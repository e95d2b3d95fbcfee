"""What wrapping adds to a program's own time, beside what `codex sandbox` adds to a command.

    benchmarks/wrapped.py [claude | codex]... [--rounds N] [--calls N]

A scripted model asks for one tool at a time, and the time from one request to the next is taken.
The program runs bare and wrapped in turn, with a made-up key, an empty home and loopback alone.
Bare Codex runs with its own sandbox off. Its only tool that reads a file is `view_image`.
"""

import argparse
import base64
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import FUMEHOOD, whole_machine, write
from support.responses import PIXEL, ResponsesModel, call, shell
from support.wrapped import KEY, PROGRAMS, ClaudeModel, bash, read

STEPS, BATCH, THINKING = 20, 50, 0.1
COMMAND = {"claude": bash, "codex": shell}
READ = {
    "claude": lambda p: read(f"{p}.txt"),
    "codex": lambda p: call("view_image", path=f"{p}.png"),
}


def timed(step, times):
    """The model takes a moment, as a real one does. That is not counted."""

    def give(_):
        times.append(time.perf_counter())
        time.sleep(THINKING)
        return step

    return give


def claude(model, _):
    """Its arguments and variables."""
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1")}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return ("-p", "go", "--allowedTools", "Bash"), env


def codex(model, home):
    config = f"""
        model_provider = "own"
        model_providers.own = {{name = "own", base_url = "{model.url}", env_key = "OWN_KEY"}}
    """
    write(Path(home), {".codex/config.toml": config})
    return ("exec", "-s", "danger-full-access", "go"), {"OWN_KEY": KEY}


def run(name, base, is_wrapped, steps_in):
    ws, env = Path(base, "ws"), {"HOME": f"{base}/home", "PATH": f"{base}/bin:/usr/bin:/bin"}
    server, set_up = {"claude": (ClaudeModel, claude), "codex": (ResponsesModel, codex)}[name]
    with server(steps_in(ws)) as model:
        arguments, variables = set_up(model, env["HOME"])
        command = [*(FUMEHOOD if is_wrapped else ()), name, *arguments]
        model.step_for = lambda *_: model.requests.clear() or model.steps.pop(0)(model)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=ws, env=env | variables, **quiet) as model.process:
            assert model.process.wait() == 0
    return began


def measure(name, base, is_wrapped):
    times = []

    def steps_in(ws):
        steps = [COMMAND[name]("true")] * (STEPS + 1) + [
            READ[name](ws / str(n)) for n in range(STEPS)
        ]
        return [timed(step, times) for step in (*steps, "Done.")]

    began = run(name, base, is_wrapped, steps_in)
    gaps = [1000 * (b - a - THINKING) for a, b in pairwise(times)][1:]
    medians = map(statistics.median, (gaps[:STEPS], gaps[STEPS:]))
    return [1000 * (times[0] - began), *medians]


def memory(name, base, calls):
    sizes = []

    def batch(model):
        status = Path(f"/proc/{model.process.pid}/status").read_text()
        sizes.append(int(status.partition("VmRSS:")[2].split()[0]) / 1024)
        return COMMAND[name]("true") * BATCH if len(sizes) <= calls // BATCH else "Done."

    run(name, base, True, lambda _: [batch] * (calls // BATCH + 1))
    return sizes[len(sizes) // 10], sizes[-1]


def codex_sandbox(base):
    def median(command):
        env, times = {"HOME": f"{base}/home", "PATH": "/usr/bin:/bin"}, []
        for _ in range(STEPS):
            began = time.perf_counter()
            subprocess.run(command, cwd=f"{base}/ws", env=env, check=True, capture_output=True)
            times.append(1000 * (time.perf_counter() - began))
        return statistics.median(times)

    return median([PROGRAMS["codex"], "sandbox", "--", "true"]) - median(["true"])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=["claude", "codex"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as base:
        write(Path(base), {f"ws/{n}.txt": "a line of text\n" * 200 for n in range(STEPS)})
        for n in range(STEPS):
            Path(base, f"ws/{n}.png").write_bytes(base64.b64decode(PIXEL))
        write(Path(base), {"home/.keep": "", "bin/.keep": ""})
        subprocess.run(["git", "init", "-q", f"{base}/ws"], check=True)
        peer = codex_sandbox(base)
        print(f"`codex sandbox` adds {peer:.0f} ms")
        for name in options.names:
            os.symlink(PROGRAMS[name], f"{base}/bin/{name}")
            rounds = [
                [measure(name, base, is_wrapped) for is_wrapped in (False, True)]
                for _ in range(options.rounds + 1)
            ][1:]
            for number, what in enumerate(("start-up", "command", "read")):
                bare, inside = (statistics.median(r[w][number] for r in rounds) for w in (0, 1))
                added, unit = inside - bare, (peer if number else bare)
                of = "`codex sandbox`" if number else "its own"
                print(f"{name} {what}: {bare:.0f} + {added:.0f} ms, {added / unit:.2f} of {of}")
            if options.calls:
                early, late = memory(name, base, options.calls)
                print(f"{name} memory: {early:.0f} MB, then {late:.0f} MB ({late / early:.2f})")


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("bwrap", ["bwrap", "--unshare-net", *whole_machine(), sys.executable, *sys.argv])
    main()

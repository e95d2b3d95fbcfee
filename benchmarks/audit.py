"""An audit log of a million entries, beside a short one in the same run.

    .venv/bin/python benchmarks/audit.py

It compares the time of a call, taking turns, and the peak memory of `fumehood audit verify`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fumehood import Conversation, Records
from fumehood.runtime.state.audit import AuditLog

SHORT = 1000
_OWN = ("version", "id", "time", "previous", "hash")
# From the process itself, since the peak that `wait4` reports starts at its parent's.
_VERIFY = """
import atexit, re, sys
from fumehood.__main__ import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
sys.argv[1:] = ["audit", "verify"]
main()
"""


def fill(home: Path, workspace: Path, entries: int) -> None:
    """With copies of a real call's entries."""
    with Conversation(workspace, home=home) as conversation, Records(home=home) as records:
        conversation.call("date +%N > a")
        sample = [{k: v for k, v in entry.items() if k not in _OWN} for entry in records.audit()]
    log = AuditLog(home / "audit.jsonl")
    for number in range(len(sample), entries):
        log.append(**sample[number % len(sample)])


def verify(home: Path, entries: int) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    began, environment = time.perf_counter(), os.environ | {"FUMEHOOD_HOME": str(home)}
    output = subprocess.check_output([sys.executable, "-c", _VERIFY], env=environment, text=True)
    if not output.startswith(f"intact: {entries:,} lines"):
        raise SystemExit(f"the log was not read whole: {output}")
    return time.perf_counter() - began, int(output.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder, "workspace")
        workspace.mkdir()
        homes = {entries: Path(folder, str(entries)) for entries in (SHORT, options.entries)}
        for entries, home in homes.items():
            fill(home, workspace, entries)
        verified = {entries: verify(home, entries) for entries, home in homes.items()}
        times = {entries: [] for entries in homes}
        for _ in range(options.rounds):
            for entries, home in homes.items():
                began = time.perf_counter()
                with Conversation(workspace, home=home) as conversation:
                    if conversation.call(["true"]).exit_code:
                        raise SystemExit("the call went wrong")
                times[entries].append((time.perf_counter() - began) * 1000)

    calls = {entries: statistics.median(found) for entries, found in times.items()}
    print(f"{'entries':>10} {'open and call':>20} {'verify':>9} {'its memory':>18}")
    for entries, (seconds, peak) in verified.items():
        call = f"{calls[entries]:10.1f} ms {calls[entries] / calls[SHORT]:5.2f}x"
        memory = f"{peak:7.1f} MiB {peak / verified[SHORT][1]:5.2f}x"
        print(f"{entries:>10,} {call} {seconds:7.1f} s {memory}")


if __name__ == "__main__":
    main()

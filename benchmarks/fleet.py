"""A fleet on loopback: how it scales, and what a job and an idle worker cost the database.

    .venv/bin/python benchmarks/fleet.py

It starts a PostgreSQL of its own, with durable commits. The jobs sleep, and then change a file.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.fleet import Yard, added
from support.postgres import Postgres

WORKERS, TARGET = 4, 3.2
COUNTED = ("shared_preload_libraries='pg_stat_statements'", "pg_stat_statements.track_utility=off")
_COUNTS = """
    SELECT (SELECT coalesce(sum(calls), 0) FROM pg_stat_statements
            JOIN pg_roles ON oid = userid WHERE rolname != 'admin')::float,
        pg_snapshot_xmax(pg_current_snapshot())::text::float,
        (pg_current_wal_insert_lsn() - '0/0')::float / 1024
"""
NAMES = (
    "statements",
    "writing commits",
    "KiB of WAL",
    "ms of the database's CPU",
    "ms of a worker's CPU",
)


def cpu(pid: int) -> float:
    """Milliseconds, with those of its children, living and dead."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = [
            c for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_text().split()
        ]
    except OSError:
        return 0
    own = sum(map(int, fields[11:15])) * 1000 / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu(int(child)) for child in children)


def counters(yard: Yard) -> list[float]:
    server = int((yard.postgres.folder / "data/postmaster.pid").read_text().split()[0])
    workers = sum(cpu(machine.process.pid) for machine in yard.machines)
    return [*yard.sql(_COUNTS)[0], cpu(server), workers]


def since(yard: Yard, before: list[float], per: float) -> list[float]:
    return [(now - then) / per for now, then in zip(counters(yard), before, strict=True)]


class Trial:
    def __init__(self, yard: Yard) -> None:
        self._yard, self._fleet = yard, yard.member("alice")
        self._commit = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=yard.source, text=True
        )

    def seconds(self, jobs: int, sleep: float) -> float:
        """From the first submission to the last ending."""
        yard, fleet, began = self._yard, self._fleet, time.perf_counter()
        file = yard.workflow({"id": "a", "run": f"sleep {sleep}; echo done >> log"})
        ids = [fleet.submit(file, yard.source, self._commit) for _ in range(jobs)]
        # On a connection that stays, and whose statements are not counted.
        left = "SELECT FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING') LIMIT 1"
        with yard.postgres.connect(yard.database) as connection:
            while connection.execute(left).rowcount:
                time.sleep(0.1)
        took = time.perf_counter() - began
        if any(added(fleet.patch(key)) != ["done"] for key in ids):
            raise SystemExit("a job went wrong")
        return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=32)
    parser.add_argument("--sleep", type=float, default=2.5)
    parser.add_argument("--concurrency", type=int, default=2)
    parser.add_argument("--idle", type=float, default=12, help="seconds")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres(*COUNTED) as postgres,
        Yard(Path(folder), postgres) as yard,
    ):
        yard.sql("CREATE EXTENSION pg_stat_statements")
        yard.source.mkdir()
        (yard.source / "log").write_text("first\n")
        for words in ("init -q", "add log", "-c user.name=a -c user.email=a commit -q -m first"):
            subprocess.run(["git", *words.split()], cwd=yard.source, check=True)
        times = {}
        for count in (1, WORKERS):
            while len(yard.machines) < count:
                yard.start(yard.machine(), "--concurrency", options.concurrency)
            ids = [machine.id for machine in yard.machines]
            trial = Trial(yard)
            trial.seconds(len(ids) * options.concurrency, 1.5)  # Each worker fetches the source.
            times[count] = trial.seconds(options.jobs, options.sleep)

        before = counters(yard)
        time.sleep(options.idle)
        idle = since(yard, before, options.idle * WORKERS)
        connections = yard.sql("SELECT count(*) FROM pg_stat_activity WHERE usename ~ 'worker'")
        before, size = counters(yard), yard.sql("SELECT pg_database_size(current_database())")[0][0]
        took = trial.seconds(2 * options.jobs, 0)
        busy = since(yard, before, 2 * options.jobs)
        grown = yard.sql("SELECT pg_database_size(current_database())")[0][0] - size

    ratio = times[1] / times[WORKERS]
    print(
        f"{options.jobs} jobs that wait {options.sleep} s, {options.concurrency} at a time on each"
    )
    print(
        f"  1 worker {times[1]:.1f} s, {WORKERS} workers {times[WORKERS]:.1f} s: {ratio:.2f}x",
        end="",
    )
    print(f"  {'met' if ratio >= TARGET else 'MISSED'} ({TARGET}x)")
    print(f"{'':<28}{'a job':>10}{'an idle worker, a second':>28}")
    for name, whole, resting in zip(NAMES, busy, idle, strict=True):
        print(
            f"{name:<28}{whole - resting * took * WORKERS / 2 / options.jobs:10.1f}{resting:28.2f}"
        )
    print(f"a worker's connections: {connections[0][0] / WORKERS:.1f}")
    print(f"a job's rows: {grown / 2 / options.jobs / 1024:.1f} KiB")


if __name__ == "__main__":
    main()

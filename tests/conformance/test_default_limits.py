"""With no policy, a call has a share of the machine. The probes are small: the machine is made so."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from fumehood.sandbox import Limits
from fumehood.sandbox.bubblewrap.cgroup import Cgroup, find_parents, own_capacity
from fumehood.sandbox.docker.backend import Docker
from fumehood.sandbox.process.capacity import Capacity
from support import processes_with

HOG = "python3 -c 'import time; x = b\"x\" * (100 << 20); time.sleep(0.3)'"
FORKS = "for n in $(seq 300); do sleep 0.5 & done; wait"
THREADS = "python3 -c 'import threading as t; [t.Timer(0.4, int).start() for _ in range(300)]'"
RESERVES = "python3 -c 'import mmap, time; m = mmap.mmap(-1, 1 << 40, 2, 0); time.sleep(0.1)'"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(Capacity, "default_memory", 64 << 20)
    monkeypatch.setattr(Capacity, "default_processes", 64)


def stopped_by(hood, command, **options):
    result = hood.call(command, **options)
    found = re.search(r"raise `limits: \{(\w+):", result.summary())
    assert result.exit_code == (125 if found else 0), result.summary()
    return found and found[1]


def test_the_defaults_hold_and_only_a_trusted_rule_raises_them(backend, small):
    stops = [stopped_by(backend, command) for command in (HOG, FORKS, THREADS, RESERVES)]
    assert stops == ["memory", "processes", "processes", None]
    rule = {"who": "agent", "limits": {"memory": "1GiB", "processes": 1000}}
    backend.policy(rule, name="ws/.fumehood/policy.yaml")
    assert "limit of 64 MiB of memory" in backend.call(HOG).message
    backend.ok(f"{HOG} & {FORKS}", policy=backend.policy(rule))


def test_with_no_cgroup_the_defaults_are_sampled(backend, small, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.bubblewrap.backend.find_parents", dict)
    monkeypatch.setattr(Docker, "holds_memory", lambda _: False)
    monkeypatch.setattr(Docker, "_holds_processes", lambda _: False)
    stops = [stopped_by(backend, command) for command in (HOG, FORKS, RESERVES)]
    assert stops == ["memory", "processes", None]


@pytest.mark.as_root
def test_the_cgroup_of_a_call_has_the_defaults(hood):
    mark, found, before = f"{os.getpid()}.7", {}, Path("/proc/thread-self/cgroup").read_text()

    def look():
        for pid in processes_with(mark):
            name = Path(f"/proc/{pid}/cgroup").read_text()
            for parent in find_parents().values():
                for own in parent.folder.glob("fumehood-*"):
                    files = (*own.glob("memory.limit_in_bytes"), *own.glob("*[ys].max"))
                    found.update({f.name: f.read_text() for f in files if own.name in name})

    hood.call_during(f": {mark}", look)
    memory = found.get("memory.max") or found["memory.limit_in_bytes"]
    assert int(memory) == own_capacity().default_memory < own_capacity().memory
    assert int(found["pids.max"]) == own_capacity().default_processes + 2
    assert Path("/proc/thread-self/cgroup").read_text() == before


@pytest.mark.as_root
def test_the_defaults_are_a_share_of_the_cgroup_around_fumehood(hood):
    with closing(Cgroup(find_parents(), Limits(0, 0, 400 << 20, 198))) as around:
        done = hood.cli(
            "doctor", "--backend", "bwrap", cold=True, preexec_fn=lambda: around.admit(os.getpid())
        )
    assert "300 MiB by default; processes" in done.stdout
    assert "100 by default" in done.stdout

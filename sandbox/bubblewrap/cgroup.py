"""Enforcing a sandbox's memory and process limits with cgroups, where we may make them.

Version 1 lets us make one below our own. In version 2 a cgroup with processes can have no
children with limits, so the new one is a sibling of ours, and copies our own limits too.
"""

import contextlib
import os
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from fumehood.frozen import frozen

from ..process.capacity import Capacity
from ..scratch import abandoned, new_locked_folder
from ..spec import Limits, Stop, within
from ..view.mount_table import mounts
from .process import OWN_PROCESSES

_CONTROLLERS = {Stop.MEMORY: "memory", Stop.PROCESSES: "pids"}
# For each limit and version: the file that sets it, and the file that counts the times it was hit.
_FILES = {
    (Stop.MEMORY, 1): ("memory.limit_in_bytes", "memory.oom_control"),
    (Stop.MEMORY, 2): ("memory.max", "memory.events"),
    (Stop.PROCESSES, 1): ("pids.max", "pids.events"),
    (Stop.PROCESSES, 2): ("pids.max", "pids.events"),
}
_HIT = {Stop.MEMORY: r"(?m)^oom_kill [1-9]", Stop.PROCESSES: r"(?m)^max [1-9]"}


@frozen
class ParentCgroup:
    """A cgroup in which we may make another, and the one that we run in."""

    folder: Path
    version: int
    ours: Path


def _own_cgroups() -> Iterator[tuple[Stop, int, Path, str]]:
    """For each limit, where it may be set: the version, our own cgroup, and its mount point."""
    with contextlib.suppress(OSError):
        with open("/proc/thread-self/cgroup") as file:  # Another thread may be `starting`.
            text = file.read()
        rows = [row.split(":", 2) for row in text.splitlines()]
        paths = {name: path for _, names, path in rows for name in names.split(",")}
        for mount in (mount for mount in mounts() if mount.kind.startswith("cgroup")):
            for limit, name in _CONTROLLERS.items():
                is_v1 = mount.kind == "cgroup" and name in mount.options.split(",")
                path = paths.get(name if is_v1 else "")
                if (is_v1 or mount.kind == "cgroup2") and path and within(path, mount.top):
                    ours = Path(f"{mount.point}/{path[len(mount.top) :]}")
                    yield limit, 1 if is_v1 else 2, ours, mount.point


def find_parents() -> dict[Stop, ParentCgroup]:
    """For each limit, a cgroup in which we may make another."""
    found: dict[Stop, ParentCgroup] = {}
    for limit, version, ours, _ in _own_cgroups():
        for folder in (ours,) if version == 1 else (ours, ours.parent):
            with contextlib.suppress(OSError):
                is_writable = os.access(folder, os.W_OK)
                if is_writable and (version == 1 or _delegates(folder, _CONTROLLERS[limit])):
                    found.setdefault(limit, ParentCgroup(folder, version, ours))
    return found


def own_capacity() -> Capacity:
    """The machine's, or less if a cgroup around us or our account has a limit."""
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    tasks = [n for name in ("pid_max", "threads-max") for n in _number(f"/proc/sys/kernel/{name}")]
    tasks += [n for n in resource.getrlimit(resource.RLIMIT_NPROC)[:1] if n > 0]
    for limit, version, ours, top in _own_cgroups():
        for folder in (f for f in (ours, *ours.parents) if within(str(f), top)):
            amounts = memory if limit is Stop.MEMORY else tasks
            amounts += _number(f"{folder}/{_FILES[limit, version][0]}")
    return Capacity(min(memory), min(tasks)) if tasks else Capacity(min(memory))


def _number(file: str) -> list[int]:
    """Empty if the file is missing, or says `max`."""
    with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:
        return [int(opened.read())]
    return []


def _delegates(folder: Path, controller: str) -> bool:
    control = folder / "cgroup.subtree_control"
    return control.exists() and controller in control.read_text().split()


class Cgroup:
    """The cgroups of one sandbox. A limit that cannot be set is left out of `holds`."""

    def __init__(self, parents: Mapping[Stop, ParentCgroup], limits: Limits) -> None:
        self._made: dict[Path, tuple[Path, int]] = {}  # By parent, each with its lock.
        self._events: dict[Stop, Path] = {}
        self._by_default, self._is_entered = limits.by_default, False
        self._parents = parents
        processes = limits.processes and limits.processes + OWN_PROCESSES
        amounts = {Stop.MEMORY: limits.memory, Stop.PROCESSES: processes}
        for limit, parent in parents.items():
            if amount := amounts[limit]:
                with contextlib.suppress(OSError):
                    self._events[limit] = self._set(parent, limit, amount)

    def _set(self, parent: ParentCgroup, limit: Stop, amount: int) -> Path:
        if parent.folder not in self._made:
            self._made[parent.folder] = new_locked_folder(parent.folder)
            for name in ("memory.max", "memory.high", "memory.swap.max", "pids.max", "cpu.max"):
                if parent.folder != parent.ours and (parent.ours / name).exists():
                    inherited = (parent.ours / name).read_text()
                    (self._made[parent.folder][0] / name).write_text(inherited)
        folder, (setting, events) = self._made[parent.folder][0], _FILES[limit, parent.version]
        taken_over = (folder / setting).read_text().strip()
        values = {setting: min(amount, int(taken_over)) if taken_over.isdigit() else amount}
        if limit is Stop.MEMORY:
            values |= {"memory.oom_control": 0}  # No hanging in place of a kill.
            if limit not in self._by_default:  # A small machine's builds rely on its swap.
                values |= {"memory.memsw.limit_in_bytes": amount, "memory.swap.max": 0}
        for name, value in values.items():
            if name == setting or (folder / name).exists():
                (folder / name).write_text(str(value))
        return folder / events

    @property
    def holds(self) -> frozenset[Stop]:
        return frozenset(self._events)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Where that can be had, what this thread starts in the block is inside from the first.

        To move a process takes the kernel about 10 ms, but in version 1 a thread can move itself at
        once. Only the defaults are sure to leave room for that thread, and for bubblewrap's setup.
        """
        with contextlib.ExitStack() as stack:
            if all(p.version == 1 and n in self._by_default for n, p in self._parents.items()):
                with contextlib.suppress(OSError):
                    for parent, (folder, _) in self._made.items():
                        way_back = stack.enter_context(open(parent / "tasks", "wb", buffering=0))
                        (folder / "tasks").write_text("0")
                        stack.callback(way_back.write, b"0")
                    self._is_entered = True
            yield

    def admit(self, pid: int) -> None:
        for folder, _ in () if self._is_entered else self._made.values():
            try:
                if str(pid) not in (members := folder / "cgroup.procs").read_text().split():
                    members.write_text(str(pid))
            except OSError:
                self._events = {k: v for k, v in self._events.items() if v.parent != folder}

    def passed(self) -> Stop | None:
        for limit, events in self._events.items():
            if re.search(_HIT[limit], events.read_text()):
                return limit
        return None

    def close(self) -> None:
        while self._made:
            _, (folder, lock) = self._made.popitem()
            with contextlib.suppress(OSError):
                folder.rmdir()
            os.close(lock)


def sweep_cgroups() -> None:
    for parent in {parent.folder for parent in find_parents().values()}:
        for folder in abandoned(parent):
            with contextlib.suppress(OSError):
                folder.rmdir()

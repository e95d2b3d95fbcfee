"""Enforcing a sandbox's memory and process limits with cgroups, where we may make them.

Version 1 lets us make one below our own. In version 2 a cgroup with processes can have no
children with limits, so the new one is a sibling of ours, and copies our own limits too.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fumehood.frozen import frozen

from ..scratch import abandoned, new_locked_folder
from ..spec import Limits, Stop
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


def find_parents() -> dict[Stop, ParentCgroup]:
    """For each limit, a cgroup in which we may make another."""
    found: dict[Stop, ParentCgroup] = {}
    with contextlib.suppress(OSError):
        rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
        paths = {name: Path(path) for _, names, path in rows for name in names.split(",")}
        for mount in mounts():
            for limit, name in _CONTROLLERS.items():
                is_v1 = mount.kind == "cgroup" and name in mount.options.split(",")
                path = paths.get(name if is_v1 else "")
                if (is_v1 or mount.kind == "cgroup2") and path and path.is_relative_to(mount.top):
                    ours = Path(mount.point, path.relative_to(mount.top))
                    for folder in (ours,) if is_v1 else (ours, ours.parent):
                        if os.access(folder, os.W_OK) and (is_v1 or _delegates(folder, name)):
                            found.setdefault(limit, ParentCgroup(folder, 1 if is_v1 else 2, ours))
    return found


def _delegates(folder: Path, controller: str) -> bool:
    control = folder / "cgroup.subtree_control"
    return control.exists() and controller in control.read_text().split()


class Cgroup:
    """The cgroups of one sandbox. A limit that cannot be set is left out of `holds`."""

    def __init__(self, parents: Mapping[Stop, ParentCgroup], limits: Limits) -> None:
        self._made: dict[Path, tuple[Path, int]] = {}  # By parent, each with its lock.
        self._events: dict[Stop, Path] = {}
        processes = limits.processes and limits.processes + OWN_PROCESSES
        amounts = {Stop.MEMORY: limits.memory, Stop.PROCESSES: processes}
        for limit, parent in parents.items():
            if amount := amounts[limit]:
                with contextlib.suppress(OSError):
                    self._events[limit] = self._set(parent, limit, amount)

    def _set(self, parent: ParentCgroup, limit: Stop, amount: int) -> Path:
        if parent.folder not in self._made:
            self._made[parent.folder] = new_locked_folder(parent.folder)
            for name in ("memory.max", "memory.high", "pids.max", "cpu.max"):
                if parent.folder != parent.ours and (parent.ours / name).exists():
                    inherited = (parent.ours / name).read_text()
                    (self._made[parent.folder][0] / name).write_text(inherited)
        folder, (setting, events) = self._made[parent.folder][0], _FILES[limit, parent.version]
        taken_over = (folder / setting).read_text().strip()
        values = {setting: min(amount, int(taken_over)) if taken_over.isdigit() else amount}
        if limit is Stop.MEMORY:  # No way round through swap, and no hanging in place of a kill.
            values |= {"memory.memsw.limit_in_bytes": amount, "memory.swap.max": 0}
            values |= {"memory.oom_control": 0}
        for name, value in values.items():
            if name == setting or (folder / name).exists():
                (folder / name).write_text(str(value))
        return folder / events

    @property
    def holds(self) -> frozenset[Stop]:
        return frozenset(self._events)

    def admit(self, pid: int) -> None:
        for folder, _ in self._made.values():
            try:
                (folder / "cgroup.procs").write_text(str(pid))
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

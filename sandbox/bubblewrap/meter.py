"""Sampling a sandbox's resource use where no cgroup limits it. It can overshoot briefly."""

import contextlib
import math
import os
import stat
import threading
import time
from collections.abc import Collection, Iterator, Sequence

from ..spec import Limits, Stop
from .process import OWN_PROCESSES

_SAMPLE_SIZE = 100  # Names in each of the call's folders.
_Measure = tuple[str, tuple[bytes, ...]]
_RESIDENT = ("status", (b"RssAnon:", b"RssShmem:"))
_PROPORTIONAL = ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:"))


class Meter:
    """Tells which of the disk, memory and process limits a sandbox has exceeded."""

    def __init__(
        self,
        limits: Limits,
        held: Collection[Stop],
        pid: int,
        folders: Sequence[str],
        in_memory: Sequence[str],
    ) -> None:
        """`folders` are the host's that the call writes to; `in_memory` are the sandbox's own."""
        self._disk, self._folders = limits.disk, folders
        self._memory = None if Stop.MEMORY in held else limits.memory
        self._processes = None if Stop.PROCESSES in held else limits.processes
        self._counts_threads = Stop.PROCESSES in limits.by_default
        self._lock, self._began_ns, self._growth = threading.Lock(), 0, 0
        self._first = self._last = 0  # What their file systems held at the start, and just now.
        # Opened now: to fail here, rather than run without a limit, and to outlast the sandbox.
        with contextlib.ExitStack() as stack:

            def opened(path: str) -> int:
                stack.callback(os.close, fd := os.open(path, os.O_PATH | os.O_DIRECTORY))
                return fd

            self._proc = f"/proc/self/fd/{opened(f'/proc/{pid}/root/proc')}"
            self._own = [opened(f"/proc/{pid}/root{folder}") for folder in in_memory]
            self._systems = list({os.stat(f).st_dev: f for f in folders}.values())
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def start(self) -> None:
        self._began_ns = time.time_ns() - 10_000_000
        self._first = self._last = sum(map(_bytes_used, self._systems))

    def passed(self) -> Stop | None:
        return self._passed_by_processes() or self.passed_disk()

    def _passed_by_processes(self) -> Stop | None:
        if not self._memory and not self._processes:
            return None
        pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        if self._processes and sum(map(self._tasks_of, pids)) - OWN_PROCESSES > self._processes:
            return Stop.PROCESSES
        # Resident size is quick to read, but counts a page once for each fork that shares it.
        if self._memory and all(
            sum(self._memory_of(pid, measure, _RESIDENT) for pid in pids) > self._memory
            for measure in (_RESIDENT, _PROPORTIONAL)
        ):
            return Stop.MEMORY
        return None

    def _tasks_of(self, pid: str) -> int:
        """Threads use up the machine's process ids too, and those are what the default spares."""
        with contextlib.suppress(OSError):
            return os.stat(f"{self._proc}/{pid}/task").st_nlink - 2 if self._counts_threads else 1
        return 1

    def _memory_of(self, pid: str, *measures: _Measure) -> int:
        """A process's memory, by the first of these measures that can be read."""
        for file, fields in measures:
            with contextlib.suppress(OSError), open(f"{self._proc}/{pid}/{file}", "rb") as rows:
                return sum(int(row.split()[1]) for row in rows if row.startswith(fields)) * 1024
        return 0

    def passed_disk(self) -> Stop | None:
        """Walks all of the call's folders only when their file systems have grown by enough."""
        with self._lock:
            was, self._last = self._last, sum(map(_bytes_used, self._systems))
            # Only gains count, or what others free would make room for the call.
            self._growth += max(self._last - was, 0)
            room = self._disk - sum(map(_bytes_used, self._own))
            if self._last != was:  # What others free in the same moment hides a gain.
                samples = (self._written([folder], _SAMPLE_SIZE) for folder in self._folders)
                sizes = [*self._unlinked(), *(size for sample in samples for size in sample)]
                self._growth = max(self._growth, sum(filter(None, sizes)))
            if self._growth > room:
                sizes = [*self._unlinked(), *self._written(list(self._folders), math.inf)]
                written = sum(filter(None, sizes))
                # The rest was someone else's, unless it may lie in what could not be measured.
                if None not in sizes:
                    self._first = self._last - written
                self._growth = max(written, self._last - self._first)
            return Stop.DISK if self._growth > room else None

    def _written(self, pending: list[str], most: float) -> Iterator[int | None]:
        """For each folder, until about `most` names are counted; None if one cannot be read."""
        while pending and most > 0:
            if (found := _statuses(pending.pop(), most, follow=False)) is None:
                yield None
                continue
            most -= len(found)
            yield sum(s.st_blocks * 512 for s in found.values() if s.st_ctime_ns >= self._began_ns)
            pending += [path for path, s in found.items() if stat.S_ISDIR(s.st_mode)]

    def _unlinked(self) -> Iterator[int | None]:
        """The sizes of deleted files that are still open."""
        seen = set()
        for pid in filter(str.isdigit, os.listdir(self._proc)):
            if (found := _statuses(f"{self._proc}/{pid}/fd", math.inf, follow=True)) is None:
                yield None
            for status in (found or {}).values():
                if not status.st_nlink and (file := (status.st_dev, status.st_ino)) not in seen:
                    seen.add(file)
                    yield status.st_blocks * 512


def _statuses(folder: str, most: float, *, follow: bool) -> dict[str, os.stat_result] | None:
    found: dict[str, os.stat_result] = {}
    gone = contextlib.suppress(FileNotFoundError, NotADirectoryError, ProcessLookupError)
    try:
        with gone:
            for name in os.listdir(folder) if follow else _names_in(folder):
                if len(found) >= most:
                    break
                with gone:
                    found[f"{folder}/{name}"] = os.stat(f"{folder}/{name}", follow_symlinks=follow)
    except OSError:
        return None
    return found


def _names_in(folder: str) -> list[str]:
    """List a folder without moving its access time, by which the collector detects `touch`."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOATIME)
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def _bytes_used(folder: str | int) -> int:
    system = os.statvfs(folder)
    return (system.f_blocks - system.f_bfree) * system.f_frsize

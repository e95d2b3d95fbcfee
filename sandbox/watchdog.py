"""Holding a running call to its limits.

It has a thread of its own, so a reader that stops taking output cannot put off the time limit.
Memory, processes and disk are sampled, so a call can pass them for a moment.
"""

import contextlib
import glob
import math
import os
import threading
import time
from collections.abc import Callable, Sequence

from .spec import Limits, Stop

_INTERVAL = 0.05
_OURS = 2  # bubblewrap's init, and the shell that starts the command.
_Measure = tuple[str, tuple[bytes, ...]]
_RESIDENT = ("status", (b"RssAnon:", b"RssShmem:"))
_PROPORTIONAL = ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:"))


class Watchdog:
    def __init__(
        self, limits: Limits, pid: int, folders: Sequence[str], stop: Callable[[Stop], None]
    ) -> None:
        """`folders` are the host's that the call writes to."""
        self._own = [f"/proc/{pid}/root/{name}" for name in ("dev", "var/tmp")]
        self._limits, self._folders, self._stop = limits, folders, stop
        self._proc = f"/proc/{pid}/root/proc"
        if limits.memory or limits.processes:
            os.listdir(self._proc)  # Fail now, rather than run without the limit.
        self._began_ns, self._baseline = time.time_ns() - 10_000_000, self._used()
        self._deadline = time.monotonic() + limits.seconds
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def pausing(self, work: Callable[[], object]) -> Callable[[], object]:
        """The time that a person takes over a question is not the command's."""

        def paused() -> object:
            left, self._deadline = self._deadline - time.monotonic(), math.inf
            try:
                return work()
            finally:
                self._deadline = time.monotonic() + left

        return paused

    def _watch(self) -> None:
        while not self._done.wait(min(_INTERVAL, self._deadline - time.monotonic())):
            passed = Stop.SECONDS if time.monotonic() >= self._deadline else None
            with contextlib.suppress(OSError):  # The sandbox is on its way out.
                passed = passed or self._processes() or self._disk()
            if passed:
                self._stop(passed)
                return

    def _processes(self) -> Stop | None:
        limits = self._limits
        if not limits.memory and not limits.processes:
            return None
        pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        if limits.processes and len(pids) - _OURS > limits.processes:
            return Stop.PROCESSES
        # Resident size is quick to read, but counts a page once for each fork that shares it.
        if limits.memory and all(
            sum(self._memory(pid, measure, _RESIDENT) for pid in pids) > limits.memory
            for measure in (_RESIDENT, _PROPORTIONAL)
        ):
            return Stop.MEMORY
        return None

    def _memory(self, pid: str, *measures: _Measure) -> int:
        """By the first of these that can be read."""
        for file, fields in measures:
            with contextlib.suppress(OSError), open(f"{self._proc}/{pid}/{file}", "rb") as rows:
                return sum(int(row.split()[1]) for row in rows if row.startswith(fields)) * 1024
        return 0

    def _used(self) -> int:
        return sum(map(_bytes_used, {os.stat(f).st_dev: f for f in self._folders}.values()))

    def _disk(self) -> Stop | None:
        """Walks the call's folders only when their file systems have grown by enough."""
        used, in_memory = self._used(), sum(map(_bytes_used, self._own))
        if used - self._baseline + in_memory <= self._limits.disk:
            return None
        written, pending = self._unlinked(), list(self._folders)
        while pending:
            try:
                for entry in list(os.scandir(pending.pop())):
                    status = entry.stat(follow_symlinks=False)
                    written += status.st_blocks * 512 * (status.st_ctime_ns >= self._began_ns)
                    pending += [entry.path] * entry.is_dir(follow_symlinks=False)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # What cannot be measured may hold all of the growth.
                return Stop.DISK
        self._baseline = used - written  # The rest of the growth was someone else's.
        return Stop.DISK if written + in_memory > self._limits.disk else None

    def _unlinked(self) -> int:
        """What is held open under no name."""
        sizes = {}
        for link in glob.iglob(f"{self._proc}/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                if not (status := os.stat(link)).st_nlink:
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
        return sum(sizes.values())


def _bytes_used(folder: str) -> int:
    system = os.statvfs(folder)
    return (system.f_blocks - system.f_bfree) * system.f_frsize

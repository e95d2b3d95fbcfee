"""Holding a running call to its limits.

It has a thread of its own, so a reader that stops taking output cannot put off the time limit.
Memory, processes and disk are sampled, so a call can pass them for a moment.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from .spec import Limits, Stop

_INTERVAL = 0.05
_OURS = 2  # bubblewrap's init, and the shell that starts the command.


class Watchdog:
    def __init__(
        self, limits: Limits, pid: int, folders: Sequence[str], stop: Callable[[Stop], None]
    ) -> None:
        self._limits, self._folders, self._stop = limits, folders, stop
        self._proc = f"/proc/{pid}/root/proc"
        if limits.memory or limits.processes:
            os.listdir(self._proc)  # Fail now, rather than run without the limit.
        self._began_ns, self._baseline = time.time_ns() - 10_000_000, self._used()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        deadline = time.monotonic() + self._limits.seconds
        while not self._done.wait(min(_INTERVAL, deadline - time.monotonic())):
            passed = Stop.SECONDS if time.monotonic() >= deadline else None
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
        if limits.memory and sum(map(self._memory, pids)) > limits.memory:
            return Stop.MEMORY
        return None

    def _memory(self, pid: str) -> int:
        try:
            with open(f"{self._proc}/{pid}/status", "rb") as status:
                rows = [row for row in status if row.startswith((b"RssAnon:", b"RssShmem:"))]
        except OSError:
            return 0
        return sum(int(row.split()[1]) for row in rows) * 1024

    def _used(self) -> int:
        systems = {os.stat(folder).st_dev: os.statvfs(folder) for folder in self._folders}
        return sum((s.f_blocks - s.f_bfree) * s.f_frsize for s in systems.values())

    def _disk(self) -> Stop | None:
        """Walks the call's folders only when their file systems have grown by enough."""
        used = self._used()
        if used - self._baseline <= self._limits.disk:
            return None
        written, pending = 0, list(self._folders)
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
        return Stop.DISK if written > self._limits.disk else None

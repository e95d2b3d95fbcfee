"""Sampling what a sandbox uses, where no cgroup holds it. It can pass a limit for a moment."""

import contextlib
import glob
import os
import threading
import time
from collections.abc import Collection, Sequence

from ..spec import Limits, Stop
from .process import OURS

_Measure = tuple[str, tuple[bytes, ...]]
_RESIDENT = ("status", (b"RssAnon:", b"RssShmem:"))
_PROPORTIONAL = ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:"))


class Meter:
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
        self._lock, self._began_ns, self._growth = threading.Lock(), 0, 0
        self._used: list[int] = []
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
        self._used = [_bytes_used(folder) for folder in self._systems]

    def passed(self) -> Stop | None:
        return self._passed_by_processes() or self.passed_disk()

    def _passed_by_processes(self) -> Stop | None:
        if not self._memory and not self._processes:
            return None
        try:
            pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        except OSError:  # What cannot be measured may be over.
            return Stop.PROCESSES if self._processes else Stop.MEMORY
        if self._processes and len(pids) - OURS > self._processes:
            return Stop.PROCESSES
        # Resident size is quick to read, but counts a page once for each fork that shares it.
        if self._memory and all(
            sum(self._memory_of(pid, measure, _RESIDENT) for pid in pids) > self._memory
            for measure in (_RESIDENT, _PROPORTIONAL)
        ):
            return Stop.MEMORY
        return None

    def _memory_of(self, pid: str, *measures: _Measure) -> int:
        """By the first of these that can be read."""
        for file, fields in measures:
            with contextlib.suppress(OSError), open(f"{self._proc}/{pid}/{file}", "rb") as rows:
                return sum(int(row.split()[1]) for row in rows if row.startswith(fields)) * 1024
        return 0

    def passed_disk(self) -> Stop | None:
        """Walks the call's folders only when their file systems have grown by enough."""
        with self._lock:
            try:
                was, self._used = self._used, [_bytes_used(folder) for folder in self._systems]
                # Only gains count, or what others free would make room for the call.
                self._growth += sum(max(b - a, 0) for a, b in zip(was, self._used, strict=False))
                room = self._disk - sum(map(_bytes_used, self._own))
                if self._growth > room:
                    self._growth = self._written()  # The rest was someone else's.
            except OSError:  # What cannot be measured may hold all of the growth.
                return Stop.DISK
            return Stop.DISK if self._growth > room else None

    def _written(self) -> int:
        written, pending = self._unlinked(), list(self._folders)
        while pending:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                for entry in list(os.scandir(pending.pop())):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        written += status.st_blocks * 512 * (status.st_ctime_ns >= self._began_ns)
                        pending += [entry.path] * entry.is_dir(follow_symlinks=False)
        return written

    def _unlinked(self) -> int:
        """What is held open under no name."""
        sizes = {}
        for link in glob.iglob(f"{self._proc}/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                if not (status := os.stat(link)).st_nlink:
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
        return sum(sizes.values())


def _bytes_used(folder: str | int) -> int:
    system = os.statvfs(folder)
    return (system.f_blocks - system.f_bfree) * system.f_frsize

"""Run as a script: keep every process of a sandbox stopped, until standard input closes.

Its argument is a descriptor of the sandbox's /proc. It prints F once all are stopped. A process can
have a timer continue it, so this keeps looking while fumehood is stopped. If any has run, it
continues fumehood, which then enforces the limits again, and exits with 1.
"""

import contextlib
import os
import re
import select
import signal
import sys
import time

_FIELDS = re.compile(rb"(?m)^(?:State|\w*voluntary_ctxt_switches):\s+(\w+)")
_STOPPED = (b"T", b"Z", b"X")
_AT_REST = (*_STOPPED, b"D")  # In the kernel, as the parent of a stopped `vfork` is.
_PATIENCE_SECONDS, _INTERVAL = 3, 0.1
_Threads = dict[tuple[int, str], list[bytes]]
"""By process and thread: its state, and how often it has left a processor."""


def _threads() -> _Threads:
    found, gone = {}, contextlib.suppress(FileNotFoundError, ProcessLookupError)
    for pid in map(int, filter(str.isdigit, os.listdir())):
        with gone:
            for thread in os.listdir(f"{pid}/task"):
                with gone, open(f"{pid}/task/{thread}/status", "rb") as status:
                    found[pid, thread] = _FIELDS.findall(status.read())
    return found


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        process = os.open(str(pid), os.O_DIRECTORY)
        try:
            signal.pidfd_send_signal(process, number)
        finally:
            os.close(process)


def _stop_all(stopped: set[int]) -> _Threads | None:
    """Parents go first, so that no shell sees its job stop. None if some keep running."""
    deadline, before = time.monotonic() + _PATIENCE_SECONDS, None
    while time.monotonic() < deadline:
        now = _threads()
        if now == before and all(fields[0] in _AT_REST for fields in now.values()):
            return now
        for pid in sorted({pid for (pid, _), fields in now.items() if fields[0] not in _STOPPED}):
            stopped.add(pid)
            _send(pid, signal.SIGSTOP)
        before = now
        time.sleep(0.01)
    return None


def _is_released(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _stays_still(frozen: _Threads) -> bool:
    while True:
        is_last = _is_released(_INTERVAL)
        if any(frozen.get(thread) != fields for thread, fields in _threads().items()):
            return False
        if is_last:
            return True


def _main() -> int:
    os.fchdir(int(sys.argv[1]))
    fumehood, stopped = os.pidfd_open(os.getppid()), set[int]()
    try:
        if (frozen := _stop_all(stopped)) is None:
            return 1
        os.write(1, b"F")
        return 0 if _stays_still(frozen) else 1
    finally:
        for pid in sorted(stopped, reverse=True):  # Jobs that were stopped before stay so.
            _send(pid, signal.SIGCONT)
        os.close(1)
        while not _is_released(0.01):  # It may not have stopped yet.
            signal.pidfd_send_signal(fumehood, signal.SIGCONT)


if __name__ == "__main__":
    sys.exit(_main())

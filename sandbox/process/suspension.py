"""Ctrl-Z for a program whose sandboxes are not its shell job, as an agent's calls are not.

Guarantees: as in `job_control.py`, fumehood stops only while no process of a sandbox can run, and
only such time is left out of a time limit.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from ..backend import Job
from ..errors import SandboxError
from .watchdog import Watchdog

_RETRY_SECONDS = 0.05
_Running = tuple[Job, Watchdog]


class Suspension:
    """The handler of SIGTSTP. `instead` is for when the first command is our shell job."""

    def __init__(self, instead: Callable[[], None] | None = None) -> None:
        self._instead = instead
        self._running: list[_Running] = []
        self._lock = threading.Lock()

    def __call__(self, number: int, _: object) -> None:
        if self._instead:
            self._instead()
            return
        if not self._lock.acquire(blocking=False):  # This very thread may be starting a command.
            retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
            retry.daemon = True
            retry.start()
            return
        try:
            signal.signal(number, signal.SIG_IGN)
            with contextlib.suppress(SandboxError):
                _stop(tuple(self._running))
        finally:
            self._lock.release()
            signal.signal(number, self)

    def stop_with_later_ones(self) -> None:
        """The first command is frozen already."""
        with self._lock:
            try:
                _stop(tuple(self._running[1:]))
            finally:
                signal.signal(signal.SIGTSTP, self)

    @contextlib.contextmanager
    def covering(self, running: _Running, begin: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            begin()
            self._running.append(running)
        try:
            yield
        finally:
            self._running.remove(running)


@contextlib.contextmanager
def suspendable(job: Job, watchdog: Watchdog, begin: Callable[[], None]) -> Iterator[None]:
    """Begin a command. During the block it stops with us, if a `Suspension` is the handler."""
    handler = signal.getsignal(signal.SIGTSTP)
    suspension = handler if isinstance(handler, Suspension) else Suspension()
    with suspension.covering((job, watchdog), begin):
        yield


def _stop(running: Sequence[_Running]) -> None:
    if not running:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        return
    job, watchdog = running[0]
    with job.frozen() as has_stayed_frozen:

        def stop_rest() -> bool:
            _stop(running[1:])
            return has_stayed_frozen()

        watchdog.uncounted(stop_rest)

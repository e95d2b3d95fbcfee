"""Enforcing the limits of a running call.

It has a thread of its own, so a reader that stops taking output cannot put off the time limit.
"""

import math
import threading
import time
from collections.abc import Callable

from ..spec import Stop

_INTERVAL = 0.05
_FAILURES = 10  # Samples in a row.


class Watchdog:
    """A thread that stops a command at its timeout, or when it exceeds another limit."""

    def __init__(
        self, seconds: float, passed: Callable[[], Stop | None], stop: Callable[[Stop], None]
    ) -> None:
        self._seconds, self._passed, self._stop = seconds, passed, stop
        self._deadline, self._done = math.inf, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self._deadline = time.monotonic() + self._seconds
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread.ident:
            self._thread.join()

    def pausing(self, work: Callable[[], object]) -> Callable[[], object]:
        """Wrap `work` so that its time, such as a person's over a question, is not counted."""

        def paused() -> object:
            left, self._deadline = self._deadline - time.monotonic(), math.inf
            try:
                return work()
            finally:
                self._deadline = time.monotonic() + left

        return paused

    def uncounted(self, work: Callable[[], bool]) -> None:
        """Do `work`. Its time is counted after all, unless it returns true."""
        deadline = self._deadline
        if not self.pausing(work)():
            self._deadline = deadline

    def _watch(self) -> None:
        failures = 0
        while not self._done.wait(min(_INTERVAL, self._deadline - time.monotonic())):
            try:
                passed = Stop.SECONDS if time.monotonic() >= self._deadline else self._passed()
                failures = 0
            except Exception:
                failures += 1
                passed = Stop.UNMEASURED if failures >= _FAILURES else None
            if passed:
                self._stop(passed)
                return

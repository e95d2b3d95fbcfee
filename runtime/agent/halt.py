"""Stopping a loop from another thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from fumehood.runtime.result import Outcome, Result


class Cause(StrEnum):
    SUSPEND = "suspend"
    """The whole task stops, or the part of it that is above this loop."""
    INTERRUPT = "interrupt"
    EXPIRE = "expire"
    CANCEL = "cancel"


INTERRUPTED = Result(outcome=Outcome.INTERRUPTED, message="interrupted.")


class Halt:
    """It is set once. Only a cancellation can take the place of an earlier cause."""

    def __init__(self) -> None:
        self.cause: Cause | None = None
        self.ending = INTERRUPTED
        self._lock, self._waiting = threading.RLock(), list[Callable[[], object]]()

    def set(self, cause: Cause, ending: Result = INTERRUPTED) -> None:
        with self._lock:
            if self.cause is None:
                self.ending, self.cause = ending, cause
                for wake in self._waiting:
                    wake()
            elif cause is Cause.CANCEL:
                self.cause = cause

    @contextmanager
    def calling(self, wake: Callable[[], object]) -> Iterator[None]:
        """`wake` must not wait for anything. It is never called once the block has ended."""
        with self._lock:
            self._waiting.append(wake)
            if self.cause:
                wake()
        try:
            yield
        finally:
            with self._lock:
                self._waiting.remove(wake)

    @contextmanager
    def after(self, seconds: float | None, message: str) -> Iterator[None]:
        if seconds is None:
            yield
            return
        ending = Result(outcome=Outcome.TIMEOUT, message=message)
        timer = threading.Timer(min(seconds, 1e9), self.set, (Cause.EXPIRE, ending))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

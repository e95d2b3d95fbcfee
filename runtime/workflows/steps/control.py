"""Synchronises the step threads of one execution."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..environment import Parked


class RunControl:
    """The limit on parallel steps, the lock on the prompt, and the signal to stop."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.slots = 1
        self.deadline = math.inf
        self.busy: set[str] = set()
        self.paused: dict[str, str] = {}
        """The steps that have freed their slots, each with the question it waits for, if any."""
        self.shown: set[str] = set()
        self.prompt = threading.Lock()
        self.halted = threading.Event()
        self.cause: BaseException | None = None
        self._stoppers: set[Callable[[], object]] = set()

    def halt(self, cause: BaseException) -> None:
        """Ends the running calls. Steps then raise `Parked`, and so are not recorded."""
        with self.changed:
            if not self.halted.is_set():
                self.cause = cause
                self.halted.set()
            self.changed.notify_all()

    def stop_calls(self) -> None:
        """Called repeatedly once halted, since a step may be about to start its call."""
        with self.changed:
            for stop in self._stoppers:
                stop()

    def check(self) -> None:
        if self.halted.is_set():
            raise Parked

    def sleep(self, seconds: float) -> None:
        self.halted.wait(seconds)
        self.check()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    @contextmanager
    def stoppable(self, stop: Callable[[], object]) -> Iterator[None]:
        with self.changed:
            self.check()
            self._stoppers.add(stop)
        try:
            yield
        finally:
            with self.changed:
                self._stoppers.remove(stop)

    @contextmanager
    def pause(self, name: str, question: str = "", *, is_shown: bool = False) -> Iterator[None]:
        """Frees the step's slot. The run is not parked while its question `is_shown` or queued."""
        with self.changed:
            self.busy.remove(name)
            self.paused[name] = question
            if is_shown:
                self.shown.add(name)
            self.changed.notify_all()
        yield
        with self.changed:
            del self.paused[name]
            self.shown.discard(name)
            self.changed.wait_for(lambda: len(self.busy) < self.slots or self.halted.is_set())
            self.busy.add(name)
        self.check()

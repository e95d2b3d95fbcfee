"""What the steps of one execution share: room to run, the prompt, and the word to stop."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .site import Parked


class Pace:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.room = 1
        self.deadline = math.inf
        self.busy: set[str] = set()
        self.resting: dict[str, str] = {}
        """Each step that has given up its room, with its question if it waits for one."""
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
        """Again and again once halted, since a step may be just about to begin its call."""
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
    def rest(self, name: str, question: str = "", *, is_shown: bool = False) -> Iterator[None]:
        """While a question `is_shown`, or is in line for the prompt, the run is not parked."""
        with self.changed:
            self.busy.remove(name)
            self.resting[name] = question
            self.shown |= {name} if is_shown else set()
            self.changed.notify_all()
        yield
        with self.changed:
            del self.resting[name]
            self.shown.discard(name)
            self.changed.wait_for(lambda: len(self.busy) < self.room or self.halted.is_set())
            self.busy.add(name)
        self.check()

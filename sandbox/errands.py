"""Work that another thread needs done on the thread that owns the terminal."""

import os
import threading
from collections import deque
from collections.abc import Callable

from .errors import SandboxError


class Errands:
    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        """Readable while an errand waits."""
        self._waiting: deque[tuple[Callable[[], object], list[object], threading.Event]] = deque()
        self._lock, self._closed = threading.Lock(), False

    def submit(self, work: Callable[[], object]) -> object:
        """Wait until it has been done, and give its value, or raise its error."""
        outcome, done = list[object](), threading.Event()
        with self._lock:
            if not self._closed:
                self._waiting.append((work, outcome, done))
                os.eventfd_write(self.fd, 1)
            else:
                done.set()
        done.wait()
        if not outcome:
            raise SandboxError("the call has ended")
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def run_one(self) -> None:
        os.eventfd_read(self.fd)
        work, outcome, done = self._waiting.popleft()
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)
        finally:
            done.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.fd)
            for _, _, done in self._waiting:
                done.set()

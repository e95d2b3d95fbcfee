"""Whose turn it is to edit a file. Subagents work at the same time, and share one copy of it."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

_SECONDS = 10  # No hook tells of a tool that its own checks or the person have stopped.


class EditLocks:
    """A lock for each path, which is an agent's from a tool's first hook to its last."""

    def __init__(self) -> None:
        self._owners: dict[str, tuple[str, float]] = {}
        self.changed = threading.Condition()
        """While this is held, no lock is taken."""

    def is_anothers(self, path: str, agent: str | None) -> bool:
        owner, until = self._owners.get(path, (agent, 0))
        return owner != agent and time.monotonic() < until

    def wait(self, path: str, agent: str | None) -> None:
        with self.changed:
            while self.is_anothers(path, agent):
                self.changed.wait(1)

    @contextlib.contextmanager
    def taken(self, path: str, agent: str) -> Iterator[None]:
        """Unless the block raises, the lock outlasts it: until `release`, or for a few seconds."""
        with self.changed:
            self.wait(path, agent)
            self._owners[path] = agent, math.inf
        try:
            yield
        except BaseException:
            self.release(agent)
            raise
        with self.changed:
            self._owners[path] = agent, time.monotonic() + _SECONDS

    def release(self, agent: str) -> None:
        """An agent makes one edit at a time."""
        with self.changed:
            self._owners = {path: one for path, one in self._owners.items() if one[0] != agent}
            self.changed.notify_all()

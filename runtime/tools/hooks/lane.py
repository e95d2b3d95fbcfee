"""One plugin's observing hooks, run one at a time behind the agent's back.

Guarantees: `put` never waits for a hook, and no more than `MAX_WAITING` events are kept.
"""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.sandbox import Signals

MAX_WAITING = 64
_MAX_DELTA = 16_000


@frozen
class Event:
    hook: Hook
    facts: dict[str, Any]
    run: Callable[[Hook, dict[str, Any], Signals], object]


class Lane:
    def __init__(self) -> None:
        self.dropped = 0
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING)
        self._lock, self._signals = threading.Lock(), Signals()
        self._worker: threading.Thread | None = None

    def put(self, event: Event) -> None:
        with self._lock:
            if not self._joined(event):
                self.dropped += len(self._waiting) == MAX_WAITING
                self._waiting.append(event)
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, daemon=True)
                self._worker.start()

    def _joined(self, event: Event) -> bool:
        """Pieces of text that wait together go as one, since each event costs a sandbox."""
        for last in reversed(self._waiting) if "delta" in event.facts else ():
            if "delta" not in last.facts or last.run != event.run:
                break
            if last.hook is event.hook:
                if fits := len(last.facts["delta"]) < _MAX_DELTA:
                    last.facts["delta"] += event.facts["delta"]
                return fits
        return False

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._worker = None
                    return
                event = self._waiting.popleft()
            event.run(event.hook, event.facts, self._signals)

    def close(self, deadline: float) -> None:
        """Whatever has not run by then is dropped, and what still runs is ended."""
        try:
            if worker := self._worker:
                worker.join(max(deadline - time.monotonic(), 0))
        finally:
            with self._lock:
                self.dropped += len(self._waiting)
                self._waiting.clear()
                worker = self._worker
            if worker:
                self._signals.send(signal.SIGTERM)
                self._signals.send(signal.SIGTERM)  # The second leaves it no time of grace.
                worker.join()
            self._signals.close()

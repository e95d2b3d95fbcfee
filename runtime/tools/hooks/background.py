"""Queues that run each plugin's non-blocking hooks in the background, one at a time.

Guarantees: `put` never waits for a hook, and no more than `MAX_WAITING` events are kept.
"""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.runtime.state.audit import AuditLog
from fumehood.sandbox import Signals

from .plugin_calls import Exports

MAX_WAITING = 64
GRACE_SECONDS = 2  # How long a closing conversation waits for all non-blocking hooks together.
_MAX_DELTA = 16_000


@frozen
class HookEvent:
    """A hook that is due, with its input and the function that runs it."""

    hook: Hook
    payload: dict[str, Any]
    run: Callable[[Hook, dict[str, Any], Signals], object]


class HookQueue:
    """One plugin's queue, with a worker thread. When it is full, the oldest event is dropped."""

    def __init__(self) -> None:
        self.dropped = 0
        self._waiting: deque[HookEvent] = deque(maxlen=MAX_WAITING)
        self._lock, self._signals = threading.Lock(), Signals()
        self._worker: threading.Thread | None = None

    def put(self, event: HookEvent) -> None:
        with self._lock:
            if not self._coalesce(event):
                if len(self._waiting) == MAX_WAITING:
                    self.dropped += 1
                self._waiting.append(event)
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, daemon=True)
                self._worker.start()

    def _coalesce(self, event: HookEvent) -> bool:
        """Append streamed text to an event that is waiting, since each event costs a sandbox."""
        for last in reversed(self._waiting) if "delta" in event.payload else ():
            if "delta" not in last.payload or last.run != event.run:
                break
            if last.hook is event.hook:
                if fits := len(last.payload["delta"]) < _MAX_DELTA:
                    last.payload["delta"] += event.payload["delta"]
                return fits
        return False

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._worker = None
                    return
                event = self._waiting.popleft()
            event.run(event.hook, event.payload, self._signals)

    def close(self, deadline: float) -> None:
        """At the deadline, drop the waiting events and kill the running hook."""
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
                self._signals.send(signal.SIGTERM)  # A second signal skips the grace period.
                worker.join()
            self._signals.close()


class HookQueues:
    """A queue for each plugin. They outlive a task, so that it can end without waiting for them.

    With them is what else of the hooks lasts for the conversation.
    """

    def __init__(self, audit: AuditLog) -> None:
        self._audit, self._lock = audit, threading.Lock()
        self._queues: dict[str, HookQueue] = {}
        self.exports: Exports = {}
        self.done_once: set[tuple[str, str]] = set()

    def of(self, plugin: str) -> HookQueue:
        with self._lock:
            return self._queues.get(plugin) or self._queues.setdefault(plugin, HookQueue())

    def close(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS

        def end(plugin: str, queue: HookQueue) -> None:
            queue.close(deadline)
            if queue.dropped:
                self._audit.append("hooks dropped", plugin=plugin, events=queue.dropped)

        with ExitStack() as stack:
            while self._queues:
                stack.callback(end, *self._queues.popitem())

"""The verdicts that a call has met, by deciding rule, for the audit log."""

import threading
from collections.abc import Iterable

from fumehood.policy import Decision

_MOST_TARGETS = 100  # For each rule. Changes and connections are also logged one by one.
_MOST_LETTERS = 1000


class Verdicts:
    def __init__(self) -> None:
        self._targets: dict[tuple[str, ...], dict[str, None]] = {}
        self._cut: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()  # The proxy adds to them from its own thread.

    def add(self, decisions: Iterable[Decision]) -> None:
        with self._lock:
            for d in decisions:
                key = (str(d.verdict), d.subject, str(d.action), d.origin)
                targets, target = self._targets.setdefault(key, {}), d.target[:_MOST_LETTERS]
                if len(targets) < _MOST_TARGETS:
                    targets[target] = None
                elif target not in targets:
                    self._cut.add(key)

    def plain(self) -> list[dict[str, object]]:
        with self._lock:
            return [
                dict(zip(("verdict", "subject", "action", "rule"), key, strict=True))
                | {"targets": list(targets), "more": key in self._cut}
                for key, targets in self._targets.items()
            ]

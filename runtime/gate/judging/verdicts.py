"""The verdicts that a call has met, by deciding rule, for the audit log."""

import threading
from collections.abc import Iterable

from fumehood.policy import Decision

MOST_TARGETS = 100  # For each rule. Changes and connections are also logged one by one.
MOST_LETTERS = 1000
GRANT = "grant"
"""Stands in the place of the rule, where an earlier "always" was the answer."""


class Verdicts:
    """Collects the verdicts of one call, from any thread."""

    def __init__(self) -> None:
        self._targets: dict[tuple[str, ...], dict[str, None]] = {}
        self._cut: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()  # The proxy adds to them from its own thread.

    def add(self, decisions: Iterable[Decision]) -> None:
        for d in decisions:
            self._add((str(d.verdict), d.subject, str(d.action), d.origin), d.target)

    def add_granted(self, subject: str, action: str, target: str) -> None:
        self._add(("allow", subject, action, GRANT), target)

    def _add(self, key: tuple[str, ...], target: str) -> None:
        with self._lock:
            targets, target = self._targets.setdefault(key, {}), target[:MOST_LETTERS]
            if len(targets) < MOST_TARGETS:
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

"""When a running command's writes are taken, so that they do not flood the checkpoints."""

from collections.abc import Collection, Mapping

QUIET_SECONDS = 0.3
_RETRY_SECONDS = 1
_LONGEST_WAIT = 4
"""For a path that never comes to rest, and for a build that goes on making new ones."""
_LONGEST_DELAY, _FORGOTTEN_AFTER = 120, 600
_BURST, _REFILL_SECONDS = 20, 10


class Pacing:
    """Each time that a path is taken, its next version waits twice as long, or until it rests."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}
        self._retries: dict[str, float] = {}
        self._taken: dict[str, tuple[float, float]] = {}  # When, and with what delay for the next.
        self._edited_at, self._busy_until = 0.0, 0.0

    def note_edit(self, now: float) -> None:
        """What the command makes of an edit is wanted at once."""
        self._edited_at = now
        self._busy_until -= _REFILL_SECONDS

    def note_checkpoint(self, now: float) -> None:
        self._busy_until = max(self._busy_until, now) + _REFILL_SECONDS

    def note_attempt(self, wanted: Collection[str], taken: Collection[str], now: float) -> None:
        """Those that were not taken are still open."""
        self._retries = {path: at for path, at in self._retries.items() if at > now}
        self._retries |= {path: now + _RETRY_SECONDS for path in wanted if path not in taken}
        self._taken = {p: t for p, t in self._taken.items() if now - t[0] < _FORGOTTEN_AFTER}
        for path in taken:
            _, delay = self._taken.get(path, (0, 1))
            self._taken[path] = now, min(delay * 2, _LONGEST_DELAY)
            self._first_seen.pop(path, None)

    def untried(self, paths: Collection[str], now: float) -> set[str]:
        return {path for path in paths if self._retries.get(path, 0) <= now}

    def due(self, pending: Mapping[str, float], now: float) -> set[str]:
        """`pending` has the time of each path's last change."""
        self._first_seen = first = {path: self._first_seen.get(path, now) for path in pending}
        if self._busy_until - now > (_BURST - 1) * _REFILL_SECONDS:
            return set()
        due = {path for path, at in pending.items() if self._is_due(path, now - at, now)}
        if not (untried := self.untried(due, now)):
            return set()
        new = (path for path in pending if path not in self._taken)
        is_building = any(now - first[path] < QUIET_SECONDS for path in new)
        has_waited = any(now - first[path] >= _LONGEST_WAIT for path in untried)
        return due if has_waited or not is_building else set()

    def _is_due(self, path: str, quiet: float, now: float) -> bool:
        last, delay = self._taken.get(path, (0, 0))
        needed = QUIET_SECONDS if last < self._edited_at else max(QUIET_SECONDS, delay / 8)
        return quiet >= needed or now >= max(self._first_seen[path] + _LONGEST_WAIT, last + delay)

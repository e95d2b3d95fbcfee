"""Leaving typed keys in the user's terminal, for the shell, until the command waits for them.

A terminal cannot be read without consuming, and fumehood never types into it. So the command's
parent is asked first. A program that only checks for input, and never waits, cannot be seen: it
gets the keys once they have lain there for `_PATIENCE_SECONDS`.
"""

import time
from collections.abc import Callable

from ..backend import Job
from .input_feed import InputFeed
from .pipes import is_readable

NO_READER, READS_LINE, READS_KEYS = b"nrk"  # As in input_use.h.
_PATIENCE_SECONDS = 10
_SOONEST, _LATEST = 0.002, 0.1


class Typeahead:
    """For a command whose stdin is the terminal. `on_taken` is called when all keys become its."""

    def __init__(
        self, terminal: int, job: Job, feed: InputFeed, on_taken: Callable[[], None]
    ) -> None:
        self._terminal, self._job, self._feed, self._on_taken = terminal, job, feed, on_taken
        self._typed_at, self._ask_at, self._is_asking = 0.0, 0.0, False
        self.is_taken = False

    @property
    def is_holding(self) -> bool:
        """Whether keys are known to wait, so that there is no use in polling the terminal."""
        return bool(self._typed_at)

    @property
    def timeout_ms(self) -> int | None:
        if not self._typed_at:
            return None
        wait = _LATEST if self._is_asking else self._ask_at - time.monotonic()
        return max(int(wait * 1000), 1)

    def ask(self) -> None:
        if not self.is_taken and not self._is_asking:
            self._is_asking = True
            self._job.ask_input_use()

    def serve(self, reports: bytes, *, in_foreground: bool) -> None:
        if self.is_taken:
            return
        now = time.monotonic()
        answers = set(reports) & {NO_READER, READS_LINE, READS_KEYS}
        if answers:
            self._is_asking = False
            self._ask_at = now + min(max((now - self._typed_at) / 4, _SOONEST), _LATEST)
        if not in_foreground:
            self._typed_at = 0
        elif READS_KEYS in answers or 0 < self._typed_at < now - _PATIENCE_SECONDS:
            self.take()
        elif not self._feed.has_source or not is_readable(self._terminal):
            self._typed_at = 0
        elif READS_LINE in answers:
            self._typed_at = 0
            self._feed.take_line()
        elif not self._typed_at or now >= self._ask_at:
            self._typed_at = self._typed_at or now
            self.ask()

    def take(self) -> None:
        self.is_taken, self._typed_at = True, 0
        self._on_taken()

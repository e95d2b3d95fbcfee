"""Stopping and continuing a command together with fumehood, as one job of the user's shell.

Guarantees: fumehood stops only while no process of the sandbox can run, since no limit is enforced
meanwhile; only such time is left out of the time limit; and a command that stops itself can stop
fumehood only at a terminal, whose shell then says so.
"""

import contextlib
import signal
import time
from collections.abc import Callable

from ..backend import Sandbox
from ..errors import SandboxError
from ..spec import ShellJob

_SETTLE_SECONDS = 0.15  # The command's children may still be putting the terminal in order.
_POLL_MS = 50
_FOR_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class JobControl:
    """For one command. `uncounted` runs work, and spares the time limit if that returns true."""

    def __init__(
        self,
        ours: ShellJob,
        sandbox: Sandbox,
        uncounted: Callable[[Callable[[], bool]], None],
        on_foreground: Callable[[], None],
        *,
        pty: bool,
    ) -> None:
        self._ours, self._job, self._uncounted = ours, sandbox.job, uncounted
        self._on_foreground, self._pty = on_foreground, pty
        self._stopped_by, self._due, self._is_asked = 0, 0.0, False
        self.has_keys = False
        """Whether any were relayed. Only then can a stop be a Ctrl-Z that our group missed."""
        self.in_foreground = self._job.starts_in_foreground = ours.in_foreground()

    @property
    def timeout_ms(self) -> int | None:
        """A shell's `fg` sends no signal to a job that is running."""
        return _POLL_MS if self._due or not self.in_foreground else None

    def note_stop_signal(self) -> None:
        """fumehood has got SIGTSTP, and has passed it on."""
        self._is_asked = True
        if self._stopped_by:
            self._due = time.monotonic()

    def serve(self, reports: bytes) -> None:
        if numbers := [number for number in reports if number < signal.NSIG]:
            self._stopped_by = numbers[-1]
            if self._is_asked or self._pty:
                self._due = time.monotonic() + _SETTLE_SECONDS
        if self._ours.in_foreground() != self.in_foreground:
            self._continue()
        elif self._due and time.monotonic() >= self._due:
            self._suspend()

    def resume(self) -> None:
        """A stopped command could not act on a signal that is to end it."""
        if self._stopped_by:
            self._continue()

    def _suspend(self) -> None:
        wants_terminal = self._stopped_by in _FOR_TERMINAL and not self.in_foreground
        number = self._stopped_by if wants_terminal else signal.SIGTSTP
        is_for_all = wants_terminal or (self.has_keys and not self._is_asked)
        self._due = 0
        with contextlib.suppress(SandboxError), self._job.frozen() as has_stayed_frozen:

            def stop() -> bool:
                self._ours.suspend(number, whole_group=is_for_all)
                return has_stayed_frozen()

            self._uncounted(stop)
        if not wants_terminal or self._ours.in_foreground():  # Or it would only stop again.
            self._continue()

    def _continue(self) -> None:
        self._stopped_by, self._due, self._is_asked = 0, 0, False
        self.in_foreground = self._ours.in_foreground()
        if self.in_foreground:
            self._on_foreground()
        self._job.resume(self.in_foreground)

"""fumehood as a job of the user's shell: who has the terminal, in which mode, and stopping."""

import contextlib
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fumehood.sandbox import Signals


def is_foreground_tty(fd: int) -> bool:
    """Whether this is a terminal that we may read: a background job may not."""
    try:
        return os.isatty(fd) and os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so job control does not apply.
        return True


def is_job() -> bool:
    """Whether anything is likely to stop and continue us: a terminal, or a shell without one."""
    with contextlib.suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    return os.getpgrp() == os.getpid() != os.getsid(0)


@contextlib.contextmanager
def handling(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    """Signals that our parent has us ignore stay ignored."""
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class TerminalJob:
    """Implements `ShellJob`. With `pty`, the terminal is raw while we have it and relay it."""

    def __init__(self, signals: Signals, reset_screen: Callable[[], None], *, pty: bool) -> None:
        self._signals, self._reset_screen, self._pty = signals, reset_screen, pty
        self._reads_terminal = os.isatty(0)
        self._holds_keys = False
        self._mode: list[Any] | None = None

    def in_foreground(self) -> bool:
        return not self._reads_terminal or is_foreground_tty(0)

    def controlled(self) -> contextlib.AbstractContextManager[None]:
        self._holds_keys = True
        ignored = dict.fromkeys((signal.SIGTTIN, signal.SIGTTOU), signal.SIG_IGN)
        return handling({signal.SIGTSTP: lambda number, _: self._signals.send(number), **ignored})

    def take_terminal(self) -> None:
        if not self._pty or not self.in_foreground():
            return
        with contextlib.suppress(OSError, termios.error):  # It may have been hung up.
            self._mode = usual = self._mode or termios.tcgetattr(0)
            if not self._holds_keys:
                tty.setraw(0, termios.TCSANOW)
                return
            # Ctrl-C must work although nothing is read, and Enter must still suit the shell.
            mode: list[Any] = [*usual[: tty.CC], list(usual[tty.CC])]
            mode[tty.OFLAG] &= ~termios.OPOST
            mode[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
            mode[tty.CC][termios.VMIN], mode[tty.CC][termios.VTIME] = 1, 0
            termios.tcsetattr(0, termios.TCSANOW, mode)

    def take_keys(self) -> None:
        self._holds_keys = False
        self.take_terminal()

    def release_terminal(self) -> None:
        mode, self._mode = self._mode, None
        with contextlib.suppress(OSError):
            self._reset_screen()
        if mode and self.in_foreground():
            with contextlib.suppress(OSError, termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, mode)

    def suspend(self, number: int, *, whole_group: bool) -> None:
        self.release_terminal()
        earlier = signal.signal(number, signal.SIG_DFL)
        try:
            os.kill(0 if whole_group else os.getpid(), number)
        finally:
            signal.signal(number, earlier)

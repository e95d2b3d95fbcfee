"""The user's terminal: prompts, and relaying our standard streams to a command."""

import contextlib
import os
import select
import signal
import termios
import tty
from collections.abc import Callable, Iterator

from fumehood.approvals import Answer, Question
from fumehood.credentials import SEALED, AskPassword
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import places
from fumehood.sandbox import Signals, Streams

from .escape_filter import EscapeFilter

_FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
)


def _is_foreground_tty(fd: int) -> bool:
    """Whether this is a terminal that we may read: a background job may not."""
    try:
        return os.isatty(fd) and os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so job control does not apply.
        return True


def prompt() -> Ask | None:
    """The approval prompt, or None if there is no terminal to ask at."""
    if not os.isatty(2):
        return None
    try:
        fd = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        fd = 0
    if not _is_foreground_tty(fd):
        return None

    def ask(
        question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        from fumehood.approvals.prompt import Prompt

        return Prompt(fd).ask(question, lines, is_waiting)

    return ask


def password_prompt() -> AskPassword | None:
    def ask(is_new: bool) -> str:
        from .password import ask_password

        return ask_password(places(None)[0], is_new)

    return ask if prompt() else None


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


@contextlib.contextmanager
def relayed_streams() -> Iterator[Streams]:
    """Relay our standard streams and signals, so the command behaves as if run directly."""
    screen, signals = EscapeFilter(), Signals()
    terminals = [fd for fd in (1, 2) if os.isatty(fd)]
    pty = _is_foreground_tty(0) and 1 in terminals

    def sink(fd: int) -> Callable[[bytes], None]:
        return lambda data: write_all(fd, screen.feed(data) if fd in terminals else data)

    @contextlib.contextmanager
    def during() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in _FORWARDED:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    earlier = signal.signal(number, lambda number, _: signals.send(number))
                    stack.callback(signal.signal, number, earlier)
            if pty:
                stack.callback(
                    _ignoring_hangup, termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0)
                )
                tty.setraw(0, termios.TCSANOW)
            if terminals:
                stack.callback(lambda: _ignoring_hangup(write_all, terminals[0], screen.close()))
            yield

    merged = os.path.sameopenfile(1, 2)
    with contextlib.closing(signals), contextlib.ExitStack() as stack:
        stdin: bytes | int = b"" if os.isatty(0) and not _is_foreground_tty(0) else 0
        # In `exec ... | less` there is a second reader, so reads must not block.
        if _is_foreground_tty(0):
            with contextlib.suppress(OSError):
                stdin = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, stdin)
        streams = Streams(sink(1), sink(2), stdin, pty, merged, signals, during)
        if stdin != b"" and os.isatty(0) and ((folder := places(None)[0]) / SEALED).exists():
            from .password import guarded

            streams = stack.enter_context(guarded(streams, folder))
        yield streams


def _ignoring_hangup(action: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(OSError, termios.error):  # The terminal may have been hung up.
        action(*arguments)

"""The user's terminal: prompts, and relaying our standard streams to a command."""

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from fumehood.approvals import Answer, Question
from fumehood.credentials import SEALED, AskPassword
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import places
from fumehood.sandbox import Signals, Streams

from .escape_filter import EscapeFilter
from .shell_job import TerminalJob, handling, is_foreground_tty, is_job

_FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
)


class Filter(Protocol):
    """What stands between a command's output and the terminal."""

    def feed(self, data: bytes) -> bytes: ...
    def close(self) -> bytes: ...


def prompt() -> Ask | None:
    """The approval prompt, or None if there is no terminal to ask at."""
    if not os.isatty(2):
        return None
    try:
        fd = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        fd = 0
    if not is_foreground_tty(fd):
        return None

    def ask(
        question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        from fumehood.approvals.prompt import Prompt

        # It may have been put in the background since.
        return Prompt(fd).ask(question, lines, is_waiting) if is_foreground_tty(fd) else None

    return ask


def password_prompt() -> AskPassword | None:
    def ask(is_new: bool) -> str:
        from .password import ask_password

        is_background = os.isatty(0) and not is_foreground_tty(0)
        return "" if is_background else ask_password(places(None)[0], is_new)

    return ask if prompt() else None


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


@contextlib.contextmanager
def relayed_streams(
    given: Filter | None = None, job_type: type[TerminalJob] = TerminalJob
) -> Iterator[Streams]:
    """Relay our standard streams and signals, so the command behaves as if run directly."""
    screen, signals = given or EscapeFilter(), Signals()
    terminals = [fd for fd in (1, 2) if os.isatty(fd)]
    pty = os.isatty(0) and 1 in terminals

    def sink(fd: int) -> Callable[[bytes], None]:
        return lambda data: write_all(fd, screen.feed(data) if fd in terminals else data)

    def reset_screen() -> None:
        if terminals:
            write_all(terminals[0], screen.close())

    job = job_type(signals, reset_screen, pty=pty)

    @contextlib.contextmanager
    def during() -> Iterator[None]:
        with handling(dict.fromkeys(_FORWARDED, lambda number, _: signals.send(number))):
            job.take_terminal()
            try:
                yield
            finally:
                job.release_terminal()

    merged = os.path.sameopenfile(1, 2)
    with contextlib.closing(signals), contextlib.ExitStack() as stack:
        stdin = 0
        # In `exec ... | less` there is a second reader, so reads must not block.
        if os.isatty(0):
            with contextlib.suppress(OSError):
                stdin = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, stdin)
        streams = Streams(sink(1), sink(2), stdin, pty, merged, signals, during)
        streams = replace(streams, job=job if is_job() else None)
        if os.isatty(0) and ((folder := places(None)[0]) / SEALED).exists():
            from .password import guarded

            streams = stack.enter_context(guarded(streams, folder))
        yield streams

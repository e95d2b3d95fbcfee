"""Carrying input, output and signals between the caller and a running command."""

import contextlib
import os
import select
import signal
import termios
import threading
import time
from collections import deque
from collections.abc import Callable

from ..backend import Sandbox
from ..errors import SandboxError
from ..spec import Exit, Stop, Streams
from .input_feed import InputFeed
from .job_control import JobControl
from .pipes import is_readable, read_block
from .typeahead import Typeahead

_MAX_GATHERED = 1 << 24
_SLOW_CHECK_SECONDS = 0.005
_GRACE_SECONDS = 2
_QUIET_SECONDS = 0.3
_ENDING = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})
_CTRL_C = b"\x03"
_SIGNAL_KEYS: dict[int, bytes] = {signal.SIGINT: _CTRL_C, signal.SIGQUIT: b"\x1c"}
_MAX_CTRL_C = 3  # So many Ctrl-Cs in a row end a command that takes no notice of them.


class ForegroundQueue:
    """Work that other threads need done on the thread that owns the terminal."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        """Readable while work is queued."""
        self._waiting: deque[tuple[Callable[[], object], list[object], threading.Event]] = deque()
        self._lock, self._closed = threading.Lock(), False

    def submit(self, work: Callable[[], object]) -> object:
        """Wait until it has been done, and give its value, or raise its error."""
        outcome, done = list[object](), threading.Event()
        with self._lock:
            if not self._closed:
                self._waiting.append((work, outcome, done))
                os.eventfd_write(self.fd, 1)
            else:
                done.set()
        done.wait()
        if not outcome:
            raise SandboxError("the call has ended")
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def run_one(self) -> None:
        os.eventfd_read(self.fd)
        work, outcome, done = self._waiting.popleft()
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)
        finally:
            done.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.fd)
            for _, _, done in self._waiting:
                done.set()


class StreamRelay:
    """The poll loop that serves one command until it ends."""

    def __init__(
        self,
        streams: Streams,
        output_limit: int | None,
        sandbox: Sandbox,
        check: Callable[[], bool],
    ) -> None:
        """`check` tells whether the output that has been read may be passed on."""
        self._check, self._check_seconds = check, 0.0
        self._streams, self._room, self._sandbox = streams, output_limit, sandbox
        self._terminal = streams.stdin if streams.pty and isinstance(streams.stdin, int) else None
        self._feed = InputFeed(streams.stdin, sandbox, self._typed, pty=self._terminal is not None)
        if typed := streams.typed:
            self._feed.on_copied = lambda data: typed(data, False)
        self._job: JobControl | None = None
        self._typeahead: Typeahead | None = None
        self._reports: int | None = None
        sinks = (streams.stdout, streams.stderr)
        self._sinks = dict(zip(sandbox.pipes.outputs, sinks, strict=False))
        self._stop: Stop | None = None
        self._kill_at: float | None = None
        self._quiet_at: float | None = None
        self._resize_at: float | None = None
        self._interrupts, self._keys_taken_at = 0, 0.0
        self._foreground = ForegroundQueue()
        self._during = contextlib.ExitStack()
        self.watched: dict[int, Callable[[], None]] = {
            self._foreground.fd: self._run_foreground_work
        }
        """Further descriptors, each with what to do when it can be read."""
        self.in_foreground = self._foreground.submit

    def close(self) -> None:
        self._foreground.close()
        self._feed.close()

    def stop(self, why: Stop) -> None:
        # A command that ended in time has not timed out because its output is read slowly.
        if why is Stop.SECONDS and is_readable(self._sandbox.fd):
            return
        self._stop = self._stop or why
        self._sandbox.kill()

    def _run_foreground_work(self) -> None:
        """Nothing is relayed meanwhile, so the command can neither hide nor read a question."""
        self._during.close()
        self._foreground.run_one()
        self._during.enter_context(self._streams.during())

    def run(
        self, begin: Callable[[], None], uncounted: Callable[[Callable[[], bool]], None]
    ) -> Exit:
        """`uncounted` keeps a suspension out of the time limit."""
        ours = self._streams.job
        with ours.controlled() if ours else contextlib.nullcontext(), self._during:
            if ours:
                pty = self._terminal is not None
                self._job = JobControl(ours, self._sandbox, uncounted, self._take_terminal, pty=pty)
                self._reports, stdin = self._sandbox.job.fd, self._streams.stdin
                if isinstance(stdin, int) and os.isatty(stdin):
                    self._typeahead = Typeahead(
                        stdin, self._sandbox.job, self._feed, self._take_keys
                    )
            self._during.enter_context(self._streams.during())
            self._resize()
            if self._typeahead and (self._streams.takes_keys or not self._sandbox.job.can_report):
                self._typeahead.take()
            begin()
            self._pump()
            end = self._sandbox.finish()
            for fd, rest in zip(self._sandbox.pipes.outputs, end.rest, strict=False):
                while fd in self._sinks and (data := read_block(fd)):
                    self._pass_output(fd, data)
                if rest and fd in self._sinks:
                    self._pass_output(fd, rest)
        self._feed.leave_rest()
        if self._interrupts and end.status != 0:
            self._stop = self._stop or Stop.INTERRUPT
        stop = self._stop or end.limit
        return Exit(end.status, stop, end.not_found, end.left_running)

    def _pump(self) -> None:
        while self._sandbox.fd not in (ready := self._wait()):
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                self._kill_at = None
                self._sandbox.kill()
            if self._streams.signals and self._streams.signals.fd in ready:
                for number in os.read(self._streams.signals.fd, 64):
                    self._signal(number)
            if self._resize_at is not None and time.monotonic() >= self._resize_at:
                self._resize_at = None
                self._resize()
            self._serve_input(ready)
            for fd in ready & self._sinks.keys():
                if (data := read_block(fd)) is not None:
                    self._pass_output(fd, data)
                    self._quiet_at = time.monotonic() + _QUIET_SECONDS
            if self._quiet_at is not None and time.monotonic() >= self._quiet_at:
                self._quiet_at = None
                if self._typeahead and self._terminal is not None:
                    self._typeahead.ask()
                if self._streams.on_quiet:
                    self._streams.on_quiet()
            for fd in ready:
                if action := self.watched.get(fd):
                    action()

    def _serve_input(self, ready: set[int]) -> None:
        reports = self._sandbox.job.reports() if self._reports in ready else b""
        if reports is None:
            self._reports, reports = None, b""
        if self._job:
            self._job.serve(reports)
        may_read = self._in_foreground and (self._typeahead is None or self._typeahead.is_taken)
        self._feed.serve(ready if may_read else set())
        if self._typeahead:
            self._typeahead.serve(reports, in_foreground=self._in_foreground)

    @property
    def _in_foreground(self) -> bool:
        return self._job is None or self._job.in_foreground

    def _wait(self) -> set[int]:
        waiter = select.poll()
        signals = self._streams.signals.fd if self._streams.signals else None
        for fd in (self._sandbox.fd, *self._sinks, *self.watched, signals, self._reports):
            if fd is not None:
                waiter.register(fd, select.POLLIN)
        is_holding = self._typeahead is not None and self._typeahead.is_holding
        for fd, events in self._feed.awaited(may_read=self._in_foreground and not is_holding):
            waiter.register(fd, events)
        timeouts = [part.timeout_ms for part in (self._feed, self._job, self._typeahead) if part]
        if self._kill_at or self._quiet_at or self._resize_at:
            timeouts.append(50)
        return {fd for fd, _ in waiter.poll(min(filter(None, timeouts), default=None))}

    def _typed(self, data: bytes) -> bytes:
        if self._terminal is not None:
            self._interrupts = self._interrupts + len(data) if not data.strip(_CTRL_C) else 0
            if self._interrupts >= _MAX_CTRL_C:
                self.stop(Stop.INTERRUPT)
        if self._job:
            self._job.has_keys = True
        typed = self._streams.typed
        return typed(data, self._sandbox.pipes.hides_input()) if typed else data

    def _checked(self, fd: int, data: bytes) -> bytes:
        """A check may scan the whole workspace. A slow one is made once for many blocks."""
        gathered, until = bytearray(data), time.monotonic() + self._check_seconds
        while self._check_seconds > _SLOW_CHECK_SECONDS and len(gathered) < _MAX_GATHERED:
            left = until - time.monotonic()
            if left <= 0 or not is_readable(fd, 2) or not (more := read_block(fd)):
                break
            gathered += more
        began = time.monotonic()
        if not self._check():
            self.stop(Stop.EXPOSED)
            return b""
        self._check_seconds = time.monotonic() - began
        return bytes(gathered)

    def _pass_output(self, fd: int, data: bytes) -> None:
        data = data and self._checked(fd, data)
        if self._room is not None and data:
            if len(data) > self._room:
                self.stop(Stop.OUTPUT)
            data = data[: self._room]
            self._room -= len(data)
        if data:
            with contextlib.suppress(BrokenPipeError):  # Closing ours passes it on, as in `| head`.
                self._sinks[fd](data)
                return
        del self._sinks[fd]
        self._sandbox.pipes.close_fd(fd)

    def _signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._resize()
            return
        if number in _SIGNAL_KEYS and self._typeahead and self._keys_make_signals:
            self._typeahead.take()
            self._feed.give(_SIGNAL_KEYS[number])
            return
        if number in _ENDING:
            self._kill_at = time.monotonic() + (0 if self._stop else _GRACE_SECONDS)
            self._stop = self._stop or Stop.INTERRUPT
        self._sandbox.signal(number)
        if self._job and number == signal.SIGTSTP:
            self._job.note_stop_signal()
        elif self._job and number in _ENDING:
            self._job.resume()

    @property
    def _keys_make_signals(self) -> bool:
        """Our terminal does so while keys are held, but only the command's knows their meaning."""
        is_held = self._typeahead is not None and not self._typeahead.is_taken
        is_recent = time.monotonic() < self._keys_taken_at + _QUIET_SECONDS
        return self._terminal is not None and self._in_foreground and (is_held or is_recent)

    def _take_keys(self) -> None:
        if self._streams.job and self._terminal is not None:
            self._keys_taken_at = time.monotonic()
            self._streams.job.take_keys()
            if self._in_foreground:
                self._feed.take_held_keys()

    def _take_terminal(self) -> None:
        if self._streams.job:
            self._streams.job.take_terminal()
        self._resize()

    def repaint(self) -> None:
        """A program takes no notice of a size that is the same."""
        self._resize(less=1)
        self._resize_at = time.monotonic() + _QUIET_SECONDS

    def _resize(self, less: int = 0) -> None:
        if self._terminal is not None:
            with contextlib.suppress(termios.error):  # It may have been hung up.
                rows, columns = termios.tcgetwinsize(self._terminal)
                self._sandbox.resize((rows, max(columns - less, 0)))

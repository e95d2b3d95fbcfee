"""Carrying input, output and signals between the caller and a running command.

The command only ever has pipes or a pty of its own. A descriptor of the caller's could be
opened again through /proc, for writing too.
"""

import contextlib
import fcntl
import os
import select
import signal
import stat
import sys
import termios
import time
from collections.abc import Callable

from .errands import Errands
from .process import Process
from .spec import Exit, Stop, Streams

_BLOCK = 1 << 16
_GRACE_SECONDS = 2
_ENDING = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})
_CTRL_C = b"\x03"
_INSISTENT = 3  # So many Ctrl-Cs in a row end a command that takes no notice of them.


class Relay:
    def __init__(self, streams: Streams, output_limit: int | None) -> None:
        self._streams, self._room = streams, output_limit
        self._source = streams.stdin if isinstance(streams.stdin, int) else None
        self._pending = memoryview(b"" if isinstance(streams.stdin, int) else streams.stdin)
        self._sinks: dict[int, Callable[[bytes], object]] = {}
        self._input: int | None
        self._master: int | None = None
        self._stop: Stop | None = None
        self._kill_at: float | None = None
        self._interrupts = 0
        self._errands = Errands()
        self._during = contextlib.ExitStack()
        self.watched: dict[int, Callable[[], None]] = {self._errands.fd: self._interlude}
        """Further descriptors, each with what to do when it can be read."""
        self.in_foreground = self._errands.submit
        if streams.pty and self._source is not None:
            self._master, their_in = os.openpty()
            self._resize()
            self._input, their_out = os.dup(self._master), os.dup(their_in)
            self._sinks[self._master] = streams.stdout
        else:
            their_in, self._input = os.pipe()
            their_out = self._pipe(streams.stdout)
        their_err = os.dup(their_out) if streams.merged else self._pipe(streams.stderr)
        self.stdio = (their_in, their_out, their_err)
        is_file = self._source is not None and stat.S_ISREG(os.fstat(self._source).st_mode)
        self._file = (
            (self._source, os.dup(their_in)) if is_file and self._source is not None else None
        )
        self._theirs = list(self.stdio)
        for fd in (self._input, *self._sinks):
            os.set_blocking(fd, False)

    def _pipe(self, sink: Callable[[bytes], object]) -> int:
        reader, writer = os.pipe()
        self._sinks[reader] = sink
        return writer

    def stop(self, process: Process, why: Stop) -> None:
        # A command that ended in time has not timed out because its output is read slowly.
        if why is Stop.SECONDS and process.has_ended():
            return
        self._stop = self._stop or why
        process.kill()

    def _interlude(self) -> None:
        """Nothing is relayed meanwhile, so the command can neither cover nor hear a question."""
        self._during.close()
        self._errands.run_one()
        self._during.enter_context(self._streams.during())

    def run(self, process: Process) -> Exit:
        with self._during:
            self._during.enter_context(self._streams.during())
            return self._run(process)

    def _run(self, process: Process) -> Exit:
        self._close_theirs()
        process.release()
        while process.fd not in (ready := self._wait(process)):
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                self._kill_at = None
                process.kill()
            if self._streams.signals and self._streams.signals.fd in ready:
                for number in os.read(self._streams.signals.fd, 64):
                    self._signal(process, number)
            if self._source is not None and self._source in ready:
                self._take_input(process, self._source)
            if self._input is not None and self._pending:
                self._give_input(self._input)
            for fd in ready & self._sinks.keys():
                self._pass_output(process, fd)
            for fd in ready:
                if action := self.watched.get(fd):
                    action()
        status, said = process.finish()
        for fd in list(self._sinks):
            while self._pass_output(process, fd):
                pass
        if self._file:  # What it left unread is the next command's, as in `while read ... < list`.
            unread = int.from_bytes(
                fcntl.ioctl(self._file[1], termios.FIONREAD, bytes(4)), sys.byteorder
            )
            with contextlib.suppress(OSError):
                os.lseek(self._file[0], -unread - len(self._pending), os.SEEK_CUR)
        if self._interrupts and status != 0:
            self._stop = self._stop or Stop.INTERRUPT
        return Exit(status, self._stop, said == b"N" and status == 127, b"L" in said)

    def _wait(self, process: Process) -> set[int]:
        waiter = select.poll()
        for fd in (process.fd, *self._sinks, *self.watched):
            waiter.register(fd, select.POLLIN)
        if self._streams.signals:
            waiter.register(self._streams.signals.fd, select.POLLIN)
        if self._input is not None:
            if self._pending:
                waiter.register(self._input, select.POLLOUT)
            elif self._source is None:
                self._close_input()
            # A terminal is always read, or a command that takes no input would shut out Ctrl-C.
            if self._source is not None and (self._master is not None or not self._pending):
                waiter.register(self._source, select.POLLIN)
        return {fd for fd, _ in waiter.poll(None if self._kill_at is None else 50)}

    def _take_input(self, process: Process, source: int) -> None:
        try:
            data = os.read(source, _BLOCK)
        except BlockingIOError:  # Another reader of the terminal was quicker.
            return
        except OSError:
            data = b""
        if not data:
            self._source = None
        elif self._master is not None:
            self._interrupts = self._interrupts + len(data) if not data.strip(_CTRL_C) else 0
            if self._interrupts >= _INSISTENT:
                self.stop(process, Stop.INTERRUPT)
        self._pending = memoryview(bytes(self._pending) + data)

    def _give_input(self, fd: int) -> None:
        try:
            self._pending = self._pending[os.write(fd, self._pending[:_BLOCK]) :]
        except BlockingIOError:
            pass
        except OSError:
            self._close_input()

    def _pass_output(self, process: Process, fd: int) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(fd, _BLOCK)
        except BlockingIOError:
            return False
        except OSError:  # How a pty ends.
            data = b""
        if self._room is not None and data:
            if len(data) > self._room:
                self.stop(process, Stop.OUTPUT)
            data = data[: self._room]
            self._room -= len(data)
        if data:
            with contextlib.suppress(BrokenPipeError):  # Closing ours passes it on, as in `| head`.
                self._sinks[fd](data)
                return True
        del self._sinks[fd]
        if fd != self._master:
            os.close(fd)
        return False

    def _signal(self, process: Process, number: int) -> None:
        if number == signal.SIGWINCH:
            self._resize()
            return
        if number in _ENDING:
            self._kill_at = time.monotonic() + (0 if self._stop else _GRACE_SECONDS)
            self._stop = self._stop or Stop.INTERRUPT
        with contextlib.suppress(OSError):
            group = process.pid if self._master is None else os.tcgetpgrp(self._master)
            if group > 0:
                os.killpg(group, number)

    def _resize(self) -> None:
        if self._master is not None and self._source is not None:
            termios.tcsetwinsize(self._master, termios.tcgetwinsize(self._source))

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
        self._input = None

    def _close_theirs(self) -> None:
        while self._theirs:
            os.close(self._theirs.pop())

    def close(self) -> None:
        self._errands.close()
        self._close_theirs()
        self._close_input()
        for fd in {*self._sinks, self._master, self._file[1] if self._file else None}:
            if fd is not None:
                os.close(fd)

"""The host's side of the connection to a container's init process.

It turns each channel into a local descriptor, so the relay and the proxy serve a container as they
serve bubblewrap. Its thread never blocks on a channel, and the window bounds each buffer.
"""

import contextlib
import itertools
import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..egress.addresses import CONNECT_SECONDS
from ..egress.dns import NameTable
from ..spec import Stop
from ..view.opens import Opens
from .frames import (
    COUNT,
    INPUT,
    LIMITS,
    PAIR,
    SENDER_BYTES,
    TOTAL,
    WINDOW,
    Frame,
    FrameReader,
    frame,
)
from .remote_files import WOULD_BLOCK

_BLOCK = 1 << 16
_MAX_BACKLOG = 4 << 20
_KILL_SECONDS = 3
_FIRST_NUMBER = 1 << 31  # The init process numbers its own channels from 0.


class ServerQueries:
    """Blocking requests from other threads to the init process: list ports, or connect to one."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send, self._numbers = send, itertools.count(_FIRST_NUMBER)
        self._replies: dict[int, bytes | socket.socket | None] = {}
        self._change, self._has_ended = threading.Condition(), False

    def listening(self) -> set[int]:
        reply = self._ask(Frame.PORTS, b"")
        assert isinstance(reply, bytes)
        return {port for (port,) in COUNT.iter_unpack(reply)}

    def watches_files(self) -> bool:
        return self._ask(Frame.WATCHING, b"") == COUNT.pack(1)

    def connect(self, family: int, port: int) -> socket.socket:
        if isinstance(reply := self._ask(Frame.DIAL, PAIR.pack(family, port)), bytes):
            (error,) = COUNT.unpack(reply)
            raise OSError(error, os.strerror(error))
        return reply

    def _ask(self, kind: Frame, data: bytes) -> bytes | socket.socket:
        with self._change:
            self._replies[number := next(self._numbers)] = None
            self._send(frame(kind, number, data))
            self._change.wait_for(
                lambda: self._has_ended or self._replies[number] is not None, CONNECT_SECONDS
            )
            if (reply := self._replies.pop(number)) is None:
                raise TimeoutError("the container did not answer")
            return reply

    def reply(self, number: int, reply: bytes | socket.socket) -> None:
        with self._change:
            if number in self._replies:
                self._replies[number] = reply
                self._change.notify_all()

    def hand(self, number: int, connection: socket.socket) -> None:
        """Reply with a duplicate of the socket, if a caller still waits for it."""
        with self._change:
            if number not in self._replies:
                raise ConnectionAbortedError
            self.reply(number, connection.dup())

    def end(self) -> None:
        with self._change:
            self._has_ended = True
            self._change.notify_all()


def _events(*, read: bool, write: bool) -> int:
    return (select.POLLIN if read else 0) | (select.POLLOUT if write else 0)


@dataclass(slots=True)
class _Channel:
    fd: int
    reads: bool
    writes: bool
    connection: socket.socket | None = None
    """The owner of `fd`, if that is no pipe."""
    credit: int = WINDOW
    ending: bool = False
    pending: bytearray = field(default_factory=bytearray)


class Bridge:
    """Multiplexes a container's stdio and connections over its attach socket."""

    def __init__(
        self,
        control: socket.socket,
        reader: FrameReader,
        stdio: Mapping[int, int],
        listeners: Mapping[int, socket.socket],
        names: NameTable,
    ) -> None:
        """It owns `stdio`, by channel. Connections are passed to `listeners`, by number."""
        self._control, self._listeners, self._reader = control, listeners, reader
        self._names = names
        self._channels = {n: _Channel(fd, n == INPUT, n != INPUT) for n, fd in stdio.items()}
        for fd in stdio.values():
            os.set_blocking(fd, False)
        control.setblocking(False)
        self._outgoing, self._lock, self._deadline = bytearray(), threading.Lock(), math.inf
        self._wake, self.fd = os.eventfd(0, os.EFD_CLOEXEC), os.eventfd(0, os.EFD_CLOEXEC)
        """Readable once the command has ended, or the init process is gone."""
        self._settled, self._is_ready, self.was_killed = threading.Event(), False, False
        self._after_input = deque[bytes]()
        self._is_running, self.input_taken = False, 0
        self.reports, self.reported = deque[int](maxlen=16), os.eventfd(0, os.EFD_CLOEXEC)
        """Readable when `reports` has more."""
        self.ended: tuple[int, ...] | None = None
        self.limit: Stop | None = None
        self.watched: Sequence[str] = ()
        self.opens = Opens()
        self.queries = ServerQueries(self.send)
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def await_ready(self, seconds: float) -> bool:
        return self._settled.wait(seconds) and self._is_ready

    def send(self, *frames: bytes) -> None:
        self._queue(b"".join(frames))
        os.eventfd_write(self._wake, 1)

    def send_after_input(self, data: bytes) -> None:
        """Behind what has been written to the input's pipe."""
        self._after_input.append(data)
        os.eventfd_write(self._wake, 1)

    def run(self, *frames: bytes) -> None:
        """Send the frames that start the command. Only then is there anyone to take input."""
        with self._lock:
            self._outgoing += b"".join(frames)
            self._is_running = True
        os.eventfd_write(self._wake, 1)

    def kill(self) -> None:
        """If the init process does not answer soon, it counts as gone."""
        self.was_killed = True
        self._deadline = min(self._deadline, time.monotonic() + _KILL_SECONDS)
        self.send(frame(Frame.KILL))

    def stop(self) -> None:
        self._deadline = 0
        os.eventfd_write(self._wake, 1)
        self._thread.join()

    def unsent(self) -> bytes:
        """What was still queued at `stop`. The socket's next user must send it first."""
        with self._lock:
            return bytes(self._outgoing)

    def rest(self, number: int) -> bytes:
        """What has not fitted into a channel's pipe, once the bridge has stopped."""
        return bytes(self._channels[number].pending) if number in self._channels else b""

    def close(self) -> None:
        self.stop()
        for number in list(self._channels):
            self._close(number)
        for fd in (self._wake, self.fd, self.reported):
            os.close(fd)

    def _queue(self, data: bytes) -> None:
        with self._lock:
            self._outgoing += data

    def _pump(self) -> None:
        try:
            with contextlib.suppress(OSError, LookupError):  # It is gone, or sent bad frames.
                while self.ended is None and time.monotonic() < self._deadline:
                    self._step()
        finally:
            self._settled.set()
            self.queries.end()
            os.eventfd_write(self.fd, 1)

    def _step(self) -> None:
        with self._lock, contextlib.suppress(*WOULD_BLOCK):
            while self._outgoing:
                del self._outgoing[: self._control.send(self._outgoing[:_BLOCK])]
        waiter, numbers = select.poll(), {}
        waiter.register(self._wake, select.POLLIN)
        waiter.register(self._control, _events(read=True, write=bool(self._outgoing)))
        for number, channel in list(self._channels.items()):
            wants = channel.reads and channel.credit > 0 and self._is_running
            if not channel.reads and not channel.writes:
                self._close(number)
            elif events := _events(read=wants, write=bool(channel.pending)):
                numbers[channel.fd] = number
                waiter.register(channel.fd, events)
        for fd, _ in waiter.poll(None if self._deadline == math.inf else 100):
            if fd == self._wake:
                os.eventfd_read(fd)
                while self._after_input:
                    if INPUT in self._channels:
                        self._read_channel(INPUT)
                    self._queue(self._after_input.popleft())
            elif fd in numbers:
                self._read_channel(numbers[fd])
                self._write_channel(numbers[fd])
            else:
                self._receive()

    def _receive(self) -> None:
        try:
            data = self._control.recv(
                4 * _BLOCK
            )  # More than a TLS record, so none stays half read.
        except WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError
        for kind, number, part in self._reader.feed(data):
            self._handle(kind, number, part)

    def _handle(self, kind: int, number: int, data: bytes) -> None:
        channel = self._channels.get(number)
        match kind:
            case Frame.DATA | Frame.END if channel and channel.writes:
                channel.pending += data
                channel.ending = kind == Frame.END
                if len(channel.pending) > _MAX_BACKLOG:
                    raise ConnectionError("the container sent past its window")
                self._write_channel(number)
            case Frame.TAKEN if channel:
                channel.credit += COUNT.unpack(data)[0]
            case Frame.DROP if channel:
                channel.reads = False
            case Frame.ACCEPTED:
                listener = self._listeners[COUNT.unpack_from(data)[0]]
                to = [data[COUNT.size :]]
                self._admit(number, lambda end: socket.send_fds(listener, to, [end.fileno()]))
            case Frame.DATAGRAM if len(self._outgoing) < _MAX_BACKLOG:
                if answer := self._names.answer(data[SENDER_BYTES:]):
                    self._queue(frame(Frame.DATAGRAM, 0, data[:SENDER_BYTES] + answer))
            case Frame.READY:
                self._is_ready = True
                self._settled.set()
            case Frame.DIAL if not COUNT.unpack(data)[0]:
                self._admit(number, lambda theirs: self.queries.hand(number, theirs))
            case Frame.DIAL | Frame.PORTS | Frame.WATCHING:
                self.queries.reply(number, data)
            case Frame.OPENED:
                self.opens.add(self.watched[number], os.fsdecode(data))
            case Frame.UNTRACKED:
                self.opens.untracked.add(self.watched[number])
            case Frame.LIMIT:
                self.limit = self.limit or LIMITS[number]
            case Frame.INPUT_READ:
                (self.input_taken,) = TOTAL.unpack(data)
            case Frame.REPORT:
                self.reports.append(number & 0xFF)
                os.eventfd_write(self.reported, 1)
            case Frame.ENDED:
                self.ended = (number, *TOTAL.unpack(data))

    def _admit(self, number: int, hand_over: Callable[[socket.socket], object]) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as stack:
                stack.enter_context(ours).setblocking(False)
                hand_over(theirs)
                stack.pop_all()
        except OSError:  # Out of descriptors, or too many wait already. Only this one is lost.
            self._queue(frame(Frame.DROP, number) + frame(Frame.END, number))
        else:
            self._channels[number] = _Channel(ours.fileno(), True, True, ours)

    def _read_channel(self, number: int) -> None:
        channel = self._channels[number]
        if not channel.reads or channel.credit <= 0:
            return
        try:
            data = os.read(channel.fd, min(_BLOCK, channel.credit))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        channel.credit -= len(data)
        channel.reads = bool(data)
        self._queue(frame(Frame.DATA if data else Frame.END, number, data))

    def _write_channel(self, number: int) -> None:
        channel = self._channels[number]
        try:
            if channel.pending:
                count = os.write(channel.fd, channel.pending)
                del channel.pending[:count]
                self._queue(frame(Frame.TAKEN, number, COUNT.pack(count)))
            if channel.ending and channel.writes and not channel.pending:
                channel.writes = False
                if channel.connection:
                    channel.connection.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            channel.writes = False
            channel.pending.clear()
            self._queue(frame(Frame.DROP, number))

    def _close(self, number: int) -> None:
        channel = self._channels.pop(number)
        if channel.connection:
            channel.connection.close()
        else:
            os.close(channel.fd)

"""Our end of the porter's line: it turns each channel into a descriptor of this process.

So the relay and the proxy serve a container just as they serve bubblewrap. It has a thread of
its own, which never blocks on a channel; what it holds for each is bounded by the window.
"""

import contextlib
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..egress.doors import dns_answer
from ..spec import Stop
from .frames import ASKER_BYTES, COUNT, INPUT, LIMITS, PAIR, WINDOW, Frame, Reader, frame
from .inquiries import Inquiries
from .remote_files import WOULD_BLOCK

_BLOCK = 1 << 16
_MAX_BACKLOG = 4 << 20
_KILL_SECONDS = 3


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
    def __init__(
        self,
        line: socket.socket,
        reader: Reader,
        stdio: Mapping[int, int],
        doors: Mapping[int, socket.socket],
    ) -> None:
        """It takes over `stdio`, by channel. Connections are handed through `doors`, by number."""
        self._line, self._doors, self._reader = line, doors, reader
        self._channels = {n: _Channel(fd, n == INPUT, n != INPUT) for n, fd in stdio.items()}
        for fd in stdio.values():
            os.set_blocking(fd, False)
        line.setblocking(False)
        self._outgoing, self._lock, self._deadline = bytearray(), threading.Lock(), math.inf
        self._wake, self.fd = os.eventfd(0, os.EFD_CLOEXEC), os.eventfd(0, os.EFD_CLOEXEC)
        """Readable once the command has ended, or the porter is gone."""
        self._settled, self._is_ready, self.was_killed = threading.Event(), False, False
        self._is_running, self.given = False, 0
        self.ended: tuple[int, ...] | None = None
        self.limit: Stop | None = None
        self.opened: set[int] = set()
        self.inquiries = Inquiries(self.send)
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def await_ready(self, seconds: float) -> bool:
        return self._settled.wait(seconds) and self._is_ready

    def send(self, *frames: bytes) -> None:
        self._queue(b"".join(frames))
        os.eventfd_write(self._wake, 1)

    def run(self, *frames: bytes) -> None:
        """Send the frames that start the command. Only then is there anyone to take input."""
        with self._lock:
            self._outgoing += b"".join(frames)
            self._is_running = True
        os.eventfd_write(self._wake, 1)

    def kill(self) -> None:
        """If the porter does not answer soon, it counts as gone."""
        self.was_killed = True
        self._deadline = min(self._deadline, time.monotonic() + _KILL_SECONDS)
        self.send(frame(Frame.KILL))

    def stop(self) -> None:
        self._deadline = 0
        os.eventfd_write(self._wake, 1)
        self._thread.join()

    def unsent(self) -> bytes:
        """Once it has stopped. Whoever uses the line next must send this first."""
        with self._lock:
            return bytes(self._outgoing)

    def rest(self, number: int) -> bytes:
        """What has not fitted into a channel's pipe, once the bridge has stopped."""
        return bytes(self._channels[number].pending) if number in self._channels else b""

    def close(self) -> None:
        self.stop()
        for number in list(self._channels):
            self._close(number)
        os.close(self._wake)
        os.close(self.fd)

    def _queue(self, data: bytes) -> None:
        with self._lock:
            self._outgoing += data

    def _carry(self) -> None:
        try:
            with contextlib.suppress(OSError, LookupError):  # It is gone, or talks nonsense.
                while self.ended is None and time.monotonic() < self._deadline:
                    self._step()
        finally:
            self._settled.set()
            self.inquiries.end()
            os.eventfd_write(self.fd, 1)

    def _step(self) -> None:
        with self._lock, contextlib.suppress(*WOULD_BLOCK):
            while self._outgoing:
                del self._outgoing[: self._line.send(self._outgoing[:_BLOCK])]
        waiter, numbers = select.poll(), {}
        waiter.register(self._wake, select.POLLIN)
        waiter.register(self._line, select.POLLIN | select.POLLOUT * bool(self._outgoing))
        for number, channel in list(self._channels.items()):
            wants = channel.reads and channel.credit > 0 and self._is_running
            if not channel.reads and not channel.writes:
                self._close(number)
            elif events := select.POLLIN * wants | select.POLLOUT * bool(channel.pending):
                numbers[channel.fd] = number
                waiter.register(channel.fd, events)
        for fd, _ in waiter.poll(None if self._deadline == math.inf else 100):
            if fd == self._wake:
                os.eventfd_read(fd)
            elif fd in numbers:
                self._take(numbers[fd])
                self._give(numbers[fd])
            else:
                self._hear()

    def _hear(self) -> None:
        try:
            data = self._line.recv(4 * _BLOCK)  # More than a TLS record, so none stays half read.
        except WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError
        for kind, number, part in self._reader.feed(data):
            self._obey(kind, number, part)

    def _obey(self, kind: int, number: int, data: bytes) -> None:
        channel = self._channels.get(number)
        match kind:
            case Frame.DATA | Frame.END if channel and channel.writes:
                channel.pending += data
                channel.ending = kind == Frame.END
                if len(channel.pending) > _MAX_BACKLOG:
                    raise ConnectionError("the container sent past its window")
                self._give(number)
            case Frame.TAKEN if channel:
                channel.credit += COUNT.unpack(data)[0]
            case Frame.DROP if channel:
                channel.reads = False
            case Frame.KNOCK:
                door = self._doors[COUNT.unpack(data)[0]]
                self._admit(number, lambda theirs: socket.send_fds(door, [b"k"], [theirs.fileno()]))
            case Frame.DATAGRAM if len(self._outgoing) < _MAX_BACKLOG:
                if answer := dns_answer(data[ASKER_BYTES:]):
                    self._queue(frame(Frame.DATAGRAM, 0, data[:ASKER_BYTES] + answer))
            case Frame.READY:
                self._is_ready = True
                self._settled.set()
            case Frame.DIAL if not COUNT.unpack(data)[0]:
                self._admit(number, lambda theirs: self.inquiries.hand(number, theirs))
            case Frame.DIAL | Frame.PORTS:
                self.inquiries.reply(number, data)
            case Frame.OPENED:
                self.opened.add(number)
            case Frame.LIMIT:
                self.limit = self.limit or LIMITS[number]
            case Frame.ENDED:
                self.ended = (number, *PAIR.unpack(data))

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

    def _take(self, number: int) -> None:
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
        self.given += len(data) * (number == INPUT)
        self._queue(frame(Frame.DATA if data else Frame.END, number, data))

    def _give(self, number: int) -> None:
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

"""What other threads ask the porter about a server, and wait to have answered."""

import itertools
import os
import socket
import threading
from collections.abc import Callable

from ..ports import CONNECT_SECONDS
from .frames import COUNT, PAIR, Frame, frame

_FIRST_NUMBER = 1 << 31  # The porter numbers its own channels from 0.


class Inquiries:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send, self._numbers = send, itertools.count(_FIRST_NUMBER)
        self._replies: dict[int, bytes | socket.socket | None] = {}
        self._change, self._has_ended = threading.Condition(), False

    def listening(self) -> set[int]:
        reply = self._ask(Frame.PORTS, b"")
        assert isinstance(reply, bytes)
        return {port for (port,) in COUNT.iter_unpack(reply)}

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
        """A copy, if somebody still waits for it."""
        with self._change:
            if number not in self._replies:
                raise ConnectionAbortedError
            self.reply(number, connection.dup())

    def end(self) -> None:
        with self._change:
            self._has_ended = True
            self._change.notify_all()

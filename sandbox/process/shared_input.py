"""Giving a command the caller's pipe or socket, and taking from it only what the command reads.

The command gets a copy of what waits there. The original is consumed as far as the command has got,
so the rest is still there for the next reader, as in `… | while read line; do fumehood exec …`.
"""

import contextlib
import fcntl
import os
import select
import socket
import stat

from fumehood.rollback.syscalls import tee

from .pipes import waiting_bytes

_PIPE_SIZE, _LARGE = 1 << 16, 1 << 20
_CLOSED = select.POLLHUP | select.POLLRDHUP | select.POLLERR


class SharedInput:
    """A pipe or a stream socket that others may read after the command."""

    def __init__(self, source: int, connection: socket.socket | None) -> None:
        self._source, self._connection = source, connection
        self._copied = self._consumed = 0
        self._stack = contextlib.ExitStack()
        # What has been copied stays readable, so only an edge tells that there is more.
        self._arrivals = self._stack.enter_context(select.epoll())
        self._arrivals.register(source, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        self.fd = self._arrivals.fileno()
        """Readable when more may have arrived."""
        self._state = select.poll()
        self._state.register(source, select.POLLIN | select.POLLRDHUP)
        if connection:
            self._stack.callback(connection.detach)
        else:
            self._copy, self._null = os.pipe2(os.O_CLOEXEC), os.open(os.devnull, os.O_WRONLY)
            for fd in (*self._copy, self._null):
                self._stack.callback(os.close, fd)
            self._resize(self._copy[1], fcntl.fcntl(source, fcntl.F_GETPIPE_SZ))

    @classmethod
    def of(cls, source: int) -> "SharedInput | None":
        """None for what cannot be looked into without consuming it."""
        mode = os.fstat(source).st_mode
        if not stat.S_ISSOCK(mode):
            return cls(source, None) if stat.S_ISFIFO(mode) else None
        connection = socket.socket(fileno=source)
        if connection.type == socket.SOCK_STREAM:
            return cls(source, connection)
        connection.detach()
        return None

    def close(self) -> None:
        self._stack.close()

    @property
    def ahead(self) -> int:
        """How much has been copied, and not yet consumed."""
        return self._copied - self._consumed

    def copy_more(self) -> bytes | None:
        """Empty at the end, and None if there is nothing new just now."""
        self._arrivals.poll(0)
        is_closed = any(events & _CLOSED for _, events in self._state.poll(0))
        try:
            count, data = self._peek()
        except BlockingIOError:
            return None
        except OSError:
            return b""
        self._copied += len(data)
        # A look may show only a part of what a closed source still holds.
        return data or (b"" if not count or (is_closed and self._holds_only(count)) else None)

    def consume(self, total: int) -> None:
        """Catch up with a command that has read so many bytes in all. It may overstate that."""
        count = min(total, self._copied) - self._consumed
        if count <= 0:
            return
        if self._consumed < _PIPE_SIZE <= self._consumed + count and not self._connection:
            # The writer can get only one pipe's worth ahead of the command.
            self._resize(self._copy[1], _LARGE)
            self._resize(self._source, _LARGE)
        self._consumed += count
        with contextlib.suppress(OSError):  # Another reader has taken it.
            while count and (dropped := self._drop(count)):
                count -= dropped

    def _peek(self) -> tuple[int, bytes]:
        """How much was seen, and the part of it that is new."""
        if self._connection:
            seen = self._connection.recv(_LARGE, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return len(seen), seen[self.ahead :]
        count = tee(self._source, self._copy[1], _LARGE)
        if old := min(count, self.ahead):
            os.splice(self._copy[0], self._null, old)
        return count, os.read(self._copy[0], count - old)

    def _drop(self, count: int) -> int:
        if self._connection:
            return len(self._connection.recv(count, socket.MSG_DONTWAIT))
        return os.splice(self._source, self._null, count, flags=os.SPLICE_F_NONBLOCK)

    def _holds_only(self, count: int) -> bool:
        return waiting_bytes(self._source) <= count

    @staticmethod
    def _resize(pipe: int, size: int) -> None:
        with contextlib.suppress(OSError):  # The user's share of large pipes is used up.
            if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) < size:
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)

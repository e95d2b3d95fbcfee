"""Byte streams, plain or under TLS. Nothing is read ahead, so memory stays flat."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")
_BLOCK = 1 << 19
_BULK, _PIPE, _BUFFER = 1 << 15, 1 << 20, 4 << 20
_PAUSE_SECONDS = 0.2
_RECORD = 1 << 14  # The most that one read of TLS gives.
_SETTING_ALPN = threading.Lock()  # Calls share a context, which a new connection copies from.


class ByteStream:
    """An asynchronous socket that can push bytes back and start TLS."""

    def __init__(self, connection: socket.socket, check: Callable[[], bool] = lambda: True) -> None:
        """`check` tells whether what has been received may be used."""
        self._check = check
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._unread = b""
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._sending = asyncio.Lock()

    @property
    def socket(self) -> socket.socket:
        return self._socket

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def start_tls(
        self, context: ssl.SSLContext, server_name: str | None = None, *, offers_h2: bool = False
    ) -> None:
        """As a client if a name is given, and as a server if not."""
        self._incoming.write(self._unread)
        self._unread = b""
        with _SETTING_ALPN:
            if server_name:
                context.set_alpn_protocols(["h2", "http/1.1"] if offers_h2 else ["http/1.1"])
            tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        while True:
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError("it hung up during the TLS handshake") from None
        self._tls = tls
        await self._flush()

    @property
    def protocol(self) -> str | None:
        """The one that was agreed on in the TLS handshake."""
        return self._tls.selected_alpn_protocol() if self._tls else None

    async def receive(self) -> bytes:
        """Empty at the end."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        if self._tls is None:
            return await self._from_socket()
        while True:
            parts: list[bytes] = []
            try:
                while self._incoming.pending or self._tls.pending():
                    if not (part := self._tls.read(_RECORD)):
                        return b"".join(parts)
                    parts.append(part)
            except ssl.SSLZeroReturnError:
                return b"".join(parts)
            except ssl.SSLWantReadError:
                pass
            if parts or not await self._fill():
                return b"".join(parts)

    async def send(self, data: bytes) -> None:
        if self._tls is None:
            await self._loop.sock_sendall(self._socket, data)
        elif data:
            self._tls.write(data)
            await self._flush()

    async def splice_to(self, sink: "ByteStream", room: asyncio.Semaphore) -> None:
        """As `pump`, from a server and without TLS. The kernel moves a bulk transfer unread.

        It is not for what a sandbox sends, whose pages could still change after `check`.
        """
        while data := await self.receive():
            await sink.send(data)
            if len(data) >= _BULK and not room.locked():
                async with room:
                    await _splice(self.fileno(), sink.fileno())
        await sink.finish()

    async def copy_to(
        self, sink: "ByteStream", room: asyncio.Semaphore, checked: Callable[[bytes], bytes] = bytes
    ) -> None:
        """As `pump`, without TLS. A bulk transfer reuses one buffer, unless it is `checked`."""
        while data := await self.receive():
            await sink.send(checked(data))
            if len(data) >= _BULK and checked is bytes and not room.locked():
                async with room:
                    await self._copy(sink.fileno())
        await sink.finish()

    async def _copy(self, sink: int) -> None:
        """Until the source ends or pauses, so that an idle connection holds no buffer."""
        source, buffer = self.fileno(), memoryview(mmap.mmap(-1, _BUFFER, mmap.MAP_PRIVATE))
        while count := await _when_readable(source, lambda: os.readv(source, [buffer])):
            if not self._check():
                raise ConnectionAbortedError
            await _write_all(sink, count, lambda left: os.write(sink, buffer[count - left : count]))

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_idle(self) -> bool:
        """Whether it is still open, with nothing to read: fit for another request."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def finish(self) -> None:
        """Say that no more will be sent."""
        with contextlib.suppress(OSError):
            if self._tls is not None:
                with contextlib.suppress(ssl.SSLError):
                    self._tls.unwrap()
                await self._flush()
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    async def _from_socket(self) -> bytes:
        # Others run first. Under load the data is there by then, which saves setting up a wait.
        await asyncio.sleep(0)
        data = await self._loop.sock_recv(self._socket, _BLOCK)
        if data and not self._check():
            raise ConnectionAbortedError
        return data

    async def _fill(self) -> bool:
        return bool(self._incoming.write(await self._from_socket()))

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._outgoing.read():
                await self._loop.sock_sendall(self._socket, data)


async def pump(
    source: ByteStream, sink: ByteStream, change: Callable[[bytes], bytes] = bytes
) -> None:
    while data := await source.receive():
        await sink.send(change(data))
    await sink.finish()


async def _splice(source: int, sink: int) -> None:
    """Until the source ends or pauses, so that an idle connection holds no pipe."""
    try:
        reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError:
        return
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE)
        while count := await _when_readable(source, lambda: os.splice(source, writer, _PIPE)):
            await _write_all(sink, count, lambda left: os.splice(reader, sink, left))
    finally:
        os.close(reader)
        os.close(writer)


async def _when_readable(fd: int, read: Callable[[], int]) -> int:
    """0 at the end, or after a pause."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(BlockingIOError):
        count = read()
        await asyncio.sleep(0)  # A stream that never has to wait must still let others run.
        return count
    loop.add_reader(fd, (ready := asyncio.Event()).set)
    timer = loop.call_later(_PAUSE_SECONDS, ready.set)
    try:
        await ready.wait()
        return read()
    except BlockingIOError:
        return 0
    finally:
        timer.cancel()
        loop.remove_reader(fd)


async def _write_all(fd: int, left: int, write: Callable[[int], int]) -> None:
    loop = asyncio.get_running_loop()
    while left:
        try:
            left -= write(left)
        except BlockingIOError:
            loop.add_writer(fd, (ready := asyncio.Event()).set)
            try:
                await ready.wait()
            finally:
                loop.remove_writer(fd)


async def in_thread(function: Callable[[], T]) -> T:
    """Run on a daemon thread, since a name server or a keyring may never answer."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def work() -> None:
        deliver: Callable[[], None]
        try:
            deliver = partial(outcome.set_result, function())
        except Exception as error:
            deliver = partial(outcome.set_exception, error)
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(lambda: None if outcome.done() else deliver())

    threading.Thread(target=work, daemon=True).start()
    return await outcome

"""The egress proxy's event loop, which serves one call's listeners on its own thread."""

import asyncio
import contextlib
import select
import socket
import threading
from collections.abc import Coroutine, Mapping
from functools import partial

from ..errors import SandboxError
from ..process.pipes import receive_sockets
from .addresses import ANY, CHANNEL_PORT, LOCAL, PROXY_PORT
from .channel import Channel
from .connection import ProxyConnection
from .contract import Egress, Foreground, RefusedError
from .dial import Dialer
from .dns import NameTable
from .exchange import both_ways
from .stream import ByteStream, in_thread, pump

MAX_CONNECTIONS = 400
"""Each takes two descriptors, of the 1,024 that a process usually has. More wait their turn."""
_RELOAD_SECONDS = 5
_BURST = 512  # DNS queries.
_Listeners = Mapping[socket.socket, tuple[str, int]]


class Proxy:
    """Accepts a sandbox's connections, and answers its DNS queries."""

    def __init__(
        self,
        listeners: _Listeners,
        egress: Egress,
        foreground: Foreground,
        names: NameTable | None = None,
    ) -> None:
        self._egress, self._dialer = egress, Dialer(egress, foreground, names)
        self._names = self._dialer.names
        for host, port in egress.endpoints:  # An earlier call may have looked these up.
            if "*" not in host and port not in (80, 443):
                self._names.address_of(host)
        self._loop, self._ended = asyncio.new_event_loop(), asyncio.Event()
        is_handed = any(
            listener.family == socket.AF_UNIX for listener in listeners
        )  # A third fd each.
        self._room = asyncio.Semaphore(MAX_CONNECTIONS * (2 if is_handed else 3) // 3)
        self._tasks: set[asyncio.Task[None]] = set()
        self._clients: dict[socket.socket, asyncio.Task[None]] = {}
        serve = partial(self._loop.run_until_complete, self._serve(listeners))
        self._thread = threading.Thread(target=serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """When this returns, no connection of the call is open."""
        self._loop.call_soon_threadsafe(self._ended.set)
        self._thread.join()
        self._loop.close()

    def cut(self) -> None:
        """When this returns, no connection that was open before carries another byte."""

        async def cut() -> None:
            tasks = set(self._clients.values())
            while tasks:
                for task in tasks:
                    task.cancel()
                _, tasks = await asyncio.wait(tasks, timeout=0.1)

        asyncio.run_coroutine_threadsafe(cut(), self._loop).result()

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve(self, listeners: _Listeners) -> None:
        for listener, address in listeners.items():
            listener.setblocking(False)
            is_dns = listener.type == socket.SOCK_DGRAM
            self._start(self._serve_dns(listener) if is_dns else self._accept(listener, *address))
        await self._ended.wait()
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)

    async def _serve_dns(self, listener: socket.socket) -> None:
        """A burst is answered at once: a resolver gives up while handshakes take their turns."""
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BURST << 10)
        while True:
            for _ in range(_BURST):
                with contextlib.suppress(OSError):
                    query, sender = await self._loop.sock_recvfrom(listener, 4096)
                    if answer := self._names.answer(query):
                        listener.sendto(answer, sender)
            await asyncio.sleep(0)

    async def _next(self, listener: socket.socket) -> tuple[socket.socket, str]:
        """A connection, and the address that it was made to."""
        if listener.family != socket.AF_UNIX:
            connection = (await self._loop.sock_accept(listener))[0]
            return connection, connection.getsockname()[0]
        readable = asyncio.Event()
        self._loop.add_reader(listener, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(listener)
        address, handed = receive_sockets(listener, 1)
        if not handed:
            raise ConnectionAbortedError
        return handed[0], socket.inet_ntoa(address)

    async def _accept(self, listener: socket.socket, address: str, port: int) -> None:
        while True:
            while self._room.locked():
                self._end_abandoned()
                await asyncio.sleep(0.1)
            await self._room.acquire()
            try:
                connection, reached = await self._next(listener)
            except OSError:  # Out of descriptors, for now.
                self._room.release()
                await asyncio.sleep(0.1)
                continue
            task = self._start(
                self._route(connection, reached if address == ANY else address, port)
            )
            self._clients[connection] = task
            task.add_done_callback(partial(self._forget, connection))
            await asyncio.sleep(0)

    async def _route(self, client: socket.socket, address: str, port: int) -> None:
        if address != LOCAL:
            host = self._names.name_at(address)
            await self._handle(client, None if port == PROXY_PORT else port, host)
        elif port in self._egress.servers and port not in self._egress.host_ports:
            await self._to_server(client, port)
        else:
            await self._handle(client, port, self._egress.host_ports.get(port, LOCAL))

    def _end_abandoned(self) -> None:
        """Drop half-closed clients. One may still await its reply, so this is a last resort."""
        for client, task in self._clients.items():
            hung_up = select.poll()
            hung_up.register(client, select.POLLRDHUP)
            if hung_up.poll(0):
                task.cancel()

    async def _handle(self, client: socket.socket, port: int | None, host: str | None) -> None:
        with contextlib.suppress(OSError):
            if (port, host) == (CHANNEL_PORT, None):
                await Channel(ByteStream(client, self._egress.check), self._dialer).serve()
                return
            connection = ProxyConnection(ByteStream(client, self._egress.check), self._dialer)
            try:
                await connection.serve(port, host)
            except Exception as error:  # Only this connection ends. Its text may hold a secret.
                why = f"the proxy failed ({type(error).__name__})"
                await connection.refuse(RefusedError(500, why))

    async def _to_server(self, client: socket.socket, port: int) -> None:
        try:
            far = await self._server_at(port)
        except (OSError, SandboxError):
            self._egress.authorizer.failed(f"the service on port {port} did not answer")
            return
        with contextlib.suppress(OSError), far:
            near_stream, far_stream = (ByteStream(s, self._egress.check) for s in (client, far))
            await both_ways(pump(near_stream, far_stream), pump(far_stream, near_stream))

    async def _server_at(self, port: int) -> socket.socket:
        """Connect, with retries: a server that reloads after an edit is down for a moment."""
        connect = partial(self._egress.servers[port], port)
        deadline = self._loop.time() + _RELOAD_SECONDS
        while self._loop.time() < deadline:
            with contextlib.suppress(ConnectionRefusedError):
                return await in_thread(connect)
            await asyncio.sleep(0.1)
        raise ConnectionRefusedError

    def _forget(self, client: socket.socket, _: object) -> None:
        del self._clients[client]
        client.close()
        self._room.release()

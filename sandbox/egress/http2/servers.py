"""The connections that the streams of one HTTP/2 client share.

Guarantees: each is made by the dialer, and serves only the host, port and TLS name that it was
made for. A server that speaks only HTTP/1.1 gets a connection for each request under way.
"""

import asyncio
import contextlib
from collections import defaultdict

from h2.exceptions import ProtocolError

from ..contract import RefusedError, host_and_port
from ..dial import Dialer
from ..stream import ByteStream
from .session import Session
from .streams import ServerStream

MAX_EXTRA_CONNECTIONS = 100
"""For a whole call, beside the one that each client has. More requests wait their turn."""
Place = tuple[str, int, str | None]


class ServerPool:
    """Leases streams or connections."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self._lock, self._returned = dialer, asyncio.Lock(), asyncio.Event()
        self._count = 0
        self._sessions: dict[Place, Session] = {}
        self._leased: dict[ByteStream, Session] = {}
        self._idle: defaultdict[Place, list[ByteStream]] = defaultdict(list)
        self._http1: set[Place] = set()
        self._running: set[asyncio.Task[None]] = set()

    async def lease(self, place: Place) -> ByteStream:
        if place not in self._http1:
            async with self._lock:  # Until it is known whether one connection serves all.
                if place not in self._http1:
                    return await self._first_or_shared(place)
        return await self._connection(place)

    def give_back(self, place: Place, stream: ByteStream, *, reusable: bool) -> None:
        if self._leased.pop(stream, None):
            stream.close()
        elif reusable:
            self._idle[place].append(stream)
        else:
            self._close(stream)
        self._returned.set()

    async def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                self._close(idle.pop())
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _first_or_shared(self, place: Place) -> ByteStream:
        session = self._sessions.get(place)
        if session is None or session.is_closing or not self._has_room(session):
            connection = await self._connection(place)
            # Without TLS there is no negotiation, and the client has chosen HTTP/2.
            if place[2] and connection.protocol != "h2":
                self._http1.add(place)
                return connection
            session = self._sessions[place] = await self._start(connection, place)
        stream = ServerStream(session, b"https" if place[2] else b"http")
        self._leased[stream] = session
        return stream

    def _has_room(self, session: Session) -> bool:
        leased = sum(other is session for other in self._leased.values())
        return leased < session.h2.remote_settings.max_concurrent_streams

    async def _start(self, connection: ByteStream, place: Place) -> Session:
        session = Session(connection, client_side=True)

        async def run() -> None:
            with contextlib.suppress(OSError, ProtocolError):  # Its streams learn of it.
                await session.run()

        self._running.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: self._close(connection))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._dialer.egress.timeout):
                    await session.until(lambda: session.is_ready or session.is_closing)
        finally:
            if not session.is_ready:
                task.cancel()
        if not session.is_ready:
            raise RefusedError(502, f"{host_and_port(*place[:2])} does not speak HTTP/2")
        return session

    async def _connection(self, place: Place) -> ByteStream:
        idle = self._idle[place]
        while idle or (self._count and self._dialer.extra_connections >= MAX_EXTRA_CONNECTIONS):
            if not idle:
                self._returned.clear()
                with contextlib.suppress(TimeoutError):  # Another client may end meanwhile.
                    await asyncio.wait_for(self._returned.wait(), 0.1)
            elif (stream := idle.pop()).is_idle():
                return stream
            else:
                self._close(stream)
        self._dialer.extra_connections += bool(self._count)
        self._count += 1
        try:
            # The host's own proxy is asked for a tunnel even without TLS: it speaks HTTP/1.1.
            return await self._dialer.dial(place[0], place[1], "https", place[2], offers_h2=True)
        except BaseException:
            self._close(None)
            raise

    def _close(self, connection: ByteStream | None) -> None:
        if connection:
            connection.close()
        self._count -= 1
        self._dialer.extra_connections -= bool(self._count)

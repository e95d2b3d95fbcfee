"""Serving a client that speaks HTTP/2: a task for each stream.

Guarantees: a stream that is refused, reset or waiting for an answer leaves the others alone; and
when the connection ends, so has every stream.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, ProtocolError, TooManyStreamsError

from ..dial import Dialer
from ..exchange import MAX_HEAD
from ..stream import ByteStream
from .servers import Place, ServerPool
from .session import MAX_STREAMS, Session
from .streams import ClientStream, ServerStream

MAX_STREAMS_OF_CALL = 400
MAX_RESETS, RESET_SECONDS = 1000, 10


class _TooManyResetsError(ProtocolError):
    pass


class StreamRelay:
    """What one request needs of HTTP/2: its stream, and a way to its server."""

    def __init__(self, stream: ClientStream, pool: ServerPool) -> None:
        self.stream, self._pool = stream, pool
        self._lease: tuple[Place, ByteStream] | None = None

    async def dial(self, place: Place) -> ByteStream:
        self._lease = place, await self._pool.lease(place)
        return self._lease[1]

    def release(self, *, reusable: bool = False) -> None:
        lease, self._lease = self._lease, None
        if lease:
            self._pool.give_back(*lease, reusable=reusable)

    def pass_on_reset(self) -> bool:
        """A server's reason for a reset tells the client, for one, whether it may try again."""
        server = self._lease and self._lease[1]
        code = server.inbox.reset if isinstance(server, ServerStream) else None
        if not code or code == ErrorCodes.INTERNAL_ERROR:
            return False
        self.stream.reset(code)
        return True


class Http2Client:
    """One client's connection."""

    def __init__(
        self, stream: ByteStream, dialer: Dialer, serve: Callable[[StreamRelay], Awaitable[None]]
    ) -> None:
        """`serve` is given each stream."""
        self._dialer, self._serve = dialer, serve
        self._session, self._pool = Session(stream, client_side=False), ServerPool(dialer)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._resets: deque[float] = deque(maxlen=MAX_RESETS)

    async def run(self) -> None:
        try:
            await self._session.run(self._observe)
        except ProtocolError as error:
            self._dialer.authorizer.failed(f"an HTTP/2 connection was closed: {_cause(error)}")
        finally:
            for task in self._tasks.values():
                task.cancel()
            try:
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)
            finally:
                await self._pool.close()

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.StreamReset):
            if task := self._tasks.get(event.stream_id):
                task.cancel()
            self._count_reset()
        elif isinstance(event, events.RequestReceived):
            if self._dialer.open_streams >= MAX_STREAMS_OF_CALL:
                why = f"a call may have {MAX_STREAMS_OF_CALL} HTTP/2 streams open at once"
                self._dialer.authorizer.failed(why)
                self._session.release(event.stream_id, ErrorCodes.REFUSED_STREAM)
                self._count_reset()
                return
            self._dialer.open_streams += 1
            relay = StreamRelay(ClientStream(self._session, event.stream_id), self._pool)
            task = self._tasks[event.stream_id] = asyncio.create_task(self._serve_stream(relay))
            task.add_done_callback(partial(self._forget, event.stream_id, relay))

    def _count_reset(self) -> None:
        now = asyncio.get_running_loop().time()
        if len(self._resets) == MAX_RESETS and now - self._resets[0] < RESET_SECONDS:
            self._session.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
            raise _TooManyResetsError
        self._resets.append(now)

    async def _serve_stream(self, relay: StreamRelay) -> None:
        try:
            await self._serve(relay)
        except Exception as error:  # Only this stream ends. Its text may hold a secret.
            self._dialer.authorizer.failed(f"the proxy failed ({type(error).__name__})")
        relay.pass_on_reset()
        relay.release()
        if not relay.stream.inbox.ended:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(relay.stream.drain(), 1)

    def _forget(self, number: int, relay: StreamRelay, _: object) -> None:
        del self._tasks[number]
        self._dialer.open_streams -= 1
        relay.release()
        relay.stream.close()


def _cause(error: ProtocolError) -> str:
    if isinstance(error, _TooManyResetsError):
        return f"over {MAX_RESETS:,} streams were reset in {RESET_SECONDS} seconds"
    if isinstance(error, TooManyStreamsError):
        return f"it had over {MAX_STREAMS} streams open"
    if isinstance(error, DenialOfServiceError):
        return f"a request's head was over {MAX_HEAD >> 10} KiB"
    return "what the client sent was not valid"

"""The MCP SDK's transports, over the standard streams of a sandboxed process.

Guarantees: this process opens no connection and starts no program for a server; and no request from
a server is acted on.
"""

import base64
import contextlib
import itertools
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio
import httpx2
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from .entry import Entry
from .process import MAX_OUTPUT

MessageStreams = tuple[Any, Any]
"""The streams from and to a server."""
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)
# The relay frames each body itself, and a compressed one could expand past every limit.
_DROPPED_HEADERS = frozenset(
    {"accept-encoding", "connection", "content-encoding", "content-length", "transfer-encoding"}
)


class _Lines:
    def __init__(self, stream: UNIXSocketStream) -> None:
        self._stream, self._lock = stream, anyio.Lock()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        buffered = BufferedByteReceiveStream(self._stream)
        with contextlib.suppress(*_CLOSED, anyio.DelimiterNotFound):
            while True:
                yield await buffered.receive_until(b"\n", MAX_OUTPUT)

    async def send(self, text: str) -> None:
        async with self._lock:
            await self._stream.send(text.encode() + b"\n")


@asynccontextmanager
async def open_transport(
    entry: Entry,
    end: socket.socket,
    on_notification: Callable[[str], None],
    on_status: Callable[[int], None],
) -> AsyncIterator[MessageStreams]:
    """`on_notification` gets each notification's method, and `on_status` each POST's status."""
    async with await UNIXSocketStream.from_socket(end.dup()) as stream:
        lines = _Lines(stream)
        unfiltered = _over_http(entry, lines, on_status) if entry.url else _over_stdio(lines)
        async with unfiltered as (incoming, outgoing), anyio.create_task_group() as tasks:
            sender, receiver = anyio.create_memory_object_stream[SessionMessage]()
            tasks.start_soon(_filter_incoming, incoming, outgoing, sender, on_notification)
            with receiver:
                yield receiver, outgoing
            tasks.cancel_scope.cancel()


async def _filter_incoming(
    incoming: Any,
    outgoing: Any,
    onward: MemoryObjectSendStream[SessionMessage],
    on_notification: Callable[[str], None],
) -> None:
    """Pass on only responses. Requests are refused one at a time, so a flood starts no tasks."""
    with onward, contextlib.suppress(*_CLOSED):
        async for item in incoming:
            match getattr(item, "message", None):
                case types.JSONRPCResponse() | types.JSONRPCError():
                    await onward.send(item)
                case types.JSONRPCNotification(method=method):
                    on_notification(method)
                case types.JSONRPCRequest(id=number, method="ping"):
                    pong = types.JSONRPCResponse(jsonrpc="2.0", id=number, result={})
                    await outgoing.send(SessionMessage(pong))
                case types.JSONRPCRequest(id=number):
                    error = types.ErrorData(code=types.METHOD_NOT_FOUND, message="Not offered.")
                    refusal = types.JSONRPCError(jsonrpc="2.0", id=number, error=error)
                    await outgoing.send(SessionMessage(refusal))


@asynccontextmanager
async def _over_stdio(lines: _Lines) -> AsyncIterator[MessageStreams]:
    async def incoming() -> AsyncIterator[SessionMessage]:
        async for line in lines:
            try:
                text = line.decode("utf-8-sig", errors="replace")
                message = types.jsonrpc_message_adapter.validate_json(text, by_name=False)
            except ValueError:  # Many servers print a banner.
                await anyio.lowlevel.checkpoint()
            else:
                yield SessionMessage(message)

    async def write() -> None:
        with receiver, contextlib.suppress(*_CLOSED):
            async for item in receiver:
                await lines.send(item.message.model_dump_json(by_alias=True, exclude_unset=True))

    sender, receiver = anyio.create_memory_object_stream[SessionMessage]()
    async with anyio.create_task_group() as tasks, sender:
        tasks.start_soon(write)
        yield incoming(), sender
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def _over_http(
    entry: Entry, lines: _Lines, on_status: Callable[[int], None]
) -> AsyncIterator[MessageStreams]:
    relay = _RelayTransport(lines, httpx2.URL(entry.target), on_status)

    def client(*_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=relay, timeout=None, trust_env=False)

    transport: AbstractAsyncContextManager[MessageStreams]
    if entry.type == "sse":
        transport = sse_client(entry.target, httpx_client_factory=client)
    else:
        transport = streamable_http_client(entry.target, http_client=client())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(relay.dispatch)
        async with transport as streams:
            yield streams
        tasks.cancel_scope.cancel()


class _RelayTransport(httpx2.AsyncBaseTransport):
    """Sends each HTTP request through the relay in the sandbox."""

    def __init__(self, lines: _Lines, origin: httpx2.URL, on_status: Callable[[int], None]) -> None:
        self._lines, self._origin, self._on_status = lines, origin, on_status
        self._numbers, self._has_ended = itertools.count(), False
        self._open: dict[int, MemoryObjectSendStream[dict[str, Any]]] = {}

    async def dispatch(self) -> None:
        async for line in self._lines:
            with contextlib.suppress(KeyError, ValueError, *_CLOSED):
                part = json.loads(line)
                self._open[part["id"]].send_nowait(part)
        self._has_ended = True
        for sender in self._open.values():
            sender.close()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, origin = request.url, self._origin
        # The relay adds the entry's headers, which are for this one server.
        if (url.scheme, url.netloc) != (origin.scheme, origin.netloc):
            raise httpx2.ConnectError("the server points to another address")
        message = {
            "id": (number := next(self._numbers)),
            "method": request.method,
            "url": str(url),
            "headers": {k: v for k, v in request.headers.items() if k not in _DROPPED_HEADERS},
            "body": base64.b64encode(await request.aread()).decode(),
        }
        self._open[number], parts = anyio.create_memory_object_stream[dict[str, Any]](MAX_OUTPUT)
        head: dict[str, Any] = {"error": "the sandbox has ended"}
        with contextlib.suppress(*_CLOSED, anyio.EndOfStream):
            if not self._has_ended:
                await self._lines.send(json.dumps(message))
                head = await parts.receive()
        if "error" in head:
            self._open.pop(number).close()
            parts.close()
            raise httpx2.ConnectError(head["error"])
        if request.method == "POST":
            self._on_status(head["status"])
        headers = [(k, v) for k, v in head["headers"] if k.lower() not in _DROPPED_HEADERS]
        raw = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in headers]
        return httpx2.Response(head["status"], headers=raw, stream=_Body(self, number, parts))

    async def drop(self, number: int, *, early: bool) -> None:
        if sender := self._open.pop(number, None):
            sender.close()
            with contextlib.suppress(*_CLOSED):
                if early:
                    await self._lines.send(json.dumps({"id": number}))


class _Body(httpx2.AsyncByteStream):
    def __init__(
        self, relay: _RelayTransport, number: int, parts: MemoryObjectReceiveStream[dict[str, Any]]
    ) -> None:
        self._relay, self._number, self._parts, self._is_complete = relay, number, parts, False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for part in self._parts:
            if "error" in part:
                raise httpx2.ReadError(part["error"])
            if "data" not in part:
                self._is_complete = True
                return
            yield base64.b64decode(part["data"])
        raise httpx2.ReadError("the sandbox has ended")

    async def aclose(self) -> None:
        self._parts.close()
        await self._relay.drop(self._number, early=not self._is_complete)

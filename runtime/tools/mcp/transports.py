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
from .login.bearer import Bearer
from .login.stored import Login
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
        self._buffered = BufferedByteReceiveStream(stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with contextlib.suppress(*_CLOSED, anyio.DelimiterNotFound):
            while True:
                yield await self._buffered.receive_until(b"\n", MAX_OUTPUT)

    async def send(self, text: str) -> None:
        async with self._lock:
            await self._stream.send(text.encode() + b"\n")


class Link:
    """The streams of a server's process. One transport after another may be tried on them."""

    def __init__(
        self,
        url: str,
        lines: _Lines,
        relay: httpx2.AsyncBaseTransport | None,
        on_notification: Callable[[str], None],
    ) -> None:
        self._url, self._lines, self._relay = url, lines, relay
        self._on_notification = on_notification

    @asynccontextmanager
    async def transport(self, *, sse: bool = False) -> AsyncIterator[MessageStreams]:
        async with self._open(sse) as (incoming, outgoing), anyio.create_task_group() as tasks:
            sender, receiver = anyio.create_memory_object_stream[SessionMessage]()
            tasks.start_soon(_filter_incoming, incoming, outgoing, sender, self._on_notification)
            with receiver:
                yield receiver, outgoing
            tasks.cancel_scope.cancel()

    def _open(self, sse: bool) -> AbstractAsyncContextManager[MessageStreams]:
        def client(*_: object, **__: object) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(transport=self._relay, timeout=None, trust_env=False)

        if self._relay is None:
            return _over_stdio(self._lines)
        if sse:
            return sse_client(self._url, httpx_client_factory=client)
        return streamable_http_client(self._url, http_client=client())


@asynccontextmanager
async def open_link(
    entry: Entry,
    end: socket.socket,
    login: Login | None,
    on_notification: Callable[[str], None],
    on_status: Callable[[int], None],
) -> AsyncIterator[Link]:
    """`on_notification` gets each notification's method, and `on_status` each HTTP status."""
    async with (
        await UNIXSocketStream.from_socket(end.dup()) as stream,
        anyio.create_task_group() as tasks,
    ):
        lines, relay = _Lines(stream), None
        if entry.url:
            relay = _RelayTransport(lines, httpx2.URL(entry.target), login, on_status)
            tasks.start_soon(relay.dispatch)
        yield Link(entry.target, lines, relay, on_notification)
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
                message = types.jsonrpc_message_adapter.validate_python(_json(line), by_name=False)
            except (ValueError, RecursionError):  # Many servers print a banner.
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


def _json(line: bytes) -> object:
    """Half of a surrogate pair, which JavaScript leaves where it cuts a text, becomes `?`."""
    value = json.loads(line.decode("utf-8-sig", errors="replace"))
    if b"\\ud" in line.lower():
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


class _RelayTransport(httpx2.AsyncBaseTransport):
    """Sends each HTTP request through the relay in the sandbox."""

    def __init__(
        self,
        lines: _Lines,
        origin: httpx2.URL,
        login: Login | None,
        on_status: Callable[[int], None],
    ) -> None:
        self._lines, self._origin, self._on_status = lines, origin, on_status
        self._bearer = login and Bearer(login, self._send)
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
        response = await (self._bearer.send if self._bearer else self._send)(request)
        if request.method == "POST" or response.status_code == 401:
            self._on_status(response.status_code)
        return response

    async def _send(self, request: httpx2.Request, **more: object) -> httpx2.Response:
        message = more | {
            "id": (number := next(self._numbers)),
            "method": request.method,
            "url": str(request.url),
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

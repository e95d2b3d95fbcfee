"""One request and its response, as HTTP/1.1. `http2/` translates for peers that speak HTTP/2.

Guarantees: the server gets a request that h11 wrote, framed one way only; and where a secret is
in play, the client gets no byte that has not been searched for it, compressed or not.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import h11

from .compression import Inflater, MessageInflater, is_message_stream
from .contract import MAX_REWRITTEN, AllowedRequest, Headers, RefusedError
from .stream import ByteStream, pump

MAX_HEAD = 1 << 16
_LONG_BODY = 8 << 20
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"proxy-connection"}
)
_FRAMING = (b"content-length", b"transfer-encoding")
_FOR_PROXIES = frozenset({b"proxy-authorization", b"proxy-authenticate"})
# With these, an echo could be had in a form, or in pieces, that no search would find.
_HIDES_ECHO = frozenset(
    {b"accept-encoding", b"sec-websocket-extensions", b"range", b"if-range"}
    | {b"grpc-accept-encoding", b"connect-accept-encoding"}
)
_MESSAGE_ENCODINGS = (b"grpc-encoding", b"connect-content-encoding")
_END = h11.EndOfMessage()


class Peer:
    """The client's or the server's stream, with its HTTP state."""

    def __init__(self, stream: ByteStream, role: Any) -> None:
        self.stream, self.http = stream, h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self.unread = deque[Any]()
        """Events that have been looked at, and that `next` gives again."""

    async def next(self, timeout: float | None = None) -> Any:
        if self.unread:
            return self.unread.popleft()
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if timeout is None:
                self.http.receive_data(await self.stream.receive())
            else:
                async with asyncio.timeout(timeout):
                    self.http.receive_data(await self.stream.receive())
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.stream.send(b"".join(self.http.send(event) or b"" for event in events))

    def next_cycle(self) -> bool:
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    def leave_http(self) -> ByteStream:
        self.stream.unread(self.http.trailing_data[0])
        return self.stream


def header(headers: Headers, name: bytes) -> bytes | None:
    values = [value for key, value in headers if key.lower() == name]
    return b", ".join(values) if values else None


def stated_length(head: h11.Request | h11.Response) -> int | None:
    """None if the body is chunked, and 0 if nothing is stated."""
    fields = {name.lower(): value for name, value in head.headers.raw_items()}
    return None if b"transfer-encoding" in fields else int(fields.get(b"content-length", 0))


def _passed_on(
    headers: Headers, dropped: frozenset[bytes] = frozenset()
) -> list[tuple[bytes, bytes]]:
    dropped |= _HOP_BY_HOP | _FOR_PROXIES
    if header(headers, b"transfer-encoding"):
        dropped |= {b"content-length"}
    kept = [(name, value) for name, value in headers if name.lower() not in dropped]
    # Any other protocol, such as h2c, would carry requests past the rules.
    if (header(headers, b"upgrade") or b"").lower() == b"websocket":
        kept += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return kept


def request_head(
    method: bytes, target: bytes, allowed: AllowedRequest, extra: Headers
) -> h11.Request:
    is_plain = allowed.scrubber and not allowed.verbatim
    headers = _passed_on(allowed.headers, _HIDES_ECHO if is_plain else frozenset())
    if is_plain:
        headers.append((b"Accept-Encoding", b"identity"))
    return h11.Request(method=method, target=target, headers=[*headers, *extra])


async def exchange(
    client: Peer,
    server: Peer,
    head: h11.Request,
    allowed: AllowedRequest,
    timeout: float,
    body: bytes | None = None,
    before_reply: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """`body` is given if all of it has been read. Then `before_reply` can raise to drop a reply."""
    if body is not None:
        data = [h11.Data(allowed.checked(body))] if body else []
        await server.send(head, *data, _END)
        await _respond(client, server, allowed, before_reply)
        return
    if stated_length(head) == 0:
        await client.next()
        await server.send(head, _END)
        await _respond(client, server, allowed)
        return
    # A server may answer before the body is there: with 100 Continue, or with a no.
    await server.send(head)
    may_idle = is_message_stream(header(head.headers, b"content-type"))
    upload = asyncio.create_task(_upload(client, server, allowed, None if may_idle else timeout))
    response = asyncio.create_task(_respond(client, server, allowed))
    try:
        await asyncio.wait((upload, response), return_when=asyncio.FIRST_COMPLETED)
        if upload.done():
            upload.result()
        await response
    finally:
        upload.cancel()
        response.cancel()
        await asyncio.gather(upload, response, return_exceptions=True)


async def _upload(
    client: Peer, server: Peer, allowed: AllowedRequest, timeout: float | None
) -> None:
    while True:
        event = await client.next(timeout)
        if isinstance(event, h11.Data):
            event = h11.Data(allowed.checked(event.data))
        try:
            await server.send(event if isinstance(event, h11.Data) else _END)
        except OSError:
            return  # It has stopped listening, and its answer may say why.
        if not isinstance(event, h11.Data):
            return


async def _from_server(server: Peer) -> Any:
    try:
        return await server.next()
    except (h11.RemoteProtocolError, OSError):  # Its text may quote the server, so is dropped.
        raise RefusedError(502, "the server hung up, or its answer is not valid HTTP") from None


def _scrubbed(
    reason: bytes, headers: Headers, allowed: AllowedRequest
) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    if not allowed.scrubber:
        return reason, list(headers)
    # Neither a header nor a secret can hold a line break.
    text = b"\n".join([reason, *(part for pair in headers for part in pair)])
    reason, *parts = allowed.scrubber(False).whole(text).split(b"\n")
    return (
        reason,
        [  # gRPC's binary metadata must stay base64, in which this is zeros.
            (name, value.replace(b"*", b"A") if name.lower().endswith(b"-bin") else value)
            for name, value in zip(parts[::2], parts[1::2], strict=True)
        ],
    )


async def _respond(
    client: Peer,
    server: Peer,
    allowed: AllowedRequest,
    before_reply: Callable[[], Awaitable[None]] | None = None,
) -> None:
    while True:
        head = await _from_server(server)
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise RefusedError(502, "the server hung up without an answer")
        reason, headers = _scrubbed(head.reason, _passed_on(head.headers.raw_items()), allowed)
        status: dict[str, Any] = {"status_code": head.status_code, "reason": reason}
        if isinstance(head, h11.Response):
            break
        await client.send(h11.InformationalResponse(headers=headers, **status))
        if head.status_code == 101:
            near, far = client.leave_http(), server.leave_http()
            frames = allowed.scrubber(True).feed if allowed.scrubber else bytes
            await both_ways(pump(near, far), pump(far, near, frames))
            return

    rewrite = allowed.answered(head.status_code, headers) if allowed.answered else None
    whole = await _rewritten(server, head, allowed, rewrite) if rewrite else None
    if before_reply:
        await before_reply()
    if whole:
        await client.send(*whole)
        return
    inflaters, scrubber = list[Inflater | MessageInflater](), None
    if allowed.scrubber:
        if not (allowed.verbatim and head.status_code in (*range(200, 207), 304)):
            inflaters, headers = _inflaters(headers)
        # A client may wait for one message before it sends the next.
        scrubber = allowed.scrubber(is_message_stream(header(headers, b"content-type")))
    response, trailers = h11.Response(headers=headers, **status), list[tuple[bytes, bytes]]()
    ready: list[h11.Event] = [response]
    async for received in _body(server, head, trailers):
        for piece in _inflated(received, inflaters) if inflaters and received else [received]:
            if data := scrubber.feed(piece) if scrubber and piece else piece:
                ready.append(h11.Data(data))
            # What has come together goes on together; and nothing waits for what has yet to come.
            if ready and (inflaters or not received):
                await client.send(*ready)
                ready = []
    if scrubber and (rest := scrubber.flush()):
        ready.append(h11.Data(rest))
    if trailers:
        has_chunks = client.http.their_http_version == b"1.1"
        trailers = _scrubbed(b"", _passed_on(trailers), allowed)[1] if has_chunks else []
    await client.send(*ready, h11.EndOfMessage(headers=trailers) if trailers else _END)


async def _rewritten(
    server: Peer, head: h11.Response, allowed: AllowedRequest, rewrite: Callable[[bytes], bytes]
) -> list[h11.Event]:
    """The head waits too: it may repeat a token that only the body makes known."""
    inflaters, headers = _inflaters(_passed_on(head.headers.raw_items()))
    whole = bytearray()
    async for received in _body(server, head, []):
        for piece in _inflated(received, inflaters) if inflaters and received else [received]:
            whole += piece
            if len(whole) > MAX_REWRITTEN:
                why = f"a reply that may hold a token is over {MAX_REWRITTEN >> 20} MiB"
                raise RefusedError(502, why)
    body = rewrite(bytes(whole))
    if allowed.scrubber:
        body = allowed.scrubber(False).whole(body)
    reason, headers = _scrubbed(head.reason, headers, allowed)
    if whole:  # Or it may answer a HEAD.
        headers = [(name, value) for name, value in headers if name.lower() not in _FRAMING]
        headers.append((b"Content-Length", b"%d" % len(body)))
    response = h11.Response(status_code=head.status_code, reason=reason, headers=headers)
    return [response, *([h11.Data(body)] if body else []), _END]


def _inflaters(
    headers: list[tuple[bytes, bytes]],
) -> tuple[list[Inflater | MessageInflater], list[tuple[bytes, bytes]]]:
    """What undoes a body's compression, outermost first; and the headers that then fit it."""
    found: list[Inflater | MessageInflater] = []
    kind = (header(headers, b"content-type") or b"").lower()
    whole, *each = (
        (header(headers, name) or b"identity").lower()
        for name in (b"content-encoding", *_MESSAGE_ENCODINGS)
    )
    if whole != b"identity":
        found.append(Inflater())
    if is_framed := is_message_stream(kind) and b"-text" not in kind:  # That one is base64.
        found.append(MessageInflater())
    known = {b"identity", b"gzip", b"x-gzip", b"deflate"}
    if whole not in known or not (known if is_framed else {b"identity"}).issuperset(each):
        why = "the response is compressed in a way that cannot be searched for secrets"
        raise RefusedError(502, why)
    stale = (b"content-encoding", b"content-length", *_MESSAGE_ENCODINGS) if found else ()
    return found, [(name, value) for name, value in headers if name.lower() not in stale]


def _inflated(data: bytes, inflaters: Sequence[Inflater | MessageInflater]) -> Iterator[bytes]:
    for piece in inflaters[0].pieces(data):
        yield from _inflated(piece, inflaters[1:]) if inflaters[1:] else [piece]


async def _body(
    server: Peer, head: h11.Response, trailers: list[tuple[bytes, bytes]]
) -> AsyncIterator[bytes]:
    """The body's chunks, with an empty one before each wait for the server. It fills `trailers`."""
    left = stated_length(head) or 0
    while True:
        try:
            event = server.http.next_event()
        except h11.RemoteProtocolError:
            raise RefusedError(502, "the server's answer is not valid HTTP") from None
        if event is h11.NEED_DATA:
            yield b""
            if left > _LONG_BODY:
                break
            event = await _from_server(server)
        if not isinstance(event, h11.Data):
            trailers += event.headers.raw_items() if isinstance(event, h11.EndOfMessage) else ()
            return
        left -= len(event.data)
        yield event.data
    # h11 copies each byte three times. Bypassing it costs a new connection afterwards.
    while left:
        if not (data := (await server.stream.receive())[:left]):
            raise RefusedError(502, "the server hung up in the middle of its answer")
        left -= len(data)
        yield data
        yield b""


async def both_ways(*directions: Any) -> None:
    """Run the coroutines until all have ended, or one has failed."""
    tasks = [asyncio.ensure_future(direction) for direction in directions]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

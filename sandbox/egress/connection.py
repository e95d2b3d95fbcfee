"""Serving one connection from a sandbox, on any listener.

Guarantees: nothing is resolved or dialled before the authorizer has admitted it; CONNECT, SNI and
Host name one host; and each request that can be seen is admitted by itself, so a redirect is too.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import h11

from .contract import MAX_BODY, AllowedRequest, Outbound, RefusedError, host_and_port
from .dial import Dialer, credentials_for
from .exchange import MAX_HEAD, Peer, both_ways, exchange, header, request_head, stated_length
from .interception import expect_http, not_accepted
from .naming import TLS_HANDSHAKE, is_loopback, must_agree, normal_target, parse_host, server_name
from .stream import ByteStream
from .whole_body import whole_body

if TYPE_CHECKING:
    from .http2.serving import StreamRelay

T = TypeVar("T")
_ABSOLUTE = re.compile(rb"(?i)(https?)://([^/?#]*)(.*)")
_HTTP_LINE = re.compile(rb"\s*[A-Z-]+ +\S+ +HTTP/")
_HTTP_START = re.compile(
    rb"\s{0,8}(?:[A-Z-]{1,20}(?: +(?:[/*h]\S{0,65536}(?: +(?:H(?:TT?P?)?)?)?)?)?)?"
)
_FIRST_BYTES_SECONDS = 2
_HTTP_ALPN = re.compile(rb"\x08http/1\.1|\x02h2")
_HTTP2_START = b"PRI * HTTP/2.0\r\n\r\n"
_HTTP2_SETTINGS = re.compile(rb"(?s)\0..\x04\0{5}")
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


class _PlainHttpError(Exception):
    """A tunnel has turned out to carry plain HTTP."""


class _RenewedError(Exception):
    """The server has rejected a secret, which has a new value by now."""


class Route(NamedTuple):
    """Where a request goes, and the TLS name to verify there."""

    host: str
    port: int
    tls_name: str | None = None


class ProxyConnection:
    """One client's connection: a tunnel, or a series of HTTP requests. Or one HTTP/2 stream."""

    def __init__(
        self, stream: ByteStream, dialer: Dialer, relay: "StreamRelay | None" = None
    ) -> None:
        self._relay, self._is_raw = relay, asyncio.Event()
        self._stream, self._dialer, self._authorizer = stream, dialer, dialer.authorizer
        self._timeout = dialer.egress.timeout
        self._client = Peer(stream, h11.SERVER)
        self._server: tuple[Route, Peer] | None = None

    async def serve(self, port: int | None, host: str | None, fixed: Route | None = None) -> None:
        """`port` is None on the proxy's own port. `host` is given if the address tells it.

        `fixed` is for an HTTP/2 stream: the route of its connection, if that has one.
        """
        try:
            if port is None:
                await self._requests(None, 80, may_tunnel=True)
            elif self._relay:
                await self._requests(fixed, port)
            elif host is not None and await self._is_for_upstream(host, port):
                await self._requests(Route(host, port), port)
            elif host is not None:
                await self._tunnel_to(host, port)
            elif not await self._is_tls():
                await self._requests(None, port)
            elif name := await self._with_timeout(server_name(self._stream)):
                await self._tunnel_to(name, port)
            else:
                raise RefusedError(400, "a TLS connection named no host")
        except (RefusedError, TimeoutError, h11.ProtocolError) as error:
            await self.refuse(error)
        except OSError:
            pass  # One side has hung up, and the other learns of it by the same means.
        finally:
            self._drop_server()

    async def refuse(self, error: Exception) -> None:
        if self._relay and self._relay.pass_on_reset():
            return
        if isinstance(error, RefusedError):
            status, why = error.status, str(error)
        elif isinstance(error, TimeoutError):
            status, why = 408, f"a request stalled for {self._timeout:g} seconds"
        elif isinstance(error, h11.ProtocolError) and error.error_status_hint == 431:
            status, why = 431, f"a request's head was over {MAX_HEAD >> 10} KiB"
        else:
            status, why = 400, "a request was not valid HTTP/1.1"
        if status != 403:  # The authorizer knows of its own refusals.
            self._authorizer.failed(why)
        body = f"fumehood: {why}\n".encode(errors="replace")
        if self._relay:
            await self._relay.stream.refuse(status, body)
            return
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body)))]
        headers.append(("Connection", "close"))
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        with contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(1):
                await self._client.send(head)
                await self._client.send(h11.Data(body), h11.EndOfMessage())
                await self._stream.finish()
                while (
                    await self._stream.receive()
                ):  # Closing on unread bytes would lose the answer.
                    pass

    async def _with_timeout(self, step: Awaitable[T]) -> T:
        async with asyncio.timeout(self._timeout):
            return await step

    async def _is_tls(self, *, no_timeout: bool = False) -> bool:
        receiving = self._stream.receive()
        first = await (receiving if no_timeout else self._with_timeout(receiving))
        self._stream.unread(first)
        return first[:2] in (TLS_HANDSHAKE, TLS_HANDSHAKE + b"\3")

    async def _is_http(self, port: int) -> bool:
        """Going by the client's first bytes. In some protocols it waits for the server's."""
        try:
            is_tls = await asyncio.wait_for(self._is_tls(), _FIRST_BYTES_SECONDS)
        except TimeoutError:
            return False
        if is_tls:
            await self._with_timeout(server_name(self._stream))  # It reads the whole hello.
        self._stream.unread(first := await self._stream.receive())
        return bool(
            (port == 443 or _HTTP_ALPN.search(first)) if is_tls else _HTTP_LINE.match(first)
        )

    async def _is_for_upstream(self, host: str, port: int) -> bool:
        """Plain HTTP goes to the host's own proxy as requests: it may allow no CONNECT there."""
        has_proxy = self._dialer.upstream(host, port, "http") is not None
        return has_proxy and await self._is_http(port) and not await self._is_tls()

    async def _whole(self, host: str, port: int) -> tuple[AllowedRequest, ByteStream]:
        allowed = await self._dialer.admit(Outbound(host, port))
        return allowed, await self._dialer.dial(host, port, "https")

    async def _tunnel_to(self, host: str, port: int, *, by_connect: bool = False) -> None:
        far = None
        if not self._authorizer.inspects(host, port):
            allowed, far = await self._whole(host, port)
        try:
            if by_connect:
                await self._client.send(h11.Response(status_code=200, reason=b"OK", headers=[]))
                self._client.leave_http()
            if (
                not far
                and self._authorizer.may_tunnel(host, port)
                and not await self._is_http(port)
            ):
                allowed, far = await self._whole(host, port)
            if far:
                await both_ways(self._checked_pump(host, far, allowed), self._pump_back(far))
                return
        except _PlainHttpError:
            if far and not self._dialer.upstream(host, port, "http"):
                self._server, far = (Route(host, port), Peer(far, h11.CLIENT)), None
        finally:
            if far:
                far.close()
        name = None
        try:
            await expect_http(self._stream, host, port, self._timeout)
        except RefusedError:
            if self._authorizer.reads_git(whole := Outbound(host, port)):
                await self._dialer.admit(whole)  # That refuses it too, and names the rule.
            raise
        if await self._is_tls():
            name = await self._with_timeout(server_name(self._stream)) or host
            must_agree(name, host, "SNI")
            context = self._dialer.egress.trust.authority.context_for(name)
            try:
                await self._with_timeout(self._stream.start_tls(context))
            except OSError:
                self._authorizer.failed(not_accepted(host, port))
                raise
        self._client = Peer(self._stream, h11.SERVER)
        await self._requests(Route(host, port, name), port)

    async def _checked_pump(self, host: str, far: ByteStream, allowed: AllowedRequest) -> None:
        """In some protocols the server speaks first, so there is no telling when this begins."""
        if await self._is_tls(no_timeout=True):
            name = await self._with_timeout(server_name(self._stream))
            must_agree(name or host, host, "SNI")
            self._is_raw.set()
            await self._stream.copy_to(far, self._dialer.bulk_room)
        else:
            first = await self._stream.receive()
            while _HTTP_START.fullmatch(first) and (more := await self._stream.receive()):
                first += more
            self._stream.unread(first)
            # Each request on it names a host, so each is seen. The host's own ports stay raw.
            if _HTTP_LINE.match(first) and not is_loopback(host):
                raise _PlainHttpError
            self._is_raw.set()
            await self._stream.copy_to(far, self._dialer.bulk_room, allowed.checked)

    async def _pump_back(self, far: ByteStream) -> None:
        """An HTTP/2 server speaks at once, but its settings are not for a client that we serve."""
        far.unread(first := await far.receive())
        if _HTTP2_SETTINGS.match(first):
            await self._is_raw.wait()
        await far.splice_to(self._stream, self._dialer.bulk_room)

    async def _requests(self, fixed: Route | None, port: int, *, may_tunnel: bool = False) -> None:
        client, first = self._client, True
        while True:
            if not first and not client.http.trailing_data[0]:  # An idle connection is no stall.
                client.http.receive_data(await self._stream.receive())
            request, is_first, first = client.http.next_event(), first, False
            if request is h11.NEED_DATA:
                request = await self._with_timeout(client.next())
            if not isinstance(request, h11.Request):
                return
            if is_first and (request.method, request.http_version) == (b"PRI", b"2.0"):
                await self._streams(fixed, port)
                return
            if request.method == b"CONNECT":
                if not may_tunnel:
                    raise RefusedError(400, "CONNECT is for the proxy, and not for a server")
                await client.next(self._timeout)
                host, port = parse_host(request.target, 443)
                await self._tunnel_to(
                    self._dialer.names.name_at(host) or host, port, by_connect=True
                )
                return
            await self._forward(request, *_route(request, fixed, port))
            if self._relay or not client.next_cycle():
                await self._stream.finish()
                return

    async def _streams(self, fixed: Route | None, port: int) -> None:
        """The client speaks HTTP/2. Each stream comes back to `_requests` as a request."""
        from .http2.serving import Http2Client

        def serve(relay: "StreamRelay") -> Awaitable[None]:
            return ProxyConnection(relay.stream, self._dialer, relay).serve(port, None, fixed)

        self._drop_server()
        self._client.leave_http().unread(_HTTP2_START)
        await Http2Client(self._stream, self._dialer, serve).run()

    async def _forward(self, request: h11.Request, route: Route, target: bytes) -> None:
        host, port, tls_name = route
        headers = [(n, v) for n, v in request.headers.raw_items() if n.lower() != b"host"]
        if self._authorizer.inspects(host, port):
            target = target if self._authorizer.keeps_path(host, port) else normal_target(target)
            headers = [(n, v) for n, v in headers if n.lower() not in _OVERRIDES]
        place = host_and_port(tls_name or host, port, (443 if tls_name else 80,)).encode()
        method, protected = request.method.decode(), bool(tls_name) or is_loopback(host)
        body = await self._peek_body(request) if self._authorizer.reads_body(host, port) else None
        headers = [(b"Host", place), *headers]
        outbound = Outbound(host, port, method, target, headers, protected, body)
        if self._authorizer.reads_git(outbound):
            from .git.over_http import with_git

            outbound = await with_git(outbound, self._client, self._timeout)
        allowed = await self._dialer.admit(outbound)
        is_kept = allowed.is_renewed and (n := stated_length(request)) is not None and n <= MAX_BODY
        if allowed.with_body is None and not is_kept:
            await self._send(request, route, outbound, allowed)
            return
        async with whole_body(self._client, self._dialer) as body:
            send = partial(self._send, request, route, outbound, body=body)
            try:
                await send(allowed, before_reply=partial(self._check_renewed, allowed))
            except _RenewedError:
                self._drop_server()
                if self._relay:
                    self._relay.release()
                await send(await self._dialer.admit(outbound))

    async def _check_renewed(self, allowed: AllowedRequest) -> None:
        if is_renewed := allowed.is_renewed:
            known = is_renewed(None)
            if await self._dialer.asking(is_renewed) if known is None else known:
                raise _RenewedError

    async def _send(
        self,
        request: h11.Request,
        route: Route,
        outbound: Outbound,
        allowed: AllowedRequest,
        body: bytes | None = None,
        before_reply: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        if allowed.with_body:
            allowed = allowed.with_body(body or b"")
        (host, port, tls_name), place = route, outbound.headers[0][1]
        scheme = "https" if tls_name else "http"
        if self._server is None or self._server[0] != route or not self._server[1].stream.is_idle():
            self._drop_server()
            relay, dial = self._relay, self._dialer.dial
            far = await (relay.dial(route) if relay else dial(host, port, scheme, tls_name))
            self._server = route, Peer(far, h11.CLIENT)
        server = self._server[1]
        via = None if tls_name or self._relay else self._dialer.upstream(host, port, scheme)
        target = b"http://" + place + allowed.target if via else allowed.target
        head = request_head(request.method, target, allowed, credentials_for(via) if via else ())
        self._authorizer.sending(outbound, allowed)
        await exchange(self._client, server, head, allowed, self._timeout, body, before_reply)
        if not server.next_cycle():
            self._drop_server()
        elif self._relay:
            self._server = None
            self._relay.release(reusable=True)

    async def _peek_body(self, request: h11.Request) -> bytes | None:
        """It stays in h11's buffer, so these very bytes are sent later."""
        http, length = self._client.http, stated_length(request)
        if length is None or length > MAX_BODY:
            return None
        if http.they_are_waiting_for_100_continue and length:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while len(http.trailing_data[0]) < length:
            if not (data := await self._with_timeout(self._stream.receive())):
                raise RefusedError(400, "the request's body broke off")
            http.receive_data(data)
        return http.trailing_data[0][:length]

    def _drop_server(self) -> None:
        if self._server:
            self._server[1].stream.close()
        self._server = None


def _route(request: h11.Request, fixed: Route | None, port: int) -> tuple[Route, bytes]:
    target, named, route = request.target, header(request.headers.raw_items(), b"host"), fixed
    if absolute := _ABSOLUTE.fullmatch(target):
        secure = absolute[1].lower() == b"https"
        host, port = parse_host(absolute[2], 443 if secure else 80)
        route, target = fixed or Route(host, port, host if secure else None), absolute[3]
        must_agree(host, route.host, "the URL")
        target = target if target.startswith(b"/") else b"/" + target
    said = parse_host(named or b"", port)[0] if named or route is None else route.host
    route = route or Route(said, port)
    must_agree(said, route.host, "Host")
    if not target.startswith(b"/"):
        raise RefusedError(400, "a request's target was neither a path nor an http(s) URL")
    return route, target

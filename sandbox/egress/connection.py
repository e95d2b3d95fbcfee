"""One connection from a sandbox, through whichever door.

Guarantees: nothing is resolved or dialled before the doorkeeper has admitted it; CONNECT, SNI and
Host name one host; and each request that can be seen is admitted by itself, so a redirect is too.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import h11

from .contract import Outbound, RefusedError, place_of
from .dial import Dialler, credentials_for
from .exchange import MAX_HEAD, Peer, both_ways, exchange, header, request_head
from .link import Link, pump
from .naming import TLS_HANDSHAKE, is_loopback, must_agree, normal_target, parse_place, server_name

T = TypeVar("T")
_ABSOLUTE = re.compile(rb"(?i)(https?)://([^/?#]*)(.*)")
_HTTP_LINE = re.compile(rb"\s*[A-Z-]+ +\S+ +HTTP/")
_HTTP_START = re.compile(
    rb"\s{0,8}(?:[A-Z-]{1,20}(?: +(?:[/*h]\S{0,65536}(?: +(?:H(?:TT?P?)?)?)?)?)?)?"
)
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


class _PlainHttpError(Exception):
    """A tunnel has turned out to carry plain HTTP."""


class Route(NamedTuple):
    host: str
    port: int
    tls_name: str | None = None


class Connection:
    def __init__(self, link: Link, dialler: Dialler) -> None:
        self._link, self._dialler, self._keeper = link, dialler, dialler.keeper
        self._patience = dialler.egress.patience
        self._client = Peer(link, h11.SERVER)
        self._server: tuple[Route, Peer] | None = None

    async def serve(self, port: int | None, host: str | None) -> None:
        """The proxy door knows neither the port nor the host; a host port's door knows both."""
        try:
            if port is None:
                await self._requests(None, 80, may_tunnel=True)
            elif host is not None:
                await self._towards(host, port)
            elif not await self._is_tls():
                await self._requests(None, port)
            elif name := await self._in_time(server_name(self._link)):
                await self._towards(name, port)
            else:
                raise RefusedError(400, "a TLS connection named no host")
        except (RefusedError, TimeoutError, h11.ProtocolError) as error:
            await self.refuse(error)
        except OSError:
            pass  # One side has hung up, and the other learns of it by the same means.
        finally:
            self._drop_server()

    async def refuse(self, error: Exception) -> None:
        if isinstance(error, RefusedError):
            status, why = error.status, str(error)
        elif isinstance(error, TimeoutError):
            status, why = 408, f"a request stalled for {self._patience:g} seconds"
        elif isinstance(error, h11.ProtocolError) and error.error_status_hint == 431:
            status, why = 431, f"a request's head was over {MAX_HEAD >> 10} KiB"
        else:
            status, why = 400, "a request was not valid HTTP/1.1"
        if status != 403:  # The doorkeeper knows of its own refusals.
            self._keeper.failed(why)
        body = f"fumehood: {why}\n".encode(errors="replace")
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        with contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(1):
                await self._client.send(head)
                await self._client.send(h11.Data(body), h11.EndOfMessage())
                await self._link.finish()
                while await self._link.receive():  # Closing on unread bytes would lose the answer.
                    pass

    async def _in_time(self, step: Awaitable[T]) -> T:
        async with asyncio.timeout(self._patience):
            return await step

    async def _is_tls(self, *, patient: bool = False) -> bool:
        first = await (self._link.receive() if patient else self._in_time(self._link.receive()))
        self._link.unread(first)
        return first.startswith(TLS_HANDSHAKE)

    async def _towards(self, host: str, port: int, *, by_connect: bool = False) -> None:
        far = None
        if not self._keeper.inspects(host, port):
            await self._dialler.admit(Outbound(host, port))
            far = await self._dialler.dial(host, port, "https")
        try:
            if by_connect:
                await self._client.send(h11.Response(status_code=200, reason=b"OK", headers=[]))
                self._client.leave_http()
            if far:
                await both_ways(self._checked_pump(host, far), pump(far, self._link))
                return
        except _PlainHttpError:
            if far and not self._dialler.upstream(host, port, "http"):
                self._server, far = (Route(host, port), Peer(far, h11.CLIENT)), None
        finally:
            if far:
                far.close()
        name = None
        if await self._is_tls():
            name = await self._in_time(server_name(self._link)) or host
            must_agree(name, host, "SNI")
            await self._in_time(
                self._link.start_tls(self._dialler.egress.trust.authority.context_for(name))
            )
        self._client = Peer(self._link, h11.SERVER)
        await self._requests(Route(host, port, name), port)

    async def _checked_pump(self, host: str, far: Link) -> None:
        """In some protocols the server speaks first, so there is no telling when this begins."""
        if await self._is_tls(patient=True):
            name = await self._in_time(server_name(self._link))
            must_agree(name or host, host, "SNI")
        else:
            first = await self._link.receive()
            while _HTTP_START.fullmatch(first) and (more := await self._link.receive()):
                first += more
            self._link.unread(first)
            # Each request on it names a host, so each is seen. The host's own ports stay raw.
            if _HTTP_LINE.match(first) and not is_loopback(host):
                raise _PlainHttpError
        await pump(self._link, far)

    async def _requests(self, fixed: Route | None, port: int, *, may_tunnel: bool = False) -> None:
        client, first = self._client, True
        while True:
            if not first and not client.http.trailing_data[0]:  # An idle connection is no stall.
                client.http.receive_data(await self._link.receive())
            request, first = client.http.next_event(), False
            if request is h11.NEED_DATA:
                request = await self._in_time(client.next())
            if not isinstance(request, h11.Request):
                return
            if request.method == b"CONNECT":
                if not may_tunnel:
                    raise RefusedError(400, "CONNECT is for the proxy, and not for a server")
                await client.next(self._patience)
                await self._towards(*parse_place(request.target, 443), by_connect=True)
                return
            await self._forward(request, *_route(request, fixed, port))
            if not client.next_cycle():
                await self._link.finish()
                return

    async def _forward(self, request: h11.Request, route: Route, target: bytes) -> None:
        host, port, tls_name = route
        headers = [(n, v) for n, v in request.headers.raw_items() if n.lower() != b"host"]
        if self._keeper.inspects(host, port):
            target = normal_target(target)
            headers = [(n, v) for n, v in headers if n.lower() not in _OVERRIDES]
        place = place_of(tls_name or host, port, (443 if tls_name else 80,)).encode()
        method, protected = request.method.decode(), bool(tls_name) or is_loopback(host)
        outbound = Outbound(host, port, method, target, [(b"Host", place), *headers], protected)
        leave = await self._dialler.admit(outbound)

        scheme = "https" if tls_name else "http"
        if self._server is None or self._server[0] != route or not self._server[1].link.is_idle():
            self._drop_server()
            self._server = (
                route,
                Peer(await self._dialler.dial(host, port, scheme, tls_name), h11.CLIENT),
            )
        server = self._server[1]
        via = None if tls_name else self._dialler.upstream(host, port, scheme)
        target = b"http://" + place + leave.target if via else leave.target
        head = request_head(request.method, target, leave, credentials_for(via) if via else ())
        self._keeper.sending(outbound, leave)
        await exchange(self._client, server, head, leave, self._patience)
        if not server.next_cycle():
            self._drop_server()

    def _drop_server(self) -> None:
        if self._server:
            self._server[1].link.close()
        self._server = None


def _route(request: h11.Request, fixed: Route | None, port: int) -> tuple[Route, bytes]:
    target, named, route = request.target, header(request.headers, b"host"), fixed
    if absolute := _ABSOLUTE.fullmatch(target):
        secure = absolute[1].lower() == b"https"
        host, port = parse_place(absolute[2], 443 if secure else 80)
        route, target = fixed or Route(host, port, host if secure else None), absolute[3]
        must_agree(host, route.host, "the URL")
        target = target if target.startswith(b"/") else b"/" + target
    said = parse_place(named or b"", port)[0] if named or route is None else route.host
    route = route or Route(said, port)
    must_agree(said, route.host, "Host")
    if not target.startswith(b"/"):
        raise RefusedError(400, "a request's target was neither a path nor an http(s) URL")
    return route, target

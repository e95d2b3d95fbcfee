"""Connecting to a host that has been admitted.

Guarantees: a name is resolved only after it was admitted, every address that it has is checked,
and the connection goes to one of those very addresses.
"""

import asyncio
import base64
import contextlib
import socket
import ssl
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from .contract import (
    AllowedRequest,
    Egress,
    Foreground,
    Outbound,
    RefusedError,
    host_and_port,
    system_resolver,
)
from .dns import NameTable
from .naming import is_address, is_loopback
from .stream import ByteStream, in_thread

T = TypeVar("T")
_MAX_HEAD = 1 << 16


class Dialer:
    """Asks the authorizer, and opens the outgoing connections of one call."""

    def __init__(
        self, egress: Egress, foreground: Foreground, names: NameTable | None = None
    ) -> None:
        self.egress, self.authorizer, self._foreground = egress, egress.authorizer, foreground
        self.names, self._one_at_a_time = names or NameTable(), asyncio.Lock()
        self.bulk_room = asyncio.Semaphore(8)
        """For the tunnels that hold a pipe or a large buffer. Others go on without."""
        self.held_bytes = 0
        """Of the bodies that are in memory to be signed."""
        self.open_streams = self.extra_connections = 0
        """What the call's HTTP/2 clients hold together."""

    async def admit(self, outbound: Outbound) -> AllowedRequest:
        while (allowed := self.authorizer.admit(outbound, None)) is None:
            if allowed := await self.asking(partial(self.authorizer.admit, outbound)):
                break
        return allowed

    async def asking(self, work: Callable[[Foreground], T]) -> T:
        """Run what may block or ask a person on a thread, in turn with other questions."""
        loop = asyncio.get_running_loop()

        def in_turn() -> T:
            try:
                return work(self._foreground)
            finally:  # A question stays open even if its stream is reset.
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(self._one_at_a_time.release)

        await self._one_at_a_time.acquire()
        return await in_thread(in_turn)

    def upstream(self, host: str, port: int, scheme: str) -> SplitResult | None:
        """The host's own proxy, if this connection goes through it."""
        proxies = self.egress.proxies
        url = proxies.get(scheme) or proxies.get("all")
        if (
            not url
            or is_loopback(host)
            or proxy_bypass_environment(host_and_port(host, port), proxies)
        ):
            return None
        return urlsplit(url if "://" in url else f"http://{url}")

    async def dial(
        self,
        host: str,
        port: int,
        scheme: str,
        tls_name: str | None = None,
        *,
        offers_h2: bool = False,
    ) -> ByteStream:
        """With the scheme `http` and an upstream proxy, the stream leads to that proxy."""
        place, stream = host_and_port(host, port), None
        try:
            async with asyncio.timeout(self.egress.timeout):
                via = self.upstream(host, port, scheme)
                addresses = await self._checked_addresses(host, port, needed=via is None)
                if via is None:
                    stream, address = await _connect(addresses, port)
                else:
                    stream, address = await self._connect_upstream(via), "upstream proxy"
                self.authorizer.connected(host, port, address)
                if via and scheme != "http":
                    await _tunnel(stream, place, via)
                if tls_name:
                    context = self.egress.trust.client_context
                    await stream.start_tls(context, tls_name, offers_h2=offers_h2)
                return stream
        except BaseException as error:
            if stream:
                stream.close()
            if isinstance(error, TimeoutError):
                raise RefusedError(504, f"{place} did not answer in time") from None
            if isinstance(error, ssl.SSLCertVerificationError):
                why = f"the certificate of {place} is not trusted: {error.verify_message}"
                raise RefusedError(502, why) from None
            if isinstance(error, OSError | UnicodeError):
                raise RefusedError(502, f"{place} cannot be reached: {error}") from None
            raise

    async def dial_directly(self, host: str, port: int) -> socket.socket:
        """For ssh, which pays no heed to the proxy variables."""
        direct = Dialer(replace(self.egress, proxies={}), self._foreground)
        return (await direct.dial(host, port, "ssh")).socket

    async def check_proxied(self, host: str, port: int) -> None:
        """Before ssh connects through a proxy that the user's settings name."""
        await self._checked_addresses(host, port, needed=False)
        self.authorizer.connected(host, port, "ssh proxy")

    async def _checked_addresses(self, host: str, port: int, *, needed: bool) -> list[str]:
        if is_address(host) or host == "localhost":  # There is nothing to resolve.
            return ["127.0.0.1", "::1"] if host == "localhost" else [host]
        try:
            addresses = await in_thread(partial(self.egress.resolver, host, port))
        except OSError:
            if needed:
                raise
            return []  # Behind a proxy, often only the proxy can resolve names.
        for address in addresses:
            self.authorizer.check_address(host, port, address)
        return addresses

    async def _connect_upstream(self, via: SplitResult) -> ByteStream:
        try:
            host, port = via.hostname, via.port or 80
        except ValueError:
            host = None
        if via.scheme != "http" or not host:
            raise RefusedError(502, "the host's own proxy must be given as http://HOST:PORT")
        return (await _connect(await in_thread(partial(system_resolver, host, port)), port))[0]


def credentials_for(via: SplitResult) -> list[tuple[bytes, bytes]]:
    pair = f"{unquote(via.username or '')}:{unquote(via.password or '')}".encode()
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair))] if via.username else []


async def _connect(addresses: list[str], port: int) -> tuple[ByteStream, str]:
    failure = OSError("it has no address")
    for address in addresses:
        try:
            connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        except OSError:
            continue
        try:
            connection.setblocking(False)
            # An address that swallows packets must leave time for the next.
            async with asyncio.timeout(None if address == addresses[-1] else 3):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            return ByteStream(connection), address
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failure = error
    raise failure


async def _tunnel(stream: ByteStream, place: str, via: SplitResult) -> None:
    lines = [f"CONNECT {place} HTTP/1.1".encode(), f"Host: {place}".encode()]
    await stream.send(b"\r\n".join([*lines, *map(b": ".join, credentials_for(via)), b"", b""]))
    seen = b""
    while b"\r\n\r\n" not in seen and len(seen) < _MAX_HEAD and (data := await stream.receive()):
        seen += data
    head, _, rest = seen.partition(b"\r\n\r\n")
    if (status := head[9:12]) != b"200":
        answer = int(status) if status.isdigit() else "nonsense"
        raise OSError(f"the host's own proxy answered {answer}")
    stream.unread(rest)

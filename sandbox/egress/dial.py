"""Connecting to a host that has been admitted.

Guarantees: a name is resolved only after it was admitted, every address that it has is checked,
and the connection goes to one of those very addresses.
"""

import asyncio
import base64
import socket
import ssl
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from .contract import Egress, Foreground, Leave, Outbound, RefusedError, place_of, system_resolver
from .link import Link, in_thread
from .naming import is_address, is_loopback

_MAX_HEAD = 1 << 16


class Dialler:
    def __init__(self, egress: Egress, foreground: Foreground) -> None:
        self.egress, self.keeper, self._foreground = egress, egress.doorkeeper, foreground
        self._one_at_a_time = asyncio.Lock()

    async def admit(self, outbound: Outbound) -> Leave:
        while (leave := self.keeper.admit(outbound, None)) is None:
            async with self._one_at_a_time:
                if leave := await in_thread(partial(self.keeper.admit, outbound, self._foreground)):
                    break
        return leave

    def upstream(self, host: str, port: int, scheme: str) -> SplitResult | None:
        """The host's own proxy, if this connection goes through it."""
        proxies = self.egress.proxies
        url = proxies.get(scheme) or proxies.get("all")
        if not url or is_loopback(host) or proxy_bypass_environment(place_of(host, port), proxies):
            return None
        return urlsplit(url if "://" in url else f"http://{url}")

    async def dial(self, host: str, port: int, scheme: str, tls_name: str | None = None) -> Link:
        """With the scheme `http` and an upstream proxy, the link leads to that proxy."""
        place, link = place_of(host, port), None
        try:
            async with asyncio.timeout(self.egress.patience):
                via = self.upstream(host, port, scheme)
                addresses = await self._checked_addresses(host, port, needed=via is None)
                if via is None:
                    link, address = await _connect(addresses, port)
                else:
                    link, address = await self._connect_upstream(via), "upstream proxy"
                self.keeper.connected(host, port, address)
                if via and scheme != "http":
                    await _tunnel(link, place, via)
                if tls_name:
                    await link.start_tls(self.egress.trust.client_context, tls_name)
                return link
        except BaseException as error:
            if link:
                link.close()
            if isinstance(error, TimeoutError):
                raise RefusedError(504, f"{place} did not answer in time") from None
            if isinstance(error, ssl.SSLCertVerificationError):
                raise RefusedError(
                    502, f"the certificate of {place} is not trusted: {error.verify_message}"
                ) from None
            if isinstance(error, OSError | UnicodeError):
                raise RefusedError(502, f"{place} cannot be reached: {error}") from None
            raise

    async def _checked_addresses(self, host: str, port: int, *, needed: bool) -> list[str]:
        if is_address(host) or host == "localhost":  # The name that was judged says it all.
            return ["127.0.0.1", "::1"] if host == "localhost" else [host]
        try:
            addresses = await in_thread(partial(self.egress.resolver, host, port))
        except OSError:
            if needed:
                raise
            return []  # Behind a proxy, often only the proxy can resolve names.
        for address in addresses:
            self.keeper.check_address(host, port, address)
        return addresses

    async def _connect_upstream(self, via: SplitResult) -> Link:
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


async def _connect(addresses: list[str], port: int) -> tuple[Link, str]:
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
            return Link(connection), address
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failure = error
    raise failure


async def _tunnel(link: Link, place: str, via: SplitResult) -> None:
    lines = [f"CONNECT {place} HTTP/1.1".encode(), f"Host: {place}".encode()]
    await link.send(b"\r\n".join([*lines, *map(b": ".join, credentials_for(via)), b"", b""]))
    seen = b""
    while b"\r\n\r\n" not in seen and len(seen) < _MAX_HEAD and (data := await link.receive()):
        seen += data
    head, _, rest = seen.partition(b"\r\n\r\n")
    if (status := head[9:12]) != b"200":
        raise OSError(
            f"the host's own proxy answered {int(status) if status.isdigit() else 'nonsense'}"
        )
    link.unread(rest)

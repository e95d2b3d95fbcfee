"""Explaining what fails because a host's requests must be seen."""

import asyncio
import re

from .contract import RefusedError, host_and_port
from .stream import ByteStream

_WHY = "since a secret or a rule needs each of its requests seen"
_HTTP_OR_TLS = re.compile(rb"\x16|\s*(?:[A-Za-z_-]+ |[A-Za-z_-]*\Z)")


async def expect_http(client: ByteStream, host: str, port: int, timeout: float) -> None:
    """Refuse another protocol. Off the web's ports, a silent client awaits a server's greeting.

    It gets all of `timeout`: curl, opening 200 connections, is silent on each for many seconds.
    """
    try:
        async with asyncio.timeout(timeout):
            client.unread(first := await client.receive())
        if _HTTP_OR_TLS.match(first):
            return
    except TimeoutError:
        if port in (80, 443):
            raise
    raise RefusedError(400, f"{host_and_port(host, port)} takes only HTTP, {_WHY}")


def not_accepted(host: str, port: int) -> str:
    return (
        f"a client did not accept fumehood's certificate for {host_and_port(host, port, (443,))}, "
        f"whose TLS is opened {_WHY}. If it has a CA file of its own, give it $SSL_CERT_FILE"
    )

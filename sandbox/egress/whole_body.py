"""Reading all of a request's body before any is sent, for a signature that covers it."""

import contextlib
from collections.abc import AsyncIterator

import h11

from .contract import MAX_SIGNED_BODIES, RefusedError
from .dial import Dialer
from .exchange import Peer


@contextlib.asynccontextmanager
async def whole_body(client: Peer, dialer: Dialer) -> AsyncIterator[bytes]:
    """It counts against the call's limit until the block ends."""
    pieces, size = list[bytes](), 0
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    try:
        while isinstance(event := await client.next(dialer.egress.timeout), h11.Data):
            pieces.append(event.data)
            size += len(event.data)
            dialer.held_bytes += len(event.data)
            if dialer.held_bytes > MAX_SIGNED_BODIES:
                limit = f"{MAX_SIGNED_BODIES >> 20} MiB"
                raise RefusedError(
                    413, f"bodies that are read whole to be signed may total {limit}"
                )
        pieces = [b"".join(pieces)]
        yield pieces[0]
    finally:
        dialer.held_bytes -= size

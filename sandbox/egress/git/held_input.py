"""The start of a request, held back while it is read."""

import zlib
from collections.abc import Awaitable, Callable

from ..contract import RefusedError

MAX_HELD = 8 << 20


def malformed(why: str) -> RefusedError:
    return RefusedError(400, f"git's request cannot be judged: {why}")


class HeldInput:
    """Reads a client's bytes, and keeps them all, to be sent on once they are allowed."""

    def __init__(self, receive: Callable[[], Awaitable[bytes]], *, gzip: bool = False) -> None:
        self.held = bytearray()
        self._receive, self._ready, self._size = receive, bytearray(), 0
        self._inflater = zlib.decompressobj(16 + zlib.MAX_WBITS) if gzip else None

    async def peek(self, count: int) -> bytes:
        """Up to `count` bytes. It waits only if there are none."""
        if not self._ready:
            await self._fill()
        return bytes(self._ready[:count])

    async def take(self, count: int) -> bytes:
        while len(self._ready) < count:
            await self._fill()
        data = bytes(self._ready[:count])
        del self._ready[:count]
        return data

    @property
    def unread(self) -> int:
        return len(self._ready)

    @property
    def position(self) -> int:
        return self._size - len(self._ready)

    async def _fill(self) -> None:
        while max(self._size, len(self.held)) <= MAX_HELD:
            if not (data := await self._receive()):
                raise malformed("it broke off")
            self.held += data
            try:
                data = self._inflater.decompress(data, MAX_HELD + 1) if self._inflater else data
            except zlib.error:
                raise malformed("its compression is damaged") from None
            self._ready += data
            self._size += len(data)
            if data:
                return
        raise malformed(f"its commands are over {MAX_HELD >> 20} MiB")

"""A channel: a program in the sandbox asks fumehood to do what needs something kept outside.

To the program it is a command, with arguments, stdin, stdout, stderr and an exit status. All that
it sends is hostile: any process of the call can connect, with or without `channel_client.h`.

It sends the length of its arguments, each argument with a NUL after it, and then stdin. It gets
frames: 1 or 2, a length and that much output; and last 0 and the status. Numbers have 32 bits.
"""

import asyncio
import contextlib
import os
import struct

from .contract import RefusedError
from .dial import Dialer
from .stream import ByteStream

MAX_ARGUMENTS = 1 << 18
_FAILED = 255
_HEAD = struct.Struct("!II")


class Channel:
    """One run of `/run/fumehood/channel NAME ARGUMENT...`, as its handler sees it."""

    def __init__(self, stream: ByteStream, dialer: Dialer) -> None:
        self.stdin, self.dialer = stream, dialer
        self.arguments: tuple[str, ...] = ()
        """Those after the name."""
        self._writing = asyncio.Lock()

    async def read(self, limit: int) -> bytes:
        """All of stdin. More than `limit` bytes are refused."""
        data = bytearray()
        while piece := await self.stdin.receive():
            data += piece
            if len(data) > limit:
                raise RefusedError(413, f"the input was over {limit >> 10} KiB")
        return bytes(data)

    async def write(self, data: bytes, fd: int = 1) -> None:
        """To stdout, or with 2 to stderr."""
        async with self._writing:
            await self.stdin.send(_HEAD.pack(fd, len(data)) + data)

    async def serve(self) -> None:
        with contextlib.suppress(OSError):
            try:
                status = await self._run()
            except RefusedError as error:
                status = await self._fail(error)
            except OSError:
                raise
            except Exception as error:  # Its text may hold a secret.
                why = f"the channel failed ({type(error).__name__})"
                status = await self._fail(RefusedError(500, why))
            await self.stdin.send(_HEAD.pack(0, status))
            await self.stdin.finish()
            async with asyncio.timeout(1):  # Closing on unread bytes would lose the answer.
                while await self.stdin.receive():
                    pass

    async def _run(self) -> int:
        egress = self.dialer.egress
        async with asyncio.timeout(egress.timeout):
            length = int.from_bytes(await self._take(4))
            if length > MAX_ARGUMENTS:
                raise RefusedError(413, f"the arguments were over {MAX_ARGUMENTS >> 10} KiB")
            name, *rest = os.fsdecode(await self._take(length)).removesuffix("\0").split("\0")
        if name not in egress.channels:
            raise RefusedError(404, "this call has no channel of that name")
        self.arguments = tuple(rest)
        return await egress.channels[name](self)

    async def _take(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (piece := await self.stdin.receive()):
                raise ConnectionAbortedError
            data += piece
        self.stdin.unread(data[count:])
        return data[:count]

    async def _fail(self, error: RefusedError) -> int:
        if error.status != 403:  # The authorizer knows of its own refusals.
            self.dialer.authorizer.failed(str(error))
        await self.write(f"fumehood: {error}\n".encode(errors="replace"), 2)
        return _FAILED

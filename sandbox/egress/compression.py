"""Undoing a response's compression, so that it can be searched for secrets.

Guarantees: what cannot be decompressed is refused, and memory stays bounded whatever the ratio.
"""

import re
import zlib
from collections.abc import Iterator

from .contract import RefusedError

MAX_MESSAGE = 32 << 20
"""Of a compressed gRPC message, once decompressed: its length has to be sent before it."""
_PIECE = 1 << 18
_PREFIX = 5  # A byte of flags, and the length.
_COMPRESSED = 1
_MESSAGES = re.compile(rb"(?i)application/(grpc|connect\+)")


def is_message_stream(content_type: bytes | None) -> bool:
    """Whether a body is a series of messages, as gRPC, gRPC-Web and Connect send them."""
    return bool(content_type and _MESSAGES.match(content_type))


class Inflater:
    """For gzip and deflate."""

    def __init__(self) -> None:
        self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)

    def pieces(self, data: bytes) -> Iterator[bytes]:
        try:
            while True:
                yield (piece := self._state.decompress(data, _PIECE))
                data = self._state.unconsumed_tail
                if self._state.eof:  # gzip may go on with another member.
                    data = self._state.unused_data
                    self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)
                if not data and len(piece) < _PIECE:
                    return
        except zlib.error:
            why = "the response's compression is damaged, or is neither gzip nor deflate"
            raise RefusedError(502, why) from None


class MessageInflater:
    """Turns each compressed message into a plain one. The others pass as they come."""

    def __init__(self) -> None:
        self._prefix, self._left = b"", 0
        self._inflater, self._message = Inflater(), bytearray()

    def pieces(self, data: bytes) -> Iterator[bytes]:
        at, ready = 0, bytearray()
        while at < len(data):
            is_prefix = len(self._prefix) < _PREFIX
            part = data[at : at + (_PREFIX - len(self._prefix) if is_prefix else self._left)]
            at += len(part)
            if is_prefix:
                self._prefix += part
                self._left = int.from_bytes(self._prefix[1:])
            else:
                self._left -= len(part)
            if not self._prefix[0] & _COMPRESSED:
                ready += part
            elif not is_prefix:
                self._inflate(part)
            if len(self._prefix) == _PREFIX and not self._left:
                ready += self._end_message()
            if len(ready) >= _PIECE or at == len(data):
                yield bytes(ready)
                ready.clear()

    def _inflate(self, part: bytes) -> None:
        for piece in self._inflater.pieces(part):
            self._message += piece
            if len(self._message) > MAX_MESSAGE:
                why = f"a compressed gRPC message is over {MAX_MESSAGE >> 20} MiB"
                raise RefusedError(502, f"{why}, too much to search for secrets")

    def _end_message(self) -> bytes:
        flags, self._prefix = self._prefix[0], b""
        if not flags & _COMPRESSED:
            return b""
        message, self._message, self._inflater = self._message, bytearray(), Inflater()
        return bytes([flags ^ _COMPRESSED]) + len(message).to_bytes(4) + message

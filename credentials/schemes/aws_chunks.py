"""Signing each chunk of an `aws-chunked` upload, and its trailer, as they pass.

A signature stands before its chunk, so one chunk is held at a time. The body's length stays the
same. A body whose chunks are not signed needs none of this.
"""

import re
from collections.abc import Callable
from hashlib import sha256

from ..errors import CredentialError

SIGNED_CHUNKS = ("STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER")
MAX_CHUNK = 2 << 20
_MAX_LINE = 1024
_MAX_TRAILERS = 16
_HEAD = re.compile(rb"([0-9a-fA-F]{1,16});chunk-signature=[0-9a-f]{64}\r\n")
_TRAILER_SIGNATURE = re.compile(rb"(x-amz-trailer-signature:)[0-9a-f]{64}(\r?\n)")
_NO_HEADERS = sha256().hexdigest()


class ChunkSigner:
    """For one body. Each signature covers the one before it, starting with the request's."""

    def __init__(self, sign: Callable[[str], str], time_and_scope: str, seed: str) -> None:
        self._sign, self._time_and_scope, self._previous = sign, time_and_scope, seed
        self._held = bytearray()
        self._trailers: list[bytes] | None = None  # A list once the last chunk has passed.

    def feed(self, data: bytes) -> bytes:
        self._held += data
        ready: list[bytes] = []
        while end := self._held.find(b"\n", 0, _MAX_LINE) + 1:
            line = bytes(self._held[:end])
            piece = self._chunk(line) if self._trailers is None else self._trailer(line)
            if piece is None:
                return b"".join(ready)
            ready.append(piece)
            del self._held[: len(piece)]
        if len(self._held) >= _MAX_LINE:
            raise CredentialError("an aws-chunked body has a line that is too long")
        return b"".join(ready)

    def _chunk(self, line: bytes) -> bytes | None:
        """None until all of it is there."""
        if not (head := _HEAD.fullmatch(line)):
            raise CredentialError("an aws-chunked body is malformed")
        if (size := int(head[1], 16)) > MAX_CHUNK:
            raise CredentialError(f"a signed chunk of an upload may have {MAX_CHUNK >> 20} MiB")
        end = len(line) + (size + 2 if size else 0)
        if len(self._held) < end:
            return None
        rest = bytes(self._held[len(line) : end])
        if not size:
            self._trailers = []
        elif not rest.endswith(b"\r\n"):
            raise CredentialError("an aws-chunked body is malformed")
        signature = self._next("PAYLOAD", _NO_HEADERS, sha256(rest[:size]).hexdigest())
        return b"%s;chunk-signature=%s\r\n%s" % (head[1], signature, rest)

    def _trailer(self, line: bytes) -> bytes:
        assert self._trailers is not None
        if len(self._trailers) >= _MAX_TRAILERS:
            raise CredentialError("an aws-chunked body has too many trailers")
        text = b"".join(each + b"\n" for each in self._trailers if each)
        self._trailers.append(line.strip())
        if found := _TRAILER_SIGNATURE.fullmatch(line):
            return found[1] + self._next("TRAILER", sha256(text).hexdigest()) + found[2]
        return line

    def _next(self, kind: str, *hashes: str) -> bytes:
        lines = (f"AWS4-HMAC-SHA256-{kind}", self._time_and_scope, self._previous, *hashes)
        self._previous = self._sign("\n".join(lines))
        return self._previous.encode()

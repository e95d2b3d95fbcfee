"""MCP's messages over stdio, for a server that has only tools.

The SDK takes a second to load, and a client that has to wait for a server starts without it. The
tests drive this with the SDK's client.
"""

import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

Json = dict[str, Any]
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
"""It has no `initialize`: each request tells of its client."""
META = "io.modelcontextprotocol/"
NOT_JSON, INVALID, NO_METHOD, BAD_PARAMS, FAILED = -32700, -32600, -32601, -32602, -32603
_BAD_VERSION = -32022
_MAX_MESSAGE = 64 << 20


class ProtocolError(Exception):
    """It is sent as the answer to a request."""

    def __init__(self, code: int, message: str, **data: object) -> None:
        super().__init__(message)
        self.error = {"code": code, "message": message} | ({"data": data} if data else {})


def object_at(value: object, *keys: str) -> Json:
    """Empty if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


class Client(NamedTuple):
    """What a client has said of itself."""

    name: str = ""
    has_forms: bool = False
    is_stateless: bool = False

    @classmethod
    def of(cls, info: Json, capabilities: Json, *, is_stateless: bool) -> "Client":
        modes = capabilities.get("elicitation")
        has_forms = isinstance(modes, dict) and ("form" in modes or "url" not in modes)
        return cls(str(info.get("name")), has_forms, is_stateless)

    @classmethod
    def behind(cls, params: Mapping[str, Any]) -> "Client | None":
        """For a request that carries this."""
        meta = object_at(params.get("_meta"))
        if (version := meta.get(f"{META}protocolVersion")) in (None, *HANDSHAKE_VERSIONS):
            return None
        if version != STATELESS_VERSION:
            why, supported = "Unsupported protocol version", [STATELESS_VERSION]
            raise ProtocolError(_BAD_VERSION, why, supported=supported, requested=version)
        info, has = (object_at(meta, META + key) for key in ("clientInfo", "clientCapabilities"))
        return cls.of(info, has, is_stateless=True)


class Wire:
    """One JSON object a line. Any thread may send."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing, self._lock = incoming, outgoing, threading.Lock()

    def messages(self) -> Iterator[Json]:
        while line := self._incoming.readline(_MAX_MESSAGE):
            is_cut = len(line) == _MAX_MESSAGE
            while len(line) == _MAX_MESSAGE and not line.endswith(b"\n"):
                line = self._incoming.readline(_MAX_MESSAGE)
            try:
                message = None if is_cut else json.loads(line)
            except (ValueError, RecursionError):
                message = None
            if isinstance(message, dict):
                yield message
            elif is_cut or line.strip():
                why = f"a message must be one JSON object, of under {_MAX_MESSAGE >> 20} MiB"
                self.send(id=None, error=ProtocolError(NOT_JSON, why).error)

    def send(self, **message: object) -> None:
        text = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False)
        data = memoryview(text.encode(errors="replace") + b"\n")
        with self._lock:
            try:
                while data:
                    data = data[self._outgoing.write(data) :]
            except OSError:
                return  # The client has left, which the end of its input tells too.

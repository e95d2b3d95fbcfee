"""Requests to one model server, and their JSON or event streams. All that is read has a limit."""

import json
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from http.client import HTTPResponse
from typing import Any
from urllib.parse import quote, urlsplit

from .connections import Connections
from .errors import AttemptError, classified, error_in
from .provider import Address

_LOOKUP_SECONDS, _SILENCE_SECONDS = 5, 600
_MAX_EVENT, _MAX_STREAM, _MAX_ERROR = 32 << 20, 512 << 20, 64 << 10
_FIELDS = (b"", b"data", b"event", b"id", b"retry", b"error")


class Transport:
    """The connections to one server. It is thread-safe."""

    def __init__(self, address: Address) -> None:
        url = urlsplit(address.base_url)
        self._base = quote(url.path.rstrip("/"), "/%:@")
        if address.api == "messages":  # Its paths have /v1, and people type it as for the others.
            self._base = self._base.removesuffix("/v1")
        self._connections, self._headers = Connections(url), _headers(address)
        self._exchange = self._connections.exchange

    def close(self) -> None:
        self._connections.close()

    def lookup(self, path: str, *, beside: bool = False) -> Any:
        """The JSON at that path, or None. With `beside`, the path is not under the base's /v1."""
        base = self._base.removesuffix("/v1") if beside else self._base
        with (
            suppress(AttemptError, ValueError, RecursionError),
            self._exchange("GET", base + path, self._headers, None, _LOOKUP_SECONDS) as response,
        ):
            return json.loads(response.read(_MAX_EVENT)) if response.status == 200 else None
        return None

    def events(
        self, path: str, body: bytes, on_sent: Callable[[], object] = bool
    ) -> Generator[dict[str, Any]]:
        """POST, and yield each event of the reply. A whole JSON reply is one event."""
        request = ("POST", self._base + path, self._headers, body)
        with self._exchange(*request, _SILENCE_SECONDS, on_sent) as response:
            headers = {name.lower(): value for name, value in response.getheaders()}
            if response.status != 200:
                raise classified(response.status, _parsed(response.read(_MAX_ERROR)), headers)
            for data in _data_in(response):
                event = {"type": "[DONE]"} if data == b"[DONE]" else _parsed(data) if data else {}
                if isinstance(event, list) and len(event) == 1:
                    event = event[0]
                if not isinstance(event, dict):
                    is_broken = data.startswith(b"{")
                    cause = "broke off" if is_broken else f"is not in the protocol's form: {event}"
                    raise AttemptError(f"its reply {cause}", retry=is_broken)
                if error := error_in(event):
                    raise classified(200, error, {})
                yield event
                if data == b"[DONE]" and response.will_close:
                    return


def _data_in(response: HTTPResponse) -> Iterator[bytes]:
    """The data of each server-sent event. A comment gives an empty one, so that a stop is seen."""
    lines, size, total, is_stream = list[bytes](), 0, 0, False
    while line := response.readline(_MAX_EVENT + 1):
        size, total = size + len(line), total + len(line)
        if size > _MAX_EVENT or total > _MAX_STREAM:
            raise AttemptError("its reply has no end")
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").strip().partition(b":")
        is_stream = is_stream or (not lines and name in _FIELDS)
        if not is_stream or line.startswith(b"{"):  # A whole reply, or an error outside any event.
            lines.append(line)
        elif name == b"data":
            lines.append(value)
        elif name == b"error":  # llama.cpp
            lines.append(b'{"error":%b}' % value)
        elif not name and (value or not lines):
            yield b""
        elif not name:
            yield b"\n".join(lines).strip()
            lines, size = [], 0
    yield b"\n".join(lines).strip()


def _parsed(data: bytes) -> Any:
    text = data.decode(errors="replace")
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _headers(address: Address) -> dict[str, str]:
    headers = {"content-type": "application/json", "user-agent": "fumehood"}
    if address.api == "messages":
        headers |= {"x-api-key": address.key, "anthropic-version": "2023-06-01"}
        vendor, named = "ANTHROPIC", {}
    else:
        headers["authorization"] = f"Bearer {address.key}"
        vendor, named = "OPENAI", {"organization": "ORG_ID", "project": "PROJECT_ID"}
    if address.has_usual_key:
        for header, variable in named.items():
            if value := os.environ.get(f"OPENAI_{variable}"):
                headers[f"openai-{header}"] = value
        for line in os.environ.get(f"{vendor}_CUSTOM_HEADERS", "").splitlines():
            name, colon, value = line.partition(":")
            if colon and name.strip():
                headers[name.strip().lower()] = value.strip()
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise AttemptError(f"a header from an {vendor}_ variable is not printable ASCII")
    return headers

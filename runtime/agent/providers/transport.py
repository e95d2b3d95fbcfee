"""HTTP to one model server, on the standard library, since HTTP clients are slow to import.

Guarantees: only the base URL's host and port are reached, directly or through the environment's
proxy; no redirect is followed; and all that is read has a limit.
"""

import base64
import json
import os
import ssl
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from .errors import AttemptError, classified, error_in
from .provider import Address

_CONNECT_SECONDS, _LOOKUP_SECONDS, _SILENCE_SECONDS = 15, 5, 600
_MAX_EVENT, _MAX_STREAM, _MAX_ERROR = 32 << 20, 512 << 20, 64 << 10
_FIELDS = (b"", b"data", b"event", b"id", b"retry", b"error")


class Transport:
    """The connections to one server. It is thread-safe."""

    def __init__(self, address: Address) -> None:
        self._url = urlsplit(address.base_url)
        self._base = quote(self._url.path.rstrip("/"), "/%:@")
        if address.api == "messages":  # Its paths have /v1, and people type it as for the others.
            self._base = self._base.removesuffix("/v1")
        self._proxy, self._headers = _proxy_for(self._url), _headers(address)
        if self._url.username:
            self._headers["authorization"] = _basic(self._url)
        self._idle: list[HTTPConnection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def lookup(self, path: str, *, beside: bool = False) -> Any:
        """The JSON at that path, or None. With `beside`, the path is not under the base's /v1."""
        base = self._base.removesuffix("/v1") if beside else self._base
        with (
            suppress(AttemptError, ValueError, RecursionError),
            self._exchange("GET", base + path, None, _LOOKUP_SECONDS) as response,
        ):
            return json.loads(response.read(_MAX_EVENT)) if response.status == 200 else None
        return None

    def events(
        self, path: str, body: bytes, on_sent: Callable[[], object] = bool
    ) -> Generator[dict[str, Any]]:
        """POST, and yield each event of the reply. A whole JSON reply is one event."""
        with self._exchange("POST", self._base + path, body, _SILENCE_SECONDS, on_sent) as response:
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

    @contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        body: bytes | None,
        seconds: float,
        on_sent: Callable[[], object] = bool,
    ) -> Iterator[HTTPResponse]:
        target = f"{path}?{self._url.query}" if self._url.query else path
        headers = self._headers
        if self._proxy and self._url.scheme == "http":
            target = f"http://{self._url.netloc.rpartition('@')[2]}{target}"
            headers = headers | _proxy_login(self._proxy)
        connection = response = None
        try:
            while response is None:
                connection, is_reused = self._connection()
                try:
                    if not is_reused:
                        connection.connect()
                    connection.sock.settimeout(seconds)
                    with suppress(BrokenPipeError):  # It may have answered before the end.
                        connection.request(method, target, body, headers)
                    on_sent()
                    response = connection.getresponse()
                except (ConnectionError, ssl.SSLEOFError):
                    connection.close()
                    if not is_reused:  # Otherwise the server has closed it while it was idle.
                        raise
            yield response
            is_read = response.isclosed() or response.length == 0
            if connection and is_read and not response.will_close:
                response.close()
                self._idle.append(connection)
                connection = None
        except (OSError, HTTPException, UnicodeError) as error:
            is_lasting = isinstance(error, ssl.SSLCertVerificationError | UnicodeError)
            host = self._url.netloc.rpartition("@")[2]
            cause = f"{host}: {error}" if response is None else f"its reply broke off ({error!r})"
            raise AttemptError(cause, retry=not is_lasting) from None
        finally:
            for each in (response, connection):
                if each is not None:
                    each.close()

    def _connection(self) -> tuple[HTTPConnection, bool]:
        with suppress(IndexError):
            return self._idle.pop(), True
        url, proxy = self._url, self._proxy
        server = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        host, port = (proxy.hostname or "", proxy.port or 80) if proxy else server
        if url.scheme == "http":
            return HTTPConnection(host, port, timeout=_CONNECT_SECONDS), False
        connection = HTTPSConnection(host, port, timeout=_CONNECT_SECONDS, context=self._tls)
        if proxy:
            connection.set_tunnel(*server, _proxy_login(proxy))
        return connection, False

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context, paths = ssl.create_default_context(), ssl.get_default_verify_paths()
        if not (paths.cafile or paths.capath):  # This Python was built for another distribution.
            import truststore

            return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return context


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


def _proxy_for(url: SplitResult) -> SplitResult | None:
    if not any(name.lower() in (f"{url.scheme}_proxy", "all_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    named = getproxies().get(url.scheme) or getproxies().get("all")
    if not named or proxy_bypass(url.netloc.rpartition("@")[2]) or proxy_bypass(url.hostname or ""):
        return None
    with suppress(ValueError):
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    kind = named.partition("://")[0] if "://" in named else "malformed"
    raise AttemptError(f"the environment's proxy is {kind}, and not like http://HOST:PORT")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    return {"proxy-authorization": _basic(proxy)} if proxy.username else {}


def _basic(url: SplitResult) -> str:
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"

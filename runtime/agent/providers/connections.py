"""HTTP to one model server, on the standard library, since HTTP clients are slow to import.

Guarantees: only the URL's host and port are reached, directly or through the environment's proxy;
and no redirect is followed.
"""

import base64
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from .errors import AttemptError

_CONNECT_SECONDS = 15


class Connections:
    """Thread-safe. The URL's login and query join each request. `trust` gives other roots."""

    def __init__(self, url: SplitResult, trust: Callable[[], ssl.SSLContext] | None = None) -> None:
        self._url, self._trust, self._proxy = url, trust, _proxy_for(url)
        self._idle: list[HTTPConnection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def exchange(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        seconds: float,
        on_sent: Callable[[], object] = bool,
    ) -> Iterator[HTTPResponse]:
        """Raises `AttemptError`, also for what goes wrong while the response is read."""
        query, headers = self._url.query, dict(headers)
        target = f"{path}{'&' if '?' in path else '?'}{query}" if query else path
        if self._url.username:
            headers["authorization"] = _basic(self._url)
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
        if self._trust:
            return self._trust()
        context, paths = ssl.create_default_context(), ssl.get_default_verify_paths()
        if not (paths.cafile or paths.capath):  # This Python was built for another distribution.
            import truststore

            return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return context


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

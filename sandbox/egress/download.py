"""A request that fumehood makes itself, as a client of the egress proxy.

Guarantees: the URL and each redirect take the very path of a sandbox's request, so every check
holds for them; and questions are asked on the caller's thread, while the time limit waits.
"""

import asyncio
import contextlib
import queue
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import h11

from fumehood.frozen import frozen

from .compression import Inflater
from .connection import ProxyConnection
from .contract import AllowedRequest, Egress, Foreground, Headers, Outbound, RefusedError
from .dial import Dialer
from .exchange import Peer, header
from .stream import ByteStream

MAX_REDIRECTS = 10
MAX_URL = 8000
_REDIRECTS = (301, 302, 303, 307, 308)
_AS_WRITTEN = "%/:?@!$&'()*+,;=[]"
T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]


@frozen
class Download:
    """The last response. Its body is decompressed."""

    url: str
    status: int
    content_type: str
    body: bytes


@frozen
class Response:
    """To one request. `challenge` is its `WWW-Authenticate`."""

    status: int
    challenge: str
    body: bytes


@frozen
class DownloadLimits:
    """For a URL together with its redirects."""

    size: int
    seconds: float


def download(
    egress: Egress,
    url: str,
    headers: Headers,
    limits: DownloadLimits,
    is_stopped: Callable[[], object],
) -> Download:
    """Raises `RefusedError`; or `KeyboardInterrupt`, once `is_stopped`."""
    return _run(lambda foreground: _follow(egress, foreground, url, headers, limits), is_stopped)


def request_once(
    egress: Egress, url: str, headers: Headers, body: bytes | None, limits: DownloadLimits
) -> Response:
    """A GET, or a POST of `body`. It follows no redirect, and reads no stream of events."""

    async def once(foreground: Foreground) -> Response:
        async with _dialing(egress, foreground, limits) as dialer:
            request = _request(url, headers, body)
            head, data = await _send(dialer, request, limits.size, body, reads_events=False)
        challenge = b", ".join(v for name, v in head.headers if name == b"www-authenticate")
        data = _inflated(head, data, limits.size)
        return Response(head.status_code, challenge.decode("latin-1"), data)

    return _run(once, bool)


def _run(
    work: Callable[[Foreground], Coroutine[None, None, T]], is_stopped: Callable[[], object]
) -> T:
    jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def foreground(function: Callable[[], Any]) -> Any:
        jobs.put((function, answer := Future[Any]()))
        return answer.result()

    def run() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
        finally:
            jobs.put(None)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work(foreground))
        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            _run_jobs(jobs, is_stopped)
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
    return task.result()


def _run_jobs(jobs: "queue.SimpleQueue[_Job | None]", is_stopped: Callable[[], object]) -> None:
    while not is_stopped():
        try:
            job = jobs.get(timeout=0.1)
        except queue.Empty:
            continue
        if job is None:
            return
        function, answer = job
        try:
            answer.set_result(function())
        except BaseException:
            answer.cancel()
            raise
    raise KeyboardInterrupt


class _PausingDialer(Dialer):
    """Stops the clock while a request is judged, which may take a person."""

    def __init__(self, egress: Egress, foreground: Foreground, clock: asyncio.Timeout) -> None:
        super().__init__(egress, foreground)
        self._clock = clock

    async def admit(self, outbound: Outbound) -> AllowedRequest:
        now = asyncio.get_running_loop().time
        left = (self._clock.when() or 0) - now()
        if self._clock.expired():
            raise TimeoutError
        self._clock.reschedule(None)
        try:
            return await super().admit(outbound)
        finally:
            self._clock.reschedule(now() + left)


class _OwnConnection(ProxyConnection):
    """Keeps its refusal, which a server's own 403 must not be taken for."""

    refusal: Exception | None = None

    async def refuse(self, error: Exception) -> None:
        self.refusal = error


@contextlib.asynccontextmanager
async def _dialing(
    egress: Egress, foreground: Foreground, limits: DownloadLimits
) -> AsyncIterator[Dialer]:
    try:
        async with asyncio.timeout(limits.seconds) as clock:
            yield _PausingDialer(egress, foreground, clock)
    except TimeoutError:
        raise RefusedError(504, f"it took more than {limits.seconds:g} seconds") from None
    except (ValueError, h11.LocalProtocolError):
        raise RefusedError(400, "the URL, or one that it redirects to, is not valid") from None


async def _follow(
    egress: Egress, foreground: Foreground, url: str, headers: Headers, limits: DownloadLimits
) -> Download:
    async with _dialing(egress, foreground, limits) as dialer:
        for _ in range(MAX_REDIRECTS + 1):
            request = _request(url, headers)
            url = request.target.decode()
            head, body = await _send(dialer, request, limits.size)
            if not (location := _location(head)):
                kind = (header(head.headers, b"content-type") or b"").decode("latin-1")
                return Download(url, head.status_code, kind, _inflated(head, body, limits.size))
            url = urljoin(url, quote(location, safe=f"{_AS_WRITTEN}#"))
    raise RefusedError(502, f"it redirects more than {MAX_REDIRECTS} times")


def _request(url: str, headers: Headers, body: bytes | None = None) -> h11.Request:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise RefusedError(400, "a URL must start with http:// or https://, and name a host")
    if "@" in parts.netloc:
        raise RefusedError(400, "a URL may not hold a login")
    if len(url) > MAX_URL:
        raise RefusedError(400, f"a URL may have {MAX_URL:,} characters")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    place = host.encode("idna").decode() + ("" if parts.port is None else f":{parts.port}")
    path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe=_AS_WRITTEN)
    own = [(b"Host", place.encode()), (b"Accept-Encoding", b"gzip")]
    own += [] if body is None else [(b"Content-Length", b"%d" % len(body))]
    method, target = "GET" if body is None else "POST", f"{parts.scheme}://{place}{path}"
    return h11.Request(method=method, target=target, headers=[*own, *headers])


def _location(head: h11.Response) -> bytes | None:
    return header(head.headers, b"location") if head.status_code in _REDIRECTS else None


async def _send(
    dialer: Dialer,
    request: h11.Request,
    size: int,
    sent: bytes | None = None,
    *,
    reads_events: bool = True,
) -> tuple[h11.Response, bytes]:
    near, far = map(ByteStream, socket.socketpair())
    connection, client = _OwnConnection(far, dialer), Peer(near, h11.CLIENT)
    serving = asyncio.create_task(connection.serve(None, None))
    serving.add_done_callback(lambda _: far.close())
    try:
        await client.send(request, *([h11.Data(sent)] if sent else []), h11.EndOfMessage())
        while isinstance(head := await client.next(), h11.InformationalResponse):
            pass
        body = bytearray()
        is_stream = b"event-stream" in (header(head.headers, b"content-type") or b"")
        is_read = not _location(head) and (reads_events or not is_stream)
        while is_read and isinstance(event := await client.next(), h11.Data):
            body += event.data
            if len(body) > size:
                raise _too_large(size)
        return head, bytes(body)
    except (h11.RemoteProtocolError, OSError):
        if isinstance(connection.refusal, RefusedError):
            raise connection.refusal from None
        raise RefusedError(502, "the server's answer broke off") from None
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
        near.close()


def _inflated(head: h11.Response, body: bytes, size: int) -> bytes:
    if (header(head.headers, b"content-encoding") or b"identity").lower() == b"identity":
        return body
    whole = bytearray()
    for piece in Inflater().pieces(body):
        whole += piece
        if len(whole) > size:
            raise _too_large(size)
    return bytes(whole)


def _too_large(size: int) -> RefusedError:
    return RefusedError(502, f"it is larger than {size >> 20} MiB; download it with the shell")

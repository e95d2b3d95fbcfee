"""The HTTP server that only the outer sandbox can reach. It has no port on the host."""

import contextlib
import json
import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.sandbox import TrustStore

MAX_BODY = 64 << 20


class Exchange(BaseHTTPRequestHandler):
    """A connection, at its current request. `serve` must answer that."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def __init__(self, connection: socket.socket, serve: Callable[["Exchange"], None]) -> None:
        self._serve, self._has_answered = serve, False
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, *_: object) -> None:
        """The terminal is the program's."""

    def do_POST(self) -> None:
        self._has_answered = False
        try:
            with explained():
                self.body = self._read_body()
                self._serve(self)
        except FumehoodError as error:
            self.refuse(error.result.summary())
        except Exception as error:
            logging.getLogger("fumehood").debug("a request failed", exc_info=True)
            self.refuse(f"fumehood: this request could not be served ({type(error).__name__}).")

    do_GET = do_POST

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or "Content-Encoding" in self.headers:
            raise FumehoodError("a request must be plain, with a stated length")
        if not (length.isascii() and length.isdigit() and int(length[:20]) <= MAX_BODY):
            raise FumehoodError(f"a request may have {MAX_BODY >> 20} MiB")
        return self.rfile.read(int(length))

    def json(self) -> dict[str, Any]:
        return parsed_object(self.body)

    def is_abandoned(self) -> bool:
        hung_up = select.poll()
        hung_up.register(self.connection, select.POLLRDHUP)
        return bool(hung_up.poll(0))

    def refuse(self, why: str) -> None:
        """Neither program retries a 400, and both show its message."""
        self.close_connection = True
        if not self._has_answered:
            error = {"type": "invalid_request_error", "message": why}
            self.answer({"type": "error", "error": error}, 400)

    def answer(self, value: object, status: int = 200) -> None:
        self.stream(status, [("Content-Type", "application/json")], [json.dumps(value).encode()])

    def stream(
        self, status: int, headers: Iterable[tuple[str, str]], pieces: Iterable[bytes]
    ) -> None:
        self._has_answered = True
        self.send_response_only(status)
        for header in (*headers, ("Transfer-Encoding", "chunked")):
            self.send_header(*header)
        self.end_headers()
        for piece in filter(None, pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self.wfile.flush()
        self.wfile.write(b"0\r\n\r\n")


def parsed_object(data: bytes) -> dict[str, Any]:
    """A name that is there twice is refused, since a server might take the other one."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError
        return found

    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data, object_pairs_hook=unique), dict):
            return value
    raise FumehoodError("a request must be one JSON object, with no name twice")


def objects_in(value: object) -> Iterator[dict[str, Any]]:
    """Every JSON object at or below `value`, in order."""
    pending = [value]
    while pending:
        if isinstance(one := pending.pop(), dict):
            yield one
            pending += reversed(one.values())
        elif isinstance(one, list):
            pending += reversed(one)


class Server:
    """Serves each connection on a thread. The egress proxy limits how many there are."""

    def __init__(self, seconds: float) -> None:
        """`close` waits so long for the threads, and then leaves them behind."""
        self._seconds, self._threads = seconds, set[threading.Thread]()

    def close(self) -> None:
        deadline = time.monotonic() + self._seconds
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def connect(
        self, serve: Callable[[Exchange], None], trust: TrustStore | None, _port: int
    ) -> socket.socket:
        """Returns the client's end of a new connection. With `trust`, it speaks TLS."""
        ours, theirs = socket.socketpair()

        def work() -> None:
            tls = trust and trust.authority.context_for("127.0.0.1")
            with (
                contextlib.suppress(OSError),
                tls.wrap_socket(ours, server_side=True) if tls else ours as connection,
            ):
                Exchange(connection, serve)
            self._threads.discard(thread)

        self._threads.add(thread := threading.Thread(target=work, daemon=True))
        thread.start()
        return theirs

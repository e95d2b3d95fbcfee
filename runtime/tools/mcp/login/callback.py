"""The loopback listener to which the browser returns (RFC 8252).

Only a request with the login's `state` counts, and the page repeats nothing of it.
"""

import hmac
import queue
import secrets
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl

from .discovery import failure

WAIT_SECONDS = 600


class Callback(ThreadingTCPServer):
    """Listens from when it is made until it is closed."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, port: int) -> None:
        self.state = secrets.token_urlsafe(32)
        self.answers = queue.SimpleQueue[dict[str, str]]()
        self._is_serving = False
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise failure(f"port {port} cannot be used: {error}", "give another --port") from None
        # A fixed port is for a registered client, whose address is by custom `localhost`.
        self.url = (
            f"http://{'localhost' if port else '127.0.0.1'}:{self.server_address[1]}/callback"
        )
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        self._is_serving = True

    def wait(self) -> dict[str, str]:
        try:
            return self.answers.get(timeout=WAIT_SECONDS)
        except queue.Empty:
            raise failure(f"the browser did not return in {WAIT_SECONDS // 60} minutes") from None

    def server_close(self) -> None:
        if self._is_serving:
            self.shutdown()
        super().server_close()

    def handle_error(self, *_: object) -> None:
        """A browser drops the connections that it did not need."""


class _Handler(BaseHTTPRequestHandler):
    server: Callback
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        fields = dict(parse_qsl(query, keep_blank_values=True))
        is_ours = hmac.compare_digest(fields.get("state", "").encode(), self.server.state.encode())
        if is_ours := is_ours and path == "/callback":
            self.server.answers.put(fields)
        self.send_response(200 if is_ours else 404)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(
            b"You can return to fumehood.\n" if is_ours else b"This is not the login.\n"
        )

    def log_message(self, *_: object, **__: object) -> None:
        """The request holds the code."""

"""A script that makes a remote MCP server's HTTP requests from inside a sandbox.

They therefore pass the egress proxy like any others. A request arrives as a line of JSON, and its
response leaves as several. It needs only the standard library of Python 3.8 or later.
"""

from __future__ import annotations

import base64
import json
import os
import sys
import threading
import urllib.parse
import urllib.request
from typing import Any

_BLOCK = 1 << 16


class HttpRelay:
    """Reads requests from stdin, and streams the responses to stdout."""

    def __init__(self) -> None:
        for name in ("no_proxy", "NO_PROXY"):  # The proxy says why a local port is out of reach.
            os.environ.pop(name, None)
        self._lock = threading.Lock()
        self._cancelled: set[int] = set()
        own = (value for name, value in os.environ.items() if name.startswith("MCP_HEADER_"))
        self._headers = dict(header.split(": ", 1) for header in own)
        # With no handler for errors or redirects, every response is passed on as it is.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def run(self) -> None:
        for line in sys.stdin.buffer:
            message = json.loads(line)
            if "url" in message:
                threading.Thread(target=self._fetch, args=(message,), daemon=True).start()
            else:
                self._cancelled.add(message["id"])

    def _fetch(self, message: dict[str, Any]) -> None:
        number = message["id"]
        try:
            url, body, headers = self._completed(message)
            request = urllib.request.Request(url, body or None, headers, method=message["method"])
            with self._opener.open(request) as response:
                self._send(id=number, status=response.status, headers=response.getheaders())
                while number not in self._cancelled and (data := response.read1(_BLOCK)):
                    self._send(id=number, data=base64.b64encode(data).decode())
            self._send(id=number)
        except Exception as error:
            self._send(id=number, error=str(getattr(error, "reason", error)))

    def _completed(self, message: dict[str, Any]) -> tuple[str, bytes, dict[str, str]]:
        """`form`, `basic` and `bearer` name variables, which hold a login's placeholders."""
        url, body, headers = message["url"], base64.b64decode(message["body"]), message["headers"]
        if "form" in message:  # It goes to a token endpoint, which gets nothing of the entry's.
            fields = {field: _placeholder(name) for field, name in message["form"].items()}
            for user, name in message["basic"].items():
                pair = f"{user}:{_placeholder(name)}".encode()
                headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"
            return url, body + b"&" + urllib.parse.urlencode(fields).encode(), headers
        if "bearer" in message:
            headers["authorization"] = f"Bearer {_placeholder(message['bearer'])}"
        query = os.environ["MCP_QUERY"]
        url += f"?{query}" if query and "?" not in url else ""
        return url, body, {**headers, **self._headers}

    def _send(self, **parts: object) -> None:
        with self._lock:
            print(json.dumps(parts), flush=True)


def _placeholder(name: str) -> str:
    if name not in os.environ:
        raise ValueError(f"its login is the secret {name}, which the policy denies it")
    return os.environ[name]


if __name__ == "__main__":
    HttpRelay().run()
    os._exit(0)  # A stream may still be open.

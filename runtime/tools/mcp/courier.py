"""Runs in a sandbox, and makes a remote server's HTTP requests from there.

So they pass the egress proxy like any others. A request arrives as a line of JSON, and its
response leaves as several. It needs nothing but the standard library of any Python from 3.8 on.
"""

from __future__ import annotations

import base64
import json
import os
import sys
import threading
import urllib.request
from typing import Any

_BLOCK = 1 << 16


class Courier:
    def __init__(self) -> None:
        for name in ("no_proxy", "NO_PROXY"):  # The proxy says why a local port is out of reach.
            os.environ.pop(name, None)
        self._lock = threading.Lock()
        self._unwanted: set[int] = set()
        own = (value for name, value in os.environ.items() if name.startswith("MCP_HEADER_"))
        self._headers = dict(header.split(": ", 1) for header in own)
        # With no handler for errors or redirects, every response is passed on as it is.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def run(self) -> None:
        for line in sys.stdin.buffer:
            order = json.loads(line)
            if "url" in order:
                threading.Thread(target=self._fetch, args=(order,), daemon=True).start()
            else:
                self._unwanted.add(order["id"])

    def _fetch(self, order: dict[str, Any]) -> None:
        number, url, query = order["id"], order["url"], os.environ["MCP_QUERY"]
        url += f"?{query}" if query and "?" not in url else ""
        body, headers = base64.b64decode(order["body"]), {**order["headers"], **self._headers}
        try:
            request = urllib.request.Request(url, body or None, headers, method=order["method"])
            with self._opener.open(request) as response:
                self._tell(id=number, status=response.status, headers=response.getheaders())
                while number not in self._unwanted and (data := response.read1(_BLOCK)):
                    self._tell(id=number, data=base64.b64encode(data).decode())
            self._tell(id=number)
        except Exception as error:
            self._tell(id=number, error=str(getattr(error, "reason", error)))

    def _tell(self, **parts: object) -> None:
        with self._lock:
            print(json.dumps(parts), flush=True)


if __name__ == "__main__":
    Courier().run()
    os._exit(0)  # A stream may still be open.

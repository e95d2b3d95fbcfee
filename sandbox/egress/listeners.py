"""The listening sockets of one sandbox. The proxy starts when the first connection comes."""

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from .contract import Egress, Foreground
from .dns import NameTable

if TYPE_CHECKING:
    from .proxy import Proxy


class Listeners:
    """The sockets through which one sandbox reaches the egress proxy."""

    def __init__(self, sockets: Mapping[socket.socket, tuple[str, int]]) -> None:
        """Each listens at its address, or is a Unix socket that is handed its connections."""
        self._sockets, self.names = sockets, NameTable()
        self._proxy: Proxy | None = None
        self._starting = threading.Lock()

    def watch(
        self, watched: dict[int, Callable[[], None]], egress: Egress, foreground: Foreground
    ) -> None:
        """Have the proxy started when the first connection comes."""

        def start() -> None:
            from .proxy import Proxy

            for listener in self._sockets:
                del watched[listener.fileno()]
            with self._starting:
                self._proxy = Proxy(self._sockets, egress, foreground, self.names)

        watched |= {listener.fileno(): start for listener in self._sockets}

    def cut(self) -> None:
        """End the connections that have come through them so far."""
        with self._starting:
            if self._proxy:
                self._proxy.cut()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for listener in self._sockets:
                stack.callback(listener.close)
            proxy, self._proxy = self._proxy, None
            if proxy:
                proxy.close()

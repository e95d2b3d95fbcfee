"""A server's sandbox, as other threads may use it while it runs.

Guarantees: a connection made here lies wholly inside that sandbox's network, and no port of the
host is opened for it; and once `close` returns, nothing here touches the sandbox.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace

from .egress.addresses import LOCAL
from .egress.contract import Egress, Foreground
from .live.mirrors import LiveMirrors
from .monitor import ReadMonitor
from .spec import Closeable
from .warm_pool import PreparedSandbox


class LiveServer:
    """Implements `RunningServer` over a sandbox and its mirrors."""

    def __init__(
        self,
        prepared: PreparedSandbox,
        egress: Egress,
        monitor: ReadMonitor,
        mirrors: LiveMirrors,
        foreground: Foreground,
    ) -> None:
        self._monitor, self._sandbox, self._egress = monitor, prepared.sandbox, egress
        self._egress_ports = {port for _, port in prepared.area.plan.listeners}
        self.mirrors, self.follows = mirrors, mirrors.follows
        self._users, self._is_open, self._change = 0, True, threading.Condition()
        self.in_foreground, mirrors.may_leave = foreground, self._may_leave

    def close(self) -> None:
        with self._change:
            self._is_open = False
            self._change.wait_for(lambda: not self._users)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._change:
            if not self._is_open:
                raise ConnectionAbortedError("it has ended")
            self._users += 1
        try:
            yield
        finally:
            with self._change:
                self._users -= 1
                self._change.notify_all()

    def listening(self) -> set[int]:
        with self._in_use():
            return self._sandbox.listening() - self._egress_ports

    def connect(self, port: int) -> socket.socket:
        with self._in_use():
            if port not in self._egress_ports:  # Those are the egress proxy's.
                for family in (socket.AF_INET, socket.AF_INET6):
                    with contextlib.suppress(OSError):
                        return self._sandbox.connect(family, port)
            raise ConnectionRefusedError(f"nothing listens on port {port}")

    def follow(self, *, periodic: bool = False) -> str | None:
        """A hidden path that appears in a mount cannot be masked later, so it is reported."""
        if self.mirrors.follow(periodic=periodic) or not periodic:
            with contextlib.suppress(ConnectionAbortedError), self._in_use():
                self._monitor.check()
        return self._monitor.exposed

    def _may_leave(self) -> bool:
        with contextlib.suppress(OSError), self._in_use():
            self._sandbox.listening()  # A container reports the files that were opened, then this.
            return self._monitor.check()
        return False

    def cut_off(self) -> None:
        with contextlib.suppress(ConnectionAbortedError), self._in_use():
            self._sandbox.listeners.cut()

    def publish(self, listener: socket.socket, port: int) -> Closeable:
        from .egress.proxy import Proxy

        egress = replace(self._egress, host_ports={}, servers={port: self.connect})
        return Proxy({listener: (LOCAL, port)}, egress, lambda work: work())

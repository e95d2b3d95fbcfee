"""A server's sandbox, as other threads may use it while it runs.

Guarantees: a connection made here lies wholly inside that sandbox's network, and no port of the
host is opened for it; and once `close` returns, nothing here touches the sandbox or its mirror.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from .egress.addresses import LOCAL
from .egress.contract import Egress
from .monitor import ReadMonitor
from .spec import Closeable
from .stage.mirror import Mirror
from .stage.mirror_sync import MirrorSync
from .view.scanner import View
from .warm_pool import PreparedSandbox


class LiveServer:
    """Implements `RunningServer` over a sandbox and its mirrors."""

    def __init__(
        self,
        prepared: PreparedSandbox,
        egress: Egress,
        monitor: ReadMonitor,
        rescan: Callable[[], View],
    ) -> None:
        self._monitor = monitor
        self._sandbox, self._egress, self._rescan = prepared.sandbox, egress, rescan
        plan, stages = prepared.area.plan, prepared.area.stages
        self._egress_ports = {port for _, port in plan.listeners}
        self.follows = plan.strategy.stage == "mirror"
        self._syncs = {
            prefix: MirrorSync(stage)
            for prefix, stage in stages.items()
            if self.follows and isinstance(stage, Mirror)
        }
        self._users, self._is_open, self._change = 0, True, threading.Condition()
        self._syncing = threading.Lock()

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

    def follow(self) -> str | None:
        """A hidden path that appears in a mount cannot be masked later, so it is reported."""
        with self._syncing, contextlib.suppress(ConnectionAbortedError), self._in_use():
            view = self._rescan()
            for prefix, sync in self._syncs.items():
                if tree := view.trees.get(prefix):
                    with contextlib.suppress(OSError):  # It keeps the older files until next time.
                        sync.sync(tree, view.hidden_in(tree.root))
            self._monitor.check()
        return self._monitor.exposed

    def cut_off(self) -> None:
        with contextlib.suppress(ConnectionAbortedError), self._in_use():
            self._sandbox.listeners.cut()

    def publish(self, listener: socket.socket, port: int) -> Closeable:
        from .egress.proxy import Proxy

        egress = replace(self._egress, host_ports={}, servers={port: self.connect})
        return Proxy({listener: (LOCAL, port)}, egress, lambda work: work())

"""A container's command as a job: the init process reports it, and the daemon freezes it."""

import contextlib
import os
from collections.abc import Callable, Iterator

from .bridge import Bridge
from .daemon import Daemon, docker_errors
from .frames import Frame, frame


class ContainerJob:
    """Implements `Job` for Docker."""

    def __init__(self, daemon: Daemon, container: str, bridge: Bridge) -> None:
        self._api, self._container, self._bridge = daemon.api, container, bridge
        self.fd, self.can_report = bridge.reported, True
        self.starts_in_foreground: bool | None = None

    def reports(self) -> bytes | None:
        os.eventfd_read(self.fd)
        waiting = self._bridge.reports
        return bytes(waiting.popleft() for _ in range(len(waiting)))

    def ask_input_use(self) -> None:
        self._bridge.send_after_input(frame(Frame.REPORT))

    def resume(self, in_foreground: bool) -> None:
        self._bridge.send(frame(Frame.CONTINUE, in_foreground))

    @contextlib.contextmanager
    def frozen(self) -> Iterator[Callable[[], bool]]:
        with docker_errors("pause a container"):
            self._api.pause(self._container)
        try:
            yield lambda: True  # Nothing inside can thaw a cgroup.
        finally:
            with docker_errors("resume a container"):
                self._api.unpause(self._container)

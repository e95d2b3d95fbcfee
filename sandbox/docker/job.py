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
        self.fd = bridge.stops
        self.starts_in_foreground: bool | None = None

    def stop_signal(self) -> int | None:
        os.eventfd_read(self.fd)
        return self._bridge.stopped_by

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

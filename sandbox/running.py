"""A server's sandbox, as other threads may use it while it runs.

Guarantees: a connection made here lies wholly inside that sandbox's network, and no port of the
host is opened for it; and once `close` returns, nothing here touches the sandbox or its mirror.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from .egress.contract import Egress
from .egress.doors import LOCAL
from .follower import Follower
from .mirror import Mirror
from .spares import Standing
from .spec import within
from .view import View

if TYPE_CHECKING:
    from .egress.proxy import Proxy


class Running:
    def __init__(
        self, standing: Standing, egress: Egress, first: View, survey: Callable[[], View]
    ) -> None:
        self._covered = set(_hidden_in_mounts(first))
        self._sandbox, self._egress, self._survey = standing.sandbox, egress, survey
        plan, stages = standing.site.plan, standing.site.stages
        self._doors = {port for _, port in plan.doors}
        self.follows = plan.way.stage == "mirror"
        """Whether it can be shown later edits. A copy lies on another machine."""
        self._followers = {
            prefix: Follower(stage)
            for prefix, stage in stages.items()
            if self.follows and isinstance(stage, Mirror)
        }
        self._users, self._is_open, self._change = 0, True, threading.Condition()
        self._following = threading.Lock()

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
        """The ports of its own."""
        with self._in_use():
            return self._sandbox.listening() - self._doors

    def connect(self, port: int) -> socket.socket:
        """To whatever listens at `localhost` in there."""
        with self._in_use():
            if port not in self._doors:  # They lead out again.
                for family in (socket.AF_INET, socket.AF_INET6):
                    with contextlib.suppress(OSError):
                        return self._sandbox.connect(family, port)
            raise ConnectionRefusedError(f"nothing listens on port {port}")

    def follow(self) -> str | None:
        """Show it the workspace as that is now.

        Returns a hidden path elsewhere that it can see by now: nothing can be covered later.
        """
        with self._following, contextlib.suppress(ConnectionAbortedError), self._in_use():
            view = self._survey()
            for prefix, follower in self._followers.items():
                if tree := view.trees.get(prefix):
                    with contextlib.suppress(OSError):  # It keeps the older files until next time.
                        follower.follow(tree, view.hidden_in(tree.root))
            return min(set(_hidden_in_mounts(view)) - self._covered, default=(None,))[0]
        return None

    def cut_off(self) -> None:
        """End every connection that it has made to the outside."""
        with contextlib.suppress(ConnectionAbortedError), self._in_use():
            self._sandbox.doors.cut()

    def publish(self, listener: socket.socket, port: int) -> "Proxy":
        """Lead the connections of a socket of the host to its port, until the result is closed."""
        from .egress.proxy import Proxy

        egress = replace(self._egress, host_ports={}, servers={port: self.connect})
        return Proxy({listener: (LOCAL, port)}, egress, lambda work: work())


def _hidden_in_mounts(view: View) -> Iterator[tuple[str, int, int]]:
    """A file that is saved anew loses its cover, and may well get the same inode."""
    for path, is_folder in view.hidden.items():
        if not any(within(path, tree.root) for tree in view.trees.values()):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                yield path, status.st_ino, 0 if is_folder else status.st_ctime_ns

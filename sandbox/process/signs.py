"""Noticing that a command is a server or a watcher, which a plain call does not serve."""

import contextlib
import threading
from collections.abc import Callable, Collection

from ..backend import Sandbox

_FIRST_SECONDS, _LONGEST_SECONDS = 0.6, 5


class ServerSigns:
    """A thread that samples a sandbox. A port or a watch counts if two samples in a row have it."""

    def __init__(
        self, sandbox: Sandbox, ignored: Collection[int], tell: Callable[[set[int], bool], bool]
    ) -> None:
        """`tell` takes the ports and whether it watches files, and returns whether it is done."""
        self._sandbox, self._ignored, self._tell = sandbox, ignored, tell
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        pause, ports, watches = _FIRST_SECONDS, set[int](), False
        while not self._done.wait(pause):
            with contextlib.suppress(OSError):
                had_ports, ports = ports, self._sandbox.listening().difference(self._ignored)
                had_watches, watches = watches, self._sandbox.watches_files()
                if self._tell(ports & had_ports, watches and had_watches):
                    return
            pause = min(pause * 1.2, _LONGEST_SECONDS)

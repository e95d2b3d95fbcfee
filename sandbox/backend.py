"""What a backend provides: sandboxes that stand ready, each for one command."""

import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from fumehood.frozen import frozen

from .egress.doors import Doors
from .ends import Ends
from .errors import SandboxError
from .outside import Written
from .plan import Way
from .site import Site
from .spec import Limits, Spec, Stop

OnPull = Callable[[str, int, int], None]
"""Takes an image's name, the bytes pulled, and those known of. They are equal only at the end."""


@frozen
class Ending:
    status: int
    not_found: bool = False
    left_running: bool = False
    limit: Stop | None = None
    unread: int = 0
    """How much of its input the command did not take."""
    rest: tuple[bytes, bytes] = (b"", b"")
    """Output and error output that follow what its pipes still hold."""
    opened: tuple[str, ...] = ()
    """The hidden files that it opened."""


class Sandbox(Protocol):
    ends: Ends
    doors: Doors
    fd: int
    """Readable once the command has ended."""

    def begin(self, spec: Spec, environment: Mapping[str, str]) -> None:
        """Start the command. No sandbox is ever given a second."""

    def passed_limit(self) -> Stop | None:
        """Asked again and again while the command runs, from another thread."""

    def listening(self) -> set[int]:
        """The TCP ports that are open in its network. For a server, from another thread."""

    def connect(self, family: socket.AddressFamily, port: int) -> socket.socket:
        """To that port of its own loopback address. For a server, from another thread."""

    def signal(self, number: int) -> None: ...

    def resize(self, size: tuple[int, int]) -> None: ...

    def kill(self) -> None: ...

    def finish(self) -> Ending:
        """When this returns, no process of the call is alive."""

    def bring_back(self) -> bool:
        """Make the site's stages show what the call left. False if that passes the disk limit."""

    def outside_writes(self, with_tmp: bool) -> list[Written]:
        """What it wrote to memory, its home and perhaps /tmp. That can be read until `close`."""

    def close(self) -> None: ...


class Backend(Protocol):
    ways: tuple[Way, ...]
    """To stage a workspace, best first."""

    def describe(self) -> str: ...

    def forget_homes(self) -> None:
        """Remove the private homes that it keeps outside the state's folder."""

    def holds_memory(self) -> bool:
        """Whether a cgroup does, which would count a stage in memory against the limit."""

    def enforcement(self, limits: Limits) -> dict[Stop, str]:
        """How memory and processes are held to their limits, in words."""

    def prepare(self, limits: Limits) -> Callable[[Site], Sandbox]:
        """What makes sandboxes. Two that are equal make the same, so a spare is still good."""

    def explain(self, complaint: str) -> SandboxError: ...

    def close(self) -> None: ...


def open_docker(state: Path, image: str, runtime: str | None, progress: OnPull | None) -> Backend:
    from .docker.backend import Docker  # The SDK is slow to import.

    return Docker(state, image, runtime, progress)

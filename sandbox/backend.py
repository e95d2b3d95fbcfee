"""The protocols that a backend implements: it makes sandboxes, each for one command."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any, Protocol

from fumehood.frozen import frozen

from .egress.listeners import Listeners
from .errors import SandboxError
from .plan import Strategy
from .process.capacity import Capacity
from .process.pipes import Pipes
from .spec import Limits, Spec, Stop, Written
from .stage.area import StagingArea
from .view.opens import Opens

OnPull = Callable[[str, int, int], None]
"""Takes an image's name, the bytes pulled, and those known of. They are equal only at the end."""


@frozen
class Termination:
    """How a command ended, as its backend reports it."""

    status: int
    not_found: bool = False
    left_running: bool = False
    limit: Stop | None = None
    rest: tuple[bytes, bytes] = (b"", b"")
    """Output and error output that follow what its pipes still hold."""


class Job(Protocol):
    """A sandbox's command, as something that stops and is continued."""

    fd: int
    """Readable when there are `reports`."""
    can_report: bool
    starts_in_foreground: bool | None
    """Set before the command begins, if it is to be a job at all."""

    def reports(self) -> bytes | None:
        """Signals that have stopped the command, and answers. None if no more will come."""

    def ask_input_use(self) -> None:
        """Ask whether a process waits for input. process/typeahead.py has the answers."""

    def resume(self, in_foreground: bool) -> None: ...

    def frozen(self) -> AbstractContextManager[Callable[[], bool]]:
        """No process runs meanwhile. The function tells, at the end, whether that has held."""


class Sandbox(Protocol):
    """A started sandbox that waits for its one command."""

    pipes: Pipes
    listeners: Listeners
    job: Job
    fd: int
    """Readable once the command has ended."""

    def begin(self, spec: Spec, environment: Mapping[str, str], watched: Sequence[str]) -> None:
        """Start the command. No sandbox is ever given a second."""

    def opens(self) -> Opens:
        """Of the `watched` paths, all that it had opened when it wrote what has been received."""

    def passed_limit(self) -> Stop | None:
        """The limit that the command has exceeded, if any. Polled from another thread."""

    def listening(self) -> set[int]:
        """The TCP ports that are open in its network. For a server, from another thread."""

    def watches_files(self) -> bool:
        """Whether it has an inotify watch on the workspace's file system. From another thread."""

    def connect(self, family: socket.AddressFamily, port: int) -> socket.socket:
        """Connect to that port of its loopback address. For a server, from another thread."""

    def input_taken(self, written: int) -> int:
        """How many bytes the command has read, of so many written to `pipes.input`."""

    def signal(self, number: int) -> None: ...

    def resize(self, size: tuple[int, int]) -> None: ...

    def kill(self) -> None: ...

    def finish(self) -> Termination:
        """When this returns, no process of the call is alive."""

    def fetch_changes(self) -> bool:
        """Bring the call's writes into the host's stages. False if they exceed the disk limit."""

    def outside_writes(self, with_tmp: bool) -> list[Written]:
        """What it wrote to memory, its home and perhaps /tmp. That can be read until `close`."""

    def close(self) -> None: ...


@frozen
class Factory:
    """Makes sandboxes. Equal factories make the same, so a pre-started sandbox stays valid."""

    make: Callable[[StagingArea, Any], Sandbox]
    system: object
    """What the system files come from: copies of the host's, or an image."""
    shows: Callable[[str], bool] = field(default=lambda _: False, compare=False)
    """Whether a path of the host is among them."""

    def __call__(self, area: StagingArea) -> Sandbox:
        return self.make(area, self.system)


class Backend(Protocol):
    """A way to make sandboxes: bubblewrap or Docker."""

    strategies: tuple[Strategy, ...]
    """The ways in which it can stage a workspace, best first."""
    capacity: Capacity
    """Of the machine on which its calls run."""

    def describe(self) -> str: ...

    def forget_homes(self) -> None:
        """Remove the private homes that it keeps outside the state's folder."""

    def holds_memory(self) -> bool:
        """Whether a cgroup limits memory. It would count a stage in memory against the limit."""

    def enforcement(self, limits: Limits) -> dict[Stop, str]:
        """How memory and processes are held to their limits, in words."""

    def prepare(self, spec: Spec) -> Factory: ...

    def explain(self, stderr: str) -> SandboxError: ...

    def close(self) -> None: ...

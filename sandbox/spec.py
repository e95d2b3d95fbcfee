"""What to run and how to confine it, and the report on what happened."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fumehood.frozen import frozen
from fumehood.rollback.change import Change, Workspace

from .egress.contract import Egress
from .git_spec import GitDifferences, GitSpec

if TYPE_CHECKING:
    from .outside import Written
    from .running import Running

RUNTIME = "/run/fumehood"
HOME = f"{RUNTIME}/home"
"""Where the private home appears."""
OWN_FILES = f"{RUNTIME}/placeholders"


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class ReadAccess(Protocol):
    """Says which paths are hidden. Two with the same `key` give the same answers."""

    key: str

    def hides(self, path: str, *, is_folder: bool, on_purpose: bool, toolchain: bool) -> bool: ...

    def looks_through(self, link: str) -> bool: ...


@frozen
class Mount:
    """A file or folder of the host, shown read-only at its own path."""

    path: str
    """With every link resolved."""
    name: str
    """As it was named. If that differs, the sandbox gets a link from here."""
    toolchain: bool = False
    search_depth: int | None = None
    """How many levels to search for files to hide; None for all."""


@frozen
class Limits:
    seconds: float
    disk: int
    memory: int | None = None
    processes: int | None = None
    output: int | None = None


@frozen
class Spec:
    argv: tuple[str, ...]
    workspace: Workspace
    mounts: tuple[Mount, ...]
    sight: ReadAccess
    searched: tuple[str, ...]
    """Folders that may hold hidden files, although their mount is not searched that deep."""
    withheld: tuple[str, ...]
    """Folders to hide, whatever `sight` says."""
    environment: Mapping[str, str]
    home: Path
    tmp: Path
    user_home: str
    limits: Limits
    git: GitSpec
    egress: Egress
    files: Mapping[str, bytes]
    """Made for this call alone, below `OWN_FILES`."""
    home_links: Mapping[str, str]
    """The links that `home` has been given, for a sandbox whose home is elsewhere."""
    service: bool = False
    """It lives long, and its changes are thrown away. It gets a mirror, since an overlay would
    show it the secrets that the user makes meanwhile."""
    server: "Callable[[Running], None] | None" = None
    """Set for a service that others connect to, and told when it runs. If its command succeeds
    and leaves processes behind, it lasts as long as they do."""


class Signals:
    """Carries signals to a running command, from a signal handler or another thread."""

    def __init__(self) -> None:
        self.fd, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def send(self, number: int) -> None:
        os.write(self._writer, bytes([number]))

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._writer)


@frozen
class Streams:
    """The command never gets these descriptors: it has pipes or a pty, and they are relayed."""

    stdout: Callable[[bytes], object]
    stderr: Callable[[bytes], object]
    stdin: bytes | int = b""
    pty: bool = False
    """Give the command a terminal of its own, set up like the terminal `stdin`."""
    merged: bool = False
    """Standard error goes with standard output, in the order written."""
    signals: Signals | None = None
    during: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered for just as long as the command runs."""


class Stop(StrEnum):
    """Why a command was stopped. All but the first two are names of limits."""

    INTERRUPT = "interrupt"
    UNMEASURED = "unmeasured"
    SECONDS = "seconds"
    DISK = "disk"
    MEMORY = "memory"
    PROCESSES = "processes"
    OUTPUT = "output"


@frozen
class Exit:
    status: int
    stop: Stop | None = None
    not_found: bool = False
    left_running: bool = False
    """Processes outlived the command, and were ended."""


@dataclass(slots=True)
class Report:
    exit: Exit
    stage: str
    workspace: Workspace
    """Where it is now. The user may have renamed it during the call."""
    began_ns: int
    changes: list[Change] = field(default_factory=list)
    staged: Workspace = field(default_factory=lambda: Workspace(""))
    """Where the changed files' new content is, as long as the stage lasts."""
    is_private: bool = False
    """No sandbox is alive that the call could have passed a descriptor of a staged file to."""
    folder_times: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The old and new time of each folder whose time moved."""
    split_links: set[str] = field(default_factory=set)
    """Changed files with another name in the workspace, under which the call saw no change."""
    unlinked: list[str] = field(default_factory=list)
    """Changed files whose names outside the workspace keep the old content."""
    conflicts: set[str] = field(default_factory=set)
    """Changed paths that also changed on the host since the call began."""
    hidden_changes: list[str] = field(default_factory=list)
    """Hidden paths that the changes would touch. They must not be applied."""
    left_out: list[str] = field(default_factory=list)
    """Sockets, FIFOs, setuid bits and access lists, which never land."""
    git: GitDifferences = field(default_factory=GitDifferences)
    hidden: list[str] = field(default_factory=list)
    opened_hidden: list[str] = field(default_factory=list)
    """Of `hidden`, the files that the command opened. Both are absolute."""
    visible: list[Mount] = field(default_factory=list)
    outside_writes: "Callable[[bool], list[Written]]" = lambda _: []
    """As `Sandbox.outside_writes`, for as long as the stage lasts."""

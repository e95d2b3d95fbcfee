"""What to run and how to confine it, and the report on what happened."""

import os
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from fumehood.frozen import frozen
from fumehood.rollback.change import Change, Workspace

from .egress.contract import Egress, Foreground
from .git.spec import GitDifferences, GitSpec

RUNTIME = "/run/fumehood"
HOME = f"{RUNTIME}/home"
"""Where the private home appears."""
OWN_FILES = f"{RUNTIME}/placeholders"


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class ReadAccess(Protocol):
    """Says which paths are hidden. Two with the same `key` give the same answers."""

    key: str
    list_key: str
    """As `key`, for `is_listed` alone."""

    def hides(self, path: str, *, is_folder: bool, on_purpose: bool, toolchain: bool) -> bool: ...

    def is_listed(self, path: str, *, is_folder: bool) -> bool: ...

    def denies(self, path: str, *, is_folder: bool) -> bool: ...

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


class Bind(NamedTuple):
    """A file or folder that is not searched for files to hide, and is shown at another path."""

    source: str
    writable: bool


class Screen(NamedTuple):
    """The terminal that a command is relayed to, as other threads may use it."""

    in_foreground: Foreground
    repaint: Callable[[], None]
    """Have a full-screen command draw all anew. Only from within `in_foreground`."""


@frozen
class Cache:
    """A folder that a call may write to, over layers of the host's that it cannot change."""

    place: str
    layers: tuple[str, ...]
    """Uppermost first. They are not searched for files to hide."""
    kept: str
    """Where a call's additions are kept, as a layer above those. If empty, they are dropped."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Set only if it can be mounted. One called `*_OPTS` is added to."""
    marker: str = ""
    """Kept files of this name are listed in the file `KEPT.markers`."""


@frozen
class Limits:
    """The resource limits of one command. Sizes are in bytes, and None is no limit."""

    seconds: float
    disk: int
    memory: int | None = None
    processes: int | None = None
    output: int | None = None
    by_default: frozenset["Stop"] = frozenset()
    """Those that no rule set. They only spare the machine, and so are enforced less strictly."""


class Closeable(Protocol):
    """Anything with a `close`."""

    def close(self) -> None: ...


class RunningServer(Protocol):
    """A server's sandbox, as other threads may use it while it runs."""

    follows: bool
    """Whether it can be shown later edits. A copy lies on another machine."""

    def listening(self) -> set[int]:
        """The ports that its own processes listen on."""

    def connect(self, port: int) -> socket.socket:
        """Connect to whatever listens on that port of `localhost` inside."""

    def follow(self, *, periodic: bool = False) -> str | None:
        """Sync its workspace. Returns a hidden path elsewhere that it can see by now, if any."""

    def cut_off(self) -> None:
        """End every connection that it has made to the outside."""

    def publish(self, listener: socket.socket, port: int) -> Closeable:
        """Forward a host socket's connections to its port, until the result is closed."""


@frozen
class Spec:
    """A command, and all that its sandbox may see and reach."""

    argv: tuple[str, ...]
    workspace: Workspace
    mounts: tuple[Mount, ...]
    read_access: ReadAccess
    searched: tuple[str, ...]
    """Folders that may hold hidden files, although their mount is not searched that deep."""
    withheld: tuple[str, ...]
    """Folders to hide, whatever `read_access` says."""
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
    cwd: str | None = None
    """Where the command starts, if not in the workspace. It is looked up inside the sandbox."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The caller's variables, which go before all others."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Symlinks of the host that the sandbox gets too, each with its real target."""
    stand_ins: Mapping[str, bytes] = field(default_factory=dict)
    """Settings files to hide, each with the read-only text that is shown in its place."""
    current_stand_ins: Callable[[], Mapping[str, bytes]] = dict
    """The same as of now, since the user may add a login while the command runs."""
    is_current: Callable[[], bool] = lambda: True
    """Whether `read_access` still is what the policy says. If not, a server is shown no edit."""
    caches: tuple[Cache, ...] = ()
    service: bool = False
    """It lives long, and its report has no changes. It gets a mirror, since an overlay does not
    follow the user's edits."""
    live: bool = False
    """Set for a service whose writes are taken from its mirrors, and not thrown away."""
    server: Callable[[RunningServer], None] | None = None
    """Set for a service that others connect to, and told when it runs. If its command succeeds
    and leaves processes behind, it lasts as long as they do."""
    on_signs: Callable[[set[int], bool], bool] | None = None
    """Told now and then of its ports, and whether it watches the workspace, until it says True."""
    tracked: Callable[[], Collection[str]] = tuple
    """Gives the files that `on_read` is told of when the command opens them, before more of its
    output passes. It is asked again after each change on the host."""
    on_read: Callable[[Collection[str]], object] = lambda _: None
    guarded: Collection[str] = ()
    """Files of the workspace that count as exposed if the command opens them."""
    binds: Mapping[str, Bind] = field(default_factory=dict)
    """By their places. They are for a wrapped program, and never for a call."""
    on_screen: Callable[[Screen], None] | None = None
    """Told when the command starts."""


class Signals:
    """Carries signals to a running command, from a signal handler or another thread."""

    def __init__(self) -> None:
        self.fd, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def send(self, number: int) -> None:
        os.write(self._writer, bytes([number]))

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._writer)


class ShellJob(Protocol):
    """fumehood's own place among a shell's jobs, which the command is to share."""

    def controlled(self) -> AbstractContextManager[object]:
        """Meanwhile SIGTSTP goes to the command's `Signals`, and the terminal cannot stop us."""

    def in_foreground(self) -> bool:
        """Whether stdin may be read."""

    def take_terminal(self) -> None: ...

    def take_keys(self) -> None:
        """From now on every key is read, so none need make a signal, or suit the shell."""

    def suspend(self, number: int, *, whole_group: bool) -> None:
        """Give the terminal back, and stop by that signal. Returns when we are continued."""


def _discard(_output: bytes) -> None:
    pass


@frozen
class Streams:
    """A command's input and output, which are relayed. Output is discarded by default."""

    stdout: Callable[[bytes], object] = _discard
    stderr: Callable[[bytes], object] = _discard
    stdin: bytes | int = b""
    pty: bool = False
    """Give the command a terminal of its own, set up like the terminal `stdin`."""
    merged: bool = False
    """Standard error goes with standard output, in the order written."""
    signals: Signals | None = None
    during: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered for just as long as the command runs."""
    typed: Callable[[bytes, bool], bytes] | None = None
    """Gives what to pass on of stdin. It is told whether the command reads a line without echo."""
    on_quiet: Callable[[], object] | None = None
    """Called when the command has written nothing for a moment."""
    job: ShellJob | None = None
    takes_keys: bool = False
    """The command gets each key at once, and none is left for the shell."""


class Stop(StrEnum):
    """Why a command was stopped. All but the first four are names of limits."""

    INTERRUPT = "interrupt"
    UNMEASURED = "unmeasured"
    EXPOSED = "exposed"
    NO_CWD = "no cwd"
    SECONDS = "seconds"
    DISK = "disk"
    MEMORY = "memory"
    PROCESSES = "processes"
    OUTPUT = "output"


@frozen
class Exit:
    """How a command ended."""

    status: int
    stop: Stop | None = None
    not_found: bool = False
    left_running: bool = False
    """Processes outlived the command, and were ended."""


class FileInfo(NamedTuple):
    """The status of a path outside the workspace."""

    mode: int
    size: int
    allocated: int
    is_new: bool
    """It has changed since the call began."""


class WritableFolder(Protocol):
    """A writable folder of a sandbox. Paths are those that the call saw."""

    place: str

    def entries(self, path: str, most: int) -> dict[str, FileInfo]: ...

    def copy(self, path: str, target: int, room: int) -> None:
        """Raises OSError if it is no regular file, or has over `room` bytes of data."""


class Written(NamedTuple):
    """A file, a symlink, or a folder that could not be searched to its end."""

    folder: WritableFolder
    path: str
    entry: FileInfo


@dataclass(slots=True)
class Report:
    """What a call did: how it ended, what it changed, and which hidden files it touched."""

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
    exposed: str | None = None
    """A hidden path that appeared during the call, and that it may have read."""
    visible: list[Mount] = field(default_factory=list)
    system_shows: Callable[[str], bool] = lambda _: False
    """Whether the call saw this path of the host's /etc, /opt, /var or /sys."""
    outside_writes: Callable[[bool], list[Written]] = lambda _: []
    """As `Sandbox.outside_writes`, for as long as the stage lasts."""

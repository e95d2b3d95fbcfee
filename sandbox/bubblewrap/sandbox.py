"""One bubblewrap sandbox, with its listeners, cgroup and resource meter."""

import contextlib
import os
import socket
import subprocess
import sys
import termios
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fumehood.rollback.files import file_time

from ..backend import Job, Termination
from ..egress.addresses import CONNECT_SECONDS, DNS, LOCAL, MAX_LISTENERS, listening_ports
from ..egress.listeners import Listeners
from ..errors import SandboxError
from ..plan import MountKind
from ..process.pipes import Pipes, is_readable, receive_sockets
from ..spec import HOME, OWN_FILES, Spec, Stop, Written
from ..stage.area import StagingArea
from ..stage.outside import HostFolder, find_writes, given_paths, in_memory, uncovered
from ..view.inotify import has_watch
from ..view.opens import Opens, OpenWatcher
from .cgroup import Cgroup, ParentCgroup
from .job import BubblewrapJob
from .meter import Meter
from .process import BubblewrapProcess

IPV6 = 128
"""Added to a socket's type."""
_ANSWER_SECONDS = 30


class NetworkJoiner:
    """The client of the helper process `join_network.py`, which exits when we do."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(_ANSWER_SECONDS)
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("join_network.py"))]
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
        self._lock = threading.Lock()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A fork of ours may hold the socket too.
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._process.wait()

    def sockets_in(self, network: int, kinds: Sequence[int]) -> list[socket.socket]:
        """`network` is a descriptor of the namespace."""
        with self._lock:
            try:
                socket.send_fds(self._control, [bytes(kinds)], [network])
                answer, sockets = receive_sockets(self._control, MAX_LISTENERS)
            except BaseException:
                # A late answer would be taken for the next call's, with this sandbox's listeners.
                self._control.shutdown(socket.SHUT_RDWR)
                raise
        if answer != b"ok":
            cause = answer.decode() or "its helper has ended"
            raise SandboxError(f"the sandbox's network cannot be set up: {cause}")
        return sockets


class BubblewrapSandbox:
    """Implements `Sandbox` for bubblewrap."""

    def __init__(
        self,
        area: StagingArea,
        start: Callable[[tuple[int, int, int]], BubblewrapProcess],
        joiner: NetworkJoiner,
        open_watcher: OpenWatcher,
        cgroups: Mapping[Stop, ParentCgroup],
    ) -> None:
        plan, self._area, self._open_watcher = area.plan, area, open_watcher
        self._joiner = joiner
        self._opens = Opens()
        self._ending: Termination | None = None
        self._given, self._began_ns = frozenset[str](), 0
        with contextlib.ExitStack() as stack:
            self.pipes = Pipes(pty=plan.pty, merged=plan.merged)
            stack.callback(self.pipes.close)
            self._cgroup = stack.enter_context(contextlib.closing(Cgroup(cgroups, plan.limits)))
            with self._cgroup.starting():
                self._process = process = start(self.pipes.hand_over())
                stack.callback(process.close)
            self.fd = process.fd
            self.job: Job = BubblewrapJob(process)
            process.await_namespaces()
            kinds = [socket.SOCK_DGRAM if a == DNS else socket.SOCK_STREAM for a in plan.listeners]
            try:  # The sandbox need not be set up yet, so this takes none of the call's time.
                # Held, since a process id could come to mean a process of the host's network.
                self._network = os.open(f"/proc/{process.pid}/ns/net", os.O_RDONLY)
                stack.callback(os.close, self._network)
                sockets = joiner.sockets_in(self._network, kinds)
            except (OSError, SandboxError):
                process.await_setup()  # If bubblewrap has failed, that is the cause.
                raise
            self.listeners = Listeners(dict(zip(sockets, plan.listeners, strict=True)))
            stack.callback(self.listeners.close)
            # The first move waits for the kernel, which it can do while bubblewrap is at work.
            self._cgroup.admit(process.pid)
            self._cgroup.admit(process.await_setup())
            # Once loopback is up: a socket that was bound earlier answers from the wrong address.
            for listener, address in zip(sockets, plan.listeners, strict=True):
                listener.bind(address)
                if listener.type == socket.SOCK_STREAM:
                    listener.listen(1024)
            folders = [*(s.folder for s in area.stages.values()), str(plan.home), str(plan.tmp)]
            folders += [cache.upper for cache in area.caches.values()]
            folders += [area.source_of(s) for s in plan.steps if s.kind is MountKind.OWN]
            own = in_memory(plan)
            self._meter = Meter(plan.limits, self._cgroup.holds, process.pid, folders, own)
            stack.callback(self._meter.close)
            lasting = {HOME: str(plan.home), "/tmp": str(plan.tmp)}
            self._writable = {place: lasting[place] for place in uncovered(plan, lasting)}
            for place in uncovered(plan, own):  # Opened now, to be read when no process is left.
                fd = os.open(f"/proc/{process.pid}/root{place}", os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, fd)
                self._writable[place] = f"/proc/self/fd/{fd}"
            self._stack = stack.pop_all()

    def begin(self, spec: Spec, environment: Mapping[str, str], watched: Sequence[str]) -> None:
        for path, content in spec.files.items():
            file = self._area.scratch / "own" / Path(path).relative_to(OWN_FILES)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        self._stack.callback(self._open_watcher.unwatch, self._opens)
        self._open_watcher.watch(f"/proc/{self._process.pid}/root", watched, self._opens)
        self._given, self._began_ns = given_paths(self._area.plan, spec), file_time()
        self._meter.start()
        self._process.release(
            spec.argv,
            {**environment, **spec.overrides},
            cwd=spec.cwd,
            lingers=spec.server is not None,
            has_input=self.pipes.has_input,
            in_foreground=self.job.starts_in_foreground,
        )

    def opens(self) -> Opens:
        self._open_watcher.drain()
        return self._opens

    def passed_limit(self) -> Stop | None:
        return None if is_readable(self.fd) else self._cgroup.passed() or self._meter.passed()

    def listening(self) -> set[int]:
        return listening_ports(Path(f"/proc/{self._process.pid}/net"))

    def watches_files(self) -> bool:
        root = f"/proc/{self._process.pid}/root"
        return has_watch(f"{root}/proc", os.stat(root + self._area.plan.root).st_dev)

    def connect(self, family: socket.AddressFamily, port: int) -> socket.socket:
        is_ipv6 = family == socket.AF_INET6
        kind = socket.SOCK_STREAM + (IPV6 if is_ipv6 else 0)
        try:
            (made,) = self._joiner.sockets_in(self._network, [kind])
        except SandboxError as error:  # As on a kernel without IPv6.
            raise OSError(error.cause) from None
        with contextlib.ExitStack() as stack:
            stack.enter_context(made).settimeout(CONNECT_SECONDS)
            made.connect(("::1" if is_ipv6 else LOCAL, port))
            stack.pop_all()
        return made

    def input_taken(self, written: int) -> int:
        return written - self.pipes.unread()

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            terminal = self.pipes.terminal
            group = self._process.pid if terminal is None else os.tcgetpgrp(terminal)
            if group > 0:
                os.killpg(group, number)

    def resize(self, size: tuple[int, int]) -> None:
        if self.pipes.terminal is not None:
            termios.tcsetwinsize(self.pipes.terminal, size)

    def kill(self) -> None:
        self._process.kill()

    def finish(self) -> Termination:
        if self._ending is None:
            status, said = self._process.finish()
            limit = self._cgroup.passed() or self._meter.passed_disk()
            self._ending = Termination(
                status,
                not_found=said == b"N" and status == 127,
                left_running=b"L" in said,
                limit=Stop.NO_CWD if said == b"W" and status == 125 else limit,
            )
        return self._ending

    def fetch_changes(self) -> bool:
        """Nothing to fetch: the call wrote to the stages directly."""
        return True

    def outside_writes(self, with_tmp: bool) -> list[Written]:
        places = [place for place in self._writable if with_tmp or place != "/tmp"]
        folders = (HostFolder(p, self._writable[p], self._began_ns) for p in places)
        return [written for folder in folders for written in find_writes(folder, self._given)]

    def close(self) -> None:
        self._stack.close()

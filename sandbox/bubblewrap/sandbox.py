"""One bubblewrap sandbox, with its doors, its cgroup and its meter."""

import contextlib
import os
import socket
import termios
from collections.abc import Callable, Mapping
from pathlib import Path

from fumehood.rollback.clock import file_time

from ..backend import Ending
from ..egress.doors import DNS, LOCAL, Doors
from ..ends import Ends, is_readable
from ..errors import SandboxError
from ..outside import HostFolder, Written, find_writes, given_paths, in_memory, uncovered
from ..ports import CONNECT_SECONDS, listening_ports
from ..site import Site
from ..spec import HOME, OWN_FILES, Spec, Stop
from .cgroup import Cgroup, Parent
from .joiner import IPV6, Joiner
from .meter import Meter
from .process import Process
from .tripwire import Tripwire


class Bubble:
    def __init__(
        self,
        site: Site,
        start: Callable[[tuple[int, int, int]], Process],
        joiner: Joiner,
        tripwire: Tripwire,
        cgroups: Mapping[Stop, Parent],
    ) -> None:
        plan, self._site, self._tripwire = site.plan, site, tripwire
        self._joiner = joiner
        self._watches: dict[int, str] = {}
        self._ending: Ending | None = None
        self._given, self._began_ns = frozenset[str](), 0
        with contextlib.ExitStack() as stack:
            self.ends = Ends(pty=plan.pty, merged=plan.merged)
            stack.callback(self.ends.close)
            self._cgroup = stack.enter_context(contextlib.closing(Cgroup(cgroups, plan.limits)))
            self._process = process = start(self.ends.give_away())
            stack.callback(process.close)
            self.fd = process.fd
            process.await_namespaces()
            kinds = [socket.SOCK_DGRAM if a == DNS else socket.SOCK_STREAM for a in plan.doors]
            try:  # The sandbox need not be set up yet, so this takes none of the call's time.
                # Held, since a process id could come to mean a process of the host's network.
                self._network = os.open(f"/proc/{process.pid}/ns/net", os.O_RDONLY)
                stack.callback(os.close, self._network)
                sockets = joiner.sockets_in(self._network, kinds)
            except (OSError, SandboxError):
                process.await_setup()  # If bubblewrap has failed, that is the cause.
                raise
            self.doors = Doors(dict(zip(sockets, plan.doors, strict=True)))
            stack.callback(self.doors.close)
            # The first move waits for the kernel, which it can do while bubblewrap is at work.
            self._cgroup.admit(process.pid)
            self._cgroup.admit(process.await_setup())
            # Once loopback is up: a socket that was bound earlier answers from the wrong address.
            for door, address in zip(sockets, plan.doors, strict=True):
                door.bind(address)
                if door.type == socket.SOCK_STREAM:
                    door.listen(1024)
            folders = [*(s.folder for s in site.stages.values()), str(plan.home), str(plan.tmp)]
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

    def begin(self, spec: Spec, environment: Mapping[str, str]) -> None:
        for path, content in spec.files.items():
            file = self._site.scratch / "own" / Path(path).relative_to(OWN_FILES)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        self._watches = self._tripwire.watch({p: self._site.masks[p] for p in self._site.watched})
        self._given, self._began_ns = given_paths(self._site.plan, spec), file_time()
        self._meter.start()
        self._process.release(spec.argv, environment, lingers=spec.server is not None)

    def passed_limit(self) -> Stop | None:
        return None if is_readable(self.fd) else self._cgroup.passed() or self._meter.passed()

    def listening(self) -> set[int]:
        return listening_ports(Path(f"/proc/{self._process.pid}/net"))

    def connect(self, family: socket.AddressFamily, port: int) -> socket.socket:
        is_ipv6 = family == socket.AF_INET6
        try:
            (made,) = self._joiner.sockets_in(self._network, [socket.SOCK_STREAM + IPV6 * is_ipv6])
        except SandboxError as error:  # As on a kernel without IPv6.
            raise OSError(error.cause) from None
        with contextlib.ExitStack() as stack:
            stack.enter_context(made).settimeout(CONNECT_SECONDS)
            made.connect(("::1" if is_ipv6 else LOCAL, port))
            stack.pop_all()
        return made

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            terminal = self.ends.terminal
            group = self._process.pid if terminal is None else os.tcgetpgrp(terminal)
            if group > 0:
                os.killpg(group, number)

    def resize(self, size: tuple[int, int]) -> None:
        if self.ends.terminal is not None:
            termios.tcsetwinsize(self.ends.terminal, size)

    def kill(self) -> None:
        self._process.kill()

    def finish(self) -> Ending:
        if self._ending is None:
            status, said = self._process.finish()
            self._ending = Ending(
                status,
                not_found=said == b"N" and status == 127,
                left_running=b"L" in said,
                limit=self._cgroup.passed() or self._meter.passed_disk(),
                unread=self.ends.unread(),
                opened=tuple(self._tripwire.opened(self._watches)),
            )
        return self._ending

    def bring_back(self) -> bool:
        """It has written to the stages themselves."""
        return True

    def outside_writes(self, with_tmp: bool) -> list[Written]:
        places = [place for place in self._writable if with_tmp or place != "/tmp"]
        folders = (HostFolder(p, self._writable[p], self._began_ns) for p in places)
        return [written for folder in folders for written in find_writes(folder, self._given)]

    def close(self) -> None:
        self._stack.close()

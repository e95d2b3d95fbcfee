"""One container, from its creation to its removal.

Guarantees: it is given one command; and `finish` returns only when the init process, or else the
daemon, says that every process of the call is dead.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fumehood.rollback.files import file_time

from ..backend import Job, Termination
from ..base_system import SHIM, channel_file, shim_file
from ..egress.addresses import DNS
from ..egress.listeners import Listeners
from ..errors import SandboxError, SetupError
from ..plan import MountKind
from ..process.pipes import Pipes
from ..spec import HOME, RUNTIME, Spec, Stop, WritableFolder, Written, within
from ..stage.area import StagingArea
from ..stage.outside import HostFolder, find_writes, given_paths, in_memory, uncovered
from ..view.opens import Opens
from .bridge import Bridge
from .config import INIT
from .copy_stage import CopyStage
from .daemon import Daemon, Image, docker_errors
from .frames import ERRORS, OUTPUT, PAIR, VERSION, Frame, FrameReader, frame
from .job import ContainerJob
from .remote_files import RemoteFiles, RemoteFolder

_SETUP_SECONDS = 120
# A RUN frame's flags, as in init/main.c.
_PTY, _MERGED, _LINGERS, _BACKGROUND, _NO_INPUT = 1, 2, 4, 8, 16
_NOT_FOUND, _LEFT_RUNNING, _NO_CWD = 1, 2, 4  # Those of ENDED.
_DOCKERS_OWN = ("/dev", "/dev/shm", "/sys/fs/cgroup")  # Writable, and in memory.
_PYTHON = {f"{RUNTIME}/bin/python": b'#!/bin/sh\nexec python3 "$@"\n'}  # Skills say `python`.
_SCRIPTS = _PYTHON | channel_file(INIT)


class Container:
    """Implements `Sandbox` for Docker."""

    def __init__(
        self,
        daemon: Daemon,
        area: StagingArea,
        image: Image,
        config: Mapping[str, Any],
        copy_stage: CopyStage | None,
        seccomp: bytes,
    ) -> None:
        plan, api = area.plan, daemon.api
        self._daemon, self._area, self._image, self._copy_stage = daemon, area, image, copy_stage
        self._has_own_kernel = daemon.has_own_kernel(config["HostConfig"]["Runtime"])
        self._ending: Termination | None = None
        self._in_memory: list[Written] | None = None
        self._given, self._began_ns, tmpfs = frozenset[str](), 0, config["HostConfig"]["Tmpfs"]
        with contextlib.ExitStack() as stack, docker_errors("start a container", error=SetupError):
            if copy_stage:
                stack.callback(copy_stage.close)
            self._id = api.create_container_from_config(config)["Id"]
            stack.callback(self._remove)
            if copy_stage:
                copy_stage.send()
            streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            attached = api.attach_socket(self._id, streams)
            control: socket.socket = getattr(attached, "_sock", attached)
            # The SDK hangs the HTTP response on the socket, and has no public way to close it.
            for end in (control, attached, attached._response):  # noqa: SLF001
                stack.callback(end.close)
            api.start(self._id)
            self._reader = FrameReader()
            self._files = RemoteFiles(control, self._reader)
            self._check_version()
            if copy_stage:  # Another kernel need not move a file's times as Linux does.
                copy_stage.complete(self._files, tmpfs, trusts_times=not self._has_own_kernel)
            self.pipes = Pipes(pty=False, merged=plan.merged)  # A pty is made inside.
            stack.callback(self.pipes.close)
            places = {n: address for n, address in enumerate(plan.listeners) if address != DNS}
            pairs = {n: socket.socketpair(type=socket.SOCK_SEQPACKET) for n in places}
            for near, _ in pairs.values():
                stack.enter_context(near).setblocking(False)
            self.listeners = Listeners({pairs[n][1]: address for n, address in places.items()})
            stack.callback(self.listeners.close)
            stdio = dict(enumerate(self.pipes.hand_over()))
            if plan.merged:
                os.close(stdio.pop(ERRORS))
            near_ends = {n: pair[0] for n, pair in pairs.items()}
            names = self.listeners.names
            self._bridge = bridge = Bridge(control, self._reader, stdio, near_ends, names)
            stack.callback(bridge.close)
            self.fd = bridge.fd
            self.job: Job = ContainerJob(daemon, self._id, bridge)
            setup = self._setup_frames(tmpfs)
            bridge.send(frame(Frame.FILTER, 0, seccomp), *setup, frame(Frame.READY))
            if not bridge.await_ready(_SETUP_SECONDS):
                raise self._not_started()
            self._stack = stack.pop_all()

    def _not_started(self) -> SetupError:
        return SetupError(f"the container did not start: {self._reader.stderr or 'no message'}")

    def _check_version(self) -> None:
        try:
            version = self._files.version()
        except SandboxError:
            raise self._not_started() from None
        if version != VERSION:
            cause = "the program that runs inside containers was built from another fumehood"
            raise SandboxError(cause, "install fumehood again")

    def _setup_frames(self, tmpfs: Mapping[str, str]) -> Iterator[bytes]:
        plan = self._area.plan
        for address, port in plan.listeners:
            kind = socket.SOCK_DGRAM if (address, port) == DNS else socket.SOCK_STREAM
            yield frame(Frame.LISTEN, kind, socket.inet_aton(address) + port.to_bytes(2))
        yield from _paths(Frame.PUT, {**plan.files, **_SCRIPTS, **shim_file()})
        bound = plan.places(MountKind.STAGE, MountKind.CACHE, MountKind.OWN)
        shared = dict.fromkeys([*bound, HOME, "/tmp"])
        yield from _texts(Frame.SHARED, shared)
        writable = (place for place, options in tmpfs.items() if "size=" in options)
        yield from _texts(Frame.OWN, (*_DOCKERS_OWN, *writable))

    def begin(self, spec: Spec, environment: Mapping[str, str], watched: Sequence[str]) -> None:
        plan = self._area.plan
        wanted = {_PTY: plan.pty, _MERGED: plan.merged, _LINGERS: spec.server is not None}
        wanted[_NO_INPUT] = not self.pipes.has_input
        wanted[_BACKGROUND] = self.job.starts_in_foreground is False
        flags = sum(flag for flag, is_set in wanted.items() if is_set)
        variables = {**self._image.environment, **environment}
        variables["PATH"] = self._search_path(spec, environment["PATH"])
        variables |= {**spec.overrides, "PWD": spec.cwd or plan.root}  # The init enters PWD.
        if shim_file():  # musl does not read /etc/ld.so.preload.
            variables["LD_PRELOAD"] = f"{SHIM} {spec.overrides.get('LD_PRELOAD', '')}".rstrip()
        links = {f"{HOME}/{name}": os.fsencode(to) for name, to in spec.home_links.items()}
        limits = PAIR.pack(plan.limits.disk, plan.limits.processes or 0)
        self._given = given_paths(plan, spec) | {*_SCRIPTS, *shim_file()}
        self._began_ns = file_time()
        self._bridge.watched = watched
        self._bridge.run(
            *_texts(Frame.WATCH, watched),
            *_paths(Frame.PUT, spec.files),
            *_paths(Frame.LINK, links if self._copy_stage else {}),
            *_texts(Frame.VARIABLE, (f"{name}={value}" for name, value in variables.items())),
            *_texts(Frame.ARGUMENT, spec.argv),
            frame(Frame.RUN, flags, limits + os.fsencode(plan.root)),
        )

    def _search_path(self, spec: Spec, ours: str) -> str:
        """The workspace's and the skill's folders, then the image's, then the host's toolchains."""
        chosen = [spec.workspace.root, *(m.path for m in spec.mounts if m.search_depth is None)]
        first = [f for f in ours.split(":") if any(within(f, top) for top in chosen)]
        images = self._image.environment.get("PATH", "").split(":")
        return ":".join(filter(None, dict.fromkeys([*first, *images, *ours.split(":")])))

    def opens(self) -> Opens:
        return self._bridge.opens

    def passed_limit(self) -> Stop | None:
        return self._bridge.limit

    def listening(self) -> set[int]:
        return self._bridge.queries.listening()

    def watches_files(self) -> bool:
        return self._bridge.queries.watches_files()

    def connect(self, family: socket.AddressFamily, port: int) -> socket.socket:
        return self._bridge.queries.connect(family, port)

    def input_taken(self, written: int) -> int:
        return self._bridge.input_taken

    def signal(self, number: int) -> None:
        self._bridge.send(frame(Frame.SIGNAL, number))

    def resize(self, size: tuple[int, int]) -> None:
        self._bridge.send(frame(Frame.RESIZE, 0, struct.pack("=HH", *size)))

    def kill(self) -> None:
        self._bridge.kill()

    def finish(self) -> Termination:
        if self._ending is None:
            self._bridge.stop()
            self._ending = Termination(137)  # Even if the daemon fails, it is asked only once.
            self._ending = self._ended()
        return self._ending

    def _ended(self) -> Termination:
        bridge, limit = self._bridge, self._bridge.limit
        self._files.outgoing += bridge.unsent()
        # Another runtime may hold back what was written until it is itself shut down.
        if bridge.ended is None or (self._has_own_kernel and not self._copy_stage):
            if bridge.ended is not None:
                self._writes_in_memory()
            with docker_errors("end a container"):
                self._daemon.end(self._id)
                if self._daemon.api.inspect_container(self._id)["State"]["OOMKilled"]:
                    limit = limit or Stop.MEMORY
            if bridge.ended is None and not limit and not bridge.was_killed:
                said = f" ({self._reader.stderr})" if self._reader.stderr else ""
                raise SandboxError(f"the container was lost before its command ended{said}")
        status, flags = bridge.ended or (137, 0)
        return Termination(
            status,
            not_found=bool(flags & _NOT_FOUND),
            left_running=bool(flags & _LEFT_RUNNING),
            limit=Stop.NO_CWD if flags & _NO_CWD else limit,
            rest=(bridge.rest(OUTPUT), bridge.rest(ERRORS)),
        )

    def fetch_changes(self) -> bool:
        return self._copy_stage is None or self._copy_stage.fetch()

    def outside_writes(self, with_tmp: bool) -> list[Written]:
        plan, found = self._area.plan, self._writes_in_memory()
        for place in uncovered(plan, (HOME, "/tmp") if with_tmp else (HOME,)):
            folder: WritableFolder = RemoteFolder(place, self._files)
            if not self._copy_stage:
                source = plan.home if place == HOME else plan.tmp
                folder = HostFolder(place, str(source), self._began_ns)
            found = [*found, *find_writes(folder, self._given)]
        return found

    def _writes_in_memory(self) -> list[Written]:
        """Remembered, since the container may be ended before they are asked for."""
        if self._in_memory is None:
            plan = self._area.plan
            places = uncovered(plan, [*in_memory(plan), RUNTIME])
            folders = (RemoteFolder(place, self._files) for place in places)
            self._in_memory = [w for folder in folders for w in find_writes(folder, self._given)]
        return self._in_memory

    def close(self) -> None:
        self._stack.close()

    def _remove(self) -> None:
        with (
            contextlib.suppress(SandboxError),
            docker_errors("remove a container"),
        ):  # It is swept later.
            self._daemon.remove_container(self._id)


def _texts(kind: Frame, texts: Iterable[str]) -> Iterator[bytes]:
    return (frame(kind, 0, os.fsencode(text)) for text in texts)


def _paths(kind: Frame, contents: Mapping[str, bytes]) -> Iterator[bytes]:
    return (frame(kind, 0, os.fsencode(path) + b"\0" + data) for path, data in contents.items())

"""The doors of one call, and how clients are told of them.

A client that honours the proxy variables uses the proxy door. For one that does not, every name
resolves to `DOOR`, which listens on the usual ports; it then names its host in SNI or `Host`.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SandboxError
from ..spec import RUNTIME
from .contract import Egress, Foreground
from .trust import CA_VARIABLES

if TYPE_CHECKING:
    from .proxy import Proxy

DOOR, PROXY_PORT = "127.0.0.2", 61080
_BUNDLE = f"{RUNTIME}/certificates.pem"
_MAX_DOORS = 200
_ANSWER_SECONDS = 30


def client_settings(egress: Egress) -> tuple[dict[str, str], dict[str, bytes]]:
    """The variables and files with which unchanged clients find the proxy, and trust it."""
    proxy = f"http://{DOOR}:{PROXY_PORT}"
    variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
    variables |= {name.upper(): value for name, value in variables.items()}
    ours = egress.trust.authority.certificate if egress.opens_tls else b""
    bundle = ours + egress.trust.roots
    return variables | dict.fromkeys(CA_VARIABLES if bundle else (), _BUNDLE), {_BUNDLE: bundle}


class Joiner:
    """Our end of `join_network.py`, which ends when we do."""

    def __init__(self) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.settimeout(_ANSWER_SECONDS)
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
        with contextlib.suppress(OSError):  # A fork of ours may hold the line too.
            self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()
        self._process.wait()

    def sockets_in(self, pid: int, kinds: Sequence[int]) -> list[socket.socket]:
        with self._lock, open(f"/proc/{pid}/ns/net", "rb") as network:
            try:
                socket.send_fds(self._line, [bytes(kinds)], [network.fileno()])
                answer, fds, _, _ = socket.recv_fds(self._line, 4096, _MAX_DOORS)
            except BaseException:
                # A late answer would be taken for the next call's, with this sandbox's doors.
                self._line.shutdown(socket.SHUT_RDWR)
                raise
        if answer != b"ok":
            cause = answer.decode() or "its helper has ended"
            raise SandboxError(f"the sandbox's network cannot be set up: {cause}")
        for fd in fds:
            os.set_inheritable(fd, False)
        return [socket.socket(fileno=fd) for fd in fds]


class Doors:
    def __init__(self, joiner: Joiner, pid: int, egress: Egress) -> None:
        """The sandbox need not be set up yet, so this takes none of the call's time."""
        ports = sorted({PROXY_PORT, 80, 443, *egress.ports})
        self._addresses = [(DOOR, port) for port in (53, *ports)]
        self._addresses += [("127.0.0.1", port) for port in egress.host_ports]
        if len(self._addresses) > _MAX_DOORS:
            raise SandboxError(f"the policy names more than {_MAX_DOORS} ports for this call")
        kinds = [socket.SOCK_DGRAM, *[socket.SOCK_STREAM] * (len(self._addresses) - 1)]
        self._sockets, self._egress = joiner.sockets_in(pid, kinds), egress
        self._proxy: Proxy | None = None

    def open(self) -> None:
        """Once loopback is up: a socket that was bound earlier answers from the wrong address."""
        for door, address in zip(self._sockets, self._addresses, strict=True):
            door.bind(address)
            if door.type == socket.SOCK_STREAM:
                door.listen(1024)

    def watch(self, watched: dict[int, Callable[[], None]], foreground: Foreground) -> None:
        """Have the proxy started when the first of them is knocked on."""

        def start() -> None:
            from .proxy import Proxy

            for door in self._sockets:
                del watched[door.fileno()]
            self._proxy = Proxy(self._sockets, self._egress, foreground)

        watched |= {door.fileno(): start for door in self._sockets}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for door in self._sockets:
                stack.callback(door.close)
            if self._proxy:
                self._proxy.close()

"""Getting sockets that lie inside a sandbox's network."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from ..egress.doors import MAX_DOORS
from ..ends import receive_sockets
from ..errors import SandboxError

IPV6 = 128
"""Added to a socket's type."""
_ANSWER_SECONDS = 30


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

    def sockets_in(self, network: int, kinds: Sequence[int]) -> list[socket.socket]:
        """`network` is a descriptor of the namespace."""
        with self._lock:
            try:
                socket.send_fds(self._line, [bytes(kinds)], [network])
                answer, sockets = receive_sockets(self._line, MAX_DOORS)
            except BaseException:
                # A late answer would be taken for the next call's, with this sandbox's doors.
                self._line.shutdown(socket.SHUT_RDWR)
                raise
        if answer != b"ok":
            cause = answer.decode() or "its helper has ended"
            raise SandboxError(f"the sandbox's network cannot be set up: {cause}")
        return sockets

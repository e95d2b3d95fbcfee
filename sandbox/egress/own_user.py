"""A listener on the host's loopback that serves only the user who runs fumehood, and root."""

import contextlib
import os
import socket
import sys
from pathlib import Path

_IPV4_IN_IPV6 = "::ffff:"


class OwnUserListener(socket.socket):
    """Closes each connection whose other end is not known to belong to this user or to root."""

    @classmethod
    def at(cls, port: int) -> "OwnUserListener":
        return cls(fileno=socket.create_server(("127.0.0.1", port), backlog=128).detach())

    def accept(self) -> tuple[socket.socket, tuple[str, int]]:
        connection, peer = super().accept()
        with contextlib.suppress(OSError):
            if _owner(peer, self.getsockname()) in (0, os.geteuid()):
                return connection, peer
        connection.close()
        raise BlockingIOError  # As if none had come.


def _owner(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """None once the client has closed its socket, which the kernel may then list as root's."""
    for table in sorted(Path("/proc/net").glob("tcp*")):
        ends = [_as_listed(*end, is_ipv6=table.name == "tcp6") for end in (client, server)]
        with table.open() as rows:
            for row in map(str.split, rows):
                if row[1:3] == ends and row[9] != "0":
                    return int(row[7])
    return None


def _as_listed(host: str, port: int, *, is_ipv6: bool) -> str:
    """The kernel prints an address as 32-bit words, in the machine's byte order."""
    family, prefix = (socket.AF_INET6, _IPV4_IN_IPV6) if is_ipv6 else (socket.AF_INET, "")
    packed = socket.inet_pton(family, prefix + host)
    words = (int.from_bytes(packed[n : n + 4], sys.byteorder) for n in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"

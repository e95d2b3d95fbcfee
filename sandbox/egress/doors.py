"""The doors of one call, and how clients are told of them.

A client that honours the proxy variables uses the proxy door. For one that does not, every name
resolves to `DOOR`, which listens on the usual ports; it then names its host in SNI or `Host`.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..errors import SandboxError
from ..spec import RUNTIME
from .contract import Egress, Foreground
from .trust import CA_VARIABLES

if TYPE_CHECKING:
    from .proxy import Proxy

DOOR, LOCAL, PROXY_PORT = "127.0.0.2", "127.0.0.1", 61080
_BUNDLE = f"{RUNTIME}/certificates.pem"
DNS = (DOOR, 53)
MAX_DOORS = 200


def client_settings(egress: Egress) -> tuple[dict[str, str], dict[str, bytes]]:
    """The variables and files with which unchanged clients find the proxy, and trust it."""
    proxy = f"http://{DOOR}:{PROXY_PORT}"
    variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
    variables |= {name.upper(): value for name, value in variables.items()}
    ours = egress.trust.authority.certificate if egress.opens_tls else b""
    bundle = ours + egress.trust.roots
    return variables | dict.fromkeys(CA_VARIABLES if bundle else (), _BUNDLE), {_BUNDLE: bundle}


def door_addresses(egress: Egress) -> tuple[tuple[str, int], ...]:
    addresses = [
        DNS,
        *((DOOR, port) for port in sorted({PROXY_PORT, 80, 443, *egress.ports} - {53})),
    ]
    addresses += [(LOCAL, port) for port in sorted({*egress.host_ports, *egress.servers})]
    if len(addresses) > MAX_DOORS:
        raise SandboxError(f"the policy names more than {MAX_DOORS} ports for this call")
    return tuple(addresses)


def dns_answer(question: bytes) -> bytes | None:
    """Every name is at the door. No question is passed on, so none carries anything out."""
    end = question.find(b"\0", 12) + 5
    if not 17 <= end <= len(question) or question[2] & 0x80:
        return None
    wants_ipv4 = question[end - 4 : end - 2] == b"\0\1"
    header = question[:2] + b"\x85\x80\0\1\0" + bytes([wants_ipv4]) + bytes(4)
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(DOOR)
    return header + question[12:end] + record * wants_ipv4


class Doors:
    def __init__(self, sockets: Mapping[socket.socket, tuple[str, int]]) -> None:
        """Each listens at its address, or is a Unix socket that is handed its connections."""
        self._sockets = sockets
        self._proxy: Proxy | None = None
        self._starting = threading.Lock()

    def watch(
        self, watched: dict[int, Callable[[], None]], egress: Egress, foreground: Foreground
    ) -> None:
        """Have the proxy started when the first of them is knocked on."""

        def start() -> None:
            from .proxy import Proxy

            for door in self._sockets:
                del watched[door.fileno()]
            with self._starting:
                self._proxy = Proxy(self._sockets, egress, foreground)

        watched |= {door.fileno(): start for door in self._sockets}

    def cut(self) -> None:
        """End the connections that have come through them so far."""
        with self._starting:
            if self._proxy:
                self._proxy.cut()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for door in self._sockets:
                stack.callback(door.close)
            proxy, self._proxy = self._proxy, None
            if proxy:
                proxy.close()

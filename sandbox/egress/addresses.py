"""The addresses on which a sandbox's listeners are bound, and how clients find them.

A client that honours the proxy variables uses `PROXY_PORT`. For one that does not, every name
resolves to `PROXY_HOST`, which listens on the usual ports; it then names its host in SNI or `Host`.
"""

import socket
from pathlib import Path

from ..errors import SandboxError
from ..spec import RUNTIME
from .contract import Egress
from .trust import CA_VARIABLES

PROXY_HOST, LOCAL, PROXY_PORT = "127.0.0.2", "127.0.0.1", 61080
CHANNEL_PORT = 61081  # As in channel_client.h.
_BUNDLE = f"{RUNTIME}/certificates.pem"
DNS = (PROXY_HOST, 53)
MAX_LISTENERS = 200
CONNECT_SECONDS = 10
_LISTENING = "0A"


def client_settings(egress: Egress) -> tuple[dict[str, str], dict[str, bytes]]:
    """The variables and files with which unchanged clients find the proxy, and trust it."""
    proxy = f"http://{PROXY_HOST}:{PROXY_PORT}"
    variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
    variables |= {name.upper(): value for name, value in variables.items()}
    ours = egress.trust.authority.certificate if egress.opens_tls else b""
    bundle = ours + egress.trust.roots
    return variables | dict.fromkeys(CA_VARIABLES if bundle else (), _BUNDLE), {_BUNDLE: bundle}


def listener_addresses(egress: Egress) -> tuple[tuple[str, int], ...]:
    ports = sorted({PROXY_PORT, CHANNEL_PORT, 80, 443, *egress.ports} - {53})
    addresses = [DNS, *((PROXY_HOST, port) for port in ports)]
    addresses += [(LOCAL, port) for port in sorted({*egress.host_ports, *egress.servers})]
    if len(addresses) > MAX_LISTENERS:
        raise SandboxError(f"the policy names more than {MAX_LISTENERS} ports for this call")
    return tuple(addresses)


def dns_answer(query: bytes) -> bytes | None:
    """Resolve every name to `PROXY_HOST`. No query is forwarded, so none can leak data."""
    end = query.find(b"\0", 12) + 5
    if not 17 <= end <= len(query) or query[2] & 0x80:
        return None
    wants_ipv4 = query[end - 4 : end - 2] == b"\0\1"
    header = query[:2] + b"\x85\x80\0\1\0" + bytes([wants_ipv4]) + bytes(4)
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(PROXY_HOST)
    return header + query[12:end] + (record if wants_ipv4 else b"")


def listening_ports(tables: Path) -> set[int]:
    """The TCP ports that a network listens on. `tables` is a process's /proc/PID/net."""
    rows = (row.split() for table in tables.glob("tcp*") for row in table.read_text().splitlines())
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}

"""The addresses on which a sandbox's listeners are bound, and how clients find them.

A client that honours the proxy variables uses `PROXY_PORT`. For one that does not, each name has an
address of its own (`dns.py`), with listeners on 80, 443 and the ports that rules name.
`connect_shim.h` takes any other connection to `PROXY_PORT`.
"""

import re
import socket
from pathlib import Path

from ..errors import SandboxError
from ..spec import RUNTIME
from .contract import Egress
from .dns import PROXY_HOST, usual_address
from .trust import CA_VARIABLES

LOCAL, PROXY_PORT = "127.0.0.1", 61080
ANY = "0.0.0.0"
CHANNEL_PORT = 61081  # As in channel_client.h.
_BUNDLE = f"{RUNTIME}/certificates.pem"
_TRUSTSTORE, _LISTENERS = f"{RUNTIME}/truststore.jks", f"{RUNTIME}/listeners"  # As in the shims.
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
    rows = (socket.inet_aton(host) + port.to_bytes(2) for host, port in listener_addresses(egress))
    files = {_BUNDLE: bundle, _LISTENERS: b"".join(rows)}
    if egress.opens_tls or egress.trust.has_java_store:
        files[_TRUSTSTORE] = egress.trust.for_java
    return variables | dict.fromkeys(CA_VARIABLES if bundle else (), _BUNDLE), files


def listener_addresses(egress: Egress) -> tuple[tuple[str, int], ...]:
    """A port is taken on every address only if need be: a call may want it for its own server."""
    own = [DNS, (PROXY_HOST, PROXY_PORT), (PROXY_HOST, CHANNEL_PORT)]
    named = {
        (ANY if "*" in host else usual_address(host), port)
        for host, port in egress.endpoints
        if port not in (80, 443) and (PROXY_HOST, port) not in own
        if not re.fullmatch(r"[\d.*]*\d[\d.*]*|.*:.*", host)  # Nobody looks an address up.
    }
    is_many = len(named) > MAX_LISTENERS // 4
    everywhere = {80, 443, *(port for address, port in named if address == ANY or is_many)}
    named |= {(LOCAL, port) for port in (*egress.host_ports, *egress.servers)}
    addresses = [*own, *((ANY, port) for port in sorted(everywhere))]
    addresses += sorted(address for address in named if address[1] not in everywhere)
    if len(addresses) > MAX_LISTENERS:
        raise SandboxError(f"the policy names more than {MAX_LISTENERS} ports for this call")
    return tuple(addresses)


def listening_ports(tables: Path) -> set[int]:
    """The TCP ports that a network listens on. `tables` is a process's /proc/PID/net."""
    rows = (row.split() for table in tables.glob("tcp*") for row in table.read_text().splitlines())
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}

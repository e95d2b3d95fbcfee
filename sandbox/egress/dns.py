"""The sandbox's name server. It gives each name a loopback address, which then stands for it.

Guarantees: no query is forwarded, so none can leak data; and an address never changes its name.
"""

import socket
import threading
import zlib

from fumehood.lazy_regex import lazy_regex

PROXY_HOST = "127.0.0.2"
MAX_NAMES = 10_000
"""Later ones share `PROXY_HOST`, where a client must name its host in SNI or `Host`."""
_FIRST, _COUNT = 0x7F800000, 1 << 22  # 127.128.0.0/10, as in connect_shim.h.
_LABEL = lazy_regex(rb"[a-z0-9_-]{1,63}")
_MAX_NAME = 253


def usual_address(name: str, collisions: int = 0) -> str:
    """It is the same in every call, so a listener can be bound to it before any query."""
    return socket.inet_ntoa(
        (_FIRST + (zlib.crc32(name.encode()) + collisions) % _COUNT).to_bytes(4)
    )


class NameTable:
    """The names that one sandbox has looked up."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._addresses: dict[str, str] = {}
        self._lock = threading.Lock()

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def address_of(self, name: str) -> str:
        with self._lock:
            if name not in self._addresses and len(self._names) < MAX_NAMES:
                tried = (usual_address(name, collisions) for collisions in range(_COUNT))
                address = next(address for address in tried if address not in self._names)
                self._names[address], self._addresses[name] = name, address
            return self._addresses.get(name, PROXY_HOST)

    def answer(self, query: bytes) -> bytes | None:
        """None for what is no query. Only a host name's IPv4 address has a record."""
        end = query.find(b"\0", 12) + 5
        if not 17 <= end <= len(query) or query[2] & 0x80:
            return None
        name = _host_name(query[12 : end - 5]) if query[end - 4 : end - 2] == b"\0\1" else None
        header = query[:2] + b"\x85\x80\0\1\0" + bytes([bool(name)]) + bytes(4)
        if not name:
            return header + query[12:end]
        address = socket.inet_aton(self.address_of(name))
        return header + query[12:end] + b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + address


def _host_name(encoded: bytes) -> str | None:
    labels, start = [], 0
    while start < len(encoded) <= _MAX_NAME + 1:
        length = encoded[start]
        labels.append(label := encoded[start + 1 : start + 1 + length].lower())
        if len(label) != length or not _LABEL.fullmatch(label):
            return None
        start += 1 + length
    name = b".".join(labels).decode()
    try:  # As `parse_host` does: to the policy and to a resolver, `0x7f.1` is an address.
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        return name or None

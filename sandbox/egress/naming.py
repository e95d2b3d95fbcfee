"""Parsing and checking the host names and paths that a client gives, in SNI or a request."""

import contextlib
import ipaddress
import posixpath
import re
import socket
import ssl
from urllib.parse import unquote_to_bytes

from .contract import RefusedError
from .stream import ByteStream

_HOST_AND_PORT = re.compile(
    r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*)\.?)(?::([0-9]{1,5}))?"
)
_IPV4 = re.compile(r"\.".join([r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"] * 4))
_MAX_HELLO = 1 << 16
_LOCAL = frozenset({"localhost", "127.0.0.1"})
TLS_HANDSHAKE = b"\x16"


def parse_host(text: bytes, default_port: int) -> tuple[str, int]:
    found = _HOST_AND_PORT.fullmatch(text.decode("latin-1").lower()) if len(text) < 262 else None
    port = int(found[3] or default_port) if found else 0
    if not found or not 0 < port < 65536:
        raise RefusedError(400, "the request names no valid host and port")
    host = found[1] or found[2]
    try:  # One spelling for each address, so that what is judged is what is dialled.
        if found[1]:
            address = ipaddress.IPv6Address(host)
            return str(address.ipv4_mapped or address), port
        return socket.inet_ntoa(socket.inet_aton(host)), port
    except ValueError:
        raise RefusedError(400, "the request names no valid address") from None
    except OSError:
        return host, port


def is_address(host: str) -> bool:
    """In the spelling that `parse_host` gives. `1.2.3.999` is a name, which may resolve."""
    return ":" in host or bool(_IPV4.fullmatch(host))


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def must_agree(said: str, host: str, where: str) -> None:
    """Prevent domain fronting: an allowed name must not stand in for another on its server."""
    if said != host and {said, host} != _LOCAL:
        raise RefusedError(421, f"the connection is to {host}, but {where} names {said}")


def normal_target(target: bytes) -> bytes:
    """The path without `.` and `..`, so that the rules and the server read it alike."""
    path, mark, query = target.partition(b"?")
    if b"/." in path or b"//" in path:
        end = b"/" if path.endswith(b"/") else b""
        path = posixpath.normpath(b"/" + path.lstrip(b"/")).rstrip(b"/") + end or b"/"
    decoded = unquote_to_bytes(unquote_to_bytes(path))
    is_disguised = re.search(rb"[\\\0]|/\.\.?(/|;|$)", decoded.replace(b"#", b""))
    if not path.startswith(b"/") or b"#" in path or is_disguised:
        why = "the path hides a `..`, a backslash or the like, so it cannot be judged"
        raise RefusedError(400, why)
    return path + mark + query


async def server_name(client: ByteStream) -> str | None:
    """The SNI name in the TLS hello that comes next. The hello is left to be read again."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = note
    reader = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while len(seen) < _MAX_HELLO and (data := await client.receive()):
        seen += data
        incoming.write(data)
        with contextlib.suppress(ssl.SSLError):
            try:
                reader.do_handshake()
            except ssl.SSLWantReadError:
                continue
        break
    if not names:
        raise RefusedError(400, "this is no TLS hello that can be read")
    client.unread(seen)
    return names[0] and parse_host(names[0].encode(), 443)[0]

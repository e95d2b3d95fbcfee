"""The interface between the egress proxy and the code that knows the policy and the secrets."""

import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Protocol

from fumehood.frozen import frozen

from .trust import TrustStore

if TYPE_CHECKING:
    from .git.request import GitRequest

Headers = Sequence[tuple[bytes, bytes]]
Resolver = Callable[[str, int], list[str]]
ChannelHandler = Callable[[Any], Awaitable[int]]
"""It is given a `Channel`, of `channel.py`."""
Foreground = Callable[[Callable[[], Any]], Any]
"""Runs a function on the call's own thread, with its terminal and its clock paused."""


def host_and_port(host: str, port: int, usual: Sequence[int] = ()) -> str:
    return (f"[{host}]" if ":" in host else host) + ("" if port in usual else f":{port}")


MAX_BODY = 64 << 10
MAX_SIGNED_BODIES = 256 << 20
"""What one call's requests may hold together while they wait for `with_body`, or are sent."""
MAX_REWRITTEN = 16 << 20


@frozen
class Outbound:
    """A request; or, with no method, a whole connection that will not be looked into."""

    host: str
    port: int
    method: str | None = None
    target: bytes = b"/"
    headers: Headers = ()
    protected: bool = False
    """It will travel over verified TLS, or stay on this machine."""
    body: bytes | None = None
    """Only if the authorizer `reads_body`, and it has a stated length of `MAX_BODY` at most."""
    git: "GitRequest | None" = None
    """What it does to a repository, if the authorizer `reads_git`. With no method, it is by SSH."""


class Scrubber(Protocol):
    """Takes secrets out of a stream, and keeps its length."""

    def feed(self, data: bytes) -> bytes: ...
    def flush(self) -> bytes: ...
    def whole(self, data: bytes) -> bytes: ...


@frozen
class AllowedRequest:
    """A request that may be sent, with its secrets filled in."""

    target: bytes
    headers: Headers
    secrets: tuple[str, ...] = ()
    scrubber: Callable[[bool], Scrubber] | None = None
    """Makes one for each part of the response. It is told whether bytes may not be held back."""
    checked: Callable[[bytes], bytes] = bytes
    """Is given each piece of the body, or of a connection without TLS, and returns what is sent
    in its place. It may refuse the rest."""
    with_body: Callable[[bytes], "AllowedRequest"] | None = None
    """If given, the whole body is read first. What this returns for it is the request to send."""
    answered: Callable[[int, Headers], Callable[[bytes], bytes] | None] | None = None
    """Is told the response's status and headers. If it returns a function, the whole body, of
    `MAX_REWRITTEN` at most, is decompressed and goes through that before anything is scrubbed."""
    verbatim: bool = False
    """Ranges and compression are left as they are, although the response is scrubbed. An error or
    a redirect, which may quote the request, is still decompressed."""
    is_renewed: Callable[[Foreground | None], bool | None] | None = None
    """Whether the response, by what `answered` saw of it, rejected a secret that now has another
    value. It blocks only if given a `foreground`, and otherwise returns None rather than wait."""


class RefusedError(Exception):
    """A request is refused, with the HTTP status for its client."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status


class EgressAuthorizer(Protocol):
    """Decides what may be sent. Methods may raise `RefusedError`; only `admit` may block."""

    def inspects(self, host: str, port: int) -> bool:
        """Whether each request must be seen, so that TLS has to be opened."""

    def reads_body(self, host: str, port: int) -> bool:
        """Whether `admit` should be given a request's body too."""

    def reads_git(self, outbound: Outbound) -> bool:
        """Whether `admit` should be told what this request does to a repository."""

    def keeps_path(self, host: str, port: int) -> bool:
        """Whether a path goes out as it came, even if it `inspects`: it is signed, not judged."""

    def may_tunnel(self, host: str, port: int) -> bool:
        """Whether what is not HTTP may be admitted as a whole connection, even if it `inspects`."""

    def admit(self, outbound: Outbound, foreground: Foreground | None) -> AllowedRequest | None:
        """It blocks only if given a `foreground`, and otherwise returns None rather than wait."""

    def check_address(self, host: str, port: int, address: str) -> None: ...

    def connected(self, host: str, port: int, address: str) -> None:
        """Called before the first byte is sent."""

    def sending(self, outbound: Outbound, allowed: AllowedRequest) -> None: ...

    def failed(self, why: str) -> None:
        """The proxy turned something down, or could not get through, for a reason of its own."""


def system_resolver(host: str, port: int) -> list[str]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


@frozen
class Egress:
    """The egress proxy's settings for one call."""

    authorizer: EgressAuthorizer
    trust: TrustStore
    opens_tls: bool
    """Whether any host may be inspected, so that the sandbox must trust our authority."""
    endpoints: frozenset[tuple[str, int]] = frozenset()
    """The hosts, or their patterns, and ports that rules and secrets name. Each gets a listener."""
    host_ports: Mapping[int, str] = field(default_factory=dict)
    """The host's own ports that are reachable inside, with the name that each is judged by."""
    servers: Mapping[int, Callable[[int], socket.socket]] = field(default_factory=dict)
    """The ports that lead into other sandboxes, each with what connects to it there."""
    channels: Mapping[str, ChannelHandler] = field(default_factory=dict)
    """What serves each name of `channel.py`, on the proxy's loop. It returns the exit status."""
    proxies: Mapping[str, str] = field(default_factory=dict)
    """The host's `http`, `https` and `no` proxy settings."""
    check: Callable[[], bool] = lambda: True
    """Tells whether what has been received from the sandbox may be passed on."""
    resolver: Resolver = system_resolver
    timeout: float = 30
    """Seconds for a request's head, a pause in its body, a handshake, or a connection."""

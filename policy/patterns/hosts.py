"""`[METHOD ]host[:port][/path]`, as a pattern and as a target.

A pattern may have `public:` before its host. That name may then lead to public addresses only.
With one of git's methods the path is a repository, and `#ref` may follow: see `git.py`.
"""

import ipaddress
import posixpath
import re
import socket
from urllib.parse import unquote

from fumehood.frozen import frozen

from ..errors import PolicyError
from .git import GitPattern, GitTarget, is_git
from .paths import glob_matches, literals_of
from .wildcards import name_matches

_REGISTRIES = {
    "pypi": ("pypi.org", "files.pythonhosted.org"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "crates": ("crates.io", "index.crates.io", "static.crates.io"),
    "go": ("proxy.golang.org", "sum.golang.org"),
    "rubygems": ("rubygems.org", "index.rubygems.org"),
}
HOST_SETS = {
    **_REGISTRIES,
    "packages": tuple(host for hosts in _REGISTRIES.values() for host in hosts),
    "github": (
        *("github.com", "api.github.com", "codeload.github.com", "uploads.github.com"),
        *("raw.githubusercontent.com", "objects.githubusercontent.com"),
        "release-assets.githubusercontent.com",
    ),
}
"""Named sets of hosts, written as `set:NAME` where a `net` pattern goes."""
_SHAPE = re.compile(
    r"(?:(?P<method>[A-Za-z]+|\*)\s+)?(?:(?P<scheme>https?)://)?"
    r"(?P<host>\[[0-9A-Fa-f:.]+\]|[\w*.-]+)(?::(?P<port>[0-9]{1,5}|\*))?(?P<path>/\S*)?"
)
_SCHEME_PORTS = {"http": "80", "https": "443"}
SSH_PORT = "22"
_PUBLIC = re.compile(r"(?i)^(\S+\s+)?public:(?!(?:\d+|\*)(?:/|$))")  # `public:80` is a host.
LOCAL = ("localhost", "127.0.0.1")


def names_of(host: str) -> tuple[str, ...]:
    """This machine has two names, and a pattern that matches either matches both."""
    return LOCAL if host in LOCAL else (host,)


def _split(text: str) -> tuple[str | None, str, str | None, str | None]:
    found = _SHAPE.fullmatch(text)
    port = found and (found["port"] or _SCHEME_PORTS.get(found["scheme"]))
    if not found or (port and port != "*" and not 0 < int(port) < 65536):
        raise PolicyError(f"{text!r} is not of the form [METHOD ]host[:port][/path]")
    host = found["host"].lower().strip("[]").rstrip(".")
    if address := _address(host):
        host = str(address)
    else:
        try:
            host = host.encode("idna").decode()
        except UnicodeError:
            raise PolicyError(f"{text!r} has no valid host name") from None
    method = found["method"] and found["method"].upper()
    return method, host, port and port.lstrip("0"), found["path"]


def _split_git(text: str) -> tuple[str, str | None] | None:
    """The text without its ref, and that. None if it is not about git."""
    if not is_git("".join(text.upper().split(None, 1)[:1]), text) or len(text.split()) < 2:
        return None
    rest, mark, ref = text.partition("#")
    if re.search(r"ssh://|^\S+\s+[^/]*(@|:(?![\d*]))", re.sub(r"\[.*\]", "", rest)):
        raise PolicyError(f"{text!r} has a URL; write host[:port]/repository, for SSH too")
    return rest, ref if mark else None


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        if ":" in host:
            address = ipaddress.IPv6Address(host)
            return address.ipv4_mapped or address
        return ipaddress.IPv4Address(socket.inet_aton(host))  # Also reads 0x7f.1 and 2130706433.
    except (OSError, ValueError):
        return None


def _is_private(host: str) -> bool:
    address = _address(host)
    return not address.is_global if address else f".{host}".endswith(".localhost")


@frozen
class HostTarget:
    """A parsed network request."""

    method: str
    host: str
    port: str
    path: str
    private: bool
    git: GitTarget | None = None
    """What it does to a repository. `method` and `path` are still those of an HTTP request."""
    is_ssh_key: bool = False
    """It is where the user's SSH key would be used, so 22 is a usual port."""

    @classmethod
    def parse(cls, text: str) -> "HostTarget":
        if parts := _split_git(text):
            method, host, port, path = _split(parts[0])
            git = GitTarget.parse(method or "", path or "", parts[1])
            return cls("POST", host, port or "443", git.http_paths[0], _is_private(host), git)
        method, host, port, path = _split(text)
        path = posixpath.normpath("/" + unquote((path or "/").partition("?")[0]).lstrip("/"))
        return cls(method or "GET", host, port or "443", path, _is_private(host))

    @property
    def normalized_path(self) -> str:
        """Many servers take /Admin and /admin;x for /admin."""
        return re.sub("/+", "/", re.sub(";[^/]*", "", self.path.lower()))

    @property
    def denied_paths(self) -> list[str]:
        """A deny that matches any of these matches."""
        others = self.git.http_paths if self.git else ()
        return [self.normalized_path, *map(str.lower, others)]

    @property
    def index_text(self) -> str:
        """Contains the literals of every pattern that matches."""
        hosts = "".join(f"<{name}>" for name in names_of(self.host))
        paths = dict.fromkeys(
            (self.path, *self.denied_paths, *(self.git.http_paths if self.git else ()))
        )
        return f"{hosts}:{self.port}:{'/'.join(paths)}/"


class HostPattern:
    """A `net` pattern. A deny matches more: any port, private addresses, any letter case."""

    def __init__(self, text: str, *, denies: bool, asks: bool = False) -> None:
        plain = _PUBLIC.sub(r"\1", text)
        parts, self.git = _split_git(plain), None
        self.method, self.host, self.port, self.path = _split(parts[0] if parts else plain)
        if parts:
            self.git = GitPattern(self.method or "", self.path, parts[1], restricts=denies or asks)
            self.path = self.git.repository
        self.is_public = plain != text
        if self.is_public and (denies or _is_private(self.host)):
            raise PolicyError(f"{text!r}: `public:` is not for a deny, or for a private address")
        self._denies, self._asks = denies, asks
        self.is_detailed = self.method not in (None, "*") or self.path not in (None, "/**")
        if denies and self.path:
            self.path = self.path.lower()
        self.host_literals = f"<{self.host}>".split("*")
        if self.port not in (None, "*"):
            self.host_literals.append(f":{self.port}:")
        path_literals = literals_of(self.path) if self.is_detailed and self.path else []
        self.literals = self.host_literals + path_literals

    def matches_host(self, target: HostTarget) -> bool:
        if "*" in self.host and target.private and not self._denies:
            return False
        if self.port is None:
            port_fits = self._denies or target.port in _SCHEME_PORTS.values()
            means_ssh = self.git or target.is_ssh_key or (self._asks and target.git)
            port_fits |= target.port == SSH_PORT and bool(means_ssh)
        else:
            port_fits = self.port in ("*", target.port)
        return port_fits and any(name_matches(self.host, name) for name in names_of(target.host))

    def matches(self, target: HostTarget) -> bool:
        if self.git:
            return bool(target.git and self.matches_host(target) and self.git.matches(target.git))
        return (
            self.matches_host(target)
            and self.method in (None, "*", target.method)
            and (self.path is None or self._covers(self.path, target))
        )

    def _covers(self, glob: str, target: HostTarget) -> bool:
        paths = target.denied_paths if self._denies else [target.path]
        paths += target.git.http_paths if self._asks and target.git else ()
        return any(glob_matches(glob.rstrip("/"), path.rstrip("/")) for path in paths)

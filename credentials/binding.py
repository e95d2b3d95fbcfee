"""Where a secret may go: to which hosts, and in which place of a request."""

import re
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.lazy_regex import lazy_regex

from .errors import CredentialError

AUTHENTICATION_HEADERS = frozenset(
    {"authorization", "x-api-key", "api-key", "x-goog-api-key", "x-auth-token", "private-token"}
)
MIN_LENGTH, MAX_LENGTH = 4, 16_384
MARKER = lazy_regex(rb"\[fumehood:redacted:(\w+)\]")
"""What stands in the place of a redacted value."""
_HOST = lazy_regex(
    r"((?:\*\.(?=.*\.))?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?"
)
_RESERVED = lazy_regex(r"HOME|PATH|USER|SKILL_DIR|LD_.*|FUMEHOOD_.*|.*_PROXY", re.IGNORECASE)
_FRAMING = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})
# Scripts check for these, so a placeholder keeps them. They say nothing about the value.
_PREFIX = lazy_regex(
    r"github_pat_|gh[pousr]_|glpat-|sk-ant-(?:api\d\d-)?|sk-proj-|sk-or-|[sprw]k_(?:live|test)_|sk-"
    r"|xox[abprs]-|xapp-|hf_|npm_|pypi-|AIza|SG\.|lin_api_|ntn_|tvly-|gsk_|xai-"
)


@frozen
class Binding:
    """A secret's name, and the hosts and the places in a request that it may be sent in."""

    name: str
    hosts: tuple[str, ...] = ()
    """`HOST` or `HOST:PORT`. With none, the secret is for fumehood's own use, as a model's key."""
    headers: tuple[str, ...] = ()
    """If none of this, `query` and `form` is given, the usual authentication headers."""
    query: tuple[str, ...] = ()
    file: str = ""
    """A path in the private home that also holds the placeholder."""
    template: str = "{}"
    """That file's text, with `{}` for the placeholder."""
    form: tuple[str, ...] = ()
    """Fields of a token request. The value then goes to the first host, and its tokens to all."""
    token_path: str = ""
    """The one path there that may be sent the value."""
    aws: bool = False
    """It is an AWS key, which is never sent, and signs requests."""
    server: str = ""
    """It belongs to the login of this MCP server, and only the connection to that may use it."""

    def checked(self) -> "Binding":
        """Validated and normalised: a host may be typed as a URL, and in any letter case."""
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", self.name):
            # Perhaps a value was typed here, so it is not repeated.
            raise CredentialError(
                "a secret's name must be like GITHUB_TOKEN, and its value goes on standard input"
            )
        if _RESERVED.fullmatch(self.name):
            raise CredentialError(f"{self.name} means something else in a sandbox")
        hosts = tuple(re.sub(r"^https?://|\.?/?$", "", host.strip().lower()) for host in self.hosts)
        for host in hosts:
            found = _HOST.fullmatch(host)
            if not found or not 0 < int(found[2] or 1) < 65536:
                forms = "api.example.com, *.example.com or HOST:PORT"
                raise CredentialError(f"{host!r} is not like {forms}")
        headers = tuple(header.strip().lower().removesuffix(":") for header in self.headers)
        for place in (*headers, *self.query, *self.form):
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", place) or place in _FRAMING:
                raise CredentialError(
                    f"{place!r} is not a header or parameter that can hold a secret"
                )
        file = self.file.removeprefix("~/")
        if file and {"", ".", ".."} & set(file.split("/")):
            raise CredentialError("the file must be a path in the home folder, such as ~/.netrc")
        if "{}" not in self.template:
            raise CredentialError("the template needs {} where the placeholder goes")
        if self.aws and (headers or self.query or self.form or file):
            raise CredentialError(
                "an AWS key signs requests: it has no header, query, form or file"
            )
        if self.token_path and not (self.form and re.fullmatch(r"/[^\s?#]*", self.token_path)):
            raise CredentialError("a token path needs a form field, and is like /oauth/token")
        return replace(self, hosts=hosts, headers=headers, file=file)

    def covers(self, host: str, port: int) -> bool:
        """With no port, a host means 80 and 443."""
        for found in filter(None, map(_HOST.fullmatch, self.hosts)):
            name = found[1].strip("[]")
            same = name == host or {name, host} == {"localhost", "127.0.0.1"}
            below = name.startswith("*.") and host.endswith(name[1:])
            if (same or below) and port in ((int(found[2]),) if found[2] else (80, 443)):
                return True
        return False

    def is_sent_to(self, host: str, port: int, target: bytes) -> bool:
        """Whether the value itself may be in such a request."""
        if not self.form:
            return not self.aws and self.covers(host, port)
        is_path = self.token_path.encode() in (b"", target.partition(b"?")[0])
        return is_path and Binding(self.name, self.hosts[:1]).covers(host, port)

    def goes_in_header(self, name: str) -> bool:
        is_declared = self.headers or self.query or self.form
        return name in (self.headers if is_declared else AUTHENTICATION_HEADERS)


def checked_value(value: str) -> str:
    value = value.strip()
    if not MIN_LENGTH <= len(value) <= MAX_LENGTH:
        lengths = f"{MIN_LENGTH} to {MAX_LENGTH:,}"
        raise CredentialError(f"a secret's value must have {lengths} characters")
    if not value.isprintable():
        raise CredentialError("a secret's value must be one line, with no control characters")
    return value


def marker_of(name: str) -> bytes:
    return f"[fumehood:redacted:{name}]".encode()


def prefix_of(value: str) -> str:
    return found[0] if (found := _PREFIX.match(value)) and len(value) > len(found[0]) + 3 else ""

"""A package registry's login, and the requests that it serves.

Guarantees: a login serves only a GET or HEAD with no body, at its host and port, for a path that
every server takes to lie below one of its own.
"""

import re
from dataclasses import field
from urllib.parse import SplitResult, unquote

from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.sandbox import Outbound, host_and_port

NO_PASSWORDS = ("", "x-oauth-basic", "x-oauth-token", "x-token-auth", "api_token", "x")
"""With these, the username is the token."""
# A long run with a digit or several capitals among its letters. No word, and no UUID, has that.
_TOKEN = r"(?=[A-Za-z]*\d|(?:[a-z]*[A-Z]){4})[A-Za-z\d]{16,}"
_NOT_A_DOWNLOAD = rb"(?i)transfer.encoding|sec-websocket-key"


@frozen
class Login:
    """One password or token, for one host."""

    name: str
    host: str
    places: tuple[tuple[int, str], ...]
    """Ports, each with a path that has no slash at its end."""
    header: str
    placeholder: str
    value: str = field(repr=False)

    @property
    def binding(self) -> Binding:
        hosts = dict.fromkeys(host_and_port(self.host, port) for port, _ in self.places)
        return Binding(self.name, tuple(hosts), (self.header,) if self.header else ())

    def serves(self, request: Outbound) -> bool:
        """For a request to a host of its binding."""
        path, _, query = request.target.decode("latin-1").partition("?")
        if request.method not in ("GET", "HEAD") or "_method" in unquote(query):
            return False
        for name, value in request.headers:
            has_body = name.lower() == b"content-length" and value != b"0"
            if has_body or re.fullmatch(_NOT_A_DOWNLOAD, name):
                return False
        if re.search(r"[/\\]\.\.|%25|[\0-\x1f]", unquote(unquote(path))):
            return False
        return any(
            port == request.port and f"{path}/".startswith(f"{top}/") for port, top in self.places
        )


def has_token_in_path(url: SplitResult, known: str) -> bool:
    """No placeholder can stand there. `known` has what the user has declared to be no token."""
    return bool(url.query) or any(t not in known for t in re.findall(_TOKEN, unquote(url.path)))

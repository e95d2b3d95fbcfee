"""What the outer sandbox may reach through the egress proxy: its provider's login, and no more.

Guarantees: only a listed request passes, over verified TLS; all else is refused with no question.
"""

from collections.abc import Collection

from fumehood.runtime.state.audit import AuditLog
from fumehood.sandbox import AllowedRequest, Foreground, Outbound, RefusedError


class LoginAuthorizer:
    """`requests` are as in `POST auth.example.com/token`."""

    def __init__(self, requests: Collection[str], audit: AuditLog, conversation: str) -> None:
        self._requests, self._audit, self._conversation = requests, audit, conversation
        self._hosts = {request.split()[1].partition("/")[0] for request in requests}

    def inspects(self, host: str, port: int) -> bool:
        return port == 443 and host in self._hosts

    def reads_git(self, outbound: Outbound) -> bool:
        return False

    def reads_body(self, host: str, port: int) -> bool:
        return False

    def keeps_path(self, host: str, port: int) -> bool:
        return False

    def may_tunnel(self, host: str, port: int) -> bool:
        return False

    def admit(self, outbound: Outbound, foreground: Foreground | None) -> AllowedRequest:
        path = outbound.target.partition(b"?")[0].decode("latin-1")
        request = f"{outbound.method} {outbound.host}{path}"
        if not (outbound.protected and outbound.port == 443 and request in self._requests):
            raise RefusedError(403, "a wrapped program reaches only its model")
        self._audit.append("login", conversation=self._conversation, request=request)
        return AllowedRequest(outbound.target, outbound.headers)

    def check_address(self, host: str, port: int, address: str) -> None:
        """The certificate vouches for it, so a company's own resolver may name any."""

    def connected(self, host: str, port: int, address: str) -> None:
        """`admit` has logged it."""

    def sending(self, outbound: Outbound, allowed: AllowedRequest) -> None:
        """`admit` has logged it."""

    def failed(self, why: str) -> None:
        """The program shows the proxy's answer."""

"""Stopping a copy of a stored secret on its way to a host that the secret is not bound to.

Only a value that looks random counts. A refusal tells a command that it has sent the value, so with
any other it could try guesses as fast as it can upload them.
"""

from collections.abc import Callable
from itertools import groupby

from fumehood.credentials.fingerprints import Matcher
from fumehood.credentials.wrapped import joined
from fumehood.runtime.result import Denial
from fumehood.runtime.state.state import State
from fumehood.sandbox import Outbound, host_and_port

_RULE = 'sandbox  "The request has a copy of its value, and it is not bound to that host."'
_LINE = 80  # Of wrapped base64.
_MODEL_PROVIDERS = {"OPENAI_API_KEY": "api.openai.com", "ANTHROPIC_API_KEY": "api.anthropic.com"}


class CopyCheck:
    """Searches what one request or connection sends. It holds nothing back."""

    def __init__(
        self,
        state: State,
        matcher: Matcher,
        out: Outbound,
        subject: str,
        refusal: Callable[[Denial], Exception],
    ) -> None:
        self._state, self._matcher, self._out = state, matcher, out
        self._subject, self._refusal = subject, refusal
        self._tail = b""

    def __call__(self, data: bytes) -> bytes:
        """Returns `data`, unless a value ends in it."""
        window = self._tail + data
        self._tail = window[-2 * self._matcher.longest - _LINE :]
        found = self._matcher.find(window + b"\0" + flat if (flat := joined(window)) else window)
        for _, same in groupby(found, key=lambda match: match[:2]):
            names = {name for _, _, name in same}  # One value may be stored under several.
            if names.isdisjoint(self._bound()):
                raise self._refusal(self._denial(min(names)))
        return data

    def _denial(self, name: str) -> Denial:
        place = host_and_port(self._out.host, self._out.port, (80, 443))
        fix = f"if that host should have it: `fumehood secret set {name} --host {place}`"
        return Denial(self._subject, "secret", f"{name}@{place}", _RULE, fix)

    def _bound(self) -> set[str]:
        host, port = self._out.host, self._out.port
        return {
            b.name
            for b in (secret.binding for secret in self._state.secrets())
            if (b.covers(host, port) if b.hosts else _MODEL_PROVIDERS.get(b.name) == host)
        }

"""The placeholders that a call sees instead of secrets. The gate decides when to swap them.

Guarantees: a placeholder is random, and dies with its conversation; and it is swapped only toward
its secret's hosts, and only in the place that the binding names. Never in a body or a path.
"""

import base64
import binascii
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from urllib.parse import quote

from fumehood.lazy_regex import lazy_regex

from .vault import Secret

Headers = Sequence[tuple[bytes, bytes]]
_IN_USUAL = lazy_regex(rb'(?:[\w-]{1,20} )?(?:\w{1,10}="?)?\0"?')
_IN_DECLARED = lazy_regex(rb'(?:.*[ =:"])?\0(?:[ ;,"].*)?')
_BASIC = lazy_regex(rb"(?i)(basic +)([A-Za-z0-9+/=]+)")


class Placeholders:
    """One call's placeholders. `swap` is where a secret joins a request."""

    def __init__(self, offered: Iterable[Secret], given: Iterable[tuple[str, Secret]] = ()) -> None:
        """`given` already have their placeholders, which files of settings hold."""
        self._secrets = {secret.prefix + secrets.token_hex(18): secret for secret in offered}
        self._secrets |= given
        self.bound_to = lru_cache(maxsize=256)(self._bound_to)

    def __bool__(self) -> bool:
        return bool(self._secrets)

    @property
    def variables(self) -> dict[str, str]:
        return {secret.binding.name: text for text, secret in self._secrets.items()}

    @property
    def files(self) -> dict[str, str]:
        """By path in the private home. Several secrets may share a file, such as `.netrc`."""
        found: dict[str, str] = {}
        for text, secret in self._secrets.items():
            if file := secret.binding.file:
                line = secret.binding.template.replace("{}", text)
                found[file] = found.get(file, "") + line + "\n"
        return found

    @property
    def hosts(self) -> list[str]:
        return [host for secret in self._secrets.values() for host in secret.binding.hosts]

    def _bound_to(self, host: str, port: int) -> dict[bytes, Secret]:
        return {t.encode(): s for t, s in self._secrets.items() if s.binding.covers(host, port)}

    def carried(self, host: str, port: int, target: bytes, headers: Headers) -> dict[str, Secret]:
        """The secrets that `swap` would put into this request."""
        found: dict[str, Secret] = {}
        self.swap(host, port, target, headers, lambda s: found.setdefault(s.binding.name, s).entry)
        return found

    def swap(
        self,
        host: str,
        port: int,
        target: bytes,
        headers: Headers,
        value_of: Callable[[Secret], str],
    ) -> tuple[bytes, Headers]:
        """The request as it goes out. `value_of` is called just for the secrets that it carries."""
        for text, secret in self.bound_to(host, port).items():
            headers = [
                (name, _in_header(value, text, secret, value_of))
                if secret.binding.goes_in_header(name.lower().decode())
                else (name, value)
                for name, value in headers
            ]
            path, _, query = target.partition(b"?")
            wanted = {name.encode() + b"=" + text for name in secret.binding.query}
            if wanted.intersection(pairs := query.split(b"&")):
                value = quote(value_of(secret), safe="").encode()
                swapped = (p.replace(text, value) if p in wanted else p for p in pairs)
                target = path + b"?" + b"&".join(swapped)
        return target, headers


def _in_header(
    value: bytes, text: bytes, secret: Secret, value_of: Callable[[Secret], str]
) -> bytes:
    if text in value:
        # Padding would let a skill choose where a server's shortened echo cuts the value off.
        form = _IN_DECLARED if secret.binding.headers else _IN_USUAL
        start, _, end = value.partition(text)
        is_allowed = form.fullmatch(start + b"\0" + end)
        return start + value_of(secret).encode() + end if is_allowed else value
    if basic := _BASIC.fullmatch(value):
        try:
            parts = base64.b64decode(basic[2]).split(b":", 1)
        except binascii.Error:
            return value
        if text in parts:
            parts[parts.index(text)] = value_of(secret).encode()
            return basic[1] + base64.b64encode(b":".join(parts))
    return value

"""The placeholders that a call sees instead of secrets. The gate decides when to swap them.

Guarantees: a placeholder is random, and dies with its conversation; and it is swapped only toward
its secret's hosts, and only in the place that the binding names. Never in a path, and in a body
only by `schemes/`.
"""

import base64
import binascii
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from urllib.parse import quote

from fumehood.lazy_regex import lazy_regex

from .credential import Credential
from .vault import Secret

Headers = Sequence[tuple[bytes, bytes]]
_IN_USUAL = lazy_regex(rb'(?:[\w-]{1,20} )?(?:\w{1,10}="?)?\0"?')
_IN_DECLARED = lazy_regex(rb'(?:.*[ =:"])?\0(?:[ ;,"].*)?')
_BASIC = lazy_regex(rb"(?i)(basic +)([A-Za-z0-9+/=]+)")
KEY_ID = lazy_regex(rb"FUMEHOOD[0-9A-F]{12}")
"""What stands for the id of an AWS key."""


def key_id_for(placeholder: str) -> str:
    return "FUMEHOOD" + sha256(placeholder.encode()).hexdigest()[:12].upper()


class Placeholders:
    """One call's placeholders. `swap` is where a secret joins a request."""

    def __init__(self, offered: Iterable[Secret], given: Iterable[tuple[str, Secret]] = ()) -> None:
        """`given` already have their placeholders, which files of settings hold."""
        self._secrets = {secret.prefix + secrets.token_hex(18): secret for secret in offered}
        self.offered = self._secrets.copy()
        """By placeholder."""
        self._secrets |= given
        self.aws_keys = {key_id_for(t): t for t, s in self.offered.items() if s.binding.aws}
        """The placeholders of AWS keys, by those of their ids."""
        self.bound_to = lru_cache(maxsize=256)(self._bound_to)

    def __bool__(self) -> bool:
        return bool(self._secrets)

    @property
    def variables(self) -> dict[str, str]:
        """Of several AWS keys none is named here, since that one would win over `AWS_PROFILE`."""
        found = {secret.binding.name: text for text, secret in self._secrets.items()}
        if len(self.aws_keys) == 1:
            [(found["AWS_ACCESS_KEY_ID"], found["AWS_SECRET_ACCESS_KEY"])] = self.aws_keys.items()
        return found

    @property
    def files(self) -> dict[str, str]:
        """By path in the private home. Several secrets may share a file, such as `.netrc`."""
        found: dict[str, str] = {}
        for text, secret in self._secrets.items():
            if file := secret.binding.file:
                line = secret.binding.template.replace("{}", text)
                found[file] = found.get(file, "") + line + "\n"
        for key_id, text in self.aws_keys.items():
            name = self.offered[text].binding.name
            for profile in (name, "default") if name == "AWS" else (name,):
                lines = f"[{profile}]\naws_access_key_id={key_id}\naws_secret_access_key={text}\n"
                found[".aws/credentials"] = found.get(".aws/credentials", "") + lines
        return found

    @property
    def hosts(self) -> list[str]:
        return [host for secret in self._secrets.values() for host in secret.binding.hosts]

    def _bound_to(self, host: str, port: int) -> dict[bytes, Secret]:
        return {t.encode(): s for t, s in self._secrets.items() if s.binding.covers(host, port)}

    def carried(self, host: str, port: int, target: bytes, headers: Headers) -> dict[str, Secret]:
        """The secrets that `swap` would put into this request."""
        found: dict[str, Secret] = {}

        def note(secret: Secret) -> Credential:
            found[secret.binding.name] = secret
            return Credential("*")

        self.swap(host, port, target, headers, note)
        return found

    def swap(
        self,
        host: str,
        port: int,
        target: bytes,
        headers: Headers,
        value_of: Callable[[Secret], Credential],
    ) -> tuple[bytes, Headers]:
        """The request as it goes out. `value_of` is called just for the secrets that it carries."""
        for text, secret in self.bound_to(host, port).items():
            if not secret.binding.is_sent_to(host, port, target):
                continue
            headers = [
                (name, _in_header(value, text, secret, value_of))
                if secret.binding.goes_in_header(name.lower().decode())
                else (name, value)
                for name, value in headers
            ]
            path, _, query = target.partition(b"?")
            wanted = {name.encode() + b"=" + text for name in secret.binding.query}
            if wanted.intersection(pairs := query.split(b"&")):
                value = quote(value_of(secret).value, safe="").encode()
                swapped = (p.replace(text, value) if p in wanted else p for p in pairs)
                target = path + b"?" + b"&".join(swapped)
        return target, headers


def _in_header(
    value: bytes, text: bytes, secret: Secret, value_of: Callable[[Secret], Credential]
) -> bytes:
    if text in value:
        # Padding would let a skill choose where a server's shortened echo cuts the value off.
        form = _IN_DECLARED if secret.binding.headers else _IN_USUAL
        start, _, end = value.partition(text)
        is_allowed = form.fullmatch(start + b"\0" + end)
        return start + value_of(secret).value.encode() + end if is_allowed else value
    if basic := _BASIC.fullmatch(value):
        try:
            parts = base64.b64decode(basic[2]).split(b":", 1)
        except binascii.Error:
            return value
        if text in parts:
            real = value_of(secret)
            if parts == [text, text] and real.user:
                parts[0] = real.user.encode()
            parts[parts.index(text)] = real.value.encode()
            return basic[1] + base64.b64encode(b":".join(parts))
    return value

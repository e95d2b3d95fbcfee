"""Tokens and keys that a host issued in exchange for stored secrets, and their placeholders.

Guarantees: they exist in memory, for one conversation; the redactor knows each before its
placeholder is given out; and each may go only where all the secrets that obtained it are bound.
"""

import secrets
import threading
from collections.abc import Iterator
from dataclasses import field
from typing import Literal

from fumehood.frozen import frozen
from fumehood.lazy_regex import lazy_regex

from .binding import MAX_LENGTH
from .credential import JWT, Credential
from .errors import CredentialError
from .placeholders import key_id_for
from .redaction import Redactor, tokens_of
from .vault import Secret

MAX_ISSUED = 1000
MARK = lazy_regex(rb"fumehood-[0-9a-f]{36}")
Kind = Literal["access", "refresh", "aws"]


@frozen
class Issued:
    """One token or key. Its use is judged as a use of each of its `sources`."""

    placeholder: str
    kind: Kind
    sources: tuple[Secret, ...]
    credential: Credential | None = field(repr=False)
    """None if it has taken the place of its one source's value in the store."""

    def covers(self, host: str, port: int) -> bool:
        return all(source.binding.covers(host, port) for source in self.sources)


class IssuedTokens:
    """Those of one conversation."""

    def __init__(self) -> None:
        self._by_mark: dict[bytes, Issued] = {}
        self._by_key_id: dict[str, Issued] = {}
        self._by_value: dict[object, Issued] = {}
        self._lock = threading.Lock()

    def add(
        self,
        kind: Kind,
        sources: tuple[Secret, ...],
        credential: Credential,
        redactor: Redactor,
        *,
        is_stored: bool = False,
    ) -> str:
        """Returns its placeholder. That of a JWT keeps the claims, which clients read."""
        key = kind, tuple(s.entry for s in sources), is_stored or credential.value
        with self._lock:
            if key not in self._by_value and len(self._by_mark) >= MAX_ISSUED:
                raise CredentialError(f"a conversation may be issued {MAX_ISSUED:,} tokens")
            if len(credential.value) > MAX_LENGTH or not credential.value.isprintable():
                raise CredentialError("the reply has a token that is too long, or is not one line")
            name = sources[0].binding.name
            if credential.session_token:
                redactor.learn(f"{name}_TOKEN", credential.session_token, tokens_of(name))
            owner = {"access": tokens_of(name), "refresh": name, "aws": ""}[kind]
            redactor.learn(name if is_stored else f"{name}_TOKEN", credential.value, owner)
            if key not in self._by_value:
                mark, jwt = f"fumehood-{secrets.token_hex(18)}", JWT.fullmatch(credential.value)
                text = jwt[1] + mark if jwt and not is_stored else mark
                made = Issued(text, kind, sources, None if is_stored else credential)
                self._by_value[key] = self._by_mark[mark.encode()] = made
                if kind == "aws":
                    self._by_key_id[key_id_for(text)] = made
            return self._by_value[key].placeholder

    def found_in(self, data: bytes) -> Iterator[Issued | None]:
        """None for a placeholder that is not of this conversation."""
        return map(self._by_mark.get, dict.fromkeys(MARK.findall(data)))

    def with_key_id(self, key_id: str) -> Issued | None:
        return self._by_key_id.get(key_id)

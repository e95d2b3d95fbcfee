"""A request to a token endpoint, and its reply (RFC 6749). Both may be a form or JSON.

Guarantees: a value replaces a field only if the placeholder is all of that field; and a reply that
names a token, and cannot be read, is refused.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote_plus, unquote_plus

from ..credential import normal_key
from ..errors import CredentialError
from ..issued import Kind
from .documents import rewritten_json

_TOKENS: dict[str, Kind] = {
    "accesstoken": "access",
    "idtoken": "access",
    "token": "access",  # Container registries call it so.
    "refreshtoken": "refresh",
}
_FORM = re.compile(rb"[\w.%~+-]+=[^&\s]*(?:&[\w.%~+-]*(?:=[^&\s]*)?)*")
_NAMES_TOKEN = re.compile(rb"(?i)(?:access|refresh|id)[_-]?token")
_GRANT = re.compile(r"(?i)\W*(?:grant.?type|refresh.?token)")
_REJECTION = re.compile(rb"invalid_client|invalid_grant")


def fields_of(content_type: bytes, body: bytes) -> list[tuple[str, str]]:
    """Of a request: a form's fields, or the strings at the top of a JSON object."""
    kind = content_type.partition(b";")[0].strip().lower()
    if kind == b"application/x-www-form-urlencoded":
        return [_pair(part) for part in body.split(b"&")]
    try:
        document = json.loads(body) if kind == b"application/json" else None
    except (ValueError, RecursionError):
        return []
    pairs = document.items() if isinstance(document, dict) else ()
    return [(name, value) for name, value in pairs if isinstance(value, str)]


def with_values(content_type: bytes, body: bytes, values: Mapping[tuple[str, str], str]) -> bytes:
    """`values` has a new value for some of the pairs that `fields_of` gave."""
    if b"json" not in content_type.partition(b";")[0].lower():
        return _rewritten_form(body, lambda *pair: values.get(pair))
    document = json.loads(body)
    return json.dumps(document | {name: value for (name, _), value in values.items()}).encode()


def refresh_grant(target: bytes, body: bytes, fields: Sequence[tuple[str, str]]) -> str:
    """Its refresh token, if no server could read another grant into the request."""
    query = map(_pair, re.split(rb"[&;]", target.partition(b"?")[2]))
    grants = sorted(pair for pair in (*fields, *query) if _GRANT.match(pair[0]))
    match grants:
        case [("grant_type", "refresh_token"), ("refresh_token", token)] if b";" not in body:
            return token if set(grants) <= set(fields) else ""
    return ""


def without_tokens(body: bytes, placeholder_for: Callable[[Kind, str], str], status: int) -> bytes:
    """Of a reply, whatever type it claims to have."""

    def replaced(name: str, value: object) -> str | None:
        kind = _TOKENS.get(normal_key(name))
        return placeholder_for(kind, value) if kind and value and isinstance(value, str) else None

    def changes(fields: Mapping[str, object]) -> dict[str, str]:
        return {name: new for name, value in fields.items() if (new := replaced(name, value))}

    if (document := rewritten_json(body, changes)) is not None:
        return document
    if _FORM.fullmatch(body.strip()):
        return _rewritten_form(body.strip(), replaced)
    if status < 400 and _NAMES_TOKEN.search(body.replace(b"\0", b"")):
        raise CredentialError("the reply may hold a token, and is neither JSON nor a form")
    return body


def is_rejection(status: int, body: bytes) -> bool:
    return status == 400 and bool(_REJECTION.search(body))


def _pair(part: bytes) -> tuple[str, str]:
    name, _, value = part.decode("latin-1").partition("=")
    return unquote_plus(name), unquote_plus(value)


def _rewritten_form(body: bytes, replaced: Callable[[str, str], str | None]) -> bytes:
    def rewritten(part: bytes) -> bytes:
        new = replaced(*_pair(part))
        return part if new is None else part.partition(b"=")[0] + b"=" + quote_plus(new).encode()

    return b"&".join(map(rewritten, body.split(b"&")))

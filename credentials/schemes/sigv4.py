"""Signing a request anew with the real AWS key (Signature Version 4).

A client signs with a placeholder key. That signature is verified first, so the real key signs only
the request that the client meant, and in the canonical form that the client used.

Guarantees: the secret key is in no request; and a signature always covers the host.
"""

import hmac
import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes

from botocore.auth import UNSIGNED_PAYLOAD, S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from fumehood.frozen import frozen

from ..credential import Credential
from ..errors import CredentialError
from ..placeholders import Headers
from .aws_chunks import SIGNED_CHUNKS, ChunkSigner

_ALGORITHM = "AWS4-HMAC-SHA256"
_SCOPE = re.compile(r"(\w+)/(\d{8})/([\w-]*)/([\w-]+)/aws4_request", re.ASCII)
_TOKENS = ("X-Amz-S3session-Token", "X-Amz-Security-Token")
# The proxy may change or drop these.
_UNSIGNED = frozenset(
    [
        "accept-encoding",
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ]
)
_MISMATCH = (
    "an AWS request's signature does not match it: it was made with another secret key than the "
    "placeholder, or a rule with a path has had `//` or `..` taken out of its path"
)


class _Signer(SigV4Auth):  # type: ignore[misc,no-any-unimported]
    """botocore's, for the very headers and payload hash that it is given."""

    def headers_to_sign(self, request: Any) -> Any:
        return request.headers

    def payload(self, request: Any) -> Any:
        return request.context["payload"]


class _S3Signer(_Signer, S3SigV4Auth):  # type: ignore[misc,no-any-unimported]
    """The same, for a path that is signed as it is."""


_Form = tuple[type[_Signer], str, bool]
"""A signer, the path that it is given, and whether the query is encoded anew."""


@frozen
class Signed:
    """A request with the real signature."""

    target: bytes
    headers: Headers
    signature: str
    chunks: ChunkSigner | None


class SignedRequest:
    """A request that a client has signed, in its headers or as a presigned URL."""

    def __init__(self, method: str, target: bytes, headers: Headers) -> None:
        try:
            self._path, _, query = target.decode().partition("?")
            self._headers = [(name.decode(), value.decode()) for name, value in headers]
        except UnicodeDecodeError:
            raise CredentialError("an AWS request is not UTF-8 text") from None
        self._method, self._query = method, query.split("&") if query else []
        algorithm, _, rest = (self._header("authorization") or "").partition(" ")
        self._is_presigned = not algorithm
        if self._is_presigned:
            fields = {name.removeprefix("X-Amz-"): value for name, value in parse_qsl(query)}
            algorithm, self._time = fields.get("Algorithm", ""), fields.get("Date", "")
        else:
            fields = dict(re.findall(r"(\w+)=([^,\s]*)", rest))
            self._time = self._header("x-amz-date") or self._header("date") or ""
        if algorithm != _ALGORITHM:
            raise CredentialError(
                "only Signature Version 4 can be signed anew; for boto3's presigned URLs, "
                "pass Config(signature_version='s3v4')"
            )
        scope = _SCOPE.fullmatch(fields.get("Credential", ""))
        self._names = fields.get("SignedHeaders", "").split(";")
        if not scope or "host" not in self._names or not re.fullmatch(r"\d{8}T\d{6}Z", self._time):
            raise CredentialError("an AWS signature must have a scope, X-Amz-Date and the host")
        self._region, self.service, self._signature = (
            *scope.group(3, 4),
            fields.get("Signature", ""),
        )
        self._payload = self._header("x-amz-content-sha256")
        if self._payload is None and self._is_presigned and self.service.startswith("s3"):
            self._payload = UNSIGNED_PAYLOAD
        if (self._payload or "").startswith("STREAMING-AWS4") and not self._has_signed_chunks:
            raise CredentialError("an AWS event stream cannot be signed anew")

    @property
    def needs_body(self) -> bool:
        """Whether the signature covers a hash of the body that no header states."""
        return self._payload is None

    @property
    def _has_signed_chunks(self) -> bool:
        return self._payload in SIGNED_CHUNKS

    def signed(self, placeholder: str, key: Credential, body: bytes = b"") -> Signed:
        payload = self._payload or sha256(body).hexdigest()
        query = _without(self._query, "X-Amz-Signature")
        for form in self._forms():
            theirs = self._sign(Credential(placeholder), form, query, self._headers, payload)
            if hmac.compare_digest(theirs.encode(), self._signature.encode()):
                return self._signed_anew(key, form, query, payload)
        raise CredentialError(_MISMATCH)

    def _signed_anew(self, key: Credential, form: _Form, query: list[str], payload: str) -> Signed:
        dropped = {"authorization", *map(str.lower, _TOKENS)}
        headers = [(name, value) for name, value in self._headers if name.lower() not in dropped]
        is_express = self._header(_TOKENS[0]) or _without(query, _TOKENS[0]) != query
        token = [(_TOKENS[not is_express], key.session_token)] if key.session_token else []
        scope = f"{self._time[:8]}/{self._region}/{self.service}/aws4_request"
        names = set(self._names) - _UNSIGNED - dropped
        if not self._is_presigned:
            headers += token
            names |= {name.lower() for name, _ in token}
        listed, credential = ";".join(sorted(names)), f"{key.user}/{scope}"
        if self._is_presigned:
            added = {"X-Amz-Credential": credential, "X-Amz-SignedHeaders": listed, **dict(token)}
            query = _without(query, *added, *_TOKENS)
            query += [f"{name}={quote(value, safe='')}" for name, value in added.items()]
        signature = self._sign(key, form, query, headers, payload, sorted(names))
        if self._is_presigned:
            query.append(f"X-Amz-Signature={signature}")
        else:
            fields = f"Credential={credential}, SignedHeaders={listed}, Signature={signature}"
            headers.append(("Authorization", f"{_ALGORITHM} {fields}"))
        chunks = None
        if self._has_signed_chunks:
            signer, request = self._signer(_Signer, key), AWSRequest()
            request.context["timestamp"] = self._time
            chunks = ChunkSigner(
                lambda text: signer.signature(text, request), f"{self._time}\n{scope}", signature
            )
        target = self._path + ("?" + "&".join(query) if query else "")
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        return Signed(target.encode(), encoded, signature, chunks)

    def _forms(self) -> Iterator[_Form]:
        """S3 and most other services differ here, and so do clients in what they send as it is."""
        once = quote(unquote_to_bytes(self._path), safe="/~")
        for signer, path in ((_S3Signer, self._path), (_Signer, self._path), (_S3Signer, once)):
            yield from ((signer, path, is_encoded) for is_encoded in (False, True))

    def _signer(self, kind: type[_Signer], key: Credential) -> _Signer:
        return kind(Credentials(key.user, key.value), self.service, self._region)

    def _sign(
        self,
        key: Credential,
        form: _Form,
        query: Sequence[str],
        headers: Sequence[tuple[str, str]],
        payload: str,
        names: Sequence[str] = (),
    ) -> str:
        kind, path, is_encoded = form
        text = "&".join(query)
        params = parse_qsl(text, keep_blank_values=True) if is_encoded else None
        request = AWSRequest(self._method, f"https://host{path}?{text}", params=params)
        for name, value in headers:
            if name.lower() in (names or self._names):
                request.headers[name.lower()] = value  # This appends.
        request.context.update(timestamp=self._time, payload=payload)
        signer = self._signer(kind, key)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return str(signer.signature(text, request))

    def _header(self, name: str) -> str | None:
        return next((value for key, value in self._headers if key.lower() == name.lower()), None)


def _without(query: Sequence[str], *names: str) -> list[str]:
    return [pair for pair in query if unquote(pair.partition("=")[0]) not in names]

"""One request that was signed with the placeholder of an AWS key.

Guarantees: its real signature and session token are taken out of the response, and a new key in a
reply reaches the sandbox as a placeholder.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from fumehood.credentials import Credential, Placeholders, Secret, Stream, tokens_of
from fumehood.credentials.placeholders import KEY_ID, Headers
from fumehood.credentials.schemes import aws_replies
from fumehood.runtime.state.state import State
from fumehood.sandbox import AllowedRequest, Outbound, RefusedError

from .secret_values import SecretValues
from .token_use import Rewriter, header_of, refusing

_GONE = (
    "an AWS request was signed with the placeholder of an earlier call or conversation; "
    "sign it again, and remove cached keys such as ~/.aws/cli/cache"
)
_NO_RANGE = "a part of an object cannot be had from a host that has another secret besides AWS keys"


def key_id_in(out: Outbound) -> str | None:
    signed = header_of(out.headers, b"authorization") or out.target.partition(b"?")[2]
    return found[0].decode() if (found := KEY_ID.search(signed)) else None


class AwsUse:
    """As a `TokenUse`."""

    is_signed = True

    def __init__(
        self,
        state: State,
        placeholders: Placeholders,
        values: SecretValues,
        out: Outbound,
        key_id: str,
        owners: Collection[str],
    ) -> None:
        """`owners` are those of the values that the host may be sent."""
        self._owners = owners
        self._state, self._values, self._out = state, values, out
        issued = state.issued.with_key_id(key_id)
        if issued:
            self._placeholder, [self._secret] = issued.placeholder, issued.sources
        elif key_id in placeholders.aws_keys:
            self._placeholder = placeholders.aws_keys[key_id]
            self._secret = placeholders.offered[self._placeholder]
        else:
            raise RefusedError(400, _GONE)
        name, self._issued_key = self._secret.binding.name, issued.credential if issued else None
        if not self._secret.binding.covers(out.host, out.port):
            raise RefusedError(400, f"{name} cannot sign for {out.host}, which is not its host")
        self.carried: dict[str, Secret] = {} if issued else {name: self._secret}
        self.sources: dict[str, Secret] = {name: self._secret} if issued else {}
        self.rejected: dict[Secret, Credential] = {}

    def applied(self, allowed: AllowedRequest, values: Mapping[str, Credential]) -> AllowedRequest:
        from fumehood.credentials.schemes.sigv4 import SignedRequest

        out, key = self._out, self._issued_key or values[self._secret.binding.name]
        if not allowed.verbatim and header_of(out.headers, b"range"):
            raise RefusedError(400, _NO_RANGE)
        with refusing(400):
            request = SignedRequest(out.method or "", out.target, out.headers)

        def with_body(body: bytes) -> AllowedRequest:
            with refusing(400):
                signed = request.signed(self._placeholder, key, body)

            def checked(data: bytes) -> bytes:
                data = allowed.checked(data)
                with refusing(400):
                    return signed.chunks.feed(data) if signed.chunks else data

            return replace(
                allowed,
                target=signed.target,
                headers=signed.headers,
                scrubber=partial(self._scrubber, signed.signature, key),
                checked=checked,
                answered=partial(self._answered, request.service, key),
            )

        return replace(allowed, with_body=with_body) if request.needs_body else with_body(b"")

    def _scrubber(self, signature: str, key: Credential, urgent: bool) -> Stream:
        """A redirect or an error may quote a presigned URL, which would then work for anyone.

        S3's errors also have the canonical request as `47 45 54 ...`.
        """
        texts = {signature, key.session_token, quote(key.session_token, safe="")} - {""}
        owner = tokens_of(self._secret.binding.name)
        in_hex = (text.encode().hex(" ").encode() for text in texts)
        redactor = self._state.redactor.also(owner, signature.encode(), *in_hex)
        return Stream(redactor, same_length=True, eager=3 if urgent else 0, owners=self._owners)

    def _answered(
        self, service: str, key: Credential, status: int, headers: Headers
    ) -> Rewriter | None:
        def note_rejection(body: bytes) -> bytes:
            if aws_replies.is_rejection(header_of(headers, b"x-amzn-errortype") + body):
                self.rejected[self._secret] = key
                self._values.rejected(self._secret, key, self._out.host)
            return body

        if status in (400, 401, 403):
            return note_rejection if self.carried and self._secret.command else None
        return self._without_keys if aws_replies.may_issue(service, self._out.target) else None

    def _without_keys(self, body: bytes) -> bytes:
        with refusing(502):
            return aws_replies.without_keys(body, self._placeholder_for)

    def _placeholder_for(self, key: Credential) -> str:
        if not key.session_token:
            self._values.note(
                "AWS made a lasting access key. The call got a placeholder, which ends with this "
                "conversation; to keep such a key, make it outside"
            )
        return self._state.issued.add("aws", (self._secret,), key, self._state.redactor)

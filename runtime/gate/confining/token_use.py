"""What one request needs beyond a swap in a header: a form field, an issued token, a signature.

The authorizer judges `carried` and `sources` as uses of secrets, and only then calls `applied`.

Guarantees: whatever a host issues in reply to a secret reaches the sandbox as a placeholder, and
that goes only to hosts that all the secrets behind it are bound to.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from fumehood.credentials import Binding, Credential, CredentialError, Placeholders, Secret
from fumehood.credentials.issued import Issued, Kind
from fumehood.credentials.placeholders import Headers
from fumehood.credentials.schemes import oauth
from fumehood.runtime.state.state import State
from fumehood.sandbox import AllowedRequest, Outbound, RefusedError

from .secret_values import SecretValues

Rewriter = Callable[[bytes], bytes]
_UNAUTHENTICATED = b"16"
_FIELDS = {"access": ("token", "subject_token"), "refresh": ("refresh_token", "token"), "aws": ()}


@contextlib.contextmanager
def refusing(status: int) -> Iterator[None]:
    try:
        yield
    except CredentialError as error:
        raise RefusedError(status, str(error)) from None


def header_of(headers: Headers, name: bytes) -> bytes:
    return next((value for key, value in headers if key.lower() == name), b"")


class TokenUse:
    """One request's secrets and issued tokens, in its headers, query and form."""

    is_signed = False

    def __init__(
        self, state: State, placeholders: Placeholders, values: SecretValues, out: Outbound
    ) -> None:
        self._state, self._placeholders, self._values, self._out = state, placeholders, values, out
        self._request = (out.host, out.port, out.target, out.headers)
        self.carried = placeholders.carried(*self._request)
        """The stored secrets whose values it needs."""
        self.sources: dict[str, Secret] = {}
        """Those that obtained the tokens that it carries."""
        self.rejected: dict[Secret, Credential] = {}
        """What the host's answer has turned down."""
        self._type = header_of(out.headers, b"content-type")
        is_read = out.body and out.method == "POST"
        self._fields = oauth.fields_of(self._type, out.body or b"") if is_read else []
        self._in_form: dict[tuple[str, str], Secret | Credential] = {}
        self._in_headers: dict[Secret, tuple[str, Credential]] = {}
        for name, text in self._fields:
            self._find_in_field(name, text)
        for issued in state.issued.found_in(b"\n".join(value for _, value in out.headers)):
            if issued and issued.kind == "access" and issued.covers(out.host, out.port):
                self._find_in_headers(issued)

    def _find_in_field(self, name: str, text: str) -> None:
        place = self._request[:3]
        secret = self._placeholders.offered.get(text)
        if secret and name in secret.binding.form and secret.binding.is_sent_to(*place):
            self._in_form[name, text] = self.carried[secret.binding.name] = secret
        for issued in filter(None, self._state.issued.found_in(text.encode(errors="replace"))):
            is_place = text == issued.placeholder and name in _FIELDS[issued.kind]
            endpoints = [s.binding.is_sent_to(*place) for s in issued.sources if s.binding.form]
            if is_place and all(endpoints) and issued.covers(*place[:2]):
                self._in_form[name, text] = issued.credential or issued.sources[0]
                named = {source.binding.name: source for source in issued.sources}
                (self.sources if issued.credential else self.carried).update(named)

    def _find_in_headers(self, issued: Issued) -> None:
        secret = Secret(Binding("", issued.sources[0].binding.hosts), "", "", issued.placeholder)
        alone = Placeholders((), [(issued.placeholder, secret)])
        if issued.credential and alone.carried(*self._request):
            self._in_headers[secret] = issued.placeholder, issued.credential
            self.sources |= {source.binding.name: source for source in issued.sources}

    def applied(self, allowed: AllowedRequest, values: Mapping[str, Credential]) -> AllowedRequest:
        target, headers = self._placeholders.swap(*self._request, lambda s: values[s.binding.name])
        if tokens := self._in_headers:
            issued = Placeholders((), [(text, secret) for secret, (text, _) in tokens.items()])
            _, headers = issued.swap(*self._request[:2], target, headers, lambda s: tokens[s][1])
        answered = partial(self._answered, values)
        allowed = replace(allowed, target=target, headers=headers, answered=answered)
        if self._in_form:
            fields = {
                pair: (values[found.binding.name] if isinstance(found, Secret) else found).value
                for pair, found in self._in_form.items()
            }
            allowed = _with_body(
                allowed, oauth.with_values(self._type, self._out.body or b"", fields)
            )
        return allowed

    def _answered(
        self, values: Mapping[str, Credential], status: int, headers: Headers
    ) -> Rewriter | None:
        def reject() -> None:
            for name, secret in self.carried.items():
                self.rejected[secret] = values[name]
                self._values.rejected(secret, values[name], self._out.host)

        def rewritten(body: bytes) -> bytes:
            if oauth.is_rejection(status, body):
                reject()
            with refusing(502):
                return oauth.without_tokens(body, partial(self._placeholder_for, values), status)

        if status == 401 or header_of(headers, b"grpc-status") == _UNAUTHENTICATED:
            reject()
        is_token_request = self._in_form or any(s.binding.form for s in self.carried.values())
        return rewritten if is_token_request else None

    def _placeholder_for(self, values: Mapping[str, Credential], kind: Kind, token: str) -> str:
        issue = partial(self._state.issued.add, kind, redactor=self._state.redactor)
        if kind == "refresh" and (stored := self._refreshed()):
            text = issue((stored,), Credential(token), is_stored=True)
            if token != values[stored.binding.name].value:
                self._values.rotate(stored, token)
            return text
        return issue(tuple((self.carried | self.sources).values()), Credential(token))

    def _refreshed(self) -> Secret | None:
        """The stored refresh token, if it alone is the grant.

        Otherwise a call could send its own grant along, and have its own login stored.
        """
        out = self._out
        grant = oauth.refresh_grant(out.target, out.body or b"", self._fields)
        found = self._in_form.get(("refresh_token", grant))
        return found if isinstance(found, Secret) else None


def _with_body(allowed: AllowedRequest, body: bytes) -> AllowedRequest:
    """The body that the client sends is still checked, and this one goes in its place."""
    rest = [body]

    def checked(data: bytes) -> bytes:
        allowed.checked(data)
        return rest.pop() if rest else b""

    headers = [pair for pair in allowed.headers if pair[0].lower() != b"content-length"]
    headers.append((b"Content-Length", b"%d" % len(body)))
    return replace(allowed, headers=headers, checked=checked)

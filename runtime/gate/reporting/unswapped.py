"""Saying why a placeholder left as it is. Its host can only answer that the key is wrong."""

import base64
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fumehood.credentials import Binding, Placeholders
from fumehood.credentials.issued import IssuedTokens
from fumehood.credentials.placeholders import KEY_ID, key_id_for
from fumehood.runtime.result import Connection, hosts_of, listed
from fumehood.sandbox import AllowedRequest, Outbound, host_and_port

_SEARCHED = 64 << 10
_BASIC = re.compile(rb"\n(?i:basic) +(\S+)")
_PRESIGNED = re.compile(rb"(?:X-Amz-Credential|AWSAccessKeyId)=" + KEY_ID.pattern)
_UNAUTHORIZED = re.compile(rb"(?i)\b401\b|unauthori[sz]ed|invalid.token")
PRESIGNED = (
    "a presigned URL that is made in a sandbox works only in that call. "
    "To share one, make it outside."
)


def after_call(
    output: bytes, has_failed: bool, placeholders: Placeholders, connections: Sequence[Connection]
) -> Iterator[str]:
    """For where the proxy cannot look: the output, and hosts whose TLS is not opened."""
    if placeholders.aws_keys and _PRESIGNED.search(output):
        yield PRESIGNED
    is_refused = has_failed or _UNAUTHORIZED.search(output[-_SEARCHED:])
    used = {name for each in connections for name in each.secrets}
    for binding in (secret.binding for secret in placeholders.offered.values()):
        others = [each for each in connections if not binding.covers(each.host, each.port)]
        if binding.form and binding.name in used and others and is_refused:
            yield (
                f"the tokens that {binding.name} gets work only at {listed(binding.hosts)}, "
                f"and the call also reached {listed(hosts_of(others))}. If that needs one, "
                f"set {binding.name} again with one more --host."
            )


def explaining(
    allowed: AllowedRequest,
    out: Outbound,
    placeholders: Placeholders,
    issued: IssuedTokens,
    note: Callable[[str], None],
) -> AllowedRequest:
    """It searches the head now, and the start of the body as that passes."""
    place, start = host_and_port(out.host, out.port, (80, 443)), bytearray()

    def causes(data: bytes, in_body: bool) -> Iterator[tuple[str, str]]:
        for text, secret in placeholders.offered.items():
            binding = secret.binding
            if text.encode() in data or (binding.aws and key_id_for(text).encode() in data):
                yield binding.name, _cause(binding, out, place, in_body)
        for token in issued.found_in(data):
            if token is None:
                yield "a token", "it was issued in another conversation, so get a new one"
            elif unbound := [s for s in token.sources if not s.binding.covers(out.host, out.port)]:
                name = unbound[0].binding.name
                yield f"{name}'s token", f"set {name} again, with one more `--host {place}`"
            else:
                yield "a token", "it goes only in a usual header, over TLS, or in a token request"

    def search(data: bytes, *, in_body: bool) -> None:
        for name, cause in causes(data, in_body):
            note(f"{place} was sent the placeholder of {name}, and not the value: {cause}")

    def checked(data: bytes) -> bytes:
        data = allowed.checked(data)
        if len(start) < _SEARCHED:
            window = bytes(start[-100:]) + data[:_SEARCHED]
            start.extend(data[:_SEARCHED])
            search(window, in_body=True)
        return data

    parts = [allowed.target, *(value for _, value in allowed.headers)]
    for encoded in _BASIC.findall(b"\n".join(parts)):
        with contextlib.suppress(ValueError):
            parts.append(base64.b64decode(encoded))
    search(b"\n".join(parts), in_body=False)
    return allowed if out.method in ("GET", "HEAD") else replace(allowed, checked=checked)


def _cause(binding: Binding, out: Outbound, place: str, in_body: bool) -> str:
    again = f"set {binding.name} again with"
    if not binding.covers(out.host, out.port):
        return "that is not one of its hosts"
    if not out.protected:
        return "the request did not use TLS"
    if binding.aws:
        return "an AWS key only signs requests, with Signature Version 4"
    if not binding.is_sent_to(out.host, out.port, out.target):
        return f"it goes only to {binding.hosts[0]}{binding.token_path}, its first host"
    if in_body and binding.form:
        fields = " or ".join(binding.form)
        return f"it must be all of the field {fields}, in a POST with a length of 64 KiB at most"
    if in_body:
        return f"it was in the body. For a token request, {again} `--form FIELD`"
    if binding.form:
        return f"it was not in the form. For Basic authentication, {again} `--header authorization`"
    return f"it was not alone in one of its headers. To name its place, {again} --header or --query"

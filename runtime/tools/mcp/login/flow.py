"""Logs in to a remote server: OAuth's authorization code grant, with PKCE.

Guarantees: it is one call under the server's chain, so each request is judged, and its address
checked, as the server's own are; no redirect is followed; the code goes only to the token endpoint
of the issuer that answered; and the tokens go from this process to the keyring.
"""

import base64
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

from fumehood.credentials import checked_value
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Principal, Streams
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.gate.request import InProcessRequest
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.state import State
from fumehood.sandbox import Egress, RefusedError
from fumehood.sandbox.egress.download import DownloadLimits, Response, request_once

from ..entry import OAuth
from ..settings import McpServer
from .callback import Callback
from .discovery import JSON, Discovered, Issuer, Send, discover, failure, object_in
from .stored import ClientAuth, Grant, check_names_are_free, remove_login, store_login

_LIMITS = DownloadLimits(1 << 20, 30)
_MAX_PAGE = 8000
_HEADERS = {"User-Agent": "fumehood", "Accept": "application/json"}
_OWN_CLIENT = "register a client there, and give its --client-id and --port"


@frozen
class Options:
    """What the person has chosen. `show` is given the page at which they log in."""

    show: Callable[[str], object]
    client_id: str = ""
    client_secret: str = ""
    port: int = 0
    scopes: Sequence[str] = ()


@frozen
class _Client:
    id: str
    secret: str
    auth: ClientAuth


def log_in(caller: Gate, server: McpServer, options: Options) -> Result:
    name, entry = f"mcp:{server.name}", server.entry
    if server.problem or entry is None:
        raise FumehoodError(f"{name} cannot be used: {server.problem}")
    if not entry.url:
        raise FumehoodError(f"{name} is a local server; only one with a `url` has a login")
    if entry.has_authorization:
        raise FumehoodError(f"{name} has an Authorization header", fix="take that out of its entry")
    parts = urlsplit(entry.target)
    if parts.scheme != "https" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise FumehoodError(f"{name} would be sent its token unencrypted", fix="use https://")
    check_approved(caller.policies.current(), server.subjects)
    check_names_are_free(caller.state, server.name)

    def run(egress: Egress, _: Callable[[bytes], object]) -> Result:
        try:
            with explained():
                _log_in(partial(_send, egress), caller.state, server, options)
        except FumehoodError as error:
            return error.result
        return Result(outcome=Outcome.APPLIED, status=0)

    gate = caller.derive(Principal(others=server.subjects))
    return gate.call(InProcessRequest(None, f"log in to {entry.target}", Streams(), run_online=run))


def _send(egress: Egress, url: str, headers: Mapping[str, str], body: bytes | None) -> Response:
    pairs = [(name.encode(), value.encode()) for name, value in {**_HEADERS, **headers}.items()]
    try:
        return request_once(egress, url, pairs, body, _LIMITS)
    except RefusedError as error:
        why = failure(str(error).partition("\n")[0].rstrip("."))
        raise (FumehoodError(str(why), Outcome.REFUSED) if error.status == 403 else why) from None


def _log_in(send: Send, state: State, server: McpServer, options: Options) -> None:
    assert server.entry
    named = oauth if isinstance(oauth := server.entry.oauth, OAuth) else OAuth.model_validate({})
    found = discover(send, server.target, sse=server.entry.type == "sse")
    issuer, verifier = found.issuer, secrets.token_urlsafe(64)
    scopes = [*found.scopes, *options.scopes]
    if scopes and "offline_access" in (issuer.scopes_supported or ()):
        scopes.append("offline_access")
    scope = {"scope": " ".join(dict.fromkeys(scopes))} if scopes else {}
    with Callback(options.port or named.port) as callback:
        if client_id := options.client_id or named.client_id:
            client = _client(issuer, client_id, options.client_secret)
        else:
            client = _register(send, issuer, {"redirect_uris": [callback.url], **scope})
        options.show(_page(found, client, callback, verifier, scope))
        code = _code(issuer, callback.wait())
    # First, or the proxy would redact a token that is issued again.
    remove_login(state, server.name)
    fields = {"code": code, "code_verifier": verifier, "redirect_uri": callback.url}
    access, refresh = _exchange(send, found, client, fields)
    grant = Grant(
        version=1,
        url=server.target,
        resource=found.resource,
        token_endpoint=issuer.token_endpoint,
        client_id=client.id,
        client_auth=client.auth,
        refreshes=bool(refresh),
    )
    store_login(state, server.name, grant, checked_value(refresh or access), client.secret)


def _client(issuer: Issuer, client_id: str, secret: str, method: object = None) -> _Client:
    if not secret or method == "none":
        return _Client(client_id, "", "none")
    methods = [method] if method else issuer.token_endpoint_auth_methods_supported or ()
    in_form = "client_secret_post" in methods
    return _Client(client_id, secret, "client_secret_post" if in_form else "client_secret_basic")


def _register(send: Send, issuer: Issuer, fields: Mapping[str, object]) -> _Client:
    """RFC 7591."""
    if not issuer.registration_endpoint:
        raise failure(f"{issuer.issuer} registers no client by itself", _OWN_CLIENT)
    methods = issuer.token_endpoint_auth_methods_supported or ["none"]
    usable = (m for m in ("none", "client_secret_post") if m in methods)
    wanted = {
        "client_name": "fumehood",
        "application_type": "native",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": next(usable, "client_secret_basic"),
    }
    response = send(issuer.registration_endpoint, JSON, json.dumps({**wanted, **fields}).encode())
    made = object_in(response)
    if response.status not in (200, 201) or not (client_id := _text(made, "client_id")):
        raise failure(f"{issuer.issuer} registered no client: {_why(response)}", _OWN_CLIENT)
    method = made.get("token_endpoint_auth_method")
    return _client(issuer, client_id, _text(made, "client_secret"), method)


def _page(
    found: Discovered, client: _Client, callback: Callback, verifier: str, scope: Mapping[str, str]
) -> str:
    digest = hashlib.sha256(verifier.encode()).digest()
    fields = {
        "response_type": "code",
        "client_id": client.id,
        "redirect_uri": callback.url,
        "state": callback.state,
        "code_challenge": base64.urlsafe_b64encode(digest).decode().rstrip("="),
        "code_challenge_method": "S256",
        "resource": found.resource,
        **scope,
    }
    page, _, query = found.issuer.authorization_endpoint.partition("?")
    # The first of two values may win, and a `redirect_uri` would send the code elsewhere.
    if {name for name, _ in parse_qsl(query, True)} & {*fields, "scope", "request", "request_uri"}:
        raise failure(f"the address of its login page, {page}, sets a field of the login itself")
    if len(url := f"{page}?{query and f'{query}&'}{urlencode(fields)}") > _MAX_PAGE:
        raise failure(f"the address of its login page has over {_MAX_PAGE:,} characters")
    return url


def _code(issuer: Issuer, answer: Mapping[str, str]) -> str:
    """RFC 9207: nothing is believed of an answer from another issuer, not even its error."""
    is_named = "iss" in answer or issuer.authorization_response_iss_parameter_supported
    if is_named and answer.get("iss") != issuer.issuer:
        raise failure(f"the browser's answer is not from {issuer.issuer}")
    if "error" in answer or not answer.get("code"):
        raise failure(f"{issuer.issuer} said: {_error(answer) or 'nothing'}")
    return answer["code"]


def _exchange(
    send: Send, found: Discovered, client: _Client, fields: dict[str, str]
) -> tuple[str, str]:
    """The access token, and the refresh token if there is one."""
    fields = fields | {"grant_type": "authorization_code", "resource": found.resource}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    if client.auth == "client_secret_basic":
        pair = f"{quote_plus(client.id)}:{quote_plus(client.secret)}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    else:
        fields |= {"client_id": client.id}
        fields |= {"client_secret": client.secret} if client.secret else {}
    response = send(found.issuer.token_endpoint, headers, urlencode(fields).encode())
    tokens = object_in(response)
    if response.status != 200 or not (access := _text(tokens, "access_token")):
        raise failure(f"{found.issuer.issuer} gave no token: {_why(response)}")
    return access, _text(tokens, "refresh_token")


def _text(fields: Mapping[str, Any], key: str) -> str:
    return value if isinstance(value := fields.get(key), str) else ""


def _error(fields: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, (_text(fields, "error"), _text(fields, "error_description"))))


def _why(response: Response) -> str:
    return _error(object_in(response)) or f"HTTP status {response.status}"

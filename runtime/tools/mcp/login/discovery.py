"""Finds a remote server's authorization server (RFC 9728, RFC 8414). All that it reads is hostile.

Guarantees: every address that metadata names is plain https; a token is requested for this server
alone; and the token endpoint belongs to whoever shows the login page.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from mcp.client.auth.utils import (
    build_oauth_authorization_server_metadata_discovery_urls as issuer_urls,
    build_protected_resource_metadata_discovery_urls as resource_urls,
)
from pydantic import BaseModel, ValidationError

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.sandbox.egress.download import Response

Send = Callable[[str, Mapping[str, str], bytes | None], Response]
"""Takes a URL, headers, and the body of a POST. It follows no redirect."""
M = TypeVar("M", bound=BaseModel)
JSON = {"Content-Type": "application/json"}
_HTTPS = re.compile(
    r"https://([A-Za-z0-9.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?][\w%/:?@!&*+,;=.~-]*)?", re.ASCII
)
_MAX_URL = 2000
_CLIENT = {"name": "fumehood", "version": "1"}
_HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": _CLIENT}


class _Resource(BaseModel):
    resource: str
    authorization_servers: list[str]
    scopes_supported: list[str] | None = None


class Issuer(BaseModel):
    """An authorization server's metadata."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    authorization_response_iss_parameter_supported: bool | None = None


@frozen
class Discovered:
    """Where to log in, and what to ask for."""

    issuer: Issuer
    resource: str
    scopes: tuple[str, ...]


def failure(cause: str, fix: str = "") -> FumehoodError:
    return FumehoodError(f"no login was made: {shortened(cause, 500)}", Outcome.FAILED, fix)


def discover(send: Send, url: str, *, sse: bool) -> Discovered:
    hello = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": _HELLO})
    accept = JSON | {"Accept": "application/json, text/event-stream"}
    challenge = send(url, accept, None if sse else hello.encode()).challenge
    named, scope = (_parameter(challenge, name) for name in ("resource_metadata", "scope"))
    if named and _origin(named) != _origin(url):
        _check_https(named)
    if (found := _first(send, resource_urls(named, url), _Resource)) is None:  # As in 2025-03-26.
        found = _Resource(resource=url, authorization_servers=[_origin(url)])
    if not _covers(found.resource, url):
        raise failure(f"it asks for a token for {found.resource}, which is another server")
    if not found.authorization_servers:
        raise failure("it names no authorization server")
    issuer = _issuer(send, found.authorization_servers[0])
    return Discovered(issuer, found.resource, tuple(scope.split() or found.scopes_supported or ()))


def _issuer(send: Send, name: str) -> Issuer:
    _check_https(name)
    if (found := _first(send, issuer_urls(name, name), Issuer)) is None:
        fix = "if it takes a key, give that in a header: see `fumehood mcp add --help`"
        raise failure(f"{name} publishes no OAuth metadata", fix)
    if found.issuer.removesuffix("/") != name.removesuffix("/"):
        raise failure(f"the metadata of {name} is that of {found.issuer}")
    page, tokens = found.authorization_endpoint, found.token_endpoint
    for address in (page, tokens, found.registration_endpoint or page):
        _check_https(address)
    if "S256" not in (found.code_challenge_methods_supported or ()):
        raise failure(f"{name} does not support PKCE with S256")
    # Otherwise it could show another's login page, and collect the code. `iss` would reveal that.
    is_own_page = _origin(page) in (_origin(name), _origin(tokens))
    if not (is_own_page or found.authorization_response_iss_parameter_supported):
        raise failure(f"the code from {_origin(page)} would go to another host, {_origin(tokens)}")
    return found


def _first(send: Send, urls: Iterable[str], model: type[M]) -> M | None:
    for url in dict.fromkeys(urls):
        if (response := send(url, {}, None)).status == 200 and (fields := object_in(response)):
            try:
                return model.model_validate(fields)
            except ValidationError as error:
                raise failure(f"{url} has no valid `{error.errors()[0]['loc'][0]}`") from None
    return None


def object_in(response: Response) -> dict[str, Any]:
    try:
        found = json.loads(response.body)
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _parameter(challenge: str, name: str) -> str:
    found = re.search(rf'(?<![\w-]){name}=(?:"([^"]*)"|([^\s,]+))', challenge)
    return (found[1] or found[2] or "") if found else ""


def _check_https(url: str) -> None:
    if len(url) > _MAX_URL or not _HTTPS.fullmatch(url) or not _origin(url):
        raise failure(f"it names {shortened(url, 200)}, which is not a plain https address")


def _origin(url: str) -> str:
    """Empty if it is no URL."""
    try:
        parts = urlsplit(url)
        is_usual = parts.port == {"https": 443, "http": 80}.get(parts.scheme, 0)
    except ValueError:
        return ""
    return (
        f"{parts.scheme}://{parts.netloc.rpartition(':')[0] if is_usual else parts.netloc}".lower()
    )


def _covers(resource: str, url: str) -> bool:
    if _origin(resource) != _origin(url):
        return False
    wide, own = (urlsplit(one).path.removesuffix("/") + "/" for one in (resource, url))
    return own.startswith(wide)

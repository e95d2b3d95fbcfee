"""A stored login: its token is a secret, and a file says how to use that.

Guarantees: the file holds no token; a login serves only the server and URL that it was made for;
a refresh token is bound to the one path of its token endpoint; and no other secret is replaced.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.state.state import State

from ..settings import McpServer

ClientAuth = Literal["none", "client_secret_post", "client_secret_basic"]


class Grant(BaseModel):
    """All that is known of a login, but for its secrets."""

    version: int = Field(1, ge=1, le=1)
    url: str
    resource: str
    token_endpoint: str
    client_id: str
    client_auth: ClientAuth
    refreshes: bool
    """The secret is a refresh token. Otherwise it is the access token."""


@frozen
class Login:
    """A grant, with the names of its secrets."""

    grant: Grant
    secret: str
    client_secret: str
    lock: Path


def secret_names(server: str) -> tuple[str, str]:
    """Of the token, and of the client's secret."""
    name = re.sub(r"\W", "_", server).upper()
    return f"MCP_LOGIN_{name}", f"MCP_CLIENT_{name}"


def find_login(state: State, server: McpServer) -> Login | None:
    """An entry's own `Authorization` header wins."""
    file, names = _file(state, server.name), secret_names(server.name)
    if not server.entry or not server.entry.url or server.entry.has_authorization:
        return None
    try:
        grant = Grant.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        fix = f"fumehood mcp login {server.name}"
        raise FumehoodError(f"{file} is damaged, or too new", fix=fix) from None
    secret = state.vault.find(names[0])
    is_usable = grant.url == server.target and secret and secret.binding.server == server.name
    return Login(grant, *names, file.with_suffix(".lock")) if is_usable else None


def check_names_are_free(state: State, server: str) -> None:
    """`a-b` and `a.b` have the same, and the user may have a secret called MCP_CLIENT_ID."""
    for binding in (secret.binding for secret in state.secrets()):
        if binding.name in secret_names(server) and binding.server != server:
            message = f"the login would replace the secret {binding.name}"
            raise FumehoodError(message, fix="add the server under another name")


def store_login(state: State, server: str, grant: Grant, token: str, client_secret: str) -> None:
    name, client = secret_names(server)
    bindings = {Binding(name, (_place(grant.url),)): token}
    if grant.refreshes:
        hosts = tuple(dict.fromkeys(map(_place, (grant.token_endpoint, grant.url))))
        path = urlsplit(grant.token_endpoint).path or "/"
        bindings = {Binding(name, hosts, form=("refresh_token",), token_path=path): token}
        if grant.client_auth != "none":
            places = ("authorization",), (), "", "{}", ("client_secret",), path
            bindings[Binding(client, hosts, *places)] = client_secret
    for binding, value in bindings.items():
        store = state.vault.set(replace(binding, server=server), value).store
        state.audit.append("secret set", secret=binding.name, hosts=binding.hosts, store=store)
    (file := _file(state, server)).parent.mkdir(exist_ok=True)
    replace_file(file, grant.model_dump_json().encode())


def remove_login(state: State, server: str) -> bool:
    """Whether there was one."""
    names = [s.binding.name for s in state.secrets() if s.binding.server == server]
    for name in names:
        state.vault.remove(name)
        state.audit.append("secret removed", secret=name)
    if not state.vault.find(secret_names(server)[0]):  # Otherwise it is another server's.
        _file(state, server).unlink(missing_ok=True)
    return bool(names)


def _file(state: State, server: str) -> Path:
    return state.folder / "mcp" / f"{secret_names(server)[0].lower()}.json"


def _place(url: str) -> str:
    """With its port, since a bare host would also mean plain HTTP."""
    parts = urlsplit(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"

"""The MCP SDK's own server and authorization server, over TLS on loopback."""

import contextlib
import secrets
import socket
import threading

import uvicorn
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.shared.auth import OAuthToken

from . import until


@contextlib.contextmanager
def serving(net, app_at):
    """`app_at` is given the server's URL. Yields that."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://localhost:{listener.getsockname()[1]}"
        options = {"ssl_certfile": net.certificate, "timeout_graceful_shutdown": 1}
        running = uvicorn.Server(uvicorn.Config(app_at(url), log_config=None, **options))
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: running.started)
        try:
            yield url
        finally:
            running.should_exit = True
            thread.join()


class Accounts:
    """Says yes to every login. A refresh token works once."""

    def __init__(self, *, refreshes=True, method=None):
        self.refreshes, self.method = refreshes, method
        self.clients, self.codes, self.access, self.refresh, self.issued = {}, {}, {}, {}, []

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        if self.method:
            client.token_endpoint_auth_method = self.method
            client.client_secret = secrets.token_hex(20)
        self.clients[client.client_id] = client
        self.issued += filter(None, [client.client_secret])

    async def authorize(self, client, params):
        code, given = secrets.token_hex(16), params.model_dump(exclude={"state"})
        facts = {"code": code, "client_id": client.client_id, "expires_at": 2**33}
        self.codes[code] = AuthorizationCode(**given | facts)
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, grant, *_):
        access, refresh = secrets.token_hex(20), secrets.token_hex(20)
        facts = {"client_id": client.client_id, "scopes": grant.scopes, "resource": grant.resource}
        self.access[access] = AccessToken(token=access, **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh if self.refreshes else None)

    exchange_refresh_token = exchange_authorization_code

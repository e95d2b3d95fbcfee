"""Adds a login to the relay's requests, and refreshes its access token.

Only placeholders pass here. The egress proxy swaps them, and stores a rotated refresh token.
"""

import contextlib
import fcntl
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from urllib.parse import quote_plus

import anyio
import httpx2

from .stored import Login

_POLL_SECONDS = 0.05


class Bearer:
    """`send` is the relay's. Its options are those of `HttpRelay._completed`."""

    def __init__(self, login: Login, send: Callable[..., Awaitable[httpx2.Response]]) -> None:
        self._login, self._send, self._lock = login, send, anyio.Lock()
        self._token: str | None = None

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        if not self._login.grant.refreshes:
            return await self._send(request, bearer=self._login.secret)
        rejected = None
        while token := await self._other_than(rejected):
            request.headers["authorization"] = f"Bearer {token}"
            response = await self._send(request)
            if response.status_code != 401 or rejected:
                return response
            await response.aclose()
            rejected = token
        return httpx2.Response(401)

    async def _other_than(self, rejected: str | None) -> str | None:
        async with self._lock:
            if self._token == rejected:
                async with _locked(self._login.lock):
                    self._token = await self._refresh()
            return self._token

    async def _refresh(self) -> str:
        """Empty if the login has ended."""
        login, grant = self._login, self._login.grant
        fields = {"grant_type": "refresh_token", "resource": grant.resource}
        form, basic = {"refresh_token": login.secret}, {}
        if grant.client_auth == "client_secret_basic":
            basic[quote_plus(grant.client_id)] = login.client_secret
        else:
            fields["client_id"] = grant.client_id
            form |= {} if grant.client_auth == "none" else {"client_secret": login.client_secret}
        accept = {"accept": "application/json", "user-agent": "fumehood"}
        request = httpx2.Request("POST", grant.token_endpoint, data=fields, headers=accept)
        response = await self._send(request, form=form, basic=basic)
        body = await response.aread()
        if response.status_code in (400, 401):
            return ""
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if response.is_success and isinstance(token := json.loads(body)["access_token"], str):
                return token
        raise httpx2.ConnectError(f"its login was not renewed: HTTP status {response.status_code}")


@contextlib.asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    """A server that rotates refresh tokens may end the login if one is used twice."""
    with open(path, "w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await anyio.sleep(_POLL_SECONDS)
        yield

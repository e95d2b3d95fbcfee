"""Codex's subscription login, which is the program's own.

Guarantees: no API key and no refresh token of the host's enters the sandbox, so the host's login
is never rotated; and each token that the program has is kept out of calls and requests.
"""

import contextlib
import json

from fumehood.runtime.errors import FumehoodError

from ..program import Context
from .settings import Table, config_folder, document_at, parsed, table

REQUESTS = (
    *(f"POST auth.openai.com/api/accounts/deviceauth/{step}" for step in ("usercode", "token")),
    "POST auth.openai.com/oauth/token",  # Not `revoke`: a logout here would end the host's login.
    *(
        f"GET chatgpt.com/backend-api/wham/{p}"
        for p in ("usage", "accounts/check", "config/bundle")
    ),
)
_TOKENS = ("id_token", "access_token", "refresh_token")
_MAX_BYTES, _SHORTEST = 1 << 20, 12


def stored_key() -> str:
    stored = document_at(_file())
    return "" if _is_login(stored) else str(stored.get("OPENAI_API_KEY") or "")


def _file() -> str:
    return f"{config_folder()}/auth.json"


def _is_login(stored: Table) -> bool:
    return bool(table(stored, "tokens")) and stored.get("auth_mode") in (None, "chatgpt")


def _own(context: Context) -> Table:
    with contextlib.suppress(FumehoodError):
        return parsed(context.skeleton.read(_file(), _MAX_BYTES), _file())
    return {}


def seed_login(context: Context) -> None:
    """A login that was made here has a refresh token, and stays."""
    if not table(_own(context), "tokens").get("refresh_token"):
        context.skeleton.remove(_file())
        if context.upstream.takes_login and _is_login(stored := document_at(_file())):
            names = ("id_token", "access_token", "account_id")
            tokens = {name: stored["tokens"].get(name) for name in names} | {"refresh_token": ""}
            seed = {"auth_mode": "chatgpt", "last_refresh": stored.get("last_refresh")}
            context.skeleton.write(_file(), json.dumps(seed | {"tokens": tokens}).encode())
    learn_login(context)


def learn_login(context: Context) -> None:
    """The program replaces its tokens from time to time."""
    own = _own(context)
    for token in (own.get("OPENAI_API_KEY"), *map(table(own, "tokens").get, _TOKENS)):
        if isinstance(token, str) and len(token) >= _SHORTEST:
            context.attribution.learn_login(token)

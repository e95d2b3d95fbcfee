"""The subscription login, which is the program's own.

Guarantees: the host's refresh token and its MCP servers' tokens never enter, so nothing inside can
rotate the host's login; a login that the program has made is never replaced; and every token that
it has is known to the redactor.
"""

import contextlib
import json
import os
import threading
import time

from fumehood.runtime.errors import FumehoodError

from ...program import Context
from .documents import MAX_BYTES, document_at, parsed
from .sources import Json, Sources, part

_FILE, _KEY = ".credentials.json", "claudeAiOauth"
_LENT = ("accessToken", "expiresAt", "scopes", "subscriptionType", "rateLimitTier")
_VARIABLE = "CLAUDE_CODE_OAUTH_TOKEN"
_SHORTEST = 12


class Login:
    """Thread-safe. `variables` are for the program."""

    def __init__(self, context: Context, sources: Sources) -> None:
        self._context, self._hosts_file = context, f"{sources.config}/{_FILE}"
        (kept := context.private / "login").mkdir(0o700, exist_ok=True)
        context.skeleton.bind(folder := f"{sources.config}/login", kept)
        self._file, self._lock = f"{folder}/{_FILE}", threading.Lock()
        self._hosts_time: int | None = -1
        self.variables = {"CLAUDE_SECURESTORAGE_CONFIG_DIR": folder}
        if token := sources.variable(_VARIABLE):
            self.variables[_VARIABLE] = token
            self._learn({"accessToken": token})
        if (stored := self._stored()).keys() - {_KEY}:
            self._store(part(stored, _KEY))
        self.watch()
        login = part(self._stored(), _KEY)
        ends = login.get("expiresAt")
        has_ended = isinstance(ends, int | float) and ends < time.time() * 1000
        if has_ended and not (token or login.get("refreshToken")):
            context.note("Claude Code's login has expired. Use /login, or start it once outside.")

    def _stored(self) -> Json:
        with contextlib.suppress(FumehoodError):
            return parsed(self._context.skeleton.read(self._file, MAX_BYTES) or b"", _FILE)
        return {}

    def _store(self, login: Json) -> None:
        self._context.skeleton.write(
            self._file, json.dumps({_KEY: login} if login else {}).encode()
        )

    def _learn(self, login: Json) -> None:
        for token in (login.get("accessToken"), login.get("refreshToken")):
            if isinstance(token, str) and len(token) >= _SHORTEST and token.isprintable():
                self._context.attribution.learn_login(token)

    def watch(self) -> None:
        """Before anything of the program's is acted on. The host may have renewed its login too."""
        with self._lock:
            self._learn(own := part(self._stored(), _KEY))
            try:
                changed = os.stat(self._hosts_file).st_mtime_ns
            except OSError:
                changed = None
            if changed != self._hosts_time and not own.get("refreshToken"):
                with contextlib.suppress(FumehoodError):  # It is being written.
                    hosts = part(document_at(self._hosts_file), _KEY)
                    self._learn(lent := {key: hosts[key] for key in _LENT if key in hosts})
                    self._store(lent)
                    self._hosts_time = changed

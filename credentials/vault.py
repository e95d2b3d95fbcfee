"""Secrets: their bindings in SQLite, and their values in a keyring.

Guarantees: a value is never stored in plain text, and is fetched only when it is asked for by name.
"""

import contextlib
import json
import os
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from fumehood.frozen import frozen

from .binding import Binding, checked_value, prefix_of
from .errors import CredentialError, StoreError

PASSWORD_VARIABLE = "FUMEHOOD_KEYRING_PASSWORD"
KEYRING_SECONDS = 15
SCHEMA = (
    # Version 1.
    """
    CREATE TABLE secrets (
        name TEXT PRIMARY KEY,
        binding TEXT NOT NULL,   -- JSON
        prefix TEXT NOT NULL,    -- a well-known one, such as ghp_
        store TEXT NOT NULL,     -- system or encrypted
        entry TEXT NOT NULL,     -- its name there, which is new for each value
        sent INTEGER NOT NULL    -- whether a host has ever been sent it
    );
    """,
)
_SERVICE = "fumehood"

AskPassword = Callable[[bool], str]
"""Asks the person for the encrypted store's password. It is told whether the store is new."""


@frozen
class Secret:
    """A stored secret's metadata, without its value."""

    binding: Binding
    prefix: str
    store: str
    entry: str
    sent: bool = False


class _Keyring(Protocol):
    def get_password(self, service: str, username: str) -> str | None: ...
    def set_password(self, service: str, username: str, password: str) -> None: ...
    def delete_password(self, service: str, username: str) -> None: ...


class Vault:
    """Stores, lists, fetches and removes secrets."""

    def __init__(
        self,
        folder: Path,
        database: Callable[[], sqlite3.Connection],
        ask_password: AskPassword | None = None,
        keyring_seconds: float = KEYRING_SECONDS,
    ) -> None:
        self._file, self._database = folder / "secrets.sealed", database
        self._ask_password, self._seconds = ask_password, keyring_seconds
        self._lock = threading.Lock()

    def secrets(self) -> list[Secret]:
        query = "SELECT binding, prefix, store, entry, sent FROM secrets ORDER BY name"
        return [Secret(_binding(text), *rest) for text, *rest in self._database().execute(query)]

    def find(self, name: str) -> Secret | None:
        return next((secret for secret in self.secrets() if secret.binding.name == name), None)

    def needs_password(self, secret: Secret) -> bool:
        """Whether fetching it may ask the person something."""
        asks = self._ask_password is not None and not os.environ.get(PASSWORD_VARIABLE)
        return secret.store == "encrypted" and asks

    def value(self, secret: Secret) -> str:
        with self._lock:
            value = self._keyring(secret.store).get_password(_SERVICE, secret.entry)
        if value is None:
            name = secret.binding.name
            cause = f"the {secret.store} store no longer has {name}"
            raise StoreError(cause, f"fumehood secret set {name}")
        return value

    def set(self, binding: Binding, value: str) -> Secret:
        """A new value gets a new entry, so that it can never be sent by an old binding."""
        binding, value = binding.checked(), checked_value(value)
        old, entry = self.find(binding.name), f"{binding.name} {os.urandom(6).hex()}"
        store = "encrypted" if os.environ.get(PASSWORD_VARIABLE) else "system"
        try:
            self._keyring(store).set_password(_SERVICE, entry, value)
        except StoreError:
            if store == "encrypted" or self._ask_password is None:
                raise
            store = "encrypted"
            self._keyring(store).set_password(_SERVICE, entry, value)
        secret = Secret(binding, prefix_of(value), store, entry, bool(old and old.sent))
        row = (binding.name, json.dumps(asdict(binding)), secret.prefix, store, entry, secret.sent)
        self._database().execute("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?, ?, ?, ?)", row)
        if old:
            with contextlib.suppress(StoreError):  # It may be in a store that is locked.
                self._keyring(old.store).delete_password(_SERVICE, old.entry)
        return secret

    def mark_sent(self, secret: Secret) -> None:
        if not secret.sent:
            self._database().execute("UPDATE secrets SET sent = 1 WHERE entry = ?", (secret.entry,))

    def remove(self, name: str) -> None:
        if (secret := self.find(name)) is None:
            raise CredentialError("there is no secret of that name")
        self._keyring(secret.store).delete_password(_SERVICE, secret.entry)
        self._database().execute("DELETE FROM secrets WHERE entry = ?", (secret.entry,))

    def _keyring(self, store: str) -> _Keyring:
        if store == "encrypted":
            return self._encrypted
        from .system_keyring import SystemKeyring

        return SystemKeyring(self._seconds)

    @cached_property
    def _encrypted(self) -> _Keyring:
        from .encrypted import EncryptedKeyring

        return EncryptedKeyring(self._file, self._password)

    def _password(self) -> str:
        password = os.environ.get(PASSWORD_VARIABLE)
        if not password and self._ask_password:
            password = self._ask_password(not self._file.exists())
        if not password:
            raise StoreError("the encrypted store is locked", f"set {PASSWORD_VARIABLE}")
        return password


def _binding(text: str) -> Binding:
    stored = json.loads(text).items()
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored}
    return Binding(**fields)

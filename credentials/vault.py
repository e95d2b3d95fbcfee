"""Secrets: their bindings in SQLite, and their values in a keyring or behind a command.

Guarantees: a value is never stored in plain text; and a store is opened only for a secret that is
asked for by name. While it is open, its secrets that have no fingerprint get one.
"""

import contextlib
import json
import os
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import asdict, astuple, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fumehood.frozen import frozen

from .binding import Binding, checked_value, prefix_of
from .credential import Credential, aws_key, aws_text
from .errors import CredentialError, StoreError
from .redaction import Redactor

if TYPE_CHECKING:
    from .command import Launch, SecretCommand
    from .fingerprint_file import FingerprintFile
    from .fingerprints import Fingerprint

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
    # Version 2. A binding may also have `form`, `token_path`, `aws` and `server`.
    """
    ALTER TABLE secrets ADD COLUMN command TEXT NOT NULL DEFAULT '';  -- if the store is `command`
    """,
)
MAX_COMMAND = 4096
SEALED = "secrets.sealed"
_SERVICE = "fumehood"
_FINGERPRINTS = "secrets.fingerprints"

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
    command: str = ""
    """The shell line that prints its value, which is then in no store."""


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
        self._file, self._database = folder / SEALED, database
        self._ask_password, self._seconds = ask_password, keyring_seconds
        self._lock = threading.Lock()
        self._commands: dict[str, SecretCommand] = {}

    def secrets(self) -> list[Secret]:
        query = "SELECT binding, prefix, store, entry, sent, command FROM secrets ORDER BY name"
        return [Secret(_binding(text), *rest) for text, *rest in self._database().execute(query)]

    def entries(self) -> set[str]:
        """The `entry` of each secret. Quicker than `secrets`, for a check on every request."""
        return {entry for (entry,) in self._database().execute("SELECT entry FROM secrets")}

    def find(self, name: str) -> Secret | None:
        return next((secret for secret in self.secrets() if secret.binding.name == name), None)

    def needs_password(self, secret: Secret) -> bool:
        """Whether fetching it may ask the person something."""
        asks = self._ask_password is not None and not os.environ.get(PASSWORD_VARIABLE)
        return secret.store == "encrypted" and asks

    def uncovered(self) -> list[Secret]:
        """Those that `cover` has yet to see, or whose fingerprint ended with the last restart."""
        known = self._fingerprints.entries()
        return [secret for secret in self.secrets() if secret.entry not in known]

    def cover(self) -> None:
        """Open the stores of the uncovered secrets, and give each a fingerprint."""
        self._update_fingerprints({})
        errors = []
        for store in sorted({secret.store for secret in self.uncovered() if not secret.command}):
            try:
                self._cover(store)
            except StoreError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _cover(self, store: str) -> None:
        with self._lock:
            values = {
                secret: self._keyring(store).get_password(_SERVICE, secret.entry)
                for secret in self.uncovered()
                if secret.store == store
            }
        if found := {s: _credential(s.binding, text).value for s, text in values.items() if text}:
            self._update_fingerprints(found)

    def _cover_while_open(self, store: str) -> None:
        with contextlib.suppress(StoreError, OSError):  # `doctor` lists what is left.
            self._cover(store)

    def command_of(self, secret: Secret) -> "SecretCommand":
        from .command import SecretCommand

        if secret.entry not in self._commands:
            made = SecretCommand(secret.binding.name, secret.command, aws=secret.binding.aws)
            self._commands.setdefault(secret.entry, made)
        return self._commands[secret.entry]

    def run_command(self, secret: Secret, launch: "Launch") -> Credential:
        """Unless its last value still holds. A new one gets a fingerprint."""
        return self.command_of(secret).fetch(launch, lambda new: self._remember(secret, new.value))

    def _remember(self, secret: Secret, value: str) -> None:
        query = "UPDATE secrets SET prefix = ? WHERE entry = ?"
        self._database().execute(query, (prefix_of(value), secret.entry))
        with contextlib.suppress(OSError):  # `doctor` lists what has none.
            self._update_fingerprints({secret: value})

    def rotate(self, secret: Secret, value: str) -> Credential:
        """Its host has replaced the value, and the old one may be void. The binding stays."""
        new = Credential(checked_value(value))
        if secret.command:
            self.command_of(secret).keep(new)
        elif any(secret.entry == each.entry for each in self.secrets()):
            with self._lock:
                self._keyring(secret.store).set_password(_SERVICE, secret.entry, new.value)
        self._remember(secret, new.value)
        return new

    def value(self, secret: Secret) -> Credential:
        """Of a secret that has no command."""
        with self._lock:
            value = self._keyring(secret.store).get_password(_SERVICE, secret.entry)
        if value is None:
            name = secret.binding.name
            cause = f"the {secret.store} store no longer has {name}"
            raise StoreError(cause, f"fumehood secret set {name}")
        self._cover_while_open(secret.store)
        return _credential(secret.binding, value)

    def set(self, binding: Binding, value: str) -> Secret:
        """A new value gets a new entry, so that it can never be sent by an old binding."""
        binding, entry = binding.checked(), _new_entry(binding)
        text = aws_text(aws_key(value)) if binding.aws else checked_value(value)
        store = "encrypted" if os.environ.get(PASSWORD_VARIABLE) else "system"
        try:
            self._keyring(store).set_password(_SERVICE, entry, text)
        except StoreError:
            if store == "encrypted" or self._ask_password is None:
                raise
            store = "encrypted"
            self._keyring(store).set_password(_SERVICE, entry, text)
        value = _credential(binding, text).value
        secret = self._replace(Secret(binding, prefix_of(value), store, entry), value)
        self._cover_while_open(store)
        return secret

    def set_command(self, binding: Binding, line: str) -> Secret:
        """It is not run yet, and no store is needed."""
        binding, line = binding.checked(), line.strip()
        if not 0 < len(line) <= MAX_COMMAND or not line.isprintable():
            raise CredentialError(f"a command must be one line of 1 to {MAX_COMMAND:,} characters")
        return self._replace(Secret(binding, "", "command", _new_entry(binding), command=line), "")

    def _replace(self, secret: Secret, value: str) -> Secret:
        binding, old = secret.binding, self.find(secret.binding.name)
        secret = replace(secret, sent=bool(old and old.sent))
        row = (binding.name, json.dumps(asdict(binding)), *astuple(secret)[1:])
        self._database().execute("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._update_fingerprints({secret: value} if value else {})
        if old and not old.command:
            with contextlib.suppress(StoreError):  # It may be in a store that is locked.
                self._keyring(old.store).delete_password(_SERVICE, old.entry)
        return secret

    def mark_sent(self, secret: Secret) -> None:
        if not secret.sent:
            self._database().execute("UPDATE secrets SET sent = 1 WHERE entry = ?", (secret.entry,))

    def remove(self, name: str) -> None:
        if (secret := self.find(name)) is None:
            raise CredentialError("there is no secret of that name")
        if not secret.command:
            self._keyring(secret.store).delete_password(_SERVICE, secret.entry)
        self._database().execute("DELETE FROM secrets WHERE entry = ?", (secret.entry,))
        self._update_fingerprints({})
        if not secret.command:
            self._cover_while_open(secret.store)

    def fingerprint_of(self, secret: Secret) -> "Fingerprint | None":
        return self._fingerprints.entries().get(secret.entry)

    def _update_fingerprints(self, values: dict[Secret, str]) -> None:
        named = {secret.entry: (secret.binding.name, value) for secret, value in values.items()}
        self._fingerprints.update(named, lambda: {secret.entry for secret in self.secrets()})

    @cached_property
    def _fingerprints(self) -> "FingerprintFile":
        return _fingerprint_file(self._file.with_name(_FINGERPRINTS))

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


def redactor_in(folder: Path) -> Redactor:
    """For the secrets that are stored there, now or later. It opens no store."""
    path = folder / _FINGERPRINTS
    name, file = str(path), cache(partial(_fingerprint_file, path))
    return Redactor(lambda: file().matcher() if os.access(name, os.F_OK) else None)


def _fingerprint_file(path: Path) -> "FingerprintFile":
    from .fingerprint_file import FingerprintFile  # Most calls have no secret.

    return FingerprintFile(path)


def _new_entry(binding: Binding) -> str:
    return f"{binding.name} {os.urandom(6).hex()}"


def _credential(binding: Binding, text: str) -> Credential:
    return aws_key(text) if binding.aws else Credential(text)


@lru_cache(maxsize=256)
def _binding(text: str) -> Binding:
    stored = json.loads(text).items()
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored}
    return Binding(**fields)

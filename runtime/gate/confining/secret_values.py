"""The values of the secrets that one call has needed so far.

Guarantees: the redactor knows a value before anyone else does; and a command runs for a request
that does not carry its secret only if no fingerprint can tell what it gave before.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from fumehood.credentials import Credential, CredentialError, Secret, StoreError
from fumehood.runtime.state.state import State
from fumehood.sandbox import Foreground, RefusedError

_RETRY_SECONDS = 30  # Clients repeat a failed request, and a command may take a minute to fail.


class SecretValues:
    """Whatever takes a `foreground` blocks only if given one, and otherwise returns None."""

    def __init__(self, state: State, ended: threading.Event, note: Callable[[str], None]) -> None:
        self._state, self._ended, self.note = state, ended, note
        self._values: dict[str, Credential] = {}
        self._failures: dict[str, tuple[StoreError, float]] = {}
        self._watched: set[str] = set()

    def lend(self, name: str, value: str) -> None:
        self._values[name] = Credential(value)
        self._state.redactor.learn(name, value)

    def get(self, secret: Secret, foreground: Foreground | None) -> Credential | None:
        name, vault = secret.binding.name, self._state.vault
        if secret.command:
            if found := vault.command_of(secret).current():
                return self._state.learnt(secret, found)
        elif name in self._values and not secret.binding.form:  # Another call may rotate that.
            return self._values[name]
        error, until = self._failures.get(name, (None, 0))
        if time.monotonic() >= until:
            if foreground is None:
                return None
            try:
                fetch = partial(self._state.credential, secret, self._ended.is_set)
                self._values[name] = foreground(fetch) if vault.needs_password(secret) else fetch()
                return self._values[name]
            except StoreError as caught:
                error, wait = caught, _RETRY_SECONDS if secret.command else math.inf
                self._failures[name] = error, time.monotonic() + wait
        raise RefusedError(502, f"{name} cannot be had: {error}; {error and error.fix}")

    def watch(self, secret: Secret, foreground: Foreground | None) -> bool | None:
        """Have it redacted from what its host sends. No host was ever sent an AWS key."""
        name = secret.binding.name
        if name in self._values or name in self._watched or secret.binding.aws:
            return True
        if secret.command and (fingerprint := self._state.vault.fingerprint_of(secret)):
            self._state.redactor.watch(fingerprint)
        elif self.get(secret, foreground) is None:
            return None
        self._watched.add(name)
        return True

    def rejected(self, secret: Secret, value: Credential, host: str) -> None:
        if secret.command:
            self._state.vault.command_of(secret).reject(value)
            self.note(f"{host} rejected {secret.binding.name}, so its command is run anew")

    def is_renewed(
        self, rejected: Iterable[tuple[Secret, Credential]], foreground: Foreground | None
    ) -> bool | None:
        """Whether a command now gives another value. If it fails, the host's answer stands."""
        for secret, old in rejected:
            try:
                new = self.get(secret, foreground) if secret.command else old
            except RefusedError as error:
                self.note(str(error))
                return False
            if new is None:
                return None
            if (new.value, new.user, new.session_token) != (old.value, old.user, old.session_token):
                return True
        return False

    def rotate(self, secret: Secret, value: str) -> None:
        name = secret.binding.name
        try:
            self._state.learnt(secret, self._state.vault.rotate(secret, value))
        except (StoreError, OSError) as error:
            raise CredentialError(
                f"{name} has a new value, which was not stored: {error}"
            ) from None
        self._state.audit.append("secret rotated", secret=name)
        if secret.command:
            self.note(f"{name} has a new value, which its command does not know of")

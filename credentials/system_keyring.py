"""The desktop's keyring, which may be absent, or wait for ever on a dialog that nobody sees.

The Secret Service backend is named outright: left to choose, `keyring` may pick a plain-text one.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from keyring.backend import KeyringBackend
from keyring.backends import SecretService

from .errors import StoreError

T = TypeVar("T")
_HINT = "set FUMEHOOD_KEYRING_PASSWORD, or set the secret in a terminal, to use the encrypted store"


class SystemKeyring:
    """The Secret Service keyring, with a timeout on each operation."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def get_password(self, service: str, username: str) -> str | None:
        return self._with_timeout(lambda keyring: keyring.get_password(service, username))

    def set_password(self, service: str, username: str, password: str) -> None:
        self._with_timeout(lambda keyring: keyring.set_password(service, username, password))

    def delete_password(self, service: str, username: str) -> None:
        if self.get_password(service, username) is not None:
            self._with_timeout(lambda keyring: keyring.delete_password(service, username))

    def _with_timeout(self, action: Callable[[KeyringBackend], T]) -> T:
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(action(SecretService.Keyring()))  # type: ignore[no-untyped-call]
            except Exception as error:  # D-Bus, its client and the keyring each have their own.
                outcome.set_exception(StoreError(f"no system keyring can be used ({error})", _HINT))

        threading.Thread(target=work, daemon=True).start()
        try:
            return outcome.result(self._seconds)
        except TimeoutError:
            cause = f"the system keyring did not answer in {self._seconds:g} seconds"
            fix = f"unlock it, or {_HINT}"
            raise StoreError(f"{cause}; it may be waiting to be unlocked", fix) from None

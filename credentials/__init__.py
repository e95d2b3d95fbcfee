"""Secrets, their bindings to hosts, placeholders, and redaction."""

from .binding import Binding, checked_value
from .errors import CredentialError, StoreError
from .placeholders import Placeholders
from .redaction import MARKER, Redactor, Stream
from .vault import KEYRING_SECONDS, SCHEMA, AskPassword, Secret, Vault

__all__ = [
    "KEYRING_SECONDS", "MARKER", "SCHEMA", "AskPassword", "Binding", "CredentialError",
    "Placeholders", "Redactor", "Secret", "StoreError", "Stream", "Vault", "checked_value",
]  # fmt: skip

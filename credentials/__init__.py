"""Secrets, their bindings to hosts, placeholders, and redaction."""

from .binding import Binding, checked_value
from .errors import CredentialError, StoreError
from .placeholders import Placeholders
from .redaction import MARKER, Redactor, Stream
from .vault import KEYRING_SECONDS, SCHEMA, AskPassword, Secret, Vault

"""Secrets, their bindings to hosts, placeholders, and redaction."""

from .binding import Binding, checked_value
from .errors import CredentialError, StoreError
from .placeholders import Placeholders
from .redaction import EAGER, MARKER, Redactor, Stream, marker_of
from .vault import KEYRING_SECONDS, SCHEMA, SEALED, AskPassword, Secret, Vault, redactor_in

"""Secrets, their bindings to hosts, placeholders, and redaction."""

from .binding import MARKER, Binding, checked_value, marker_of
from .credential import Credential
from .errors import CredentialError, StoreError
from .issued import IssuedTokens
from .placeholders import Placeholders
from .redaction import EAGER, Redactor, Stream, tokens_of
from .vault import KEYRING_SECONDS, SCHEMA, SEALED, AskPassword, Secret, Vault, redactor_in

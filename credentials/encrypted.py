"""A keyring backend for machines that have none: one file, encrypted with a password.

The file is JSON: a version, scrypt's salt and cost, and one AES-GCM box that holds every value.

Guarantees: a wrong password opens nothing and writes nothing; and the file is replaced whole or
not at all. The key is derived once.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from keyring.backend import KeyringBackend

from .errors import StoreError

VERSION = 1
_COST = 1 << 16  # 64 MiB.
_MAX_COST = 1 << 19


class EncryptedKeyring(KeyringBackend):
    """Keeps every value in one AES-GCM encrypted file."""

    priority = -1  # Never picked by `keyring` itself.

    def __init__(self, path: Path, password: Callable[[], str]) -> None:
        self._path, self._password = path, password
        self._key: tuple[bytes, int, AESGCM] | None = None

    def get_password(self, service: str, username: str) -> str | None:
        return self._read().get(username)

    def set_password(self, service: str, username: str, password: str) -> None:
        with self._locked():
            self._write(self._read() | {username: password})

    def delete_password(self, service: str, username: str) -> None:
        with self._locked():
            self._write({name: value for name, value in self._read().items() if name != username})

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _cipher(self, salt: bytes, cost: int) -> AESGCM:
        if self._key is None or self._key[:2] != (salt, cost):
            password = os.fsencode(self._password())
            key = hashlib.scrypt(password, salt=salt, n=cost, r=8, p=2, maxmem=1 << 30, dklen=32)
            self._key = salt, cost, AESGCM(key)
        return self._key[2]

    def _read(self) -> dict[str, str]:
        if not self._path.exists():
            return {}
        try:
            document = json.loads(self._path.read_bytes())
            if document["version"] != VERSION or document["cost"] > _MAX_COST:
                cause = f"{self._path} was written by a newer fumehood"
                raise StoreError(cause, "upgrade fumehood")
            salt, nonce, box = (bytes.fromhex(document[key]) for key in ("salt", "nonce", "box"))
            plaintext = self._cipher(salt, document["cost"]).decrypt(nonce, box, None)
            values: dict[str, str] = json.loads(plaintext)
        except InvalidTag:
            self._key = None
            fix = "give the password that it was made with; nothing in it was changed"
            raise StoreError("the password does not open the encrypted store", fix) from None
        except (ValueError, KeyError, TypeError):
            raise StoreError(f"{self._path} is damaged", "restore it from a backup") from None
        return values

    def _write(self, values: dict[str, str]) -> None:
        salt, cost = self._key[:2] if self._key else (os.urandom(16), _COST)
        nonce = os.urandom(12)
        box = self._cipher(salt, cost).encrypt(nonce, json.dumps(values).encode(), None)
        sealed = {"salt": salt.hex(), "nonce": nonce.hex(), "box": box.hex()}
        draft = self._path.with_suffix(".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"version": VERSION, "cost": cost, **sealed}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(self._path)

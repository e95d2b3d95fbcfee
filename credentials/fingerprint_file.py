"""Where fingerprints are kept: one JSON file, which is replaced whole.

Guarantees: the fingerprint of a value that might be guessed is encrypted with a key that exists
only in this machine's memory. So a copy of the disk tells no more of that value than the store.
"""

import fcntl
import json
import os
from collections.abc import Callable, Collection, Mapping
from hashlib import shake_256
from pathlib import Path
from typing import Any

from .errors import StoreError
from .fingerprints import Fingerprint, Form, Matcher, fingerprint

VERSION = 1
_MEMORY = Path("/dev/shm")  # A tmpfs, which no sandbox shares.
_KEY_BYTES = 32
_PADDING = 4096  # Or the size would tell which kinds of character the value has.
_Row = dict[str, str]


class FingerprintFile:
    """The fingerprints of one state folder, by the secret's entry in its store."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._loaded: tuple[object, Matcher] | None = None

    def matcher(self) -> Matcher | None:
        """It follows what other processes write."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return None
        state = status.st_ino, status.st_mtime_ns, status.st_size
        if (loaded := self._loaded) is None or loaded[0] != state:
            loaded = self._loaded = state, Matcher(self.entries().values())
        return loaded[1]

    def entries(self) -> dict[str, Fingerprint]:
        """Without those whose key is gone."""
        return {entry: whole for entry, (_, whole) in self._read().items()}

    def update(
        self, values: Mapping[str, tuple[str, str]], stored: Callable[[], Collection[str]]
    ) -> None:
        """Add these names and values, and drop what is not `stored`, or cannot be read."""
        with self._path.with_name(f"{self._path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                rows = {entry: row for entry, (row, _) in self._read().items()}
            except _DamagedError:
                rows = {}
            for entry, (name, value) in values.items():
                if row := _row_of(fingerprint(name, value, os.urandom(_KEY_BYTES))):
                    rows[entry] = row
            current = stored()
            self._write({entry: row for entry, row in rows.items() if entry in current})

    def _read(self) -> dict[str, tuple[_Row, Fingerprint]]:
        try:
            document = json.loads(self._path.read_bytes())
            if document["version"] != VERSION:
                cause = f"{self._path} was written by a newer fumehood"
                raise StoreError(cause, "upgrade fumehood")
            rows = document["entries"].items()
            return {entry: (row, whole) for entry, row in rows if (whole := _opened(row))}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise _DamagedError(f"{self._path} is damaged", "fumehood secret cover") from None

    def _write(self, rows: dict[str, _Row]) -> None:
        if not rows:
            self._path.unlink(missing_ok=True)
            return
        draft = self._path.with_name(f"{self._path.name}.new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"version": VERSION, "entries": rows}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(self._path)


class _DamagedError(StoreError):
    """Nothing can be redacted until the file has been made again."""


def _row_of(whole: Fingerprint) -> _Row | None:
    """None if it needs a key in memory, and this machine has no place for one."""
    forms = [(form.anchor.hex(), form.length, form.digest.hex()) for form in whole.forms]
    text = json.dumps([whole.name, whole.key.hex(), forms, whole.has_space])
    if whole.is_random:
        return {"plain": text}
    try:
        name, key = _memory_key()
    except OSError:
        return None
    nonce, padded = os.urandom(16), text.ljust(len(text) + -len(text) % _PADDING).encode()
    return {"key": name, "nonce": nonce.hex(), "sealed": _crypted(padded, key + nonce).hex()}


def _opened(row: _Row) -> Fingerprint | None:
    text: Any = row.get("plain")
    if text is None:
        if (key := _read_key(row["key"])) is None:
            return None
        text = _crypted(bytes.fromhex(row["sealed"]), key + bytes.fromhex(row["nonce"]))
    name, hash_key, rows, has_space = json.loads(text)
    forms = tuple(Form(bytes.fromhex(a), int(n), bytes.fromhex(d)) for a, n, d in rows)
    return Fingerprint(name, bytes.fromhex(hash_key), forms, has_space, "plain" in row)


def _crypted(data: bytes, key: bytes) -> bytes:
    """SHAKE as a stream cipher: each call reads this, and `cryptography` is slow to import."""
    stream = shake_256(key).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))


def _memory_key() -> tuple[str, bytes]:
    """The user's one key. Its name is random, so that no other user can take the name first."""
    start = f"fumehood-{os.geteuid()}-"
    for name in sorted(os.listdir(_MEMORY)):
        if name.startswith(start) and (key := _read_key(name)):
            return name, key
    name, key = start + os.urandom(8).hex(), os.urandom(_KEY_BYTES)
    with open(os.open(_MEMORY / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key)
    return name, key


def _read_key(name: str) -> bytes | None:
    try:
        with open(os.open(_MEMORY / name, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_own = status.st_uid == os.geteuid() and not status.st_mode & 0o77
            return file.read() if is_own and status.st_size == _KEY_BYTES else None
    except OSError:
        return None

"""The audit log: JSON Lines, each of which holds the hash of the one before.

An entry's `hash` is the SHA-256 of its line up to the `,"hash"` that ends it.
"""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

VERSION = 1
_encode = json.JSONEncoder(separators=(",", ":")).encode
_CRLF = ": its line end was turned into CRLF"
_START = "0" * 64
_TAIL = len(b',"hash":""}\n') + 64


@contextmanager
def well_formed() -> Iterator[None]:
    """Around code that relies on the fields of entries, which an edit may have taken away."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        message = "the audit log has an entry that fumehood did not write"
        raise FumehoodError(message, fix="fumehood audit verify") from error


class AuditLog:
    """The append-only log of one state folder."""

    def __init__(self, path: Path, redact: Callable[[Any], Any] = lambda facts: facts) -> None:
        self.path, self._redact = path, redact

    def append(self, event: str, **facts: object) -> None:
        # Entries are looked up by their workspace, whose path may have a weak password's word.
        facts |= self._redact({name: fact for name, fact in facts.items() if name != "workspace"})
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            end = _whole_lines(fd)
            previous = os.pread(fd, 64, end - 67).decode("latin-1") if end > 67 else _START
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"version": VERSION, "id": os.urandom(8).hex(), "time": time, "event": event}
            body = _encode(entry | facts | {"previous": previous})[:-1]
            digest = hashlib.sha256(body.encode()).hexdigest()
            line = f'{body},"hash":"{digest}"}}\n'.encode()
            while line:
                written = os.pwrite(fd, line, end)
                line, end = line[written:], end + written
        except OSError as error:
            error.filename = str(self.path)
            raise
        finally:
            os.close(fd)

    def entries(self) -> Iterator[dict[str, Any]]:
        return (entry for _, _, entry in self._read())

    def verify(self, head: str | None = None) -> tuple[int, str]:
        """The number of entries and the last hash, or an error that names the first bad line.

        `head` was the last hash once, and so must still be there.
        """
        head = _START if head is None else head.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", head):
            raise FumehoodError("a head is the hash of 64 digits that `audit verify` printed")
        number, last, has_head = 0, _START, head == _START
        for entry in self.verified():
            number, last = number + 1, entry["hash"]
            has_head = has_head or last == head
        if not has_head:
            cause = "its tail was cut, it was written anew, or the head is another log's"
            raise FumehoodError(f"{self.path}: no entry has the hash {head}: {cause}")
        return number, last

    def verified(self) -> Iterator[dict[str, Any]]:
        previous = _START
        for number, line, entry in self._read():
            if hashlib.sha256(line[:-_TAIL]).hexdigest() != entry.get("hash"):
                cause = _CRLF if line.endswith(b"\r\n") else ""
                raise self._broken(number, f"this entry was altered{cause}")
            if entry.get("previous") != previous:
                raise self._broken(number, "an entry before this one was removed, added or moved")
            previous = entry["hash"]
            yield entry

    def _read(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return  # Still being written, or cut short by a crash.
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = None
                if not isinstance(entry, dict):
                    raise self._broken(number, "this is not an entry")
                yield number, line, entry

    def _broken(self, number: int, cause: str) -> FumehoodError:
        return FumehoodError(f"{self.path}:{number}: {cause}", Outcome.INVALID)


def _whole_lines(fd: int) -> int:
    """Cut off what a crash or a full disk left of a last line. Returns the length."""
    size = end = os.lseek(fd, 0, os.SEEK_END)
    while end and os.pread(fd, 1, end - 1) != b"\n":
        start = max(end - 65536, 0)
        end = start + os.pread(fd, end - start, start).rfind(b"\n") + 1
    if end != size:
        os.ftruncate(fd, end)
    return end

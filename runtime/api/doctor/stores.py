"""Checks of the state folder: that it can be written, and that each store in it is whole."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fumehood import approvals, credentials, rollback
from fumehood.credentials.encrypted import EncryptedKeyring
from fumehood.runtime.conversations.storage import store as conversations
from fumehood.runtime.errors import FREE_SPACE, FumehoodError, damaged_database, explained
from fumehood.runtime.result import Outcome, count
from fumehood.runtime.skills import usage
from fumehood.runtime.skills.installed import database as registry
from fumehood.runtime.state.audit import AuditLog
from fumehood.runtime.state.database import WORKFLOWS_SCHEMA, Database
from fumehood.runtime.tools.memory import store as memory

from .fixture import Check, attempt

_SCHEMAS = {
    "approvals.db": approvals.SCHEMA,
    "checkpoints.db": rollback.SCHEMA,
    "conversations.db": conversations.SCHEMA,
    "memory.db": memory.SCHEMA,
    "registry.db": registry.SCHEMA,
    "secrets.db": credentials.SCHEMA,
    "usage.db": usage.SCHEMA,
    "workflows.db": WORKFLOWS_SCHEMA,
}
# What calls write to, as patterns below the state folder.
_FOLDERS = (
    *("cache", "containers", "conversations", "homes", "mirrors", "outside", "runs", "scratch"),
    *("checkpoints", "checkpoints/files", "checkpoints/journals", "checkpoints/store.git"),
    *("checkpoints/store.git/objects", "checkpoints/store.git/objects/??"),
    *("checkpoints/store.git/refs/stages", "homes/*"),
)
_FILES = ("*.db", "*.db-wal", "*.db-shm", "audit.jsonl", "checkpoints/lock", "homes/*/running")
_LEAST_ROOM = 512 << 10  # A small call needs about half of this.
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"


def check_stores(folder: Path) -> Iterator[Check]:
    """Nothing is reported twice: a store is read only if the folder can be used."""
    yield (usable := attempt("state", lambda: _usable(folder)))
    if usable.status != "ok":
        return
    present = [name for name in _SCHEMAS if (folder / name).exists()]
    results = [attempt("stores", partial(_whole, folder / n, _SCHEMAS[n])) for n in present]
    results.append(attempt("stores", partial(_well_formed, folder / "secrets.sealed")))
    failed = [check for check in results if check.status != "ok"]
    yield from failed or [Check("stores", "ok", ", ".join(present) or "none yet")]
    yield attempt("audit", lambda: _intact(AuditLog(folder / "audit.jsonl")))


def _usable(folder: Path) -> str:
    for patterns, kind, rights in ((_FOLDERS, "folder", os.X_OK), (_FILES, "file", 0)):
        found = (path for pattern in patterns for path in _matching(folder, pattern))
        for path in found:
            if not (path.is_dir() if kind == "folder" else path.is_file()):
                raise FumehoodError(f"{path} is not a {kind}", Outcome.FAILED, "move it away")
            if not os.access(path, os.R_OK | os.W_OK | rights):
                fix = f"`chown` it to you, and `chmod u+rwX {path}`"
                raise FumehoodError(f"{path} cannot be read and written", Outcome.FAILED, fix)
    try:  # Only a write tells of a quota.
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, _LEAST_ROOM)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None
    return str(folder)


def _matching(folder: Path, pattern: str) -> list[Path]:
    """`glob` leaves out a dangling symlink that is named literally."""
    return [folder / pattern] if os.path.lexists(folder / pattern) else [*folder.glob(pattern)]


def _whole(file: Path, schema: Sequence[str]) -> str:
    with contextlib.closing(Database(file, schema).open()) as db:
        problem = db.execute("PRAGMA quick_check(1)").fetchone()[0]
        tables = set(db.execute(_TABLES))
    with contextlib.closing(sqlite3.connect(":memory:")) as new:
        new.executescript("".join(schema))
        lacking = sorted(set(new.execute(_TABLES)) - tables)
    if problem != "ok" or lacking:
        cause = f"it has no table {lacking[0][0]}" if lacking else problem.splitlines()[-1]
        raise damaged_database(str(file), cause)
    return file.name


class _NeedsPasswordError(Exception):
    """All that can be checked without it is in order."""


def _well_formed(sealed: Path) -> None:
    def password() -> str:
        raise _NeedsPasswordError

    with contextlib.suppress(_NeedsPasswordError):
        EncryptedKeyring(sealed, password).get_password("", "")


def _intact(log: AuditLog) -> str:
    try:
        with explained():
            entries, _ = log.verify()
    except FumehoodError as error:
        fix = error.fix or "keep it as evidence, and move it away; a new log is then begun"
        raise FumehoodError(str(error), error.outcome, fix) from None
    return f"intact, with {count(entries, 'line')}"


def check_workspace(root: str) -> Iterator[Check]:
    """Only what is wrong. It writes nothing there."""
    system = os.statvfs(root)
    if not os.access(root, os.W_OK):
        detail = f"{root} is read-only, so a call that changes it fails"
        yield Check("workspace", "warning", detail, "make it writable, or work in a copy")
    elif system.f_blocks and not (system.f_bavail if os.geteuid() else system.f_bfree):
        yield Check("workspace", "failed", f"the disk of {root} is full", FREE_SPACE)

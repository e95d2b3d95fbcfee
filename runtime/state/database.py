"""SQLite files that several processes and threads share."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

WORKFLOWS_SCHEMA = ("",)  # DBOS keeps its own tables. This version is that of the values in them.


class _Connection(sqlite3.Connection):
    """SQLite's errors name no file, so these get its path as a note, which `explained` reads."""

    path = ""

    def execute(self, query: str, values: Any = (), /) -> sqlite3.Cursor:
        try:
            return super().execute(query, values)
        except sqlite3.Error as error:
            error.add_note(self.path)
            raise


class Database:
    """Called, it gives the calling thread's connection."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        """Migration n takes the file from version n to version n + 1."""
        self._path, self._migrations = path, migrations
        self._local = threading.local()

    def __call__(self) -> sqlite3.Connection:
        if not hasattr(self._local, "holder"):
            self._local.holder = _Holder(self.open())
        connection: sqlite3.Connection = self._local.holder.connection
        return connection

    def close(self) -> None:
        self._local = threading.local()

    def rewrite(self) -> None:
        """Leave nothing of what was deleted in the file, or in its journal."""
        self().execute("VACUUM")
        if self().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            message = f"it is deleted, but stays in {self._path}-wal while a program reads that"
            raise FumehoodError(message, Outcome.FAILED, "close that program")

    def open(self) -> sqlite3.Connection:
        try:
            return self._open()
        except sqlite3.Error as error:
            error.add_note(str(self._path))
            raise

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._path,
            timeout=60,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        db.path = str(self._path)
        # Switching to WAL does not wait for other processes by itself.
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > len(self._migrations):
                message = f"{self._path} was written by a newer fumehood"
                raise FumehoodError(message, Outcome.FAILED, "upgrade fumehood")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            for number, script in enumerate(self._migrations[version:], version + 1):
                db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        except BaseException:
            db.close()
            raise
        finally:
            os.close(folder)
        return db


class _Holder:
    """Closes a connection when its thread ends."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def __del__(self) -> None:
        self.connection.close()

"""The connection to a fleet's database.

Each statement is a transaction of its own, so a process that is paused holds no lock.
"""

import threading
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from .address import DbAddress, UnreachableError

try:
    import psycopg
    from psycopg import errors
except ImportError:
    _FIX = "install fumehood with its extra: `pip install 'fumehood[workflows]'`"
    raise FumehoodError("PostgreSQL's driver is not installed", Outcome.FAILED, _FIX) from None

Row = tuple[Any, ...]
# Without these, a server that has vanished is waited on for hours.
TIMEOUTS: Mapping[str, Any] = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_RETRY_SECONDS = 0.5


class DbConnection:
    """A thread-safe connection that reconnects after an outage."""

    def __init__(self, address: DbAddress, *, is_shared: bool = False) -> None:
        """One that jobs share has a short lock timeout: any member can hold a lock on a job."""
        self.address, self._is_shared = address, is_shared
        self._connection: psycopg.Connection[Row] | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()

    def rows(self, statement: str, **values: object) -> list[Row]:
        with self._lock:
            try:
                if self._connection is None or self._connection.closed:
                    self._connection = psycopg.connect(
                        self.address.url, autocommit=True, client_encoding="utf8", **TIMEOUTS
                    )
                    if self._is_shared:
                        self._connection.execute("SET lock_timeout = '100ms'")
                cursor = self._connection.execute(statement, values or None)
                return cursor.fetchall() if cursor.description else []
            except psycopg.Error as error:
                raise self._explained(error) from None
            except UnicodeEncodeError:
                raise FumehoodError("only valid text can be sent to the fleet") from None

    def rows_retrying(self, until: threading.Event, statement: str, **values: object) -> list[Row]:
        """Retries through an outage. The statement must be idempotent: a reply may be lost."""
        while True:
            try:
                return self.rows(statement, **values)
            except UnreachableError:
                if until.wait(_RETRY_SECONDS):
                    raise

    def _explained(self, error: psycopg.Error) -> FumehoodError:
        cause = " ".join((error.diag.message_primary or str(error)).split())
        where = self.address.shown
        match error:
            case errors.RaiseException():
                return FumehoodError(cause, Outcome.REFUSED, error.diag.message_hint or "")
            case errors.InsufficientPrivilege():
                fix = "this is for the administrator, whose role owns the database"
                if "schema" in cause:
                    fix = "the administrator runs: fumehood jobs admit ROLE [--worker]"
                elif "view" in cause:
                    fix = "this is for a person's role, not a worker's"
                return FumehoodError(f"{where} refuses this role: {cause}", Outcome.REFUSED, fix)
            case errors.UndefinedTable() | errors.InvalidSchemaName():
                fix = "as its owner: fumehood jobs admit ROLE --worker"
                return FumehoodError(f"{where} holds no fleet yet", Outcome.FAILED, fix)
            case errors.ProgramLimitExceeded() | errors.DataError() | errors.IntegrityError():
                return FumehoodError(f"{where} does not take this: {cause}")
            case psycopg.OperationalError():
                return UnreachableError(f"{where} cannot be reached: {cause}", Outcome.FAILED)
        return FumehoodError(f"{where} has failed: {cause}", Outcome.FAILED)

"""A worker's lease on one job, from the moment that DBOS gives it the run.

Guarantees: a write is made only while DBOS's row of the run still has this lease's fencing token,
and that row is locked until the write commits. Adoption and cancelling change the token first. So a
worker that was paused, and wakes, can change nothing that another has taken over.
"""

import threading

from fumehood.runtime.workflows.environment import Parked

from ..address import UnreachableError
from ..connection import DbConnection, Row

_TOKEN = """
    SELECT owner_xid FROM dbos.workflow_status
    WHERE workflow_uuid = %(job)s AND executor_id = %(worker)s
"""
_OWNED = """
    SELECT FROM dbos.workflow_status
    WHERE workflow_uuid = %(job)s AND owner_xid = %(token)s AND status = 'PENDING' FOR SHARE
"""
HELD = "EXISTS (SELECT FROM owned)"
"""The condition that each written statement must have."""


class Lease:
    """Reads a job's rows, and writes them only while this worker owns the job."""

    def __init__(
        self, connection: DbConnection, job: str, worker: str, stopping: threading.Event
    ) -> None:
        self.job, self._db, self._stopping = job, connection, stopping
        found = self.read(_TOKEN, worker=worker)
        self._token = found[0][0] if found else None

    def read(self, statement: str, **values: object) -> list[Row]:
        try:
            return self._db.rows_retrying(self._stopping, statement, job=self.job, **values)
        except UnreachableError:
            raise Parked from None

    def write(self, *statements: str, **values: object) -> None:
        """Runs the statements atomically. Each must be idempotent."""
        parts = "".join(f", part{n} AS ({statement})" for n, statement in enumerate(statements))
        whole = f"WITH owned AS ({_OWNED}){parts} SELECT 1 FROM owned"
        if not self.read(whole, token=self._token, **values):
            raise Parked("it was cancelled, or has another owner")

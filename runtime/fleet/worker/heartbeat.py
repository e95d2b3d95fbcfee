"""A worker's heartbeat, and the recovery of dead workers' jobs and of answered ones.

Guarantees: every time that is compared is the database's. After the database has restarted, each
worker has a whole lease in which to send a heartbeat. Mistaking a live worker for dead only wastes
work: its lease on each job ends before another's begins.
"""

import contextlib
import os
import threading
from collections.abc import Callable

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.workflows.extra import dbos
from fumehood.runtime.workflows.store import RunStore, database_explained

from ..address import DbAddress
from ..connection import DbConnection
from ..schema.privileges import ALIVE
from .job_workspace import PARKED

_BEATS_IN_A_LEASE = 5
_BEAT = """
    SELECT fumehood.beat(%(id)s, %(host)s, %(queue)s, %(slots)s, %(lease)s * interval '1 second')
"""
# One worker of each queue looks, so that the cost does not grow with the square of the fleet.
_ORPHANED = f"""
    SELECT DISTINCT executor_id FROM dbos.workflow_status
    WHERE status = 'PENDING' AND executor_id != '{PARKED}' AND queue_name = 'jobs.' || %(queue)s
        AND executor_id NOT IN (SELECT id FROM fumehood.workers WHERE {ALIVE})
        AND (SELECT min(id) FROM fumehood.workers WHERE queue = %(queue)s AND {ALIVE}) = %(id)s
"""
# If this worker dies before it has acted, they are due again after a lease.
_DUE = f"""
    UPDATE fumehood.jobs
    SET due = CASE WHEN found.is_open THEN now() + %(lease)s * interval '1 second' END
    FROM (
        SELECT id, status IN ('PENDING', 'ENQUEUED') AS is_open, status
        FROM fumehood.jobs j JOIN dbos.workflow_status ON workflow_uuid = id
        WHERE due <= now() AND (
            executor_id = '{PARKED}' OR cancelled_by IS NOT NULL OR status != 'PENDING')
        LIMIT 100 FOR NO KEY UPDATE OF j SKIP LOCKED
    ) found
    WHERE jobs.id = found.id RETURNING jobs.id, found.is_open, status, cancelled_by IS NOT NULL
"""


class Heartbeat:
    """Renews a worker's row, on its own thread and connection so that no work can delay it."""

    def __init__(
        self, address: DbAddress, worker: str, queue: str, slots: int, lease: float
    ) -> None:
        self._db, self._worker, self._stopped = (DbConnection(address), worker, threading.Event())
        self._values = {"host": os.uname().nodename, "queue": queue, "slots": slots, "lease": lease}
        self._db.rows(_BEAT, id=worker, **self._values)
        self._thread = threading.Thread(target=self._beat, args=(lease,), daemon=True)
        self._thread.start()

    def _beat(self, lease: float) -> None:
        while not self._stopped.wait(lease / _BEATS_IN_A_LEASE):
            with contextlib.suppress(FumehoodError):
                self._db.rows_retrying(self._stopped, _BEAT, id=self._worker, **self._values)

    def close(self) -> None:
        """With its row gone, what it has left unfinished is adopted without waiting."""
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(FumehoodError):
            self._db.rows("SELECT fumehood.leave(%(id)s)", id=self._worker)
        self._db.close()


@database_explained()
def recover_jobs(
    connection: DbConnection,
    store: RunStore,
    worker: str,
    queue: str,
    lease: float,
    report: Callable[[str], object],
) -> bool:
    """Requeues orphaned and due jobs. Returns whether there were any."""
    dead = [row[0] for row in connection.rows(_ORPHANED, id=worker, queue=queue)]
    for other in dead:
        jobs = dbos.DBOS.recover_workflows([other])
        report(f"worker {other} is gone; its jobs are queued again: {len(jobs)}")
    due = connection.rows(_DUE, lease=lease)
    for job, is_open, status, is_cancelled in due:
        if is_open and is_cancelled:
            store.client.cancel_workflow(job)
        elif status == "PENDING":
            store.client.resume_workflow(job)
    return bool(dead or due)

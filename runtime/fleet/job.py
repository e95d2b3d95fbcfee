"""The public, read-only view of jobs and workers."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache

from pydantic import TypeAdapter

from fumehood.frozen import frozen
from fumehood.runtime.workflows.view import Run


@dataclass(frozen=True, slots=True, kw_only=True)
class Job(Run):
    """A run in the fleet."""

    requester: str
    """The database role that submitted it."""
    repository: str
    commit: str
    queue: str
    worker: str | None
    """The one that had it last."""
    worker_role: str | None
    has_changes: bool
    is_readable: bool
    """False for another person's job, which then has no steps, outputs or reason."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed", "cancelled")


@frozen
class WorkerStatus:
    """A worker, as of its last heartbeat."""

    id: str
    host: str
    queue: str
    concurrency: int
    running: int
    alive: bool
    seen: float
    role: str


@frozen
class FleetRole:
    """A database role that was admitted."""

    id: str
    worker: bool
    queues: tuple[str, ...]
    """Empty if it is admitted to all."""
    read_all: bool


def checked(run: Run) -> Run:
    """Raises `ValueError` unless each field is of its type, and is not nested too deeply."""
    plain = asdict(replace(run, workspace="", origin={}))  # The requester sets these.
    run = _shape().validate_json(json.dumps(plain, ensure_ascii=False).encode(errors="replace"))
    if not (0 <= run.created < 1e11 and 0 <= run.exit_code < 256):
        raise ValueError("no time, or no exit code")
    return run


@cache
def _shape() -> TypeAdapter[Run]:
    return TypeAdapter(Run)

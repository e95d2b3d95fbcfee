"""Jobs and workers, as programs and people see them."""

from dataclasses import dataclass

from ..workflows.view import Run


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
    has_changes: bool

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: str
    host: str
    queue: str
    concurrency: int
    running: int
    alive: bool
    seen: float

"""The public, read-only view of a schedule."""

import time
from collections.abc import Iterator
from dataclasses import field
from datetime import datetime
from typing import TYPE_CHECKING

from fumehood.frozen import frozen

if TYPE_CHECKING:
    from .entry import StoredSchedule


@frozen
class Schedule:
    """A schedule: when it runs, what, and with which rights."""

    name: str
    when: str
    paused: bool
    next: datetime | None
    missed: str
    overlap: str
    workspace: str
    chain: tuple[str, ...]
    depth: int
    influences: tuple[str, ...]
    tools: tuple[str, ...]
    source: str = field(repr=False)
    """The workflow's text, as it was when it was added."""
    _entry: "StoredSchedule" = field(repr=False, compare=False)

    @classmethod
    def of(cls, e: "StoredSchedule", is_paused: bool) -> "Schedule":
        coming, spec = None if is_paused else next(e.timing.coming(time.time())), e.order
        times = (e.name, str(e.timing), is_paused, coming, e.missed, e.overlap)
        rights = (spec.workspace, e.chain, spec.depth, e.influences, spec.tools or ())
        return cls(*times, *rights, spec.source, e)

    def facts(self) -> Iterator[tuple[str, str]]:
        return self._entry.facts()


@frozen
class Firing:
    """One due time of a schedule, and what came of it."""

    time: datetime
    """When it was due, in the schedule's zone; or when it was run by hand."""
    state: str
    """Its run's; or, with none, `due`, `missed`, `skipped` or `failed`."""
    run: str | None = None
    why: str = ""

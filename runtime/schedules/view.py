"""Schedules as programs and people see them."""

import time
from dataclasses import field
from datetime import datetime
from typing import TYPE_CHECKING

from fumehood.frozen import frozen

if TYPE_CHECKING:
    from .entry import Entry


@frozen
class Schedule:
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
    _entry: "Entry" = field(repr=False, compare=False)

    @classmethod
    def _of(cls, e: "Entry", is_paused: bool) -> "Schedule":
        coming, order = None if is_paused else next(e.timing.coming(time.time())), e.order
        times = (e.name, str(e.timing), is_paused, coming, e.missed, e.overlap)
        rights = (order.workspace, e.chain, order.depth, e.influences, order.tools or ())
        return cls(*times, *rights, order.source, e)


@frozen
class Firing:
    time: datetime
    """When it was due, in the schedule's zone; or when it was run by hand."""
    state: str
    """Its run's; or, with none, `due`, `missed`, `skipped` or `failed`."""
    run: str | None = None
    why: str = ""

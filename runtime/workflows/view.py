"""Runs as programs and people see them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, field, replace
from typing import Any

from fumehood.frozen import frozen

from .course import DRAFT, REVIEW, Course
from .record import Record

_CODES = {"waiting": 75, "stopped": 130, "cancelled": 130}


@frozen
class RunStep:
    id: str
    kind: str
    """`run`, `agent` or `approve`; or `plan` for the planner's draft and its review."""
    needs: tuple[str, ...]
    state: str
    """`pending`, `running`, `waiting`, `done`, `failed`, `skipped` or `cancelled`."""
    why: str = ""
    question: str | None = None
    status: int | None = None
    output: Any = None
    tail: str = ""
    tries: int = 0
    checkpoints: tuple[str, ...] = ()
    influences: tuple[str, ...] = ()
    items: tuple["RunStep", ...] = ()


@frozen
class Run:
    id: str
    name: str
    state: str
    """`queued`, `running`, `waiting`, `stopped`, `done`, `failed` or `cancelled`."""
    workspace: str
    created: float
    why: str = ""
    questions: tuple[str, ...] = ()
    outputs: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[RunStep, ...] = ()
    """Empty in a listing."""
    source: str = field(default="", repr=False)
    origin: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None
    code: int | None = field(default=None, repr=False)

    @property
    def exit_code(self) -> int:
        return _CODES.get(self.state, 75) if self.code is None else self.code

    def to_json(self) -> dict[str, Any]:
        plain = asdict(self)
        return {key: value for key, value in plain.items() if key != "code"}


def steps_of(course: Course, state: str, activity: Mapping[str, Any]) -> Iterator[RunStep]:
    """`activity` names the units that were last seen running or waiting."""
    waiting, running = activity.get("waiting", {}), set(activity.get("running", ()))

    def shown(name: str, kind: str, needs: tuple[str, ...], record: Record | None) -> RunStep:
        if record:
            r = record
            heard = tuple(dict.fromkeys(fields[0] for fields in r.influence))
            facts = (r.status, r.output, r.tail, r.tries, tuple(r.checkpoints), heard)
            return RunStep(name, kind, needs, r.state, r.why, None, *facts)
        if state == "cancelled":
            return RunStep(name, kind, needs, "cancelled")
        if name in waiting:
            return RunStep(name, kind, needs, "waiting", question=waiting[name])
        is_running = state == "running" and name in running
        return RunStep(name, kind, needs, "running" if is_running else "pending")

    if board := course.board:
        for step in board.workflow.steps:
            whole = shown(step.id, step.kind, step.needs, board.ended.get(step.id))
            units = board.units.get(step.id, []) if step.each is not None else []
            items = tuple(shown(u.name, step.kind, (), board.records.get(u.name)) for u in units)
            states = {item.state for item in items}
            own = next((s for s in ("running", "waiting") if s in states), whole.state)
            yield replace(whole, state=own, items=items)
    if course.revision or not course.order.source:
        for name in (DRAFT, REVIEW):
            record = course.records.get(course.key(name))
            if course.key(name) in course.pending or (record and record.state != "done"):
                yield shown(name, "plan", (), record)

"""The public, read-only view of a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, field, replace
from typing import Any, TypeVar

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError

from .record import Record
from .run_state import DRAFT, REVIEW, RunState

T = TypeVar("T")
_CODES = {"waiting": 75, "stopped": 130, "cancelled": 130}


@frozen
class RunStep:
    """The status of one step, or of one item of a step with `each`."""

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
    """The status of a run."""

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
        return {key: value for key, value in asdict(self).items() if key != "code"}


def steps_of(run_state: RunState, state: str, activity: Mapping[str, Any]) -> Iterator[RunStep]:
    """`activity` names the units that were last seen running or waiting."""
    waiting, running = activity.get("waiting", {}), set(activity.get("running", ()))

    def shown(name: str, kind: str, needs: tuple[str, ...], record: Record | None) -> RunStep:
        if record:
            r = record
            names = tuple(dict.fromkeys(fields[0] for fields in r.influence))
            facts = (r.status, r.output, r.tail, r.tries, tuple(r.checkpoints), names)
            return RunStep(name, kind, needs, r.state, r.why, None, *facts)
        if state == "cancelled":
            return RunStep(name, kind, needs, "cancelled")
        if name in waiting:
            return RunStep(name, kind, needs, "waiting", question=waiting[name])
        is_running = state == "running" and name in running
        return RunStep(name, kind, needs, "running" if is_running else "pending")

    if graph := run_state.graph:
        for step in graph.workflow.steps:
            whole = shown(step.id, step.kind, step.needs, graph.ended.get(step.id))
            units = graph.units.get(step.id, []) if step.each is not None else []
            items = tuple(shown(u.name, step.kind, (), graph.records.get(u.name)) for u in units)
            states = {item.state for item in items}
            own = next((s for s in ("running", "waiting") if s in states), whole.state)
            yield replace(whole, state=own, items=items)
    if run_state.revision or not run_state.spec.source:
        for name in (DRAFT, REVIEW):
            record = run_state.records.get(run_state.key(name))
            if run_state.key(name) in run_state.pending or (record and record.state != "done"):
                yield shown(name, "plan", (), record)


def approval_label(run_id: str, unit: str) -> str:
    """What the question of an `approve` step shows in place of a command."""
    return f"step {unit} of run {run_id}"


def only_match(found: Sequence[T], what: str, prefix: str, fix: str) -> T:
    if len(found) != 1:
        which = "more than one" if found else "no"
        raise FumehoodError(f"{which} {what} has the id {prefix!r}", fix=fix)
    return found[0]

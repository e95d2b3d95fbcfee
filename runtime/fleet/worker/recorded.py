"""Checks a step's record that claims an approval, since any worker may have written it."""

from collections.abc import Callable

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.diffs import Line, lines_of
from fumehood.runtime.workflows.record import Record
from fumehood.runtime.workflows.run_state import REVIEW, RunState, Unit
from fumehood.runtime.workflows.steps.runner import approve_lines
from fumehood.runtime.workflows.view import approval_label

from ..questions import YESES, lines_of as lines_in, lines_text, yeses
from .lease import Lease


def check_approval(
    lease: Lease, redact: Callable[[str], str], run: RunState, unit: Unit, record: Record
) -> None:
    """Raises unless the person whom the record names said yes, and to the step's own text."""
    if unit.name != REVIEW and not (unit.step and unit.step.approve):
        return
    if (record.state, record.status, record.output) == ("failed", None, ""):
        return

    def is_its(kind: str, label: str, lines: list[Line]) -> bool:
        if unit.step:
            own = lines_in(lines_text(approve_lines(unit), redact))
            text = [line for line in lines if not line[0]]  # A second approver is shown more.
            return (kind, label, text) == ("approve", approval_label(lease.job, unit.name), own)
        plan = [text[1:] for role, text in lines if role in ("added", "context")]
        return kind == "plan" and plan == list(map(redact, lines_of(run.draft.output)))

    given = yeses(lease.read(YESES))
    if not any(by == record.output and is_its(q.kind, q.command, lines) for q, lines, by in given):
        message = f"a worker has recorded a yes to step {unit.name} that nobody gave"
        raise FumehoodError(message, Outcome.REFUSED, "submit the job again")

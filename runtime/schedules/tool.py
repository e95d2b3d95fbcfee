"""The model's `propose_schedule` tool. DBOS is imported only when it is used."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from fumehood.approvals import shortened
from fumehood.runtime.agent.offer import Offer, offer_of
from fumehood.runtime.agent.tool_provider import Seat
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result

from .arguments import TOOL, Arguments


class ScheduleTools:
    """Provides `propose_schedule`, if DBOS is installed."""

    def offers(self, seat: Seat) -> list[Offer]:
        return [offer_of(TOOL, Arguments, partial(_use, seat))] if find_spec("dbos") else []

    def briefing(self, seat: Seat) -> str:
        return ""

    def close(self) -> None:
        """It holds nothing."""


def _use(seat: Seat, asked: Arguments) -> Result:
    def run(_: Callable[[bytes], object]) -> Result:
        from .proposing import propose_schedule

        try:
            result = propose_schedule(seat, asked)
        except FumehoodError as error:  # As `invalid`, the model's slip would end the task.
            return replace(error.result, outcome=Outcome.REFUSED)
        if result.outcome is Outcome.HELD:  # No work rests on it, so the task goes on.
            message = f"not scheduled yet: {result.message}"
            result = replace(result, outcome=Outcome.APPLIED, message=message)
        return replace(result, status=0) if result.outcome is Outcome.APPLIED else result

    label = seat.gate.state.redactor.text(f"{TOOL} {shortened(asked.name, 80)}")
    seat.observer.call(TOOL, label)
    return seat.gate.use(TOOL, label, run)

"""The loop: ask the model, run its tool calls through the gate, tell it what came of them.

It knows nothing of sandboxes or policies, and it trusts nothing that the model says. All that it
knows is in its course, so it can be stopped at any point, and begun again from there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result

from .halt import INTERRUPTED
from .messages import Reply, ToolCall
from .offer import Offer, nothing_ran
from .progress import Progress, StopError, TaskResult, ended
from .providers.provider import parsed_arguments


class Course(Protocol):
    """A history, with the model that adds to it."""

    @property
    def last_word(self) -> Reply | None:
        """The reply that the history ends in, if that has no call."""

    def next_call(self) -> ToolCall | None:
        """The first one that has no result."""

    def begun(self) -> Result | None:
        """What became of that call, if an earlier loop had let it into the gate."""

    def answer(self, result: Result) -> None:
        """Give that call its one result."""

    def hold(self, result: Result) -> None:
        """That call waits on a question, and has no result yet."""

    def ask_model(self) -> None: ...

    def goes_on(self, answer: str) -> bool:
        """The model thinks that it is done. True if it has now been told of more."""


def run_loop(course: Course, offers: Sequence[Offer], progress: Progress) -> TaskResult:
    by_name = {offer.name: offer for offer in offers}
    try:
        while True:
            progress.check()
            if call := course.next_call():
                _take(call, course, by_name, progress)
            elif (reply := course.last_word) is None:
                progress.budget.take_turn()
                course.ask_model()
            elif not course.goes_on(reply.text):
                notes = ("the model's answer was cut off at its length limit.",) * reply.cut_off
                ending = Result(outcome=Outcome.APPLIED, status=0, notes=notes)
                return ended(ending, progress.done, reply.text)
    except StopError as stop:
        return ended(stop.ending, progress.done)
    except FumehoodError as error:
        return ended(error.result, progress.done)
    except KeyboardInterrupt:
        return ended(progress.halt.ending if progress.halt.cause else INTERRUPTED, progress.done)


def _take(call: ToolCall, course: Course, offers: Mapping[str, Offer], progress: Progress) -> None:
    offer = offers.get(call.name)
    resumes = offer is not None and offer.resumes
    earlier = None if resumes else course.begun()
    result = earlier or use_tool(call, offers)
    progress.add(result := replace(result, command=result.command or call.name[:100]))
    stops = result.outcome is Outcome.HELD or (not earlier and _needs_a_person(result))
    if result.outcome is Outcome.HELD and not (resumes or earlier):
        course.hold(result)
    elif result.outcome is not Outcome.HELD and not (stops and resumes):
        course.answer(result)
    if stops:
        progress.check()
        raise StopError(stopped_by(result))


def stopped_by(result: Result) -> Result:
    message = f"the task stops here: its last call was {result.outcome}."
    return replace(result, message=message, hints=(), notes=())


def _needs_a_person(result: Result) -> bool:
    """After a refusal or a limit the model can try something else; after these it cannot."""
    never_ran = result.status is None and result.outcome in (Outcome.FAILED, Outcome.INVALID)
    return never_ran or result.outcome is Outcome.INTERRUPTED


def use_tool(call: ToolCall, offers: Mapping[str, Offer]) -> Result:
    if call.name not in offers:
        return nothing_ran(f"there is no such tool. The tools are {', '.join(offers)}")
    if (arguments := parsed_arguments(call.arguments)) is None:
        return nothing_ran("the arguments are not whole JSON. If they were cut off, send less")
    return offers[call.name].use(arguments)

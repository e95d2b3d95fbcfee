"""The agent loop: ask the model, run its tool calls through the gate, return the results to it.

It knows nothing of sandboxes or policies, and trusts nothing that the model says. All its state
is in its session, so it can be stopped at any point and resumed from there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result

from .messages import Reply, ToolCall
from .progress import Progress, TaskResult, ended
from .providers.provider import parsed_arguments
from .stop import INTERRUPTED, StopError
from .tool_provider import FunctionTool, nothing_ran

_CUT_OFF = "the model's answer was cut off at its length limit."
_EMPTY = "the model ended its turn without an answer."


class ModelSession(Protocol):
    """A message history, and the model that extends it."""

    @property
    def final_reply(self) -> Reply | None:
        """The last message, if it is a reply without tool calls."""

    def next_call(self) -> ToolCall | None:
        """The first tool call that has no result."""

    def earlier_result(self) -> Result | None:
        """The outcome of that call, if an earlier run had already sent it to the gate."""

    def answer(self, result: Result) -> None:
        """Store that call's result."""

    def hold(self, result: Result) -> None:
        """Record that the call waits for approval, and has no result yet."""

    def ask_model(self) -> None: ...

    def add_pending_input(self, answer: str) -> bool:
        """After a final answer: add any pending input, and return whether there was any."""


def run_loop(
    session: ModelSession, tools: Sequence[FunctionTool], progress: Progress
) -> TaskResult:
    """`tools` may change between calls."""
    try:
        while True:
            progress.check()
            if call := session.next_call():
                _take(call, session, {tool.name: tool for tool in tools}, progress)
            elif (reply := session.final_reply) is None:
                progress.budget.take_turn()
                session.ask_model()
            elif not session.add_pending_input(reply.text):
                notes = (_CUT_OFF,) if reply.cut_off else () if reply.text.strip() else (_EMPTY,)
                ending = Result(outcome=Outcome.APPLIED, status=0, notes=notes)
                return ended(ending, progress.done, reply.text)
    except StopError as stopped:
        return ended(stopped.ending, progress.done)
    except FumehoodError as error:
        return ended(error.result, progress.done)
    except KeyboardInterrupt:
        return ended(progress.stop.ending if progress.stop.cause else INTERRUPTED, progress.done)


def _take(
    call: ToolCall, session: ModelSession, tools: Mapping[str, FunctionTool], progress: Progress
) -> None:
    tool = tools.get(call.name)
    resumes = tool is not None and tool.resumes
    earlier = None if resumes else session.earlier_result()
    result = earlier or use_tool(call, tools)
    progress.add(result := replace(result, command=result.command or call.name[:100]))
    stops = result.outcome is Outcome.HELD or (not earlier and _needs_user(result))
    if result.outcome is Outcome.HELD and not (resumes or earlier):
        session.hold(result)
    elif result.outcome is not Outcome.HELD and not (stops and resumes):
        session.answer(result)
    if stops:
        progress.check()
        raise StopError(stopped_by(result))


def stopped_by(result: Result) -> Result:
    message = f"the task stops here: its last call was {result.outcome}."
    return replace(result, message=message, hints=(), notes=())


def _needs_user(result: Result) -> bool:
    """After a refusal or a limit the model can try something else; after these it cannot."""
    never_ran = result.status is None and result.outcome in (Outcome.FAILED, Outcome.INVALID)
    return never_ran or result.outcome is Outcome.INTERRUPTED


def use_tool(call: ToolCall, tools: Mapping[str, FunctionTool]) -> Result:
    if call.name not in tools:
        return nothing_ran(f"there is no such tool. The tools are {', '.join(tools)}")
    if (arguments := parsed_arguments(call.arguments)) is None:
        return nothing_ran("the arguments are not whole JSON. If they were cut off, send less")
    return tools[call.name].use(arguments)

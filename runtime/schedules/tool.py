"""The model's `propose_schedule` tool. DBOS is imported only when it is used."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from fumehood.approvals import shortened
from fumehood.runtime.agent.tool_provider import FunctionTool, ToolContext, function_tool
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result

from .arguments import TOOL, Arguments


class ScheduleTools:
    """Provides `propose_schedule`, if DBOS is installed."""

    def tools(self, context: ToolContext) -> list[FunctionTool]:
        return [function_tool(TOOL, Arguments, partial(_use, context))] if find_spec("dbos") else []

    def system_text(self, context: ToolContext) -> str:
        return ""

    def close(self) -> None:
        """It holds nothing."""


def _use(context: ToolContext, asked: Arguments) -> Result:
    def run(_: Callable[[bytes], object]) -> Result:
        from .proposing import propose_schedule

        try:
            result = propose_schedule(context, asked)
        except FumehoodError as error:  # As `invalid`, the model's slip would end the task.
            return replace(error.result, outcome=Outcome.REFUSED)
        if result.outcome is Outcome.HELD:  # No work rests on it, so the task goes on.
            message = f"not scheduled yet: {result.message}"
            result = replace(result, outcome=Outcome.APPLIED, message=message)
        return replace(result, status=0) if result.outcome is Outcome.APPLIED else result

    label = context.gate.state.redactor.text(f"{TOOL} {shortened(asked.name, 80)}")
    context.observer.call(TOOL, label)
    return context.gate.use(TOOL, label, run)

"""The tools of one loop, which follow the changes that its MCP servers announce."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fumehood.runtime.agent.tool_provider import FunctionTool, definitions_of
from fumehood.runtime.result import Outcome, Result

from .context import ActiveLoop
from .session import StoredSession


def loop_tools(
    active: ActiveLoop, session: StoredSession, fixed: Sequence[FunctionTool]
) -> list[FunctionTool]:
    """Gives the session its definitions. The list is updated in place, after a call."""
    context, tools = active.context, list[FunctionTool]()
    gate, servers = context.gate, context.shared.servers

    def update() -> None:
        offered = context.tools.offered([*fixed, *servers.tools_for(gate)])
        session.tools, forget = definitions_of(offered), context.journal.take_output
        hooked = (active.hooks.around(session.serving(tool), gate, forget) for tool in offered)
        tools[:] = [replace(tool, use=updating(tool.use)) for tool in hooked]

    def updating(use: Callable[[dict[str, Any]], Result]) -> Callable[[dict[str, Any]], Result]:
        def used(arguments: dict[str, Any]) -> Result:
            result = use(arguments)
            if result.outcome is Outcome.APPLIED and servers.has_changed(gate):
                update()
            return result

        return used

    update()
    return tools

"""The families of tools that every conversation has, beside the shell and the file tools."""

from fumehood.runtime.agent.tool_provider import ToolProvider
from fumehood.runtime.gate import Gate
from fumehood.runtime.tools.memory.kit import MemoryKit
from fumehood.runtime.tools.services.kit import ServiceKit


def providers_for(top: Gate) -> list[ToolProvider]:
    from fumehood.runtime.schedules.kit import ScheduleKit  # From a higher layer.

    if not top.state.is_lasting:
        return [ServiceKit(top)]
    return [MemoryKit(top), ServiceKit(top), ScheduleKit()]

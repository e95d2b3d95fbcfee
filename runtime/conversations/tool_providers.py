"""The families of tools that every conversation has, beside the shell and the file tools."""

from fumehood.runtime.agent.tool_provider import ToolProvider
from fumehood.runtime.gate import Gate
from fumehood.runtime.tools.memory.provider import MemoryToolProvider
from fumehood.runtime.tools.services.provider import ServiceToolProvider
from fumehood.runtime.tools.web.fetch import FetchToolProvider


def providers_for(top: Gate) -> list[ToolProvider]:
    from fumehood.runtime.schedules.tool import ScheduleTools  # From a higher layer.

    if not top.state.is_lasting:
        return [FetchToolProvider(), ServiceToolProvider(top)]
    return [FetchToolProvider(), MemoryToolProvider(top), ServiceToolProvider(top), ScheduleTools()]

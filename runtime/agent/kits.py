"""The families of tools that every conversation has, beside the shell and the file tools."""

from ..gate import Gate
from ..memory.kit import MemoryKit
from ..schedules.kit import ScheduleKit
from ..services.kit import ServiceKit
from .kit import Kit


def kits_for(top: Gate) -> list[Kit]:
    if not top.state.is_lasting:
        return [ServiceKit(top)]
    return [MemoryKit(top), ServiceKit(top), ScheduleKit()]

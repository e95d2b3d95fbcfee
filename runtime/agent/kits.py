"""The families of tools that every conversation has, beside the shell and the file tools."""

from ..gate import Gate
from ..memory.kit import MemoryKit
from ..schedules.kit import ScheduleKit
from ..services.kit import ServiceKit
from .kit import Kit


def kits_for(top: Gate) -> list[Kit]:
    return [MemoryKit(top), ServiceKit(top), ScheduleKit()]

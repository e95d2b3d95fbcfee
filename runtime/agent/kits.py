"""The families of tools that every conversation has, beside the shell and the file tools."""

from ..gate import Gate
from ..memory.kit import MemoryKit
from .kit import Kit


def kits_for(top: Gate) -> list[Kit]:
    return [MemoryKit(top)]

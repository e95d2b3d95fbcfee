"""A conversation, in no provider's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them, which need not be JSON."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model ran out of tokens."""
    reasoning: tuple[Mapping[str, Any], ...] = ()
    """Blocks that the provider wants to see again, unchanged."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    text: str
    is_error: bool = False


Message = str | Reply | tuple[ToolResult, ...]
"""From the person, from the model, or the results of the model's last calls."""

"""A conversation, in no provider's format."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from fumehood.frozen import frozen


@frozen
class Tool:
    name: str
    description: str
    schema: Mapping[str, Any]


@frozen
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them, which need not be JSON."""


@frozen
class Usage:
    """What replies have cost. Where a server reports no tokens, they are estimated."""

    input_tokens: int = 0
    """All that the model was sent, whether it came from its cache or not."""
    output_tokens: int = 0
    cached_tokens: int = 0
    turns: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@frozen
class Reply:
    text: str
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model ran out of tokens."""
    reasoning: tuple[Mapping[str, Any], ...] = ()
    """Blocks that the provider wants to see again, unchanged."""
    usage: Usage = Usage()
    model: str = ""
    """Who wrote it, as PROVIDER:NAME."""


@frozen
class ToolResult:
    call_id: str
    text: str
    is_error: bool = False


Message = str | Reply | tuple[ToolResult, ...]
"""From the person, from the model, or the results of the model's last calls."""

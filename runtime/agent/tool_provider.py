"""How a family of tools joins a conversation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from fumehood.frozen import frozen
from fumehood.runtime.gate import Gate

from .offer import Offer
from .progress import Observer
from .providers.profile import Endpoint


@frozen
class Seat:
    """The place of one loop: the conversation's own, a skill's, or a subagent's."""

    gate: Gate
    """Before a tool hands the model somebody's text, it tells this gate of their influence."""
    conversation: str
    observer: Observer
    timeout: float | None
    """For each call."""
    note: Callable[[str], None]
    is_halted: Callable[[], object] = bool
    """A tool that waits outside the gate gives up once this is true."""
    is_cancelled: Callable[[], bool] = bool
    """Its subagent is, whether the loop runs or not. What that has started must end too."""
    has_tool: Callable[[str], bool] = bool
    models: Sequence[Endpoint] = ()


class Kit(Protocol):
    """It lasts as long as the conversation is open. Loops in several threads share it."""

    def offers(self, seat: Seat) -> list[Offer]:
        """The same names and words each time, since they are part of the prompt's prefix."""

    def briefing(self, seat: Seat) -> str:
        """For the system prompt. It is asked for when a loop first begins, and then stored."""

    def close(self) -> None: ...

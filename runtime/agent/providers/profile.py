"""A named set of a conversation's settings."""

from collections.abc import Mapping
from dataclasses import field

from fumehood.frozen import frozen


@frozen
class Endpoint:
    """A model, as PROVIDER:NAME, and where to reach it."""

    model: str
    base_url: str | None = None
    key: str | None = None
    """The variable or secret that holds its key. None: the provider's usual one. "": no key."""
    effort: str | None = None
    """How much it reasons, in the provider's own word."""
    max_output: int | None = None
    """The most tokens of one reply. None: the model's own limit."""
    price: Mapping[str, float] | None = field(default=None, compare=False)
    """US dollars for a million tokens: `input`, `output`, and perhaps `cached`, `cache_write`."""


@frozen
class Profile:
    """The models of a conversation, in the order in which they are tried, and its limits."""

    name: str = ""
    models: tuple[Endpoint, ...] = ()
    context: int | None = None
    """The most tokens that a history may take. None: the window that the server states."""
    max_turns: int = 100
    """This and the next two are for one task, with all its skills and subagents."""
    max_tokens: int | None = None
    max_seconds: float | None = None
    timeout: float | None = None
    """For each call."""
    tools: tuple[str, ...] | None = None
    max_agents: int = 32
    """How many subagents work at once."""
    agent_silence: float = 300
    """The seconds for which a subagent may wait for output from its model."""
    learn: bool = False
    effort: str | None = None
    """For the models that have none of their own."""

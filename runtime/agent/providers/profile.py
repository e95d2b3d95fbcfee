"""A named set of a conversation's settings."""

from fumehood.frozen import frozen


@frozen
class Endpoint:
    model: str
    """PROVIDER:NAME."""
    base_url: str | None = None
    key: str | None = None
    """The variable or secret that holds its key. None: the provider's usual one. "": no key."""


@frozen
class Profile:
    name: str = ""
    models: tuple[Endpoint, ...] = ()
    """In the order in which they are tried."""
    context: int = 128_000
    """The tokens that the smallest of them has room for."""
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
    """The seconds for which a subagent may wait for a word from its model."""
    learn: bool = False

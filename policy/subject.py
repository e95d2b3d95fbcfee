"""Who is acting: subjects, and the chain that a call carries."""

import re

from fumehood.frozen import frozen

from .errors import PolicyError

_SUBJECT = re.compile(r"agent|(skill|plugin|mcp|web):[^\s*,]+")


@frozen
class Subject:
    """The agent, or a skill, plugin or MCP server; or a host whose page the model has read."""

    name: str
    """`agent`, `skill:NAME`, `plugin:NAME`, `mcp:NAME` or `web:HOST`, in lower case."""
    source: str = ""
    digest: str = ""
    installed: bool = False
    chosen: bool = False
    """The person picked it (`--skill`), not the model."""
    alias: str = ""
    """The name of its folder, as a subject. Rules for that name restrict it, and allow nothing."""
    forebears: str = ""
    """The subjects that influenced its creation, separated by spaces. Their rules restrict it."""

    def __post_init__(self) -> None:
        if not _SUBJECT.fullmatch(self.name):
            raise PolicyError(
                f"{self.name!r} is not a subject; "
                "write agent, skill:NAME, plugin:NAME, mcp:NAME or web:HOST"
            )

    @property
    def is_agent(self) -> bool:
        return self.name == "agent"

    @property
    def is_web(self) -> bool:
        """It never acts and has no rights of its own: only rules that name `web:` restrict it."""
        return self.name.startswith("web:")


AGENT = Subject("agent")


@frozen
class Chain:
    """`agent`, followed by `others`: the plugin, skill or server at work."""

    others: tuple[Subject, ...] = ()
    depth: int = 0

    @property
    def subjects(self) -> tuple[Subject, ...]:
        return (AGENT, *self.others)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(subject.name for subject in self.subjects)

    @property
    def identity(self) -> str:
        """Changes with any subject's name, source or content. Reading a page ends no grant."""
        return "\0".join(f"{s.name}\0{s.source}\0{s.digest}" for s in self.subjects if not s.is_web)

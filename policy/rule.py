"""A policy file as frozen values, after validation."""

from collections.abc import Mapping
from dataclasses import field, replace
from enum import StrEnum

from fumehood.frozen import frozen

from .subject import Subject
from .verdict import Action, Terms

ENV = "env"
"""What `lock` takes besides actions."""


class Layer(StrEnum):
    TEAM = "team"
    USER = "user"
    PROJECT = "project"
    GIVEN = "given"
    """Named with `--policy`."""


@frozen
class Limits:
    seconds: float | None = None
    memory: int | None = None
    processes: int | None = None
    disk: int | None = None
    output: int | None = None

    def narrowed(self, other: "Limits") -> "Limits":
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__dataclass_fields__)
        return Limits(*(min((v for v in pair if v is not None), default=None) for pair in pairs))


DEFAULT_LIMITS = Limits(seconds=3600, disk=4 << 30)
"""For a call that no rule gives such a limit."""


@frozen
class Sandbox:
    docker: bool = False
    image: str | None = None
    runtime: str | None = None


@frozen
class Notify:
    """Where a waiting question is announced."""

    command: tuple[str, ...] = ()
    webhook: str = ""


@frozen
class Pattern:
    text: str
    origin: str
    why: str


Patterns = Mapping[Action, tuple[Pattern, ...]]


@frozen
class Rule:
    origin: str
    why: str
    who: tuple[str, ...]
    """Subject patterns, with roles already replaced by their members."""
    depths: range
    users: tuple[str, ...] | None
    groups: tuple[str, ...] | None
    allow: Patterns
    ask: Patterns
    deny: Patterns
    only: Patterns
    env: tuple[str, ...]
    limits: Limits
    max_depth: int | None
    sandbox: Sandbox
    terms: Terms

    @property
    def restricts(self) -> bool:
        """Whether anything could gain by its not applying."""
        bounded = (self.limits, self.max_depth, self.sandbox) != (Limits(), None, Sandbox())
        return bounded or bool(self.ask or self.deny or self.only)

    def denials(self) -> "Rule":
        """Without all that a subject could gain by: an `ask` or a limit can lift a default."""
        return replace(self, allow={}, ask={}, env=(), limits=Limits(), sandbox=Sandbox())


@frozen
class Pin:
    origin: str
    source: str | None
    digest: str | None


@frozen
class PolicyFile:
    path: str
    layer: Layer
    digest: str
    rules: tuple[Rule, ...] = ()
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """By subject name, such as `skill:triage`."""
    locks: Mapping[str, str] = field(default_factory=dict)
    """Each locked action, or `ENV`, with the place that locks it."""
    notify: Notify | None = None
    vouched: tuple[Subject, ...] | None = None
    """For a project's file that the person trusts: the project's skills, as they were then."""

    @property
    def trusted(self) -> bool:
        return self.layer is not Layer.PROJECT or self.vouched is not None

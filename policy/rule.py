"""A policy file as frozen values, after validation."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from enum import StrEnum

from .verdict import Action


class Layer(StrEnum):
    TEAM = "team"
    USER = "user"
    PROJECT = "project"
    GIVEN = "given"
    """Named with `--policy`."""


@dataclass(frozen=True, slots=True)
class Limits:
    seconds: float | None = None
    memory: int | None = None
    processes: int | None = None
    disk: int | None = None
    output: int | None = None

    def narrowed(self, other: "Limits") -> "Limits":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Limits(*(min((v for v in pair if v is not None), default=None) for pair in pairs))


@dataclass(frozen=True, slots=True)
class Pattern:
    text: str
    origin: str
    why: str


Patterns = Mapping[Action, tuple[Pattern, ...]]


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Pin:
    origin: str
    source: str | None
    digest: str | None


@dataclass(frozen=True, slots=True)
class PolicyFile:
    path: str
    layer: Layer
    digest: str
    rules: tuple[Rule, ...] = ()
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """By subject name, such as `skill:triage`."""
    locks: Mapping[Action, str] = field(default_factory=dict)
    """Each locked action, with the place that locks it."""

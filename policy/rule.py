"""A validated policy file as frozen values, and the context that it is applied in."""

from collections.abc import Mapping
from dataclasses import field, replace
from enum import StrEnum

from fumehood.frozen import frozen

from .subject import Subject
from .verdict import Action, Terms

ENV, SKILLS = "env", "skills"
"""What `lock` takes besides actions."""
PIN_KEYS = {"skill": "skills", "plugin": "plugins", "mcp": "mcp"}
"""For each kind of subject, the key of a file that has its pins."""


class Layer(StrEnum):
    """Whose policy file it is."""

    TEAM = "team"
    USER = "user"
    PROJECT = "project"
    GIVEN = "given"
    """Named with `--policy`."""


@frozen
class Limits:
    """Resource limits of a call. None means that no rule sets one."""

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
class SandboxOptions:
    """A rule's `sandbox` key."""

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
    """A pattern's text, with the `file:line` and the reason of its rule."""

    text: str
    origin: str
    why: str


Patterns = Mapping[Action, tuple[Pattern, ...]]


@frozen
class Rule:
    """One entry of `rules`."""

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
    sandbox: SandboxOptions
    terms: Terms

    @property
    def restricts(self) -> bool:
        """Whether it denies, asks or limits anything."""
        bounded = (self.limits, self.max_depth, self.sandbox) != (Limits(), None, SandboxOptions())
        return bounded or bool(self.ask or self.deny or self.only)

    def restrictions(self) -> "Rule":
        """Only its `ask`, `deny` and `only`."""
        return replace(
            self, allow={}, env=(), limits=Limits(), max_depth=None, sandbox=SandboxOptions()
        )


@frozen
class Pin:
    """The source or digest that a subject of a given name must have."""

    origin: str
    source: str | None
    digest: str | None


@frozen
class PolicyFile:
    """One parsed policy file."""

    path: str
    layer: Layer
    digest: str
    rules: tuple[Rule, ...] = ()
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """By subject name, such as `skill:triage`."""
    locks: Mapping[str, str] = field(default_factory=dict)
    """Each locked action, `ENV` or `SKILLS`, with the place that locks or implies it."""
    notify: Notify | None = None
    trusted_skills: tuple[Subject, ...] | None = None
    """For a trusted project's file: the project's skills, as they were when it was trusted."""
    folder: str = ""
    """Where its relative paths start, for a project above or below the workspace."""

    @property
    def trusted(self) -> bool:
        return self.layer is not Layer.PROJECT or self.trusted_skills is not None


@frozen
class Context:
    """The workspace, home folder and user that rules are applied for."""

    workspace: str
    home: str
    user: str = ""
    groups: frozenset[str] = frozenset()
    account_home: str = ""
    """The home folder in the password database, which $HOME cannot change."""
    project: str = ""
    """The folder that the project's file belongs to, if that is not the workspace."""
    tops: tuple[str, ...] = ()
    """The repositories and projects above the workspace. Outside a project's own file, a relative
    path that restricts starts at each of them too."""
    is_job: bool = False
    """The workspace is a fleet job's, whose requester does not own this machine."""

    def home_for(self, layer: Layer) -> str:
        """What `~` is in a file of this layer."""
        return self.account_home if layer is Layer.TEAM and self.account_home else self.home

"""Actions, verdicts, and the decision that gives a verdict its reason."""

import math
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum, StrEnum

from fumehood.frozen import frozen


class Action(StrEnum):
    """What a rule can allow, ask about or deny."""

    READ = "read"
    WRITE = "write"
    DELETE = "delete"
    RUN = "run"
    NET = "net"
    SECRET = "secret"
    TOOL = "tool"
    SPAWN = "spawn"
    MEMORY = "memory"
    MODEL = "model"


PATH_ACTIONS = frozenset({Action.READ, Action.WRITE, Action.DELETE})


class Verdict(IntEnum):
    """Ordered by strictness, so that `max` picks the one that holds."""

    ALLOW = 0
    ASK = 1
    DENY = 2

    def __str__(self) -> str:
        return self.name.lower()


class Basis(StrEnum):
    """Which line of the verdict algorithm decided, in the algorithm's order."""

    DENY = "deny"
    ONLY = "only"
    LOCK = "lock"
    ASK = "ask"
    BUILT_IN = "built-in"
    ALLOW = "allow"
    DEFAULT = "default"


@frozen
class Terms:
    """What `ask` rules demand of a question. Times are in seconds."""

    always: float = math.inf
    """How long a grant is honoured; 0 if there may be none."""
    expires: float = math.inf
    """How long the question stays open."""
    other_approver: bool = False
    """Whoever made the call may not be the one who allows it."""
    any_approver: bool = False
    """The rule says `approver: any` in so many words, which matters on a fleet's worker."""

    def narrowed(self, other: "Terms") -> "Terms":
        times = min(self.always, other.always), min(self.expires, other.expires)
        return Terms(*times, self.other_approver or other.other_approver)


@frozen
class Decision:
    """A verdict, with the subject and the rule that gave it."""

    verdict: Verdict
    subject: str
    action: Action
    target: str
    basis: Basis
    origin: str
    """`file:line` of the deciding rule, or `built-in` or `default`."""
    why: str = ""
    grantable: bool = True
    """False if "always" may not be offered."""
    terms: Terms = Terms()
    by_team: bool = False
    """The team's file refuses it, so no rule of the user's can allow it."""

    def on_terms_of(self, others: "Iterable[Decision]") -> "Decision":
        """With the strictest terms of all, since one question covers every ask."""
        terms = self.terms
        for other in others if self.verdict is Verdict.ASK else ():
            terms = terms.narrowed(other.terms)
        return self if terms == self.terms else replace(self, terms=terms)

    @property
    def rule(self) -> str:
        return f'{self.origin}  "{self.why}"' if self.why else self.origin

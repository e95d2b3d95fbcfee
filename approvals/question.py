"""A question, and its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from typing import Any

from fumehood.frozen import frozen

from .scope import Scope


class State(StrEnum):
    """Whether a question is open, and if not, how it was closed."""

    WAITING = "waiting"
    ALLOWED = "allowed"
    DENIED = "denied"
    EXPIRED = "expired"
    REPLACED = "replaced"
    """What it showed no longer held, so another question took its place."""
    USED = "used"
    """A command was allowed once, and has now run."""


@frozen
class Item:
    """One action that needs approval."""

    action: str
    target: str
    rule: str
    """Where the rule is, and why it asks."""
    grantable: bool = False
    # A question's fingerprint is made from its items' repr, and stored ones must stay valid.
    grant_seconds: float | None = field(default=None, repr=False)
    """How long a grant is honoured for it. None means for ever."""
    open_seconds: float | None = field(default=None, repr=False)
    """How long its rule lets the question stay open."""
    other_approver: bool = field(default=False, repr=False)
    """Whoever made the call may not approve it."""


@frozen
class Answer:
    """The reply to a question."""

    allow: bool
    always: bool = False
    why: str = ""
    on_behalf_of: str = ""
    """The person whose answer a program passes on. It is recorded, and cannot be checked."""
    only: Sequence[str] | None = field(default=None, kw_only=True)
    """Of held changes, apply just those at or below these paths."""
    without: Sequence[str] = field(default=(), kw_only=True)
    """Of held changes, leave out those at or below these paths."""

    @property
    def is_partial(self) -> bool:
        return self.allow and (self.only is not None or bool(self.without))


@frozen
class Question:
    """A request for approval of one or more items."""

    id: str
    kind: str
    """`changes` or `conflict` for a held stage; `call` or `request` for what has yet to happen.
    Any other is a proposal's."""
    call: str
    workspace: str
    chain: tuple[str, ...]
    command: str
    items: tuple[Item, ...]
    offers: tuple[Scope, ...]
    """What "always" would grant."""
    created: float
    expires: float
    state: State = State.WAITING
    why: str = ""
    """The reason for a refusal, the id of the question that replaced this one, or what a yes to a
    proposal did."""
    identity: str = field(default="", repr=False)
    """The chain with its sources and digests: whom a grant would be for."""
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the runtime needs in order to act on the answer."""
    answered_by: str = ""
    answered: float | None = None

    @property
    def needs_other_approver(self) -> bool:
        return any(item.other_approver for item in self.items)

    @property
    def holds_stage(self) -> bool:
        return self.kind in ("changes", "conflict")

    @property
    def proposes(self) -> bool:
        """It carries its own wording and lines, in `context["proposal"]`."""
        return "proposal" in self.context

"""What a fleet's job may not have on its requester's own yes: what is the worker's to give.

Guarantees: only a rule whose `allow` would count can loosen this, so no file of the job's can.
"""

from collections.abc import Sequence

from .binding import BoundRule
from .patterns.hosts import HOST_SETS, HostTarget
from .patterns.pattern_set import PatternSet, Target
from .rule import Context, Layer, Pattern, Rule
from .verdict import Action


class SecondPerson:
    """Says which asks about a secret or the network need someone other than the requester."""

    def __init__(self, action: Action, counting: Sequence[BoundRule], context: Context) -> None:
        """`counting` are the rules whose `allow` counts."""
        found = ((p, b.layer, b.folder) for b in counting for p in _loosening(b.rule, action))
        self._loosened = PatternSet(action, "allow", found, context)
        every = [(Pattern("*", "default", ""), Layer.TEAM, "")]
        self.exact = [PatternSet(action, "ask", every, context)] if action is Action.SECRET else []
        """What the approver is shown request by request. A host is approved by connection."""

    def is_needed(self, target: Target) -> bool:
        # A public registry gives nothing for coming from the worker's address.
        is_registry = isinstance(target, HostTarget) and target.host in HOST_SETS["packages"]
        return not (is_registry or self._loosened.find(target))


def _loosening(rule: Rule, action: Action) -> list[Pattern]:
    def is_loosened(pattern: Pattern) -> bool:
        names_a_host = action is Action.NET and "*" not in pattern.text
        return rule.terms.any_approver or names_a_host

    allowed = [*rule.allow.get(action, ()), *rule.only.get(action, ())]
    return [*allowed, *filter(is_loosened, rule.ask.get(action, ()))]

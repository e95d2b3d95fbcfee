"""Comparing what two chains may read. A comparison that the rules' text cannot settle says no."""

from collections.abc import Iterable
from dataclasses import replace

from fumehood.frozen import frozen

from .patterns.pattern_set import PatternSet
from .policy import Policy
from .subject import Chain
from .verdict import Action

_Globs = frozenset[tuple[str, str]]


@frozen
class Readable:
    """The rules that decide which files and variables a chain's sandbox has."""

    denied: _Globs
    allowlists: frozenset[_Globs]
    allowed: frozenset[_Globs]
    """For each deciding subject."""
    variables: frozenset[str]

    @classmethod
    def of(cls, policy: Policy, chain: Chain) -> "Readable":
        def made() -> Readable:
            engines = policy.engines(chain, Action.READ)
            return cls(
                _globs(engine.denied for engine in engines),
                frozenset(_globs(bound) for engine in engines for bound in engine.bounds),
                frozenset(_globs(engine.allowed) for engine in engines if not engine.rules_only),
                policy.variables(chain),
            )

        return policy.cache(("readable", chain), made)

    def covers(self, other: "Readable") -> bool:
        return (
            self.denied <= other.denied
            and self.allowlists <= other.allowlists
            and all(any(own >= theirs for theirs in other.allowed) for own in self.allowed)
            and self.variables >= other.variables
        )


def reading_depth(policy: Policy, chain: Chain) -> int:
    """The least depth at which the chain's subjects may read no more than they may at its own."""
    above = (Readable.of(policy, replace(chain, depth=depth)) for depth in range(chain.depth))
    same = (n for n, theirs in enumerate(above) if Readable.of(policy, chain).covers(theirs))
    return next(same, chain.depth)


def _globs(sets: Iterable[PatternSet]) -> _Globs:
    return frozenset((glob.base, glob.glob) for patterns in sets for glob in patterns.globs)

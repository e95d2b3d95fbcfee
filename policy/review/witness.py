"""Looking for a request that shows a loosening, with the engine that enforces."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from ..context import Context
from ..errors import PolicyError
from ..policy import Policy
from ..rule import Layer, PolicyFile
from ..subject import Chain, Subject
from ..verdict import PATH_ACTIONS, Action, Basis, Decision, Verdict
from .claims import Claim, Principal

_MOST_SEARCHES = 200
_MOST_TRIED = 3  # Of a rule's users, and of its groups.
_DEPTHS = 6
_FIRM = (Basis.DENY, Basis.ONLY, Basis.LOCK, Basis.ASK)


class Witnesses:
    def __init__(self, old: PolicyFile, new: PolicyFile) -> None:
        self._files = [replace(file, layer=Layer.TEAM) for file in (old, new)]
        self._policies: dict[Context, list[Policy]] = {}
        self._searches = 0

    def find(self, claim: Claim, patterns: Iterable[str]) -> str | None:
        """In words, a request of the claim's party that these patterns match and that gains."""
        self._searches += 1
        if self._searches > _MOST_SEARCHES:
            return None
        action = claim.action
        targets = [target for text in patterns for target in _examples(action, text)]
        for (context, chain), target in product(_cases(claim.party), targets):
            if context not in self._policies:
                self._policies[context] = [Policy([file], context) for file in self._files]
            try:
                old, new = (p.decide(chain, action, target) for p in self._policies[context])
            except PolicyError:
                continue
            at = f" at depth {chain.depth}" * bool(chain.depth)
            request = f"{chain.names[-1]} {action} {target}{at}"
            if new.verdict < old.verdict:
                return f"{request} was {old.verdict!s}, and is {new.verdict!s}"
            if _floor(new) < _floor(old):
                return f"{request} is still {new.verdict!s}, but another file can now allow it"
        return None


def _floor(decision: Decision) -> Verdict:
    """The loosest verdict that other files could turn it into."""
    return decision.verdict if decision.basis in _FIRM else Verdict.ALLOW


def _cases(party: Principal) -> Iterator[tuple[Context, Chain]]:
    names = ["skill:any", "agent"] if party.who == "*" else [party.who.replace("*", "any")]
    users, groups = (sorted(n)[:_MOST_TRIED] if n else [""] for n in (party.users, party.groups))
    for depth, name, user, group in product(party.depths[:_DEPTHS], names, users, groups):
        others = () if name == "agent" else (Subject(name, installed=True, chosen=True),)
        yield Context("/workspace", "/home/user", user, frozenset({group})), Chain(others, depth)


def _examples(action: Action, pattern: str) -> list[str]:
    if action is Action.NET:
        pattern = re.sub(r"^\*\s+", "PUT ", pattern).replace(":*", ":8443")
        plain = re.sub(r"\*+", "example", re.sub(r"\bpublic:(?!\d+(/|$))", "", pattern))
        return [plain, f"PUT {plain}", f"PUT {plain}/other", f"{plain}:8443"]
    if action is Action.MEMORY:
        pattern = re.sub(r"^\*(:|$)", lambda found: "write:" + "*" * (not found[1]), pattern)
    if action is Action.RUN:
        pattern = pattern.removesuffix(":*")
    if action not in PATH_ACTIONS:
        return [re.sub(r"\*+", "other", pattern)]
    fillers = ("other", "some/other", ".env", ".ssh/other")
    return [re.sub(r"\*|\?", "x", pattern.replace("**", filler)) for filler in fillers] + [
        pattern.replace("**", "some").replace("*", ".env"),
        pattern.replace("*", "x") + "/.env",
    ]

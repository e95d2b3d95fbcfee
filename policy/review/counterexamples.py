"""Searching for a request whose verdict a change loosens, with the real engine."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from ..errors import PolicyError
from ..policy import Policy
from ..rule import Context, Layer, PolicyFile
from ..subject import Chain, Subject
from ..verdict import PATH_ACTIONS, Action, Basis, Decision, Verdict
from .clauses import Clause, Selector

_MAX_SEARCHES = 200
_MAX_TRIED = 3  # Of a rule's users, and of its groups.
_DEPTHS = 6
_FINAL = (Basis.DENY, Basis.ONLY, Basis.LOCK, Basis.ASK)


class CounterexampleSearch:
    """Tries a bounded number of example requests against two versions of a file."""

    def __init__(self, old: PolicyFile, new: PolicyFile) -> None:
        self._files = [replace(file, layer=Layer.TEAM) for file in (old, new)]
        self._policies: dict[Context, list[Policy]] = {}
        self._searches = 0

    def find(self, clause: Clause, patterns: Iterable[str]) -> str | None:
        """Describes a request that these patterns match and whose verdict gets looser."""
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            return None
        action = clause.action
        targets = [target for text in patterns for target in _examples(action, text)]
        for (context, chain), target in product(_cases(clause.selector), targets):
            if context not in self._policies:
                self._policies[context] = [Policy([file], context) for file in self._files]
            try:
                old, new = (p.decide(chain, action, target) for p in self._policies[context])
            except PolicyError:
                continue
            at = f" at depth {chain.depth}" if chain.depth else ""
            request = f"{chain.names[-1]} {action} {target}{at}"
            if new.verdict < old.verdict:
                return f"{request} was {old.verdict!s}, and is {new.verdict!s}"
            if _floor(new) < _floor(old):
                return f"{request} is still {new.verdict!s}, but another file can now allow it"
        return None


def _floor(decision: Decision) -> Verdict:
    """The loosest verdict that other files could turn it into."""
    return decision.verdict if decision.basis in _FINAL else Verdict.ALLOW


def _cases(selector: Selector) -> Iterator[tuple[Context, Chain]]:
    names = ["skill:any", "agent"] if selector.who == "*" else [selector.who.replace("*", "any")]
    users = sorted(selector.users or [""])[:_MAX_TRIED]
    groups = sorted(selector.groups or [""])[:_MAX_TRIED]
    for depth, name, user, group in product(selector.depths[:_DEPTHS], names, users, groups):
        others = () if name == "agent" else (Subject(name, installed=True, chosen=True),)
        yield Context("/workspace", "/home/user", user, frozenset({group})), Chain(others, depth)


def _examples(action: Action, pattern: str) -> list[str]:
    if action is Action.NET:
        pattern = re.sub(r"^\*\s+", "PUT ", pattern).replace(":*", ":8443")
        pattern = re.sub(r"#\*+$", "#refs/heads/*", pattern)
        plain = re.sub(r"\*+", "example", re.sub(r"\bpublic:(?!\d+(/|$))", "", pattern))
        deleting = re.sub(r"(?i)^PUSH(?=.*#)", "DELETE", plain)
        return [plain, deleting, f"PUT {plain}", f"PUT {plain}/other", f"{plain}:8443"]
    if action is Action.MODEL or (action is Action.SECRET and "@" in pattern):
        plain = re.sub(r"\*+", "other", pattern.replace(":*", ":8443"))
        return [plain, f"{plain}:8443"]
    if action is Action.MEMORY:
        pattern = re.sub(r"^\*(:|$)", lambda found: "write:" if found[1] else "write:*", pattern)
    if action is Action.RUN:
        pattern = pattern.removesuffix(":*")
    if action not in PATH_ACTIONS:
        return [re.sub(r"\*+", "other", pattern)]
    fillers = ("other", "some/other", ".env", ".ssh/other")
    return [re.sub(r"\*|\?", "x", pattern.replace("**", filler)) for filler in fillers] + [
        pattern.replace("**", "some").replace("*", ".env"),
        pattern.replace("*", "x") + "/.env",
    ]

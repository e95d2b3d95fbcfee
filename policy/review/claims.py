"""Rules taken apart into claims, each about one `who` and one pattern or value."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, field, replace

from fumehood.frozen import frozen

from ..index import Index
from ..patterns import matcher_for
from ..rule import PolicyFile, Rule
from ..verdict import Action, Terms
from ..wildcards import name_matches
from .cover import covers


@frozen
class Principal:
    """Whom a rule binds."""

    who: str
    depths: range
    users: frozenset[str] | None
    groups: frozenset[str] | None

    @property
    def is_nobody(self) -> bool:
        return not self.depths or frozenset() in (self.users, self.groups)

    def includes(self, other: "Principal") -> bool:
        lists = ((self.users, other.users), (self.groups, other.groups))
        return (
            name_matches(self.who, other.who)
            and self.depths.start <= other.depths.start
            and other.depths.stop <= self.depths.stop
            and all(ours is None or (theirs and theirs <= ours) for ours, theirs in lists)
        )

    def __str__(self) -> str:
        first, last, conditions = self.depths.start, self.depths.stop - 1, []
        if self.depths.stop != sys.maxsize:
            conditions.append(f"at depth {last}" if first == last else f"up to depth {last}")
        elif first:
            conditions.append(f"from depth {first}")
        for kind, names in (("user", self.users), ("group", self.groups)):
            conditions += [f"{kind} {' or '.join(sorted(names))}"] if names else []
        return self.who + f" ({', '.join(conditions)})" * bool(conditions)


@frozen
class Claim:
    party: Principal
    kind: str
    """An effect, where `only` is the deny of the rest; `env`, `limit`, `docker` or `sandbox`."""
    topic: str
    """The action, the variable, or which limit or part of the sandbox."""
    text: str = ""
    listed: tuple[str, ...] = ()
    """What an `only` leaves."""
    amount: float = 0
    terms: Terms = field(default_factory=Terms)
    origin: str = field(default="", compare=False)

    @property
    def action(self) -> Action:
        return Action(self.topic)

    def implies(self, other: "Claim") -> bool:
        """Whether this says all that `other` says. False wherever that is not certain."""
        if self.topic != other.topic or not self.party.includes(other.party):
            return False
        match self.kind, other.kind:
            case "only", "only":
                return all(
                    any(covers(self.action, "only", wide, "only", text) for wide in other.listed)
                    for text in self.listed
                    if text not in other.listed
                )
            case "ask", "ask" if self.terms.narrowed(other.terms) != self.terms:
                return False
            case ("allow", "allow") | ("ask", "ask") | ("deny", "deny" | "ask"):
                return covers(self.action, self.kind, self.text, other.kind, other.text)
        return (self.kind, self.text) == (other.kind, other.text) and self.amount <= other.amount

    def restricting(self, kind: str = "ask") -> "Claim":
        """The same pattern under another effect, and on no special terms."""
        return replace(self, kind=kind, terms=Terms())


def claims_of(file: PolicyFile) -> Iterator[Claim]:
    for rule in file.rules:
        for party in parties_of(rule):
            if not party.is_nobody:
                yield from (replace(claim, origin=rule.origin) for claim in _claims(rule, party))


def parties_of(rule: Rule) -> list[Principal]:
    users, groups = (None if n is None else frozenset(n) for n in (rule.users, rule.groups))
    return [Principal(who, rule.depths, users, groups) for who in rule.who]


def _claims(rule: Rule, party: Principal) -> Iterator[Claim]:
    for action, patterns in rule.only.items():
        yield Claim(party, "only", action, listed=tuple(sorted({p.text for p in patterns})))
    effects = (("deny", rule.deny), ("ask", rule.ask), ("allow", rule.allow), ("allow", rule.only))
    for kind, lists in effects:
        terms = rule.terms if kind == "ask" else Terms()
        for action, patterns in lists.items():
            yield from (Claim(party, kind, action, p.text, terms=terms) for p in patterns)
    yield from (Claim(party, "env", name) for name in rule.env)
    for name, amount in (asdict(rule.limits) | {"max_depth": rule.max_depth}).items():
        if amount is not None:
            yield Claim(party, "limit", name, amount=amount)
    if rule.sandbox.docker or rule.sandbox.runtime:
        yield Claim(party, "docker", "backend")
    for part in ("image", "runtime"):
        if value := getattr(rule.sandbox, part):
            yield Claim(party, "sandbox", part, value)


class Claims:
    """Finds the claim that implies another, without trying each."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        self.all = dict.fromkeys(claims)
        rows = defaultdict(list)
        for claim in self.all:
            rows[claim.topic].append((_literals(claim), claim))
        self._indexes = {topic: Index(found) for topic, found in rows.items()}

    def near(self, claim: Claim) -> Iterator[Claim]:
        literals = _literals(claim)
        text = "".join(literals) + f"\0{'*'.join(literals)}\0:80::443:"
        return self._indexes.get(claim.topic, Index([])).near(text)

    def implying(self, claim: Claim) -> Claim | None:
        return next((other for other in self.near(claim) if other.implies(claim)), None)


def _literals(claim: Claim) -> list[str]:
    """A claim that implies another has its literals among the other's."""
    of_who = f"<{claim.party.who}>".split("*")
    if claim.kind not in ("allow", "ask", "deny"):
        return of_who
    literals = matcher_for(claim.action, claim.kind, claim.text, "/~").literals
    return of_who + [literal.lower() for literal in literals]

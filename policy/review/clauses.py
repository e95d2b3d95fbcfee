"""Rules taken apart into clauses, each about one `who` and one pattern or value."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, field, replace

from fumehood.frozen import frozen

from ..patterns.index import LiteralIndex
from ..patterns.pattern_set import matcher_for
from ..patterns.wildcards import name_matches
from ..rule import PolicyFile, Rule
from ..verdict import Action, Terms
from .containment import covers


@frozen
class Selector:
    """The subjects, depths, users and groups that a rule applies to."""

    who: str
    depths: range
    users: frozenset[str] | None
    groups: frozenset[str] | None

    @property
    def is_nobody(self) -> bool:
        return not self.depths or frozenset() in (self.users, self.groups)

    def includes(self, other: "Selector") -> bool:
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
        return f"{self.who} ({', '.join(conditions)})" if conditions else self.who


@frozen
class Clause:
    """What a rule says about one `who` and one pattern or value."""

    selector: Selector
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

    def implies(self, other: "Clause") -> bool:
        """Whether this says all that `other` says. False wherever that is not certain."""
        if self.topic != other.topic or not self.selector.includes(other.selector):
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

    def with_effect(self, kind: str = "ask") -> "Clause":
        """The same pattern under another effect, and on no special terms."""
        return replace(self, kind=kind, terms=Terms())


def clauses_of(file: PolicyFile) -> Iterator[Clause]:
    for rule in file.rules:
        for selector in selectors_of(rule):
            if not selector.is_nobody:
                yield from (replace(c, origin=rule.origin) for c in _clauses(rule, selector))


def selectors_of(rule: Rule) -> list[Selector]:
    users, groups = (None if n is None else frozenset(n) for n in (rule.users, rule.groups))
    return [Selector(who, rule.depths, users, groups) for who in rule.who]


def _clauses(rule: Rule, selector: Selector) -> Iterator[Clause]:
    for action, patterns in rule.only.items():
        yield Clause(selector, "only", action, listed=tuple(sorted({p.text for p in patterns})))
    effects = (("deny", rule.deny), ("ask", rule.ask), ("allow", rule.allow), ("allow", rule.only))
    for kind, lists in effects:
        terms = rule.terms if kind == "ask" else Terms()
        for action, patterns in lists.items():
            yield from (Clause(selector, kind, action, p.text, terms=terms) for p in patterns)
    yield from (Clause(selector, "env", name) for name in rule.env)
    for name, amount in (asdict(rule.limits) | {"max_depth": rule.max_depth}).items():
        if amount is not None:
            yield Clause(selector, "limit", name, amount=amount)
    if rule.sandbox.docker or rule.sandbox.runtime:
        yield Clause(selector, "docker", "backend")
    for part in ("image", "runtime"):
        if value := getattr(rule.sandbox, part):
            yield Clause(selector, "sandbox", part, value)


class ClauseIndex:
    """Finds the clause that implies another, without trying each."""

    def __init__(self, clauses: Iterable[Clause]) -> None:
        self.all = dict.fromkeys(clauses)
        rows = defaultdict(list)
        for clause in self.all:
            rows[clause.topic].append((_literals(clause), clause))
        self._indexes = {topic: LiteralIndex(found) for topic, found in rows.items()}

    def candidates(self, clause: Clause) -> Iterator[Clause]:
        literals = _literals(clause)
        text = "".join(literals) + f"\0{'*'.join(literals)}\0:80::443:"
        return self._indexes.get(clause.topic, LiteralIndex([])).candidates(text)

    def implying(self, clause: Clause) -> Clause | None:
        return next((other for other in self.candidates(clause) if other.implies(clause)), None)


def _literals(clause: Clause) -> list[str]:
    """A clause that implies another has its literals among the other's."""
    of_who = f"<{clause.selector.who}>".split("*")
    if clause.kind not in ("allow", "ask", "deny"):
        return of_who
    literals = matcher_for(clause.action, clause.kind, clause.text, "/~").literals
    return of_who + [literal.lower() for literal in literals]

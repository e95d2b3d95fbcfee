"""What becomes looser and what tighter from one policy file to another.

Guarantees: if anything can gain by the change, on its own or with any other files beside it, then
there is a difference that is `looser` or `unknown`. That rests on the verdict being monotonic: it
gains only where a restriction goes, an allow comes, or an ask takes the place of a deny. Each such
clause is reported unless a single clause of the other file is certain to imply it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from fumehood.frozen import frozen

from ..builtin import SPAWN_DEPTH
from ..patterns.hosts import HostPattern
from ..patterns.paths import PathGlob
from ..rule import DEFAULT_LIMITS, ENV, SKILLS, PolicyFile
from ..verdict import Action, Terms
from .clauses import Clause, ClauseIndex, clauses_of
from .containment import is_private
from .counterexamples import CounterexampleSearch

_ALLOWING = ("allow", "env")
_WIDER_ASKS = (Action.MODEL, Action.SECRET)
"""A pattern for these opens more of a lock in an `ask` than in an `allow`: every port."""


class Direction(StrEnum):
    """Which way a difference goes."""

    LOOSER = "looser"
    UNKNOWN = "unknown"
    """It may be looser: that could be neither shown nor ruled out."""
    TIGHTER = "tighter"


@frozen
class Difference:
    """One change between two policy files, in words."""

    who: str
    direction: Direction
    sentence: str
    origin: str
    example: str = ""


def compare(old: PolicyFile, new: PolicyFile) -> list[Difference]:
    """By subject, the loosest first."""
    found = dict.fromkeys(_Comparison(old, new).differences())
    return sorted(found, key=lambda d: (d.who, list(Direction).index(d.direction)))


def gains(file: PolicyFile) -> list[Difference]:
    """What a project's file says that is honoured only once it is trusted."""
    return [
        Difference(str(c.selector), Direction.LOOSER, _describe(c), c.origin)
        for c in dict.fromkeys(clauses_of(file))
        if c.kind in (*_ALLOWING, "sandbox")
        or _is_above_default(c)
        or (c.kind == "ask" and _may_lift_a_deny(c))
    ]


class _Comparison:
    def __init__(self, old: PolicyFile, new: PolicyFile) -> None:
        self._old_file, self._new_file = old, new
        self._old, self._new = (ClauseIndex(clauses_of(old)), ClauseIndex(clauses_of(new)))
        self._search = CounterexampleSearch(old, new)

    def differences(self) -> Iterator[Difference]:
        for clause in self._old.all:
            if clause not in self._new.all:
                yield from self._removed(clause)
        for clause in self._new.all:
            if clause not in self._old.all:
                yield from self._added(clause)
        yield from self._pins()
        yield from self._settings()

    def _removed(self, clause: Clause) -> Iterator[Difference]:
        sentence = f"no longer {_describe(clause)}"
        if clause.kind == "allow" and _keeps_names_out(clause):
            effect = f"{sentence}, which kept other names from there"
            yield _difference(clause, Direction.UNKNOWN, effect)
        if self._new.implying(clause) and clause.kind != "sandbox":
            return
        if clause.kind in _ALLOWING:
            yield _difference(clause, Direction.TIGHTER, sentence)
        elif clause.kind == "sandbox":
            yield _difference(clause, Direction.UNKNOWN, sentence)
        elif clause.kind == "only":
            wider = (c for c in self._new.all if (c.kind, c.topic) == ("only", clause.topic))
            listed = [text for c in wider for text in c.listed if text not in clause.listed]
            yield self._maybe_looser(clause, sentence, "**", *listed[:20])
        elif clause.kind == "deny" or (
            clause.kind == "ask" and not self._new.implying(clause.with_effect())
        ):
            yield self._maybe_looser(clause, sentence, clause.text)
        else:
            yield _difference(clause, Direction.LOOSER, sentence)

    def _added(self, clause: Clause) -> Iterator[Difference]:
        sentence = f"now {_describe(clause)}"
        if clause.kind == "ask" and self._may_open(clause):
            effect = f"{sentence}, in place of a deny for some"
            yield self._maybe_looser(clause, effect, clause.text)
        if self._old.implying(clause) and clause.kind != "sandbox":
            return
        if clause.kind == "allow":
            if clause.topic in self._old_file.locks or not _is_default(clause):
                yield self._maybe_looser(clause, sentence, clause.text)
        elif clause.kind == "env":
            yield _difference(clause, Direction.LOOSER, sentence)
        elif clause.kind == "sandbox":
            yield _difference(clause, Direction.UNKNOWN, sentence)
        elif _is_above_default(clause) and not self._had_a_limit(clause):
            yield _difference(clause, Direction.LOOSER, f"{sentence}, which is above the default")
        else:
            yield _difference(clause, Direction.TIGHTER, sentence)

    def _maybe_looser(self, clause: Clause, sentence: str, *patterns: str) -> Difference:
        example = self._search.find(clause, patterns)
        direction = Direction.LOOSER if example else Direction.UNKNOWN
        return Difference(str(clause.selector), direction, sentence, clause.origin, example or "")

    def _may_open(self, ask: Clause) -> bool:
        """An ask outranks the built-in lists and the defaults, and it opens a lock."""
        plain, before = ask.with_effect(), self._old.candidates(ask)
        # Under a lock, naming a host literally lets it reach a private network, as in an allow.
        naming = ask.action is Action.NET and ask.topic in self._old_file.locks
        wanted = ask.with_effect("allow") if naming else plain
        if any(c.kind == "ask" and c.with_effect(wanted.kind).implies(wanted) for c in before):
            return False
        if any(c.kind == "deny" and c.implies(plain) for c in self._new.candidates(ask)):
            return False
        if _may_lift_a_deny(ask):
            return True
        was_open = ask.action not in _WIDER_ASKS and self._old.implying(ask.with_effect("allow"))
        return ask.topic in self._old_file.locks and not was_open

    def _had_a_limit(self, clause: Clause) -> bool:
        limits = (c for c in self._old.candidates(clause) if c.kind == "limit")
        return any(limit.selector.includes(clause.selector) for limit in limits)

    def _pins(self) -> Iterator[Difference]:
        before, after = self._old_file.pins, self._new_file.pins
        favoured = {clause.selector.who for clause in self._new.all if clause.kind in _ALLOWING}
        for name in sorted({*before, *after}):
            old, new = (
                {text for text in (pin.source, pin.digest) if text} if pin else set()
                for pin in (before.get(name), after.get(name))
            )
            if old and not new and SKILLS in self._new_file.locks:
                sentence = "may no longer be used"
                yield Difference(name, Direction.TIGHTER, sentence, before[name].origin)
                continue
            for text in sorted(old - new):
                sentence = f"is no longer pinned to {text}"
                yield Difference(name, Direction.LOOSER, sentence, before[name].origin)
            is_approval = not old and SKILLS in self._old_file.locks
            for text in () if is_approval else sorted(new - old):
                sentence = f"is now pinned to {text}"
                yield Difference(name, Direction.TIGHTER, sentence, after[name].origin)
            if is_approval:
                sentence = f"may now be used, pinned to {' and '.join(sorted(new))}"
                yield Difference(name, Direction.LOOSER, sentence, after[name].origin)
            if new and not old and name in favoured:
                sentence = "now gets what this file allows it even where it is not installed"
                yield Difference(name, Direction.LOOSER, sentence, after[name].origin)

    def _settings(self) -> Iterator[Difference]:
        old, new = self._old_file, self._new_file
        for topic in _more_locks(old, new):
            sentence = f"{topic} is no longer locked, so other files and answers can allow it"
            yield Difference("*", Direction.LOOSER, sentence, old.locks[topic])
        for topic in _more_locks(new, old):
            rest = {ENV: "passes in", SKILLS: "pins"}.get(topic, "allows or asks about")
            sentence = f"{topic} is now locked to what this file {rest}"
            yield Difference("*", Direction.TIGHTER, sentence, new.locks[topic])
        if old.notify != new.notify:
            sentence = "`notify` has changed, and it acts outside every sandbox"
            yield Difference("*", Direction.UNKNOWN, sentence, new.path)


def _more_locks(file: PolicyFile, other: PolicyFile) -> list[str]:
    more = file.locks.keys() - other.locks.keys()
    return sorted(more - {ENV} if Action.SECRET in more else more)  # That is a part of it.


def _difference(clause: Clause, direction: Direction, sentence: str) -> Difference:
    return Difference(str(clause.selector), direction, sentence, clause.origin)


def _is_above_default(clause: Clause) -> bool:
    """The defaults of memory and processes depend on the machine. These are a small one's."""
    defaults = replace(DEFAULT_LIMITS, memory=1 << 30, processes=1024)
    return clause.amount > (getattr(defaults, clause.topic, None) or math.inf)


def _is_default(allow: Clause) -> bool:
    """Whether it allows only what no rule need allow."""
    if allow.action is Action.READ or (allow.action, allow.selector.who) == (Action.WRITE, "agent"):
        glob = PathGlob(allow.text, "/", restricts=False)
        return not glob.is_absolute and not glob.names_a_path
    return allow.action in (Action.RUN, Action.MODEL)


def _may_lift_a_deny(ask: Clause) -> bool:
    """Whether the built-in lists or the defaults could deny something that it matches."""
    match ask.action:
        case Action.WRITE | Action.DELETE:
            return True  # Any folder can hold a `.env`.
        case Action.NET:
            return is_private(HostPattern(ask.text, denies=False))
        case Action.SPAWN:
            return ask.selector.who in ("agent", "*") and ask.selector.depths.stop > SPAWN_DEPTH
    return ask.action is Action.MEMORY and ask.selector.who != "agent"


def _keeps_names_out(allow: Clause) -> bool:
    """No name may lead to a private address that has a rule with a method or a path."""
    host = HostPattern(allow.text, denies=False) if allow.topic == Action.NET else None
    return bool(host and host.is_detailed and is_private(host))


def _describe(clause: Clause) -> str:
    """What the file does, as in "it now ..."."""
    match clause.kind:
        case "allow":
            return f"allows {clause.topic} {clause.text}"
        case "deny":
            return f"denies {clause.topic} {clause.text}"
        case "ask":
            return f"asks about {clause.topic} {clause.text}{_terms(clause.terms)}"
        case "only":
            exceptions = f" but {', '.join(clause.listed)}" if clause.listed else ""
            return f"denies every {clause.topic}{exceptions}"
        case "env":
            return f"passes in the real value of ${clause.topic}"
        case "limit":
            unit = " bytes" if clause.topic in ("memory", "disk", "output") else ""
            return f"limits {clause.topic} to {clause.amount:,.15g}{unit}"
        case "docker":
            return "demands Docker"
    return f"sets the {clause.topic} to {clause.text}"


def _terms(terms: Terms) -> str:
    parts = []
    if terms.always < math.inf:
        parts.append(f"with grants of {terms.always:,.15g} s" if terms.always else "with no grant")
    if terms.expires < math.inf:
        parts.append(f"for {terms.expires:,.15g} s")
    if terms.other_approver:
        parts.append("of another approver")
    if terms.any_approver:
        parts.append("of any approver")
    return f" ({', '.join(parts)})" if parts else ""

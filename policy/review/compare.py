"""What becomes looser and what tighter from one policy file to another.

Guarantees: if anything can gain by the change, on its own or with any other files beside it, then
there is a difference that is `looser` or `unknown`. That rests on the verdict being monotonic: it
gains only where a restriction goes, an allow comes, or an ask takes the place of a deny. Each such
claim is reported unless a single claim of the other file is certain to imply it.
"""

import math
from collections.abc import Iterator
from enum import StrEnum

from fumehood.frozen import frozen

from ..builtin import SPAWN_DEPTH
from ..hosts import HostPattern
from ..paths import PathGlob
from ..rule import DEFAULT_LIMITS, ENV, PolicyFile
from ..verdict import Action, Terms
from .claims import Claim, Claims, claims_of
from .cover import is_private
from .witness import Witnesses

_OPENING = ("allow", "env")


class Direction(StrEnum):
    LOOSER = "looser"
    UNKNOWN = "unknown"
    """It may be looser: that could be neither shown nor ruled out."""
    TIGHTER = "tighter"


@frozen
class Difference:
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
        Difference(str(c.party), Direction.LOOSER, _said(c), c.origin)
        for c in dict.fromkeys(claims_of(file))
        if c.kind in (*_OPENING, "sandbox")
        or _is_above_default(c)
        or (c.kind == "ask" and _may_lift_a_deny(c))
    ]


class _Comparison:
    def __init__(self, old: PolicyFile, new: PolicyFile) -> None:
        self._old_file, self._new_file = old, new
        self._old, self._new = Claims(claims_of(old)), Claims(claims_of(new))
        self._witnesses = Witnesses(old, new)

    def differences(self) -> Iterator[Difference]:
        for claim in self._old.all:
            if claim not in self._new.all:
                yield from self._gone(claim)
        for claim in self._new.all:
            if claim not in self._old.all:
                yield from self._come(claim)
        yield from self._pins()
        yield from self._settings()

    def _gone(self, claim: Claim) -> Iterator[Difference]:
        sentence = f"no longer {_said(claim)}"
        if claim.kind == "allow" and _keeps_names_out(claim):
            yield _of(claim, Direction.UNKNOWN, f"{sentence}, which kept other names from there")
        if self._new.implying(claim) and claim.kind != "sandbox":
            return
        if claim.kind in _OPENING:
            yield _of(claim, Direction.TIGHTER, sentence)
        elif claim.kind == "sandbox":
            yield _of(claim, Direction.UNKNOWN, sentence)
        elif claim.kind == "only":
            wider = (c for c in self._new.all if (c.kind, c.topic) == ("only", claim.topic))
            listed = [text for c in wider for text in c.listed if text not in claim.listed]
            yield self._suspect(claim, sentence, "**", *listed[:20])
        elif claim.kind == "deny" or (
            claim.kind == "ask" and not self._new.implying(claim.restricting())
        ):
            yield self._suspect(claim, sentence, claim.text)
        else:
            yield _of(claim, Direction.LOOSER, sentence)

    def _come(self, claim: Claim) -> Iterator[Difference]:
        sentence = f"now {_said(claim)}"
        if claim.kind == "ask" and self._may_open(claim):
            yield self._suspect(claim, f"{sentence}, in place of a deny for some", claim.text)
        if self._old.implying(claim) and claim.kind != "sandbox":
            return
        if claim.kind == "allow":
            if claim.topic in self._old_file.locks or not _is_default(claim):
                yield self._suspect(claim, sentence, claim.text)
        elif claim.kind == "env":
            yield _of(claim, Direction.LOOSER, sentence)
        elif claim.kind == "sandbox":
            yield _of(claim, Direction.UNKNOWN, sentence)
        elif _is_above_default(claim) and not self._had_a_limit(claim):
            yield _of(claim, Direction.LOOSER, f"{sentence}, which is above the default")
        else:
            yield _of(claim, Direction.TIGHTER, sentence)

    def _suspect(self, claim: Claim, sentence: str, *patterns: str) -> Difference:
        example = self._witnesses.find(claim, patterns)
        direction = Direction.LOOSER if example else Direction.UNKNOWN
        return Difference(str(claim.party), direction, sentence, claim.origin, example or "")

    def _may_open(self, ask: Claim) -> bool:
        """An ask is heard before the built-in lists and the defaults, and it opens a lock."""
        plain, before = ask.restricting(), self._old.near(ask)
        # Under a lock, spelling out a host lets it lead to a private network, as in an allow.
        naming = ask.action is Action.NET and ask.topic in self._old_file.locks
        wanted = ask.restricting("allow") if naming else plain
        if any(c.kind == "ask" and c.restricting(wanted.kind).implies(wanted) for c in before):
            return False
        if any(c.kind == "deny" and c.implies(plain) for c in self._new.near(ask)):
            return False
        if _may_lift_a_deny(ask):
            return True
        # A `run` pattern matches more spellings of a command where it restricts.
        was_open = ask.action is not Action.RUN and self._old.implying(ask.restricting("allow"))
        return ask.topic in self._old_file.locks and not was_open

    def _had_a_limit(self, claim: Claim) -> bool:
        return any(
            c.kind == "limit" and c.party.includes(claim.party) for c in self._old.near(claim)
        )

    def _pins(self) -> Iterator[Difference]:
        before, after = self._old_file.pins, self._new_file.pins
        favoured = {claim.party.who for claim in self._new.all if claim.kind in _OPENING}
        for name in sorted({*before, *after}):
            old, new = (
                {text for text in (pin.source, pin.digest) if text} if pin else set()
                for pin in (before.get(name), after.get(name))
            )
            for text in sorted(old - new):
                sentence = f"is no longer pinned to {text}"
                yield Difference(name, Direction.LOOSER, sentence, before[name].origin)
            for text in sorted(new - old):
                sentence = f"is now pinned to {text}"
                yield Difference(name, Direction.TIGHTER, sentence, after[name].origin)
            if new and not old and name in favoured:
                sentence = "now gets what this file allows it even where it is not installed"
                yield Difference(name, Direction.LOOSER, sentence, after[name].origin)

    def _settings(self) -> Iterator[Difference]:
        old, new = self._old_file, self._new_file
        for topic in sorted(old.locks.keys() - new.locks.keys()):
            sentence = f"{topic} is no longer locked, so other files and answers can allow it"
            yield Difference("*", Direction.LOOSER, sentence, old.locks[topic])
        for topic in sorted(new.locks.keys() - old.locks.keys()):
            rest = "passes in" if topic == ENV else "allows or asks about"
            sentence = f"{topic} is now locked to what this file {rest}"
            yield Difference("*", Direction.TIGHTER, sentence, new.locks[topic])
        if old.notify != new.notify:
            sentence = "`notify` has changed, and it acts outside every sandbox"
            yield Difference("*", Direction.UNKNOWN, sentence, new.path)


def _of(claim: Claim, direction: Direction, sentence: str) -> Difference:
    return Difference(str(claim.party), direction, sentence, claim.origin)


def _is_above_default(claim: Claim) -> bool:
    return claim.amount > (getattr(DEFAULT_LIMITS, claim.topic, None) or math.inf)


def _is_default(allow: Claim) -> bool:
    """Whether it allows only what no rule need allow."""
    if allow.action is Action.READ or (allow.action, allow.party.who) == (Action.WRITE, "agent"):
        glob = PathGlob(allow.text, "/", restricts=False)
        return not glob.is_absolute and not glob.names_a_path
    return allow.action is Action.RUN


def _may_lift_a_deny(ask: Claim) -> bool:
    """Whether the built-in lists or the defaults could deny something that it matches."""
    match ask.action:
        case Action.WRITE | Action.DELETE:
            return True  # Any folder can hold a `.env`.
        case Action.NET:
            return is_private(HostPattern(ask.text, denies=False))
        case Action.SPAWN:
            return ask.party.who in ("agent", "*") and ask.party.depths.stop > SPAWN_DEPTH
    return ask.action is Action.MEMORY and ask.party.who != "agent"


def _keeps_names_out(allow: Claim) -> bool:
    """No name may lead to a private address that has a rule with a method or a path."""
    host = HostPattern(allow.text, denies=False) if allow.topic == Action.NET else None
    return bool(host and host.is_detailed and is_private(host))


def _said(claim: Claim) -> str:
    """What the file does, as in "it now ..."."""
    match claim.kind:
        case "allow":
            return f"allows {claim.topic} {claim.text}"
        case "deny":
            return f"denies {claim.topic} {claim.text}"
        case "ask":
            return f"asks about {claim.topic} {claim.text}{_terms(claim.terms)}"
        case "only":
            return f"denies every {claim.topic}" + f" but {', '.join(claim.listed)}" * bool(
                claim.listed
            )
        case "env":
            return f"passes in the real value of ${claim.topic}"
        case "limit":
            unit = " bytes" * (claim.topic in ("memory", "disk", "output"))
            return f"limits {claim.topic} to {claim.amount:,.15g}{unit}"
        case "docker":
            return "demands Docker"
    return f"sets the {claim.topic} to {claim.text}"


def _terms(terms: Terms) -> str:
    said = ["with no grant" if terms.always == 0 else f"with grants of {terms.always:,.15g} s"]
    said = said * (terms.always < math.inf)
    said += [f"for {terms.expires:,.15g} s"] * (terms.expires < math.inf)
    said += ["of another approver"] * terms.other_approver
    return f" ({', '.join(said)})" * bool(said)

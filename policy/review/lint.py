"""Rules that are valid, and yet can never apply, or give a stranger more than was meant."""

import math
import re
from collections.abc import Iterator, Sequence

from fumehood.frozen import frozen

from ..hosts import HostPattern, HostTarget, names_of
from ..rule import ENV, Layer, PolicyFile
from ..verdict import Action
from ..wildcards import name_matches
from .claims import Claim, Claims, claims_of, parties_of

_NAMED = (Action.SECRET, Action.TOOL, Action.SPAWN, Action.MEMORY)


@frozen
class PolicyWarning:
    origin: str
    sentence: str


def lint(files: Sequence[PolicyFile], longest_wait: float) -> list[PolicyWarning]:
    """For files that are in force together. No question is open for over `longest_wait` seconds."""
    every = Claims(claim for file in files for claim in claims_of(file))
    team = next((file for file in files if file.layer is Layer.TEAM), None)
    opening = [c for c in claims_of(team) if c.kind in ("allow", "ask")] if team else []
    found: list[PolicyWarning] = []
    for file in files:
        own = list(_idle_rules(file, longest_wait))
        for claim in claims_of(file):
            lock = (
                team
                and file is not team
                and team.locks.get(ENV if claim.kind == "env" else claim.topic)
            )
            if cause := _never(claim, every) or (lock and _locked_out(claim, opening, lock)):
                what = f"{claim.kind} {claim.topic} {claim.text}".strip()
                sentence = f"`{what}` can never apply to {claim.party}: {cause}"
            elif claim.kind in ("allow", "env") and not file.trusted:
                sentence = (
                    "what this rule allows does not count until `fumehood trust` pins the file"
                )
            else:
                sentence = _unpinned(claim, file)
            own += [PolicyWarning(claim.origin, sentence)] * bool(sentence)
        found += sorted(dict.fromkeys(own), key=lambda w: int(w.origin.rpartition(":")[2]))
    return found


def _idle_rules(file: PolicyFile, longest_wait: float) -> Iterator[PolicyWarning]:
    said = {claim.origin for claim in claims_of(file)}
    for rule in file.rules:
        if all(party.is_nobody for party in parties_of(rule)):
            cause = "its `who`, `depth`, `users` or `groups` leaves nobody"
            yield PolicyWarning(rule.origin, f"this rule can never apply: {cause}")
        elif rule.origin not in said:
            yield PolicyWarning(rule.origin, "this rule has no effect: it has no pattern or limit")
        if longest_wait < rule.terms.expires < math.inf:
            days = f"{longest_wait / 86400:g} days"
            yield PolicyWarning(rule.origin, f"`expires` only shortens the usual {days}")


def _never(claim: Claim, every: Claims) -> str | None:
    if claim.kind not in ("allow", "ask"):
        return None
    plain = claim.restricting()
    for other in every.near(claim):
        if other.kind == "deny" and other.implies(plain):
            return f"{other.origin} denies it"
        if other.kind == "ask" and claim.kind == "allow" and other.implies(plain):
            return f"{other.origin} asks about it, and an ask comes first"
        is_fence = other.kind == "only" and other.party.includes(claim.party)
        if is_fence and not any(_may_meet(claim, text) for text in other.listed):
            return f"it is outside the `only` at {other.origin}"
    if claim.action is Action.NET and _is_private_range(claim.text):
        return "only in a deny does a wildcard cover a private address; name each one"
    return None


def _locked_out(claim: Claim, opening: Sequence[Claim], lock: str) -> str | None:
    if claim.kind == "env":
        return f"{lock} locks `env`"
    if claim.kind not in ("allow", "ask"):
        return None
    for other in opening:
        whos = other.party.who, claim.party.who
        if other.topic == claim.topic and _may_both_match(*whos) and _may_meet(claim, other.text):
            return None
    return f"{lock} locks {claim.topic}, and the team's file has no rule for this"


def _may_meet(claim: Claim, text: str) -> bool:
    """False only if no target can match both."""
    ours, theirs = claim.text, text
    if claim.action is Action.NET:
        ours, theirs = (HostPattern(t, denies=False).host for t in (ours, theirs))
        return any(_may_both_match(a, b) for a in names_of(ours) for b in names_of(theirs))
    if claim.action in _NAMED:
        return _may_both_match(ours.lower(), theirs.lower())
    if claim.action is Action.RUN:
        return True
    tops = [t.partition("/")[0] for t in (ours, theirs)]
    return tops[0] == tops[1] or any(re.search(r"^[.~]?$|[*?\[]", top) for top in tops)


def _may_both_match(first: str, second: str) -> bool:
    if "*" in first and "*" in second:
        starts = sorted(text.partition("*")[0] for text in (first, second))
        return starts[1].startswith(starts[0])
    return name_matches(first, second) or name_matches(second, first)


def _is_private_range(text: str) -> bool:
    host = HostPattern(text, denies=False).host
    if not re.fullmatch(r"\*\.localhost|(\d+\.){1,3}\*(\.\*)*", host):
        return False
    parts = [*host.split("."), "*", "*"][:4] if host[0].isdigit() else host.split(".")
    ends = (".".join(parts).replace("*", number) for number in ("0", "255"))
    return all(HostTarget.parse(end).private for end in ends)


def _unpinned(claim: Claim, file: PolicyFile) -> str:
    who = claim.party.who
    if claim.kind != "allow" or claim.topic not in (Action.NET, Action.SECRET):
        return ""
    if who == "agent" or who in file.pins or any(s.name == who for s in file.vouched or ()):
        return ""
    can_pin = who.startswith("skill:") and "*" not in who
    fix = "pin it under `skills`" if can_pin else "ask instead, or name and pin each skill"
    return f"{claim.topic} is allowed to {who}, an unpinned name that a stranger can take; {fix}"

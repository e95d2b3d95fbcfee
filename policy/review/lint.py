"""Finding valid rules that can never apply, or that allow more than was meant."""

import math
import re
from collections.abc import Iterator, Sequence

from fumehood.frozen import frozen

from ..patterns.destinations import split_secret
from ..patterns.hosts import HostPattern, HostTarget, names_of
from ..patterns.wildcards import name_matches
from ..rule import ENV, SKILLS, Layer, PolicyFile
from ..verdict import PATH_ACTIONS, Action
from .clauses import Clause, ClauseIndex, clauses_of, selectors_of

_NAMED = (Action.TOOL, Action.SPAWN, Action.MEMORY)


@frozen
class PolicyWarning:
    """A finding, with the `file:line` of its rule."""

    origin: str
    sentence: str


def lint(files: Sequence[PolicyFile], longest_wait: float) -> list[PolicyWarning]:
    """For files that are in force together. No question is open for over `longest_wait` seconds."""
    # Relative paths can be compared only where they start at the same folder.
    by_folder = {
        folder: ClauseIndex(
            clause
            for file in files
            for clause in clauses_of(file)
            if file.folder == folder or clause.topic not in PATH_ACTIONS
        )
        for folder in {file.folder for file in files}
    }
    team = next((file for file in files if file.layer is Layer.TEAM), None)
    allowing = [c for c in clauses_of(team) if c.kind in ("allow", "ask")] if team else []
    found: list[PolicyWarning] = []
    for file in files:
        own = [*_useless_rules(file, longest_wait), *_forgeable_pins(file)]
        for clause in clauses_of(file):
            topic = ENV if clause.kind == "env" else clause.topic
            lock = team.locks.get(topic) if team and file is not team else None
            if cause := _why_unreachable(clause, by_folder[file.folder]) or (
                lock and _locked_out(clause, allowing, lock)
            ):
                what = f"{clause.kind} {clause.topic} {clause.text}".strip()
                sentence = f"`{what}` can never apply to {clause.selector}: {cause}"
            elif clause.kind in ("allow", "env") and not file.trusted:
                sentence = (
                    "what this rule allows does not count until `fumehood trust` pins the file"
                )
            else:
                sentence = _unpinned(clause, file) or _widened(clause, by_folder[file.folder])
            if sentence:
                own.append(PolicyWarning(clause.origin, sentence))
        found += sorted(dict.fromkeys(own), key=lambda w: int(w.origin.rpartition(":")[2]))
    return found


def _useless_rules(file: PolicyFile, longest_wait: float) -> Iterator[PolicyWarning]:
    said = {clause.origin for clause in clauses_of(file)}
    for rule in file.rules:
        if all(selector.is_nobody for selector in selectors_of(rule)):
            cause = "its `who`, `depth`, `users` or `groups` leaves nobody"
            yield PolicyWarning(rule.origin, f"this rule can never apply: {cause}")
        elif rule.origin not in said:
            yield PolicyWarning(rule.origin, "this rule has no effect: it has no pattern or limit")
        if longest_wait < rule.terms.expires < math.inf:
            days = f"{longest_wait / 86400:g} days"
            yield PolicyWarning(rule.origin, f"`expires` only shortens the usual {days}")


def _forgeable_pins(file: PolicyFile) -> Iterator[PolicyWarning]:
    for name, pin in file.pins.items() if SKILLS in file.locks else ():
        if not pin.digest:
            cause = "so the lock admits any content that a user's own records trace to it"
            yield PolicyWarning(pin.origin, f"{name} is pinned by source, {cause}; add `digest`")


def _why_unreachable(clause: Clause, every: ClauseIndex) -> str | None:
    if clause.kind not in ("allow", "ask"):
        return None
    plain = clause.with_effect()
    for other in every.candidates(clause):
        if other.kind == "deny" and other.implies(plain):
            return f"{other.origin} denies it"
        if other.kind == "ask" and clause.kind == "allow" and other.implies(plain):
            return f"{other.origin} asks about it, and an ask comes first"
        is_bound = other.kind == "only" and other.selector.includes(clause.selector)
        if is_bound and not any(_may_overlap(clause, text) for text in other.listed):
            return f"it is outside the `only` at {other.origin}"
    if clause.action is Action.NET and _is_private_range(clause.text):
        return "only in a deny does a wildcard cover a private address; name each one"
    return None


def _locked_out(clause: Clause, allowing: Sequence[Clause], lock: str) -> str | None:
    if clause.kind == "env":
        return f"{lock} locks `env`"
    if clause.kind not in ("allow", "ask"):
        return None
    for other in allowing:
        whos = other.selector.who, clause.selector.who
        if (
            other.topic == clause.topic
            and _may_both_match(*whos)
            and _may_overlap(clause, other.text)
        ):
            return None
    return f"{lock} locks {clause.topic}, and the team's file has no rule for this"


def _may_overlap(clause: Clause, text: str) -> bool:
    """False only if no target can match both."""
    ours, theirs = clause.text, text
    if clause.action is Action.SECRET:
        (name, ours), (other, theirs) = split_secret(ours), split_secret(theirs)
        if not _may_both_match(name, other):
            return False
    if clause.action in (Action.NET, Action.MODEL, Action.SECRET):
        ours, theirs = (HostPattern(t, denies=False).host for t in (ours, theirs))
        return any(_may_both_match(a, b) for a in names_of(ours) for b in names_of(theirs))
    if clause.action in _NAMED:
        return _may_both_match(ours.lower(), theirs.lower())
    if clause.action is Action.RUN:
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


def _widened(clause: Clause, every: ClauseIndex) -> str:
    """An allow for some refs looks like a restriction, but not beside one for the host."""
    if (clause.kind, clause.topic) != ("allow", Action.NET):
        return ""
    ours = HostPattern(clause.text, denies=False)
    if not ours.git or not ours.git.ref:
        return ""
    for other in every.candidates(clause):
        if other.kind == "allow" and other.selector.includes(clause.selector):
            wide = HostPattern(other.text, denies=False)
            same_ports = wide.port in (ours.port, "*") or (not ours.port and wide.port == "22")
            if not wide.is_detailed and same_ports and name_matches(wide.host, ours.host):
                cause = f"`{other.text}` at {other.origin} allows every push and delete there"
                return f"`{clause.text}` keeps no push from other refs: {cause}"
    return ""


def _unpinned(clause: Clause, file: PolicyFile) -> str:
    who = clause.selector.who
    if clause.kind != "allow" or clause.topic not in (Action.NET, Action.SECRET):
        return ""
    if who == "agent" or who in file.pins or any(s.name == who for s in file.trusted_skills or ()):
        return ""
    can_pin = who.startswith("skill:") and "*" not in who
    fix = "pin it under `skills`" if can_pin else "ask instead, or name and pin each skill"
    return f"{clause.topic} is allowed to {who}, an unpinned name that a stranger can take; {fix}"

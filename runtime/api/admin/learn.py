"""Drafting the narrowest policy under which the calls in the audit log would need no question.

Guarantees: the draft is text, and grants nothing. It allows only what a logged call requested,
pinned to the digest of the skill that made it, and never what a user refused, a rule denied, or
the built-in lists ask about.
"""

import os
from collections import defaultdict
from collections.abc import Iterator

from fumehood.policy import (
    BULK_DELETE,
    Action,
    Basis,
    Chain,
    Decision,
    Layer,
    Policy,
    PolicyError,
    Verdict,
    parse_policy,
)
from fumehood.policy.review import exact_pattern, quoted
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import count
from fumehood.runtime.skills import load_skill
from fumehood.runtime.state.audit import AuditLog, well_formed
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import PathLike, places, workspace_at

from .accesses import CHANGES, Access, Accesses, accesses_in

_MAX_OMISSIONS = 50
_HEADING = """\
# A draft from {}. It has what was wanted, which may be more than should be had, so read it
# before you adopt it. Once a skill is edited, its pin refuses it.
"""

_Allows = dict[str, dict[str, set[str]]]  # Patterns, by subject and action.


@explained()
def learn_policy(
    who: PathLike | None = None, *, workspace: PathLike = ".", home: PathLike | None = None
) -> str:
    """Draft from this workspace's calls by `who` (`agent`, a skill or its folder) or all skills."""
    root, (folder, user_policy) = workspace_at(workspace), places(home)
    with well_formed():
        by_chain = accesses_in(AuditLog(folder / "audit.jsonl").verified(), root)
    runs = _select_runs(by_chain, who, root, home)
    current = Policies(root, user_policy, {}, folder).current()
    pins = {subject.name: subject.digest for chain in runs for subject in chain.others}
    calls = sum(accesses.calls for accesses in runs.values())

    left_out: dict[Access, str] = {}
    drafted = {chain: dict(_patterns(chain, a, current, left_out)) for chain, a in runs.items()}
    # An allow does not lift an ask, a deny or a lock. Report the accesses where one would remain.
    draft = parse_policy(_text(pins, _allows(drafted)).encode(), "draft", Layer.GIVEN)
    adopted = Policy([*current.files, draft], current.context)
    for chain, accesses in runs.items():
        for access in accesses.requested - left_out.keys():
            if (decision := _decide(adopted, chain, access)) and decision.verdict:
                verb = "denies it" if decision.verdict is Verdict.DENY else "asks about it"
                left_out[access] = f"{quoted(decision.origin)} {verb} all the same"
                drafted[chain].pop(access, None)

    heading = _HEADING.format(count(calls, "call"))
    return heading + _text(pins, _allows(drafted)) + "".join(_omissions(left_out))


def _select_runs(
    by_chain: dict[Chain, Accesses], who: PathLike | None, root: str, home: PathLike | None
) -> dict[Chain, Accesses]:
    """The chains to learn from. A name is not an identity, so only its latest digest counts."""
    digests = {subject.name: subject.digest for chain in by_chain for subject in chain.others}
    name = None if who is None else os.fspath(who)
    if name and ("/" in name or not isinstance(who, str)):
        subject = load_skill(name, root, home=home).subject
        name, digests[subject.name] = subject.name, subject.digest
    elif name:
        name = name.lower() if ":" in name or name.lower() == "agent" else f"skill:{name.lower()}"
    runs = {
        chain: accesses
        for chain, accesses in by_chain.items()
        if (accesses.calls or accesses.models)
        and (chain.names[-1] == name if name else chain.others)
        and all(digests[subject.name] == subject.digest for subject in chain.others)
    }
    if not runs:
        message = f"the audit log has no call by {name or 'a skill'}, as it is now, in {root}"
        raise FumehoodError(message, fix="run it there first, and answer its questions")
    return runs


def _patterns(
    chain: Chain, accesses: Accesses, current: Policy, left_out: dict[Access, str]
) -> Iterator[tuple[Access, str]]:
    defaults = Policy([], current.context)
    left_out |= dict.fromkeys(accesses.denied - accesses.requested, "it was denied")
    # Models are allowed by default, but a team's file that locks `net` has to name them.
    if not chain.others or current.restricts(chain, Action.MODEL):
        accesses.requested |= {(Action.MODEL, place) for place in accesses.models}
    is_bulk = sum(action == Action.DELETE for action, _ in accesses.requested) > BULK_DELETE
    drafted_anyway = (Action.MODEL, Action.DELETE) if is_bulk else (Action.MODEL,)
    for access in sorted(accesses.requested):
        action, target = Action(access[0]), access[1]
        decision = _decide(defaults, chain, access)
        if accesses.is_declined(access):
            left_out[access] = "the answer was no"
        elif access in accesses.sensitive or (decision and decision.basis is Basis.BUILT_IN):
            left_out[access] = "this needs a fresh yes each time"
        elif decision and not decision.verdict and action not in drafted_anyway:
            continue
        elif action in CHANGES and target.startswith(".git/"):
            yield access, ".git/**"  # Git never writes the same few files twice.
        elif pattern := exact_pattern(action, target, private=accesses.was_private(target)):
            yield access, pattern
        else:
            left_out[access] = "no pattern matches this alone"


def _decide(policy: Policy, chain: Chain, access: Access) -> Decision | None:
    """None for a target that redaction has left unreadable."""
    action, target = Action(access[0]), access[1]
    try:
        return policy.decide(chain, action, f"./{target}" if action in CHANGES else target)
    except PolicyError:
        return None


def _allows(drafted: dict[Chain, dict[Access, str]]) -> _Allows:
    allows: _Allows = defaultdict(lambda: defaultdict(set))
    for chain, patterns in drafted.items():
        for (action, _), pattern in patterns.items():
            for name in chain.names[1:] or chain.names:
                allows[name][action].add(pattern)
    return allows


def _text(pins: dict[str, str], allows: _Allows) -> str:
    skills = {name[6:]: digest for name, digest in pins.items() if name.startswith("skill:")}
    lines = ["version: 1", "skills:"] if skills else ["version: 1"]
    lines += [f"  {quoted(name)}: {{digest: {quoted(d)}}}" for name, d in sorted(skills.items())]
    lines.append("rules:" if allows else "rules: []")
    for name, by_action in sorted(allows.items()):
        lines += [f"  - who: {quoted(name)}", "    allow:"]
        for action in (action for action in Action if action in by_action):
            lines.append(f"      {action}:")
            lines += [f"        - {quoted(pattern)}" for pattern in sorted(by_action[action])]
    return "\n".join(lines) + "\n"


def _omissions(left_out: dict[Access, str]) -> Iterator[str]:
    if left_out:
        yield "\n# Left out:\n"
    for (action, target), why in sorted(left_out.items())[:_MAX_OMISSIONS]:
        yield f"#   {action} {quoted(target[:200])}: {why}\n"
    if len(left_out) > _MAX_OMISSIONS:
        yield f"#   and {len(left_out) - _MAX_OMISSIONS:,} more\n"

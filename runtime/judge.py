"""Judging what a call really changed, path by path.

Guarantees: every change that is kept has a verdict, its own or that of the files inside it; and
no change is kept that touches a file which the chain may not read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fumehood.approvals import Item
from fumehood.policy import (
    Action,
    Basis,
    Chain,
    Decision,
    Policy,
    Sight,
    Verdict,
    is_bytecode,
    is_tool_cache,
)
from fumehood.rollback import Change, ancestors_of, is_folder, is_git_object

from .guards import Guards
from .result import Denial


@dataclass(slots=True)
class Judgement:
    changes: list[Change] = field(default_factory=list)
    """Without those that are dropped."""
    denials: list[Denial] = field(default_factory=list)
    asks: list[Item] = field(default_factory=list)


def item_of(decision: Decision) -> Item:
    return Item(str(decision.action), decision.target, decision.rule, decision.grantable)


def judge(
    policy: Policy, chain: Chain, sight: Sight, changes: Sequence[Change], guards: Guards
) -> Judgement:
    # Two calls that write one git object write the same bytes, and neither is lost.
    changes = [c for c in changes if c.before != c.after or not is_git_object(c.path)]
    holders = {above for change in changes for above in ancestors_of(change.path)}
    removed = {c.path for c in changes if is_folder(c.before) and not is_folder(c.after)}
    doomed = {path for path in removed if not _is_cache(path)}
    deletions = sum(
        not c.after and not is_folder(c.before) and not _is_cache(c.path) for c in changes
    )

    judgement = Judgement()
    with_kept: set[str] = set()  # Folders that hold a change which is kept,
    with_dropped: set[str] = set()  # and those that hold one which is not.
    for change in sorted(changes, key=lambda c: c.path.split("/"), reverse=True):
        path, above = change.path, ancestors_of(change.path)
        decisions = _decide(policy, chain, sight, change, guards, deletions, path in with_kept)
        if path in removed and path in with_dropped:
            dropped = True  # What stays needs its folder.
        elif not _is_cache(path) or not doomed.isdisjoint(above):
            dropped = False  # A cache goes down with the folder that it is in.
        elif change.after and path in with_kept:
            dropped = False
        else:
            made = change.after is not None and (is_bytecode(path) or path in holders)
            dropped = made or any(d.verdict is not Verdict.ALLOW for d in decisions)
        (with_dropped if dropped else with_kept).update(above)
        if not dropped:
            judgement.changes.append(change)
            judgement.denials += [Denial.of(d) for d in decisions if d.verdict is Verdict.DENY]
            judgement.asks += [item_of(d) for d in decisions if d.verdict is Verdict.ASK]
    for found in (judgement.changes, judgement.denials, judgement.asks):
        found.reverse()
    return judgement


def _is_cache(path: str) -> bool:
    return is_bytecode(path) or is_tool_cache(path)


def _decide(
    policy: Policy,
    chain: Chain,
    sight: Sight,
    change: Change,
    guards: Guards,
    deletions: int,
    has_content: bool,
) -> list[Decision]:
    before, after, root = change.before, change.after, policy.context.workspace
    if before and not is_folder(before) and sight.hides_file(f"{root}/{change.path}"):
        read = sight.decide(f"{root}/{change.path}")
        return [replace(read, action=Action.WRITE if after else Action.DELETE)]

    guard = guards.why(change)
    end = guards.leads_to(change)
    if not guard and end and end.startswith(f"{root}/") and sight.hides_file(end):
        guard = f"It is a link to {end}, which the call may not read."
    swapped = bool(before and after) and is_folder(before) != is_folder(after)
    sides = [(Action.DELETE, before)] * (not after or swapped) + [(Action.WRITE, after)] * bool(
        after
    )
    decisions = []
    for action, entry in sides:
        folder = is_folder(entry)
        decision = policy.decide_change(
            chain, action, change.path, is_folder=folder, guard=guard, deletions=deletions
        )
        # A folder that comes or goes with its files takes their verdict.
        carried = folder and has_content and is_folder(before) != is_folder(after)
        if not carried or (decision.basis is Basis.BUILT_IN and change.path.endswith(".git")):
            decisions.append(decision)
    return decisions

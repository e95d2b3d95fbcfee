"""Judging what a call really changed, path by path.

Guarantees: every change that is kept has a verdict, its own or that of the files inside it; and
no change is kept that touches a file which the chain may not read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fumehood.approvals import Item
from fumehood.policy import Decision, Verdict, is_bytecode, is_tool_cache
from fumehood.rollback import Change, ancestors_of, is_folder, is_git_object

from .path_verdicts import PathVerdicts
from .result import Denial
from .verdicts import Verdicts

_MOVED_TO_CACHE = 'built-in  "It was moved to the name of a cache, and caches are dropped."'


@dataclass(slots=True)
class Judgement:
    changes: list[Change] = field(default_factory=list)
    """Without those that are dropped."""
    denials: list[Denial] = field(default_factory=list)
    asks: list[Item] = field(default_factory=list)


def item_of(decision: Decision) -> Item:
    d = decision
    always, expires = (None if s == math.inf else s for s in (d.terms.always, d.terms.expires))
    grantable = d.grantable and not d.terms.other_approver
    return Item(str(d.action), d.target, d.rule, grantable, always, expires, d.terms.other_approver)


def judge(changes: Sequence[Change], verdicts: PathVerdicts, met: Verdicts) -> Judgement:
    # Two calls that write one git object write the same bytes, and neither is lost.
    changes = [c for c in changes if c.before != c.after or not is_git_object(c.path)]
    holders = {above for change in changes for above in ancestors_of(change.path)}
    removed = {c.path for c in changes if is_folder(c.before) and not is_folder(c.after)}
    doomed = {path for path in removed if not _is_cache(path)}
    deletions = sum(
        not c.after and not is_folder(c.before) and not _is_cache(c.path) for c in changes
    )

    judgement, lost = Judgement(), set[str]()
    with_kept: set[str] = set()  # Folders that hold a change which is kept,
    with_dropped: set[str] = set()  # and those that hold one which is not.
    for change in sorted(changes, key=lambda c: c.path.split("/"), reverse=True):
        path, above = change.path, ancestors_of(change.path)
        decisions = verdicts.on(change, deletions, has_content=path in with_kept)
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
        if dropped and change.after and change.after.size:
            lost.add(change.after.content)
        if not dropped:
            judgement.changes.append(change)
            met.add(decisions)
            judgement.denials += [Denial.of(d) for d in decisions if d.verdict is Verdict.DENY]
            judgement.asks += [item_of(d) for d in decisions if d.verdict is Verdict.ASK]
    for change in judgement.changes if lost else ():
        moved = change.before and not change.after and change.before.content in lost
        if moved and not _is_cache(change.path):
            judgement.asks.append(Item("delete", change.path, _MOVED_TO_CACHE))
    for found in (judgement.changes, judgement.denials, judgement.asks):
        found.reverse()
    return judgement


def _is_cache(path: str) -> bool:
    return is_bytecode(path) or is_tool_cache(path)

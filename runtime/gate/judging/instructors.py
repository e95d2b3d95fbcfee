"""Judging a running command's writes for every call that could have told it what to write.

Guarantees: the strictest verdict holds; and if one of those calls may read less than the command,
nothing lands unasked, since it could be a copy of what that call may not read.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.approvals import Item
from fumehood.policy.readable import Readable
from fumehood.rollback import ChangeSet
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report

from .judge import Judgement

if TYPE_CHECKING:
    from ..call import Call

_READS_LESS = (
    'built-in  "A call that may read less has edited this command\'s files, and could read this."'
)


def judge_for_all(call: "Call", state: State, made: ChangeSet | Report) -> Judgement:
    """The first of its instructors is the command itself."""
    moved = (one.moved_to(state, call.workspace) for one in call.instructors)
    each = [replace(call, chain=one.chain, policies=one.policies, instructors=()) for one in moved]
    judgements = [one.judge(state, made) for one in each]
    kept = set.intersection(*({change.path for change in j.changes} for j in judgements))
    changes = [change for change in judgements[0].changes if change.path in kept]
    asks = call.ungranted(state, dict.fromkeys(item for j in judgements for item in j.asks))
    own, *others = (Readable.of(one.policies.current(), one.chain) for one in each)
    if not all(other.covers(own) for other in others):
        written = (c for c in changes if c.after and not (c.in_place and c.is_time_only))
        asks += [Item("write", change.path, _READS_LESS) for change in written]
    return Judgement(
        changes,
        list(dict.fromkeys(denial for j in judgements for denial in j.denials)),
        asks,
        list(dict.fromkeys(path for j in judgements for path in j.dropped_times)),
        any(j.rests_on_content for j in judgements),
    )

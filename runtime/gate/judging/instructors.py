"""Judging a running command's writes for every call that could have told it what to write.

Guarantees: the strictest verdict holds; and if one of those calls may read less than the command,
nothing lands unasked, since it could be a copy of what that call may not read.
"""

from collections.abc import Sequence

from fumehood.approvals import Item
from fumehood.policy import Chain, Policy
from fumehood.policy.readable import Readable

from .judge import Judgement, Ungranted

_READS_LESS = (
    'built-in  "A call that may read less has edited this command\'s files, and could read this."'
)


def strictest(
    judgements: Sequence[Judgement], terms: Sequence[tuple[Policy, Chain]], ungranted: Ungranted
) -> Judgement:
    """There is one of each for each call. The first is the command's own."""
    kept = set.intersection(*({change.path for change in j.changes} for j in judgements))
    changes = [change for change in judgements[0].changes if change.path in kept]
    asks = ungranted(list(dict.fromkeys(item for j in judgements for item in j.asks)))
    own, *others = (Readable.of(policy, chain) for policy, chain in terms)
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

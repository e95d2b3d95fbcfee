"""Collecting the verdicts on a call's changes. `path_verdicts.py` takes each path's own.

Guarantees: every change that is kept has a verdict, its own or that of the files inside it; no
change is kept that touches a file which the chain may not read; and a change of time alone neither
refuses a call nor raises a question.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fumehood.approvals import Item
from fumehood.policy import Decision, Verdict, is_bytecode, is_tool_cache
from fumehood.policy.builtin import BULK_DELETE
from fumehood.progress import counted
from fumehood.rollback import Change, ancestors_of, folders_above, in_order, is_folder
from fumehood.runtime.result import Denial

if TYPE_CHECKING:
    from .path_verdicts import PathVerdicts

MOST_TARGETS = 100  # For each rule. Changes and connections are also logged one by one.
MOST_LETTERS = 1000
GRANT = "grant"
"""Stands in the place of the rule, where an earlier "always" was the answer."""


class Verdicts:
    """Collects the verdicts of one call, from any thread."""

    def __init__(self) -> None:
        self._targets: dict[tuple[str, ...], dict[str, None]] = {}
        self._cut: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()  # The proxy adds to them from its own thread.

    def add(self, decisions: Iterable[Decision]) -> None:
        for d in decisions:
            self._add((str(d.verdict), d.subject, str(d.action), d.origin), d.target)

    def add_granted(self, subject: str, action: str, target: str) -> None:
        self._add(("allow", subject, action, GRANT), target)

    def _add(self, key: tuple[str, ...], target: str) -> None:
        with self._lock:
            targets, target = self._targets.setdefault(key, {}), target[:MOST_LETTERS]
            if len(targets) < MOST_TARGETS:
                targets[target] = None
            elif target not in targets:
                self._cut.add(key)

    def plain(self) -> list[dict[str, object]]:
        with self._lock:
            return [
                dict(zip(("verdict", "subject", "action", "rule"), key, strict=True))
                | {"targets": list(targets), "more": key in self._cut}
                for key, targets in self._targets.items()
            ]


_MOVED_TO_CACHE = 'built-in  "It was moved to the name of a cache, and caches are dropped."'

Ungranted = Callable[[list[Item]], list[Item]]
"""Leaves out the items that a grant covers."""
NoLosses = Callable[[list[str]], set[str]]
"""Gives those of the deleted files that are build output, or that git still has."""


@dataclass(slots=True)
class Judgement:
    """The verdicts on all changes of a call."""

    changes: list[Change] = field(default_factory=list)
    """Without those that are dropped."""
    denials: list[Denial] = field(default_factory=list)
    asks: list[Item] = field(default_factory=list)
    dropped_times: list[str] = field(default_factory=list)
    """The paths whose new time is left out, since it is not allowed."""
    rests_on_content: bool = False
    """It holds only for the very content that was read from the stage."""

    def add(self, decision: Decision) -> None:
        if decision.verdict is Verdict.DENY:
            self.denials.append(Denial.of(decision))
        elif decision.verdict is Verdict.ASK:
            self.asks.append(item_of(decision))


def item_of(decision: Decision) -> Item:
    d = decision
    always, expires = (None if s == math.inf else s for s in (d.terms.always, d.terms.expires))
    grantable = d.grantable and not d.terms.other_approver
    return Item(str(d.action), d.target, d.rule, grantable, always, expires, d.terms.other_approver)


def judge(
    changes: Sequence[Change],
    verdicts: "PathVerdicts",
    met: Verdicts,
    ungranted: Ungranted,
    no_losses: NoLosses,
    lost_before: int = 0,
) -> Judgement:
    alike: dict[Hashable, list[Change]] = defaultdict(list)
    times, others = list[Change](), list[Change]()
    with counted("judging", changes) as each:
        for change in each:
            if change.in_place and change.is_time_only:
                times.append(change)
            elif not is_folder(change.after or change.before) and (key := verdicts.key(change)):
                alike[key].append(change)
            else:
                others.append(change)
    plain = [change for group in alike.values() for change in group]
    deleted = [change for change in plain if not change.after]
    deleted += [c for c in others if not (c.after or is_folder(c.before) or _is_cache(c.path))]
    deletions, room = len(deleted), BULK_DELETE - lost_before
    if deleted and deletions > room:
        losses = _losses(deleted, changes, no_losses, room)
        deletions = losses + lost_before if losses else 0
    judgement = Judgement(plain)
    for group in alike.values():
        for decision in verdicts.on(group[0], deletions, has_content=False):
            is_allowed = decision.verdict is Verdict.ALLOW
            for change in group[: MOST_TARGETS + 1] if is_allowed else group:
                met.add([its_own := replace(decision, target=change.path)])
                judgement.add(its_own)
    _judge_singly(others, judgement, verdicts, met, deletions)
    judgement.asks = ungranted(judgement.asks) if judgement.asks else []
    _judge_times(times, judgement, verdicts, met, ungranted)
    judgement.changes.sort(key=in_order)
    judgement.denials.sort(key=lambda denial: denial.target.split("/"))
    judgement.asks.sort(key=lambda item: item.target.split("/"))
    return judgement


def _losses(
    deleted: list[Change], changes: Sequence[Change], no_losses: NoLosses, room: int
) -> int:
    """How many deletions a person would mind: not those of a renamed file, or of build output."""
    made = Counter((c.after.size, c.after.mtime_ns) for c in changes if c.after and not c.before)
    gone = []
    for path, before, _, _ in deleted:
        if before and made[mark := (before.size, before.mtime_ns)] > 0:
            made[mark] -= 1
        else:
            gone.append(path)
    return len(gone) if len(gone) <= room else len(set(gone) - no_losses(gone))


def _judge_singly(
    changes: list[Change],
    judgement: Judgement,
    verdicts: "PathVerdicts",
    met: Verdicts,
    deletions: int,
) -> None:
    """Folders come after what they hold, since that decides whether they are kept."""
    with_kept = folders_above(c.path for c in judgement.changes)  # Folders that hold a kept change,
    with_dropped: set[str] = set()  # and those that hold a dropped one.
    holders = with_kept | folders_above(change.path for change in changes)
    removed = {c.path for c in changes if is_folder(c.before) and not is_folder(c.after)}
    doomed = {path for path in removed if not _is_cache(path)}
    lost: set[tuple[int, int | None]] = set()
    with counted("judging", sorted(changes, key=in_order, reverse=True)) as each:
        for change in each:
            path, above = change.path, ancestors_of(change.path)
            decisions = verdicts.on(change, deletions, has_content=path in with_kept)
            if path in removed and path in with_dropped:
                dropped = True  # What stays needs its folder.
            elif verdicts.key(change) or not _is_cache(path) or not doomed.isdisjoint(above):
                dropped = False  # A cache goes down with the folder that it is in.
            elif change.after and path in with_kept:
                dropped = False
            else:
                made = change.after is not None and (is_bytecode(path) or path in holders)
                dropped = made or any(d.verdict is not Verdict.ALLOW for d in decisions)
            (with_dropped if dropped else with_kept).update(above)
            if dropped and change.after and change.after.size:
                lost.add((change.after.size, change.after.mtime_ns))
            if not dropped:
                judgement.changes.append(change)
                met.add(decisions)
                for decision in decisions:
                    judgement.add(decision)
    for path, before, after, _ in judgement.changes if lost else ():
        if before and not after and (before.size, before.mtime_ns) in lost and not _is_cache(path):
            judgement.asks.append(Item("delete", path, _MOVED_TO_CACHE))


def _judge_times(
    changes: list[Change],
    judgement: Judgement,
    verdicts: "PathVerdicts",
    met: Verdicts,
    ungranted: Ungranted,
) -> None:
    """One that would be asked about goes with the call's question, if there is one."""
    own = {change: Judgement() for change in changes if not _is_cache(change.path)}
    for change, its in own.items():
        decisions = verdicts.on(change, 0, has_content=False)
        met.add(decision for decision in decisions if decision.verdict is Verdict.ALLOW)
        for decision in decisions:
            its.add(decision)
    items = [item for its in own.values() for item in its.asks]
    open_items, is_asking = set(ungranted(items) if items else ()), bool(judgement.asks)
    for change, its in own.items():
        asks = [item for item in its.asks if item in open_items]
        may_join = is_asking and not change.is_unaltered and not any(i.other_approver for i in asks)
        if not its.denials and (may_join or not asks):
            judgement.changes.append(change)
            judgement.asks += asks
        elif not change.is_unaltered:
            judgement.dropped_times.append(change.path)


def _is_cache(path: str) -> bool:
    return is_bytecode(path) or is_tool_cache(path)

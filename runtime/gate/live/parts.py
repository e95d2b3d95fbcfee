"""Splitting a batch by verdict, so that a path that is denied or asked about holds up no other.

Nothing rests on the split but that: each part is judged again when it is applied.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from fumehood.rollback import Change, Tree, ancestors_of, folders_above, is_file, is_folder
from fumehood.runtime.result import Denial
from fumehood.sandbox import Report
from fumehood.sandbox.live.writes import Batch

from ..judging.judge import Judgement

Judge = Callable[[Report], tuple[Judgement, list[Denial]]]


@dataclass(slots=True)
class Parts:
    """What none of them has is dropped, as caches are."""

    allowed: list[Change] = field(default_factory=list)
    asked: list[Change] = field(default_factory=list)
    unfit: list[Change] = field(default_factory=list)
    """The host has changed them too, or the command has left them unfinished."""
    denied: list[Change] = field(default_factory=list)
    denials: list[Denial] = field(default_factory=list)


def report_on(batch: Batch, changes: list[Change]) -> Report:
    """Moving a folder out of the copy would destroy what another part has in it."""
    is_private = len(changes) == len(batch.report.changes)
    return replace(batch.report, changes=changes, hidden_changes=[], is_private=is_private)


def split(batch: Batch, judge: Judge) -> Parts:
    parts, report = Parts(), batch.report
    rest = _without(batch, report.changes, report.hidden_changes, parts.denied)
    judgement, denials = judge(replace(report, changes=rest))
    parts.denials += denials if report.hidden_changes and not rest else []
    while rest and (denials := [*denials, *judgement.denials]):
        parts.denials += denials
        targets = {denial.target for denial in denials}.difference(report.hidden_changes)
        rest = _without(batch, rest, _blamed(batch, rest, targets), parts.denied)
        judgement, denials = judge(report_on(batch, rest))
    if not rest:
        return parts
    rest = _without(batch, judgement.changes, report.conflicts | batch.unfinished, parts.unfit)
    with Tree(report.workspace) as host:
        replaced = (c.path for c in rest if is_file(c.before) and not c.in_place)
        rest = _without(batch, rest, list(filter(host.has_writer, replaced)), parts.asked)
    if len(rest) < len(judgement.changes):
        judgement, _ = judge(report_on(batch, rest))
    while rest and judgement.asks:
        targets = {item.target for item in judgement.asks}
        rest = _without(batch, rest, _blamed(batch, rest, targets), parts.asked)
        judgement, _ = judge(report_on(batch, rest))
    parts.allowed = rest
    return parts


def _blamed(batch: Batch, changes: list[Change], targets: Collection[str]) -> Collection[str]:
    """A verdict on no changed path is about what was committed, or else about the whole call."""
    paths = {change.path for change in changes}
    return (paths & set(targets) or paths & batch.git_data or paths) if targets else ()


def _without(
    batch: Batch, changes: list[Change], paths: Iterable[str], part: list[Change]
) -> list[Change]:
    """Moves these paths to `part`, with all that cannot land without them. Returns the rest."""
    out = set(paths)
    if not out:
        return changes
    made = {c.path for c in changes if is_folder(c.after) and not is_folder(c.before)}
    removed = {c.path for c in changes if is_folder(c.before) and not is_folder(c.after)}
    replaced = removed & {change.path for change in changes if change.after}
    count = 0
    while count < len(out):
        count = len(out)
        units = {batch.units[path] for path in out if path in batch.units}
        out.update(path for path, unit in batch.units.items() if unit in units)
        tops = out & (made | replaced)
        out.update(c.path for c in changes if tops and not tops.isdisjoint(ancestors_of(c.path)))
        out |= removed & folders_above(out)
    # A new folder goes with its files.
    holders = made & folders_above(out)
    out |= holders - folders_above({change.path for change in changes} - out - holders)
    part += [change for change in changes if change.path in out]
    return [change for change in changes if change.path not in out]

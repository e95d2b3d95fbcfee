"""Landing judged changes, or holding them until they are answered.

Guarantees: held changes land at most once, only as they were shown, and only if the policy and the
workspace still permit that when the answer comes; no yes overwrites an edit that was made after the
call, a git ref or a database that has moved on, or a file that a program has open for writing.
Answers are acted on under the workspace's lock.
"""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fumehood.approvals import Item, Question, scopes_for_paths
from fumehood.rollback import (
    BusyError,
    Change,
    ChangeSet,
    ConflictError,
    Tree,
    Workspace,
    find_obstacles,
    is_folder,
    is_git_object,
    is_never_overwritten,
)
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import (
    ChangedPath,
    Denial,
    Outcome,
    Result,
    by_risk,
    changed_paths,
    count,
    described,
    listed,
)
from fumehood.runtime.state.state import State

from ..authorship import as_authors
from ..call import Call
from ..judging.judge import Judgement
from .conflicts import BUSY, CAUSES, MERGED, OVERLAPS, OVERWRITES, STALE, UNKEPT, Conflicts, causes


def refused(denials: Sequence[Denial], changes: Sequence[Change] = (), *, ran: bool) -> Result:
    message = f"{denials[0].sentence} Nothing was {'applied' if ran else 'run'}."
    return Result(
        outcome=Outcome.REFUSED,
        denials=tuple(denials),
        changes=changed_paths(changes),
        message=message,
    )


def overwriting(workspace: Workspace, paths: Collection[str]) -> Conflicts:
    """For paths that changed on the host while the call ran."""
    with Tree(workspace) as tree:
        return {p: STALE if is_never_overwritten(p, tree) else OVERWRITES for p in sorted(paths)}


def land_or_hold(
    state: State, call: Call, changes: ChangeSet, asks: Sequence[Item], conflicts: Conflicts
) -> Result:
    """For the changes of a call that has just ended. The caller holds the lock."""
    if asks or conflicts or changes.manifest.unkept:
        return _hold(state, call, changes, asks, conflicts)
    try:
        return _land_unless_busy(state, call, changes, asks)
    except ConflictError as error:
        # Something landed between the call's end and now. If that made the same folders or git
        # objects, nothing is lost by going on.
        same = {
            c.path for c in changes.manifest.changes if is_folder(c.after) or is_git_object(c.path)
        }
        outdated, changes = changes, state.history.refit(changes)
        state.history.drop(outdated.digest)
        paths = {*error.paths, *changes.conflicts} - same.difference(changes.conflicts)
        conflicts = overwriting(changes.manifest.workspace, paths)
    if conflicts or changes.merged or find_obstacles(changes.manifest).stale:
        merged = {path: MERGED for path in changes.merged if conflicts.get(path) != STALE}
        return _hold(state, call, changes, asks, {**conflicts, **merged})
    return _land_unless_busy(state, call, changes, asks)


def land_later(
    state: State, call: Call, shown: ChangeSet, known: Conflicts, question: Question | None
) -> Result:
    """For changes whose `question` got a yes, or that are recovered. The caller holds the lock.

    `known` are the conflicts that were found earlier.
    """
    history = state.history
    changes = history.refit(shown)
    judgement = call.judge(state, changes)
    if len(judgement.changes) < len(changes.manifest.changes):
        whole, changes = changes, history.refit(changes, judgement.changes)
        history.drop(whole.digest)
        changes = replace(changes, merged=whole.merged, conflicts=whole.conflicts)
    for item in overdue(question, judgement.asks) if question else ():
        fix = "its question is older than this rule's `expires`; run it again"
        judgement.denials.append(
            Denial(call.chain.names[-1], item.action, item.target, item.rule, fix)
        )
    if judgement.denials:
        history.drop(changes.digest)
        return refused(judgement.denials, changes.manifest.changes, ran=True)
    if outdated := _unless_outdated(state, call, shown, changes, judgement, known):
        history.drop(changes.digest)
        return outdated
    result = _land_fitted(state, call, shown, changes, judgement, known, question)
    return with_notes(result, judgement)


def _unless_outdated(
    state: State,
    call: Call,
    shown: ChangeSet,
    changes: ChangeSet,
    judgement: Judgement,
    known: Conflicts,
) -> Result | None:
    """The refusal or the new question, if applying would drop something that was done since."""
    overlaps = overwriting(changes.manifest.workspace, changes.conflicts)
    stale = [path for path, rule in (*known.items(), *overlaps.items()) if rule == STALE]
    stale += find_obstacles(changes.manifest).stale
    lasting = {path: rule for path, rule in known.items() if rule not in (BUSY, MERGED, OVERLAPS)}
    if not stale and any(known.get(path) != OVERLAPS for path in overlaps):
        conflicts = lasting | dict.fromkeys(overlaps, OVERLAPS)
        return _hold(state, call, shown, judgement.asks, conflicts)
    if not stale and not overlaps:
        return None
    paths = sorted({*stale, *overlaps})
    state.history.keep_recoverable(shown, call.id, call.saved() | {"conflicts": lasting})
    message = (
        f"{listed(paths)} changed outside the call, and applying it would lose that work. "
        "Nothing was applied."
    )
    hints = [("fix", "run it again")]
    if STALE not in known.values():
        hints.append(("or", f"put your own change aside, then: fumehood recover {call.id}"))
    return Result(outcome=Outcome.REFUSED, message=message, hints=tuple(hints))


def _land_fitted(
    state: State,
    call: Call,
    shown: ChangeSet,
    changes: ChangeSet,
    judgement: Judgement,
    known: Conflicts,
    question: Question | None,
) -> Result:
    answered = {(item.action, item.target) for item in question.items} if question else set()
    is_by_other = question is not None and question.needs_other_approver
    has_news = any(
        (item.action, item.target) not in answered or item.other_approver > is_by_other
        for item in judgement.asks
    )
    unkept = changes.manifest.unkept - (shown.manifest.unkept if question else frozenset())
    lasting = {path: rule for path, rule in known.items() if rule not in (BUSY, OVERLAPS)}
    if has_news or unkept or changes.merged or (lasting and not question):
        conflicts = lasting | dict.fromkeys(changes.merged, MERGED)
        return _hold(state, call, changes, judgement.asks, conflicts)
    try:
        return _land(state, call, changes)
    except BusyError as error:
        if question is None or any(known.get(path) != BUSY for path in error.paths):
            conflicts = lasting | dict.fromkeys(error.paths, BUSY)
            return _hold(state, call, changes, judgement.asks, conflicts)
        state.history.drop(changes.digest)
        return held(question, changes.manifest.changes)


def overdue(question: Question, asks: Iterable[Item]) -> list[Item]:
    """Those whose rules, as they are now, would have closed the question already."""
    age = time.time() - question.created
    return [item for item in asks if item.open_seconds and age >= item.open_seconds]


def with_notes(result: Result, judgement: Judgement) -> Result:
    if not judgement.dropped_times:
        return result
    paths = listed(judgement.dropped_times)
    note = f"left out, since it is not allowed without asking: the new time of {paths}."
    return replace(result, notes=(*result.notes, note))


def applied(call_id: str, changes: Sequence[Change]) -> Result:
    paths = changed_paths(changes)
    message = f"applied {described(paths)}." if paths else ""
    hints = (("undo", f"fumehood undo {call_id}"),) if paths else ()
    return Result(outcome=Outcome.APPLIED, id=call_id, changes=paths, message=message, hints=hints)


def with_left_out(state: State, call_id: str, result: Result) -> Result:
    """Also tells of the call's changes that an answer did not pick."""
    about = state.queue.about(call_id)
    rests = {key: paths for q in about for key, paths in q.context.get("left_out", {}).items()}
    if not rests:
        return result
    left = tuple(ChangedPath(*fields) for paths in rests.values() for fields in paths)
    message = f"{result.message} The reviewer left out {described(left)}.".lstrip()
    hints = (*result.hints, *(("rest", f"fumehood recover {key}") for key in rests))
    return replace(result, message=message, hints=hints, left_out=left)


def landed(state: State, call_id: str) -> Result | None:
    """What the checkpoints say of a call, if they can be read and know it."""
    with contextlib.suppress(FumehoodError), explained():
        if (changes := state.history.changes_of(call_id)) is not None:
            return with_left_out(state, call_id, applied(call_id, changes))
    return None


def _land_unless_busy(state: State, call: Call, changes: ChangeSet, asks: Sequence[Item]) -> Result:
    try:
        return _land(state, call, changes)
    except BusyError as error:
        return _hold(state, call, changes, asks, dict.fromkeys(error.paths, BUSY))


def _land(state: State, call: Call, changes: ChangeSet) -> Result:
    evicted: Mapping[str, int] = {}
    if changes.manifest.changes:
        state.before_landing(call.id, call.chain)
        authors = as_authors((*call.chain.others, *call.influences))
        facts = (call.id, changes.manifest.workspace, changes.manifest.changes, authors)
        state.history.authors.record(*facts, is_reviewed=call.is_reviewed)
        evicted = state.history.apply(changes, call.id, call.command[:1000], call.chain.names)
    notes = (
        f"forgot {count(number, 'old checkpoint')} of {workspace}, which uses most of the "
        f"{state.history.cap >> 20:,} MiB that FUMEHOOD_CHECKPOINT_MIB allows."
        for workspace, number in evicted.items()
    )
    return replace(applied(call.id, changes.manifest.changes), notes=tuple(notes))


def _hold(
    state: State, call: Call, changes: ChangeSet, asks: Sequence[Item], conflicts: Conflicts
) -> Result:
    manifest = changes.manifest
    obstacles = find_obstacles(manifest)
    conflicts = dict.fromkeys(obstacles.busy, BUSY) | dict(conflicts)
    conflicts |= dict.fromkeys(obstacles.stale, STALE)
    items = [Item("write", path, rule) for path, rule in sorted(conflicts.items())]
    items += [Item("write", path, UNKEPT) for path in sorted(manifest.unkept)]
    offers = scopes_for_paths((i.action, i.target) for i in asks if i.grantable and not conflicts)
    ordered = by_risk(changed_paths(manifest.changes), asks)
    places = {change.path: place for place, change in enumerate(ordered)}
    question = call.question(
        "conflict" if conflicts else "changes",
        sorted([*items, *asks], key=lambda item: places.get(item.target, -1)),
        offers,
        stage=changes.digest,
        folder=manifest.identity,
    )
    state.history.keep(changes, call.id)
    call.put(state, question)
    return held(question, manifest.changes)


def conflicts_in(question: Question) -> Conflicts:
    return {item.target: item.rule for item in question.items if item.rule in CAUSES}


def held(question: Question, changes: Sequence[Change]) -> Result:
    paths = changed_paths(changes)
    what = described(paths, question.items)
    message = f"{what} held for question {question.id}. Nothing was applied yet."
    if question.kind == "conflict":
        message = f"conflict: {causes(conflicts_in(question))} {message}"
    result = Result(outcome=Outcome.HELD, id=question.call, changes=paths, message=message)
    return replace(result, question=question.id, hints=answer_hints(question))


def answer_hints(question: Question) -> tuple[tuple[str, str], ...]:
    verbs = (("see", "show"), ("yes", "allow"), ("no", "deny"))
    hints = tuple((label, f"fumehood approvals {verb} {question.id}") for label, verb in verbs)
    other = (("who", "the policy takes a yes only from someone other than the requester"),)
    return hints + other if question.needs_other_approver else hints

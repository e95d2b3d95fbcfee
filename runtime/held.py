"""Landing a judged stage, or holding it until it is answered.

Guarantees: a held stage lands at most once, only as it was shown, and only if the policy and the
workspace still permit that when the answer comes. Answers are acted on under the history's lock.
"""

import contextlib
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fumehood.approvals import Item, Question, scopes_for_paths
from fumehood.rollback import Change, ConflictError, Stage, is_folder, is_git_object

from .call import Call
from .errors import FumehoodError, explained
from .result import Denial, Outcome, Result, changed_paths, described, listed
from .state import State

_OVERWRITES = (
    'conflict  "It changed outside the call. Allowing replaces that version; undo brings it back."'
)
_MERGED = 'conflict  "It changed outside the call. Both edits are merged, as shown."'
_UNKEPT = 'checkpoint  "What is there now is too large or odd to keep, so this cannot be undone."'


def refused(denials: Sequence[Denial], changes: Sequence[Change] = (), *, ran: bool) -> Result:
    message = f"{denials[0].sentence} Nothing was {'applied' if ran else 'run'}."
    return Result(
        outcome=Outcome.REFUSED,
        denials=tuple(denials),
        changes=changed_paths(changes),
        message=message,
    )


def land_or_hold(
    state: State, call: Call, stage: Stage, asks: Sequence[Item], conflicts: Collection[str]
) -> Result:
    """For a fresh stage. The caller holds the lock."""
    if not asks and not conflicts and not stage.manifest.unkept:
        try:
            return _land(state, call, stage)
        except ConflictError as error:
            # Something landed between the call's end and now. If that made the same folders or
            # git objects, nothing is lost by going on.
            same = {
                c.path
                for c in stage.manifest.changes
                if is_folder(c.after) or is_git_object(c.path)
            }
            conflicts = set(error.paths) - same
            stale, stage = stage, state.history.refit(stage)
            if stage.digest != stale.digest:
                state.history.drop(stale.digest)
            if not conflicts and not stage.conflicts:
                return _land(state, call, stage)
    return _hold(state, call, stage, asks, conflicts)


def land_allowed(state: State, call: Call, question: Question) -> Result:
    """For a stage whose question was answered with a yes. The caller holds the lock."""
    shown = state.history.load(question.context["stage"])
    stage = state.history.refit(shown)
    changes = stage.manifest.changes
    judgement = call.judge(state, changes)
    answered = {(item.action, item.target) for item in question.items}
    news = [
        item
        for item in judgement.asks
        if (item.action, item.target) not in answered
        or item.other_approver > question.needs_other_approver
    ]
    unshown = stage.conflicts or stage.merged or stage.manifest.unkept - shown.manifest.unkept
    for item in overdue(question, judgement.asks):
        fix = "its question is older than this rule's `expires`; run it again"
        judgement.denials.append(
            Denial(call.chain.names[-1], item.action, item.target, item.rule, fix)
        )
    if judgement.denials:
        state.history.drop(stage.digest)
        return refused(judgement.denials, changes, ran=True)
    if news or unshown:
        return _hold(state, call, stage, judgement.asks, ())
    return _land(state, call, stage)


def overdue(question: Question, asks: Iterable[Item]) -> list[Item]:
    """Those whose rules, as they are now, would have closed the question already."""
    age = time.time() - question.created
    return [item for item in asks if item.open_seconds and age >= item.open_seconds]


def applied(call_id: str, changes: Sequence[Change]) -> Result:
    paths = changed_paths(changes)
    message = f"applied {described(paths)}." if paths else ""
    hints = (("undo", f"fumehood undo {call_id}"),) * bool(paths)
    return Result(outcome=Outcome.APPLIED, id=call_id, changes=paths, message=message, hints=hints)


def landed(state: State, call_id: str) -> Result | None:
    """What the checkpoints say of a call, if they can be read and know it."""
    with contextlib.suppress(FumehoodError), explained():
        if (changes := state.history.changes_of(call_id)) is not None:
            return applied(call_id, changes)
    return None


def _land(state: State, call: Call, stage: Stage) -> Result:
    if stage.manifest.changes:
        state.history.apply(stage, call.id, call.command[:1000], call.chain.names)
    return applied(call.id, stage.manifest.changes)


def _hold(
    state: State, call: Call, stage: Stage, asks: Sequence[Item], conflicts: Collection[str]
) -> Result:
    clashes = dict.fromkeys(sorted({*conflicts, *stage.conflicts}), _OVERWRITES)
    clashes |= dict.fromkeys(stage.merged, _MERGED)
    items = [Item("write", path, rule) for path, rule in clashes.items()]
    items += [Item("write", path, _UNKEPT) for path in sorted(stage.manifest.unkept)]
    offers = () if clashes else scopes_for_paths((i.action, i.target) for i in asks if i.grantable)
    question = call.question(
        "conflict" if clashes else "changes", [*items, *asks], offers, stage=stage.digest
    )
    call.put(state, question)
    return held(question, stage.manifest.changes)


def held(question: Question, changes: Sequence[Change]) -> Result:
    paths = changed_paths(changes)
    message = f"{described(paths)} held for question {question.id}. Nothing was applied yet."
    if question.kind == "conflict":
        clashing = (item.target for item in question.items if item.rule in (_OVERWRITES, _MERGED))
        message = f"conflict: {listed(clashing)} changed outside the call. {message}"
    result = Result(outcome=Outcome.HELD, id=question.call, changes=paths, message=message)
    return replace(result, question=question.id, hints=answer_hints(question))


def answer_hints(question: Question) -> tuple[tuple[str, str], ...]:
    verbs = (("see", "show"), ("yes", "allow"), ("no", "deny"))
    hints = tuple((label, f"fumehood approvals {verb} {question.id}") for label, verb in verbs)
    other = (("who", "the policy takes a yes only from someone other than the requester"),)
    return hints + other * question.needs_other_approver

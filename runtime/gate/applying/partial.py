"""A yes to some of the held changes.

The question is narrowed to that part, and then answered like any other. The rest becomes
recoverable, under an id of its own.

Guarantees: the rest is stored, with its own copy of the content, before the question lets go of it,
so a kill anywhere loses nothing; and nothing that was left out counts as answered, reviewed or
granted. The caller holds the workspace's lock.
"""

import os
from collections.abc import Sequence, Set
from dataclasses import replace

from fumehood.approvals import Answer, Question, new_id
from fumehood.approvals.selection import chosen, normalized
from fumehood.rollback import Change, ChangeSet, folders_above, is_git_object
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, changed_paths
from fumehood.runtime.state.outline import git_folder_of, told
from fumehood.runtime.state.state import State

from ..call import Call
from .conflicts import BUSY, MERGED, MOVED, OVERLAPS
from .held import conflicts_in
from .ties import ties_of


def narrow(state: State, question: Question, answer: Answer) -> Question:
    """The question as it is stored afterwards."""
    if not question.holds_stage:
        message = f"question {question.id} holds no changes, so no part of it can be picked"
        raise FumehoodError(message, fix="allow or deny it as a whole")
    history, call = state.history, Call.behind(question, state)
    if history.has(question.call):  # It landed, and then the answerer was killed.
        return question
    whole = history.load(question.context["stage"], question.call, question.workspace)
    shown = {change.path for change in told(whole.manifest.changes)}
    taken = _picked(question, answer, shown)
    if taken == shown:
        return question
    for tie in ties_of(state, call, whole):
        if tie.is_broken_by(taken):
            message = f"{tie.refusal(taken)}. Question {question.id} is still open"
            raise FumehoodError(message, Outcome.REFUSED, "apply both, or leave both out")
    part, rest = _split(whole.manifest.changes, shown, taken)
    rest_id, paths = new_id(), {change.path for change in part}
    left = [change for change in rest if change.path not in paths]
    _keep_rest(state, call, question, history.subset(whole, rest), rest_id)
    narrowed = _about(question, history.subset(whole, part), left, rest_id)
    state.queue.rewrite(narrowed)
    history.drop(whole.digest)
    return narrowed


def _picked(question: Question, answer: Answer, shown: Set[str]) -> set[str]:
    """A name that matches nothing is an error: a slip must not apply what was to be left out."""
    known, wishes = {".", *shown, *folders_above(shown)}, dict[str, bool]()
    # The same answer may come again, after a kill or once a program has closed a file.
    earlier = [row[0] for rest in question.context.get("left_out", {}).values() for row in rest]
    see = f"fumehood approvals show {question.id} --stat"
    for names, is_wanted in ((answer.only or (), True), (answer.without, False)):
        known |= set() if is_wanted else {*earlier, *folders_above(earlier)}
        for name in map(os.fspath, [names] if isinstance(names, str) else names):
            if not name or (path := normalized(name, question.workspace)) not in known:
                message = f"question {question.id} changes no file at or below {name!r}"
                raise FumehoodError(message, fix=f"name a path as `{see}` shows it")
            if wishes.setdefault(path, is_wanted) != is_wanted:
                raise FumehoodError(f"{name!r} is both picked and left out")
    if not (taken := chosen(shown, wishes, default=answer.only is None)):
        message = f"that leaves out every change of question {question.id}"
        raise FumehoodError(message, fix=f"fumehood approvals deny {question.id}")
    return taken


def _split(
    changes: Sequence[Change], shown: Set[str], taken: Set[str]
) -> tuple[list[Change], list[Change]]:
    """A new folder is in each half that has something in it. An old one goes with its last file."""
    above_part, above_rest = folders_above(taken), folders_above(shown - taken)
    links = {
        e.hard_link for c in changes if c.path in taken for e in (c.before, c.after) if e
    }.difference([""])
    part, rest = list[Change](), list[Change]()
    for change in changes:
        path, before, after, _ = change
        if not before:
            in_part = path in taken or path in above_part
            in_rest = not in_part or path in above_rest
        elif not after:
            in_part = (path in taken or path not in shown) and path not in above_rest
            in_rest = not in_part
        else:
            in_part = path in taken or (path not in shown and before.hard_link in links)
            in_rest = not in_part
        if in_part:
            part.append(change)
        if in_rest:
            rest.append(change)
    return part, rest


def _keep_rest(state: State, call: Call, question: Question, rest: ChangeSet, rest_id: str) -> None:
    left = {change.path for change in rest.manifest.changes}
    conflicts = {
        path: rule
        for path, rule in conflicts_in(question).items()
        if (path in left or rule == MOVED) and rule not in (BUSY, MERGED, OVERLAPS)
    }
    # The source is the call's archive, which applying the part takes apart. So it is copied.
    copied = replace(rest, source=replace(rest.source, is_movable=False, is_stored=False))
    state.history.keep_recoverable(copied, rest_id, call.saved() | {"conflicts": conflicts})


def _about(question: Question, part: ChangeSet, rest: Sequence[Change], rest_id: str) -> Question:
    """An item that names no change, such as a file in a commit, goes with git's data."""
    taken, left = ({change.path for change in some} for some in (part.manifest.changes, rest))
    has_git_data = any(map(git_folder_of, taken)) and not any(map(is_git_object, left))
    kept = tuple(
        item
        for item in question.items
        if item.target in taken or item.rule == MOVED or (has_git_data and item.target not in left)
    )
    rejected = [("write" if change.after else "delete", change.path) for change in rest]
    rejected += [(item.action, item.target) for item in set(question.items).difference(kept)]
    offers = tuple(
        scope
        for scope in question.offers
        if any(scope.covers(item.action, item.target) for item in kept)
        and not any(scope.covers(*pair) for pair in rejected)
    )
    paths = [(c.path, c.change, c.kind) for c in changed_paths(rest)]
    left_out = {**question.context.get("left_out", {}), rest_id: paths}
    context = {**question.context, "stage": part.digest, "left_out": left_out}
    kind = question.kind if conflicts_in(replace(question, items=kept)) else "changes"
    return replace(question, kind=kind, items=kept, offers=offers, context=context)

"""What whoever answers a question is shown of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from fumehood.approvals import Question, State as Status
from fumehood.approvals.diff import Diff, Line, Outline
from fumehood.approvals.selection import Tie
from fumehood.rollback import ChangeSet
from fumehood.runtime.errors import explained
from fumehood.runtime.state.diffs import lines_of
from fumehood.runtime.state.outline import stage_outline
from fumehood.runtime.state.state import State

from ..call import Call
from .ties import ties_of


def diff_of(state: State, question: Question) -> Diff:
    notes = [("note", remark) for remark in question.context["remarks"]]
    if question.proposes:
        notes += [(role, text) for role, text in question.context["proposal"]["lines"]]
    elif question.kind == "call":
        notes += [("added", line) for line in question.command.split("\n")]
        notes += [("added", f"+{line}") for line in lines_of(question.context["content"])]
    elif question.holds_stage and question.state is Status.WAITING:
        return _held_diff(state, question, notes)
    return Diff(lambda: Outline((), (), (), (0,), lambda _: iter(()), notes))


def _held_diff(state: State, question: Question, notes: Sequence[Line]) -> Diff:
    """A job's question is answered elsewhere, and only as a whole."""

    @cache
    def held() -> tuple[Call, ChangeSet]:
        stage = state.history.load(question.context["stage"], question.call, question.workspace)
        return Call.behind(question, state), stage

    def outline() -> Outline:
        call, stage = held()
        committed = call.commit_lines(state, stage, {item.target for item in question.items})
        found = stage_outline(state.history, state.git_index, stage, question.items, committed)
        return replace(found, notes=notes)

    @cache
    @explained()
    def ties() -> list[Tie]:
        return ties_of(state, *held())

    redacted = partial(state.redacted, known=question.context["known"])
    return Diff(outline, redacted, ties if state.is_lasting else None, explained)

"""Finding and withdrawing the questions that held changes wait on."""

import contextlib
from collections.abc import Iterator

from fumehood.approvals import Answer, Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.state.state import State

from .store import ConversationStore


def open_questions(
    store: ConversationStore, state: State, lineage: str = "", since: int = 0
) -> Iterator[Question]:
    """Those of a loop's tool calls and its descendants'. A hook's changes suspend nothing."""
    query = """
        SELECT 1 FROM calls JOIN loops ON loop = loops.id WHERE calls.id = ? AND slot != ''
        AND calls.conversation = ? AND calls.turn >= ? AND substr(lineage, 1, ?) = ?
    """
    for question in state.queue.waiting():
        scope = (store.id, since, len(lineage), lineage)
        if question.holds_stage and store.rows(query, question.call, *scope):
            yield question


def withdraw(approvals: ApprovalService, question_id: str, why: str) -> None:
    """Deny a question that is no longer needed, unless somebody has answered it first."""
    with contextlib.suppress(FumehoodError):
        approvals.answer(question_id, Answer(allow=False, why=why))


def withdraw_all(
    store: ConversationStore, state: State, why: str, lineage: str = "", since: int = 0
) -> None:
    for question in open_questions(store, state, lineage, since):
        withdraw(ApprovalService(state), question.id, why)

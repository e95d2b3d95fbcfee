"""Finding and withdrawing the questions that held changes wait on."""

from collections.abc import Iterator

from fumehood.approvals import Question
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


def withdraw_all(
    store: ConversationStore, state: State, why: str, lineage: str = "", since: int = 0
) -> None:
    for question in open_questions(store, state, lineage, since):
        ApprovalService(state).withdraw(question.id, why)

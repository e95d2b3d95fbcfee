"""The questions that a conversation's held changes wait on."""

import contextlib
from collections.abc import Iterator

from fumehood.approvals import Answer, Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.state.state import State

from .store import Book


def open_questions(
    book: Book, state: State, lineage: str = "", since_turn: int = 0
) -> Iterator[Question]:
    """Of the tool calls of a loop and all below it. A hook's changes suspend nothing."""
    query = """
        SELECT 1 FROM calls JOIN loops ON loop = loops.id WHERE calls.id = ? AND slot != ''
        AND calls.conversation = ? AND calls.turn >= ? AND substr(lineage, 1, ?) = ?
    """
    for question in state.queue.waiting():
        place = (book.id, since_turn, len(lineage), lineage)
        if question.holds_stage and book.rows(query, question.call, *place):
            yield question


def withdraw(book: Book, state: State, why: str, lineage: str = "", since_turn: int = 0) -> None:
    for question in open_questions(book, state, lineage, since_turn):
        with contextlib.suppress(FumehoodError):  # Somebody has just answered it.
            ApprovalService(state).answer(question.id, Answer(allow=False, why=why))

"""The person's turns, and taking them back: files and talk together."""

from fumehood.frozen import frozen
from fumehood.rollback import Checkpoint
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.undo import Reversal, reverse
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

from .held import withdraw
from .journal import entries, may_have_landed
from .store import BY_TURN, Book

_STILL_SPENT = """
    UPDATE loops SET (input_tokens, output_tokens, cached_tokens, replies) = (
        SELECT sum(input_tokens), sum(output_tokens), sum(cached_tokens), sum(replies)
        FROM loops WHERE conversation = ?1 AND (id = ?1 OR turn >= ?2)
    ) WHERE id = ?1
"""
_AS_THEN = """
    UPDATE agents SET question = NULL, (state, summary) = (
        SELECT coalesce(state, 'interrupted'), coalesce(summary, '')
        FROM (SELECT state, summary, max(turn) FROM ends WHERE agent = agents.id)
    ) WHERE conversation = ?
"""


@frozen
class Turn:
    number: int
    text: str
    answer: str
    time: float
    checkpoints: tuple[str, ...]
    """Of all that worked on it: skills, subagents and hooks too."""


def turns_of(book: Book, state: State) -> list[Turn]:
    landed: dict[int, list[str]] = {}
    for call in filter(may_have_landed, entries(book)):
        if state.history.has(call.id):
            landed.setdefault(call.turn, []).append(call.id)
    query = "SELECT turn, text, answer, time FROM turns WHERE conversation = ? ORDER BY turn"
    return [Turn(*row, tuple(landed.get(row[0], ()))) for row in book.rows(query, book.id)]  # type: ignore[call-arg]


def standing(book: Book, state: State, since_turn: int = 0) -> list[Checkpoint]:
    """The checkpoints that are not undone, newest first."""
    ours = {call.id for call in entries(book, since_turn=since_turn)}
    return [c for c in state.history.log(state.workspace) if c.id in ours and not c.undone]


def rewind(book: Book, state: State, number: int) -> list[Reversal]:
    """To before that turn. If a file cannot be restored, nothing is."""
    if not 1 <= number <= book.turn:
        raise FumehoodError(f"there is no message {number}; this conversation has {book.turn}")
    root, done = state.workspace, list[Reversal]()
    with state.history.lock(root):
        for call in entries(book, since_turn=number):
            result = call.result or {}
            if (
                result.get("changed")
                and result["outcome"] == "applied"
                and not state.history.has(call.id)
            ):
                message = (
                    f"a checkpoint of message {call.turn} is no longer kept. Nothing was touched"
                )
                raise FumehoodError(message, Outcome.REFUSED, "rewind to a later message")
        try:
            for checkpoint in standing(book, state, number):
                with explained():
                    done.append(reverse(state, root, "undo", checkpoint.id))
        except FumehoodError:
            for reversal in reversed(done):
                reverse(state, root, "redo", reversal.checkpoint.id)
            raise
        withdraw(book, state, "the conversation was rewound", since_turn=number)
    _forget_since(book, number)
    state.audit.append("rewind", conversation=book.id, workspace=root, turn=number)
    return done


def _forget_since(book: Book, number: int) -> None:
    with book.together():
        book.rows(_STILL_SPENT, book.id, number)
        for table in BY_TURN:
            book.rows(f"DELETE FROM {table} WHERE conversation = ? AND turn >= ?", book.id, number)
        for change in (
            "mail SET delivered = NULL WHERE delivered >= ?2",
            "loops SET system = NULL WHERE id = ?1 AND ?2 = 1",
        ):
            book.rows(f"UPDATE {change} AND conversation = ?1", book.id, number)
        book.rows(_AS_THEN, book.id)
        book.set("ending", "applied")
    book.turn = number - 1

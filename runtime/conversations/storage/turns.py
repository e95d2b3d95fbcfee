"""Listing the user's turns, and rewinding files and history together."""

from fumehood.frozen import frozen
from fumehood.rollback import Checkpoint
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.undo import Reversal, reverse
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

from .journal import entries, may_have_applied
from .questions import withdraw_all
from .store import BY_TURN, ConversationStore

_STILL_SPENT = """
    UPDATE loops SET (input_tokens, output_tokens, cached_tokens, replies, cost) = (
        SELECT sum(input_tokens), sum(output_tokens), sum(cached_tokens), sum(replies), sum(cost)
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
    """One message of the user, with its answer and the checkpoints of all calls made for it."""

    number: int
    text: str
    answer: str
    time: float
    checkpoints: tuple[str, ...]


def turns_of(store: ConversationStore, state: State) -> list[Turn]:
    applied: dict[int, list[str]] = {}
    for call in filter(may_have_applied, entries(store)):
        if state.history.has(call.id):
            applied.setdefault(call.turn, []).append(call.id)
    query = "SELECT turn, text, answer, time FROM turns WHERE conversation = ? ORDER BY turn"
    return [Turn(*row, tuple(applied.get(row[0], ()))) for row in store.rows(query, store.id)]  # type: ignore[call-arg]


def _call_ids(store: ConversationStore, state: State, since: int) -> set[str]:
    """What an answer has left out of a call's changes is recovered under an id of its own."""
    ids = {call.id for call in entries(store, since=since)}
    for question in state.queue.answered_in_part() if ids else ():
        ids.update(question.context["left_out"] if question.call in ids else ())
    return ids


def live_checkpoints(store: ConversationStore, state: State, since: int = 0) -> list[Checkpoint]:
    """The checkpoints that are not undone, newest first."""
    ours = _call_ids(store, state, since)
    return [c for c in state.history.log(state.workspace) if c.id in ours and not c.undone]


def rewind(store: ConversationStore, state: State, number: int) -> list[Reversal]:
    """Go back to before that turn. If a file cannot be restored, nothing is."""
    if not 1 <= number <= store.turn:
        raise FumehoodError(f"there is no message {number}; this conversation has {store.turn}")
    done = undo_since(store, state, number, "the conversation was rewound")
    _forget_since(store, number)
    state.audit.append("rewind", conversation=store.id, workspace=state.workspace, turn=number)
    return done


def undo_since(store: ConversationStore, state: State, number: int, why: str) -> list[Reversal]:
    """Undo the checkpoints of that turn and all later ones, or none. Held changes are denied."""
    root, done = state.workspace, list[Reversal]()
    with state.history.lock(root):
        for call in entries(store, since=number):
            result = call.result or {}
            was_applied = result.get("changed") and result["outcome"] == "applied"
            was_allowed = result.get("question") and state.history.has_had(call.id)
            if (was_applied or was_allowed) and not state.history.has(call.id):
                lost = f"a checkpoint of message {call.turn} is no longer kept"
                message = f"{lost}. Nothing was touched"
                raise FumehoodError(message, Outcome.REFUSED, "undo later ones, or rewind less")
        try:
            for checkpoint in live_checkpoints(store, state, number):
                with explained():
                    done.append(reverse(state, root, "undo", checkpoint.id))
        except (FumehoodError, KeyboardInterrupt):
            for reversal in reversed(done):
                reverse(state, root, "redo", reversal.checkpoint.id)
            raise
        withdraw_all(store, state, why, since=number)
        rests = _call_ids(store, state, number) - {call.id for call in entries(store, since=number)}
        for question in (one for one in state.queue.waiting() if one.call in rests):
            ApprovalService(state).withdraw(question.id, why)
    return done


def _forget_since(store: ConversationStore, number: int) -> None:
    with store.transaction():
        store.rows(_STILL_SPENT, store.id, number)
        for table in BY_TURN:
            query = f"DELETE FROM {table} WHERE conversation = ? AND turn >= ?"
            store.rows(query, store.id, number)
        for change in (
            "mail SET delivered = NULL WHERE delivered >= ?2",
            "loops SET system = NULL WHERE id = ?1 AND ?2 = 1",
        ):
            store.rows(f"UPDATE {change} AND conversation = ?1", store.id, number)
        store.rows(_AS_THEN, store.id)
        store.set("ending", "applied")
    store.turn = number - 1

"""A job's own queue of questions.

Guarantees: only a second person can give a job anything that is the worker's; and the answer to a
question that another worker stored counts only for a question that shows the same.
"""

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

from fumehood.approvals import Item, Question, Queue, State as Status
from fumehood.policy import Action
from fumehood.runtime.gate.applying.held import overdue
from fumehood.runtime.gate.approval.exact_request import HEADERS
from fumehood.runtime.state.diffs import Line

from .questions import StoredQuestion

Render = Callable[[Question, str | None], tuple[StoredQuestion, list[Line]]]
_OWN = {*Action, "approve"} - {Action.READ}
"""The policy says who approves these. Any other reaches into the worker's files or ports."""


class JobQueue(Queue):
    """Marks the questions that need a second person, and finds those that were asked before."""

    def __init__(self, database: Callable[[], sqlite3.Connection], render: Render) -> None:
        """`render` gives a question as it would be stored."""
        super().__init__(database)
        self._render = render
        self._restored: list[tuple[Question, object]] = []

    def restore(self, question: Question, stored: StoredQuestion, lines: list[Line]) -> None:
        """For one that holds no changes. A step may wait for it, but no call is let through by it
        until it has raised the same question itself. A proposal's yes is all that its step needs,
        so that is kept out until then.
        """
        self._restored.append((question, _shown(stored, lines)))
        if not question.proposes:
            super().put(question)

    def put(self, question: Question, fingerprint: str | None = None) -> None:
        question = replace(question, items=tuple(map(_guarded, question.items)))
        earlier = self._earlier(question, fingerprint) if self._restored else None
        super().put(question, None if earlier else fingerprint)
        if earlier:
            if not self.find(earlier.id):
                super().put(replace(question, id=earlier.id, items=earlier.items), fingerprint)
            self.move(question.id, Status.WAITING, Status.REPLACED, earlier.id)

    def _earlier(self, question: Question, fingerprint: str | None) -> Question | None:
        if question.holds_stage:
            return None
        shown = _shown(*self._render(question, fingerprint))
        for earlier, its in reversed(self._restored):
            is_as_strict = earlier.needs_other_approver >= question.needs_other_approver
            if its == shown and is_as_strict and self._is_usable(earlier, question.items):
                return earlier
        return None

    def _is_usable(self, earlier: Question, items: Iterable[Item]) -> bool:
        if earlier.proposes:
            return True
        is_open = self.find(earlier.id)[0].state in (Status.WAITING, Status.ALLOWED)
        return is_open and not overdue(earlier, items)


def _guarded(item: Item) -> Item:
    # A yes to an MCP server's new tool descriptions holds for every later job.
    if item.action in _OWN and not item.rule.startswith("mcp "):
        return item
    return replace(item, grantable=False, other_approver=True)


def _shown(stored: StoredQuestion, lines: list[Line]) -> object:
    """All that a yes is about. A proposal's fingerprint is no more than its step's name."""
    items = [(action, target) for action, target, *_ in stored.items]
    fingerprint = None if stored.wish else stored.fingerprint
    heading = (stored.kind, stored.wish, stored.chain, stored.command)
    fixed = list(takewhile(lambda line: line[1] != HEADERS, lines[: len(stored.remarks)]))
    return (*heading, items, fingerprint, fixed, lines[len(stored.remarks) :])

"""Asking for approval before something happens, such as a command or a request."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from threading import Event

from fumehood.approvals import Item, Question, Scope, State as Status
from fumehood.frozen import frozen
from fumehood.runtime.state.state import State

from ..applying.held import overdue
from ..call import Call
from .service import ApprovalService, Ask, never


@frozen
class Asker:
    """How one gate's questions are put, and how long it waits for an answer."""

    state: State
    ask: Ask | None = None
    wait: float = 0
    gives_up: Callable[[], bool] = never

    @property
    def service(self) -> ApprovalService:
        return ApprovalService(self.state)

    def until(self, gives_up: Callable[[], bool]) -> "Asker":
        """The same, but it leaves its question in the queue once `gives_up` says so."""
        return replace(self, gives_up=gives_up)

    def put(self, question: Question, ended: Event | None = None) -> Question:
        return self.service.put_to(self.ask, question, self.wait, ended, self.gives_up)

    def request_approval(
        self, call: Call, kind: str, asks: Mapping[Item, Scope | None], ended: Event | None = None
    ) -> Question | None:
        """None if grants or an answer allow all of it; otherwise the question that got no yes.

        With nobody to ask, the question stays, and a later yes lets this very call through once.
        """
        queue = self.state.queue
        while items := call.ungranted(self.state, asks):
            same = self.state.what_is_asked(
                call.chain, call.workspace, call.command, call.content, items
            )
            fingerprint = hashlib.sha256(same.encode()).hexdigest()
            earlier = partial(queue.find_duplicate, fingerprint)
            if (question := earlier(Status.ALLOWED) or earlier(Status.WAITING)) is None:
                offers = {scope for item in items if item.grantable and (scope := asks[item])}
                question = call.question(kind, items, sorted(offers))
                call.put(self.state, question, fingerprint)
            elif overdue(question, items):
                if queue.move(question.id, question.state, Status.EXPIRED):
                    about = {"call": question.call, "chain": question.chain}
                    self.state.audit.append("expired", question=question.id, **about)
                continue
            question = self.put(question, ended)
            if queue.move(question.id, Status.ALLOWED, Status.USED):
                break
            if question.state not in (Status.ALLOWED, Status.USED):  # Or a duplicate used it.
                return question
        return None

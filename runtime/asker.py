"""Getting a yes for something that cannot be held, because it has not happened yet."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from threading import Event

from fumehood.approvals import Item, Question, Scope
from fumehood.approvals import State as Status

from .call import Call
from .desk import Ask, Desk
from .held import overdue
from .state import State


class Asker:
    def __init__(self, state: State, ask: Ask | None, wait: float) -> None:
        self.state, self.desk, self.ask, self.wait = state, Desk(state), ask, wait
        self.gives_up: Callable[[], bool] = bool

    def until(self, gives_up: Callable[[], bool]) -> "Asker":
        """The same, but it leaves its question in the queue once `gives_up` says so."""
        twin = copy.copy(self)
        twin.gives_up = gives_up
        return twin

    def put(self, question: Question, ended: Event | None = None) -> Question:
        return self.desk.put_to(self.ask, question, self.wait, ended, self.gives_up)

    def request_approval(
        self, call: Call, kind: str, asks: Mapping[Item, Scope | None], ended: Event | None = None
    ) -> Question | None:
        """None if grants or an answer allow all of it; otherwise the question that got no yes.

        With nobody to ask, the question stays, and a later yes lets this very call through once.
        """
        queue = self.state.queue
        while items := call.ungranted(self.state, asks):
            same = self.state.what_is_asked(call, items)
            fingerprint = hashlib.sha256(same.encode()).hexdigest()
            twins = (queue.twin(fingerprint, state) for state in (Status.ALLOWED, Status.WAITING))
            if (question := next(filter(None, twins), None)) is None:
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
            if question.state not in (Status.ALLOWED, Status.USED):  # Else a twin used the yes.
                return question
        return None

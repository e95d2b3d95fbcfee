"""Where questions are answered: at the prompt, from another terminal, or by a grant."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.approvals import Answer, Question, State as Status, shortened
from fumehood.rollback import Change, ChangeSet, folder_identity
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from ..applying.held import answer_hints, applied, conflicts_in, held, land_later, with_left_out
from ..call import Call
from .answerer import Answerer, Relay, Vouched, may_allow

if TYPE_CHECKING:
    from fumehood.approvals.diff import Diff

_POLL_SECONDS = 0.05

Ask = Callable[[Question, Iterator[Line], Callable[[], bool]], Answer | None]
"""Puts a question to a person, with its diff and a way to see whether it is still waiting."""


def never() -> bool:
    return False


def _about(question: Question) -> dict[str, object]:
    return {"call": question.call, "question": question.id, "chain": question.chain}


class ApprovalService:
    """Puts questions to a person, and applies or refuses what they were about."""

    def __init__(self, state: State) -> None:
        self._state, self._queue, self._history = state, state.queue, state.history

    def waiting(self) -> list[Question]:
        self._expire()
        return list(map(self._followed, self._queue.waiting()))

    def find(self, start: str) -> Question:
        self._expire()
        found = self._queue.find(start)
        if len(found) != 1:
            which = "more than one question" if found else "no question"
            raise FumehoodError(f"{which} has the id {start!r}", fix="fumehood approvals list")
        return self._followed(found[0])

    def _followed(self, question: Question) -> Question:
        """Held changes follow a renamed workspace, if it is here or beside its old place."""
        wanted, old = question.context.get("folder"), question.workspace
        if not wanted or question.state is not Status.WAITING or folder_identity(old) == wanted:
            return question
        places, parent = [self._state.workspace], os.path.dirname(old)
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            places += [e.path for e in entries if wanted.startswith(f"{e.inode()}:")]
        if place := next((place for place in places if folder_identity(place) == wanted), None):
            self._queue.relocate(question.id, place)
        return replace(question, workspace=place or old)

    def _held_changes(self, question: Question) -> ChangeSet:
        return self._history.load(question.context["stage"], question.call, question.workspace)

    def lines(self, question: Question) -> "Diff":
        from ..applying.review import diff_of

        return diff_of(self._state, question)

    def put_to(
        self,
        ask: Ask | None,
        question: Question,
        wait: float,
        ended: threading.Event | None = None,
        gives_up: Callable[[], bool] = never,
    ) -> Question:
        """Get an answer if one can be had. Returns the question as it then stands."""
        deadline, ended = time.monotonic() + wait, ended or threading.Event()

        def is_waiting() -> bool:
            return not gives_up() and self._queue.is_waiting(question.id)

        # A job's `ask` prompts nobody here: it passes the question on to the fleet.
        is_relayed = isinstance(ask, Relay) or not self._state.is_lasting
        while question.state is Status.WAITING:
            if ask is None or not (is_relayed or may_allow(question)):
                while time.monotonic() < deadline and is_waiting() and not ended.is_set():
                    ended.wait(_POLL_SECONDS)
            elif answer := ask(question, self.lines(question), is_waiting):
                with self._history.lock(self.find(question.id).workspace):
                    if is_waiting():
                        self.answer(question.id, answer)
            asked, question = question.id, self.latest(question.id)
            if question.id == asked:
                break
        return question

    def latest(self, question_id: str) -> Question:
        """The question, or the one that has taken its place."""
        question = self.find(question_id)
        return self.latest(question.why) if question.state is Status.REPLACED else question

    def withdraw(self, question_id: str, why: str) -> None:
        """Deny a question that is no longer needed, unless somebody has answered it first."""
        with contextlib.suppress(FumehoodError):
            self.answer(question_id, Vouched(allow=False, why=why, by="fumehood"))

    def answer(self, start: str, answer: Answer) -> Result:
        question = self.find(start)
        with self._history.lock(question.workspace):
            question = self.find(question.id)
            if question.state is not Status.WAITING:
                is_replaced = question.state is Status.REPLACED
                again = f"; see question {question.why}" if is_replaced else ""
                message = (
                    f"question {question.id} is no longer open: it was {question.state}{again}"
                )
                raise FumehoodError(message, Outcome.REFUSED)
            if answer.allow and not may_allow(question, answer):
                message = (
                    f"question {question.id} needs a yes from someone other than the requester"
                )
                account = Answerer.here().user
                fix = (
                    f"another person logs in and runs `sudo -u {account} fumehood approvals allow`"
                )
                raise FumehoodError(message, Outcome.REFUSED, fix)
            if answer.is_partial:
                from ..applying.partial import narrow

                question = narrow(self._state, question, answer)
            result = self._act(question, answer)
            if answer.allow and answer.always and result.outcome is Outcome.APPLIED:
                result = replace(result, notes=(*result.notes, *self._grant(question, answer)))
            return result

    def _act(self, question: Question, answer: Answer, grant_of: str = "") -> Result:
        """`grant_of` is the question whose "always" answers this one too."""
        who, facts = Answerer.of(answer, grant_of), _about(question)
        if rests := question.context.get("left_out"):
            facts["recoverable"] = list(rests)
        self._state.audit.append(
            "answer",
            **facts,
            allow=answer.allow,
            always=answer.always,
            why=answer.why,
            **who.facts(),
            items=[(i.action, self._state.redactor.text(i.target)) for i in question.items],
        )
        status, why = Status.ALLOWED if answer.allow else Status.DENIED, answer.why
        if question.proposes:
            if answer.allow:
                from .enactment import enacted

                status, why = enacted(self._state, question)
            result = self.outcome_of(replace(question, state=status, why=why))
        elif not question.holds_stage:
            # The grant lets the call through. A yes of its own would outlive that grant.
            status = Status.USED if grant_of else status
            result = self.outcome_of(replace(question, state=status, why=why))
        elif self._history.has(question.call):  # It landed, and then the answerer was killed.
            status = Status.ALLOWED
            result = replace(self.outcome_of(replace(question, state=status)), question=None)
        elif not answer.allow:
            result = self.outcome_of(replace(question, state=status, why=why))
        else:
            call = replace(Call.behind(question, self._state), is_reviewed=not grant_of)
            changes, known = self._held_changes(question), conflicts_in(question)
            result = land_later(self._state, call, changes, known, question)
            message, hints = result.message, result.hints
            result = with_left_out(self._state, question.call, replace(result, id=question.call))
            facts |= call.facts()
            if result.question == question.id:  # A program still has one of its files open.
                return result
            if result.outcome is Outcome.HELD:
                status, why = Status.REPLACED, result.question or ""
            elif result.outcome is Outcome.REFUSED:
                more = [d.rule for d in result.denials[:1]] or [text for _, text in hints]
                status, why = Status.DENIED, f"{message} {'; or '.join(more)}"
        self._close(question, status, why, str(who))
        if question.holds_stage or question.proposes:
            paths = {k: v for k, v in result.to_json().items() if k in ("changes", "left_out")}
            self._state.audit.append("settled", **facts, outcome=result.outcome, **paths)
        return result

    def _grant(self, question: Question, answer: Answer) -> tuple[str, ...]:
        if not question.offers:
            return ("this was allowed once: nothing in it can be granted for good.",)
        who, scopes = Answerer.of(answer), list(map(str, question.offers))
        scope = self._state.redactor.text(", ".join(scopes))
        self._state.audit.append("grant", **_about(question), scope=scope, **who.facts())
        self._queue.grant(question)
        notes = [f"always allowed here: {', '.join(scopes)}"]
        for other in self._queue.waiting():
            if other.workspace == question.workspace and self._is_granted(other):
                result = self._act(other, replace(answer, always=False, why=""), question.id)
                notes.append(f"question {other.id} was alike: {result.message}")
        return tuple(notes)

    def _is_granted(self, question: Question) -> bool:
        if question.proposes:
            return False
        if self._queue.ungranted(question.identity, question.workspace, question.items):
            return False
        if not question.holds_stage:
            return True  # The call is judged again when it is tried again.
        # The policy may have come to forbid grants since the question was put.
        return (
            not Call.behind(question, self._state)
            .judge(self._state, self._held_changes(question))
            .asks
        )

    def _close(self, question: Question, status: Status, why: str = "", by: str = "") -> None:
        self._queue.move(question.id, Status.WAITING, status, why, by)
        if not question.holds_stage:
            return
        successor = self._queue.find(why) if status is Status.REPLACED else []
        if all(other.context["stage"] != question.context["stage"] for other in successor):
            self._history.drop(question.context["stage"])
        if not successor:
            self._history.release(question.call)

    def _expire(self) -> None:
        """Where an apply is under way, it is left for the next time."""
        for question in self._queue.overdue():
            with self._history.lock(question.workspace, wait=False) as is_held:
                if is_held and self._queue.find(question.id)[0].state is Status.WAITING:
                    self._state.audit.append("expired", **_about(question))
                    self._close(question, Status.EXPIRED)

    def _changes(self, question: Question) -> tuple[Change, ...]:
        landed = self._history.changes_of(question.call)
        return self._held_changes(question).manifest.changes if landed is None else landed

    def outcome_of(self, question: Question) -> Result:
        """What a question's state means for the call that raised it."""
        result = self._outcome_of(question)
        return with_left_out(self._state, question.call, result) if question.holds_stage else result

    def _outcome_of(self, question: Question) -> Result:
        nothing = {"call": "Nothing was run.", "request": "Nothing was sent."}.get(
            question.kind, "Nothing was applied."
        )
        match question.state:
            case Status.WAITING if question.proposes:
                message = f"this waits for a yes to question {question.id}."
                result = Result(outcome=Outcome.HELD, message=message, hints=answer_hints(question))
            case Status.ALLOWED if question.proposes:
                result = Result(outcome=Outcome.APPLIED, message=question.why or "allowed.")
            case Status.WAITING if not question.holds_stage:
                message = (
                    f"this needs a yes to question {question.id}, and then another try. {nothing}"
                )
                result = Result(
                    outcome=Outcome.REFUSED, message=message, hints=answer_hints(question)
                )
            case Status.WAITING:
                return held(question, self._changes(question))
            case Status.ALLOWED | Status.USED if not question.holds_stage:
                result = Result(
                    outcome=Outcome.APPLIED, message="allowed, once: now or on the next try."
                )
            case Status.ALLOWED:
                landed = self._history.has(question.call)
                result = applied(question.call, self._changes(question) if landed else ())
            case _:
                why = f': "{shortened(question.why, 1000)}"' if question.why else ""
                message = f"question {question.id} was {question.state}{why}. {nothing}"
                result = Result(outcome=Outcome.REFUSED, message=message)
        return replace(result, id=question.call, question=question.id)

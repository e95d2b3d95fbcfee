"""The fleet's questions, for whoever answers them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fumehood.approvals import Answer, Question
from fumehood.approvals import State as Status
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line

from .link import Link, Row
from .ticket import Ticket, damaged, lines_of

_SELECT = """
    SELECT * FROM (
        SELECT q.id, q.job, requester, source, commit, body, allow, why, answered_by, on_behalf_of,
            extract(epoch FROM q.created)::float AS asked, extract(epoch FROM expires)::float,
            extract(epoch FROM answered)::float,
            allow IS NULL AND expires > now() AND cancelled_by IS NULL
                AND status IN ('PENDING', 'ENQUEUED') AS is_open
        FROM fumehood.questions q JOIN fumehood.jobs j ON j.id = q.job
        JOIN dbos.workflow_status ON workflow_uuid = q.job
    ) questions WHERE {condition} ORDER BY asked
"""


class Inbox:
    _link: Link

    def questions(self) -> list[Question]:
        """Those that are waiting, on any worker, oldest first."""
        found = []
        for row in self._link.rows(_SELECT.format(condition="is_open")):
            with suppress(FumehoodError):  # `jobs status` names it, and `show` says what is wrong.
                found.append(_question(row))
        return found

    def question(self, question_id: str) -> Question:
        start = question_id.lower() if question_id.isalnum() else "none"
        rows = self._link.rows(_SELECT.format(condition="starts_with(id, %(id)s)"), id=start)
        if len(rows) != 1:
            which = "more than one question" if rows else "no question"
            raise FumehoodError(
                f"{which} has the id {question_id!r}", fix="fumehood approvals list"
            )
        return _question(rows[0])

    def question_diff(self, question_id: str) -> Iterator[Line]:
        query = "SELECT lines FROM fumehood.questions WHERE id = %(id)s"
        yield from lines_of(self._link.rows(query, id=self.question(question_id).id)[0][0])

    def allow(self, question_id: str, *, always: bool = False, on_behalf_of: str = "") -> Result:
        """A worker then goes on with the job, and judges held changes again."""
        result = self._answer(question_id, Answer(True, on_behalf_of=on_behalf_of))
        once = (
            "this was allowed once: a job has no grants. A worker's policy can allow it for good."
        )
        return replace(result, notes=(once,) * always)

    def deny(self, question_id: str, *, why: str = "", on_behalf_of: str = "") -> Result:
        return self._answer(question_id, Answer(False, why=why, on_behalf_of=on_behalf_of))

    def ask(self, question_id: str, ask: Ask) -> Result:
        """Put a waiting question to a person, and pass their answer on."""
        question = self.question(question_id)

        def is_waiting() -> bool:
            return self.question(question.id).state is Status.WAITING

        if answer := ask(question, self.question_diff(question.id), is_waiting):
            return self._answer(question.id, answer)
        return Result(outcome=Outcome.HELD, id=question.call, question=question.id)

    def _answer(self, question_id: str, answer: Answer) -> Result:
        question = self.question(question_id)
        if question.state is not Status.WAITING:
            message = f"question {question.id} is no longer open: it was {question.state}"
            raise FumehoodError(message, Outcome.REFUSED)
        job = question.context["job"]
        self._link.rows(
            "SELECT fumehood.answer(%(job)s, %(id)s, %(allow)s, %(why)s, %(name)s)",
            job=job,
            id=question.id,
            allow=answer.allow,
            why=answer.why[:2000],
            name=answer.on_behalf_of[:200],
        )
        return Result(
            outcome=Outcome.APPLIED if answer.allow else Outcome.REFUSED,
            id=question.call,
            question=question.id,
            message=f"question {question.id} was {'allowed' if answer.allow else 'denied'}.",
            hints=(("see", f"fumehood jobs watch {job}"),),
        )


def _question(row: Row) -> Question:
    key, job, requester, source, commit, body, allow, why, by, name, *rest = row
    created, expires, answered, is_open = rest
    times = (created, expires, answered or 0)
    if not re.fullmatch("[0-9a-f]+", key + job) or not all(0 <= time < 1e11 for time in times):
        raise damaged()
    place = f"job {job} of {requester}, on {source} at {commit[:12]}"
    question = Ticket.read(body).question(key, place, created, expires)
    unanswered = Status.WAITING if is_open else Status.EXPIRED
    return replace(
        question,
        state=unanswered if allow is None else Status.ALLOWED if allow else Status.DENIED,
        why=why,
        context={**question.context, "job": job},
        answered_by=f"role {by}" + f" for {name}" * bool(name) if by else "",
        answered=answered,
    )

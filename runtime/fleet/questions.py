"""The questions in a fleet's database: their stored form, and listing and answering them.

Guarantees: what is written has passed the redactor, and names no policy file's content. What is
read has been validated, and holds nothing with which a machine would open a file.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fumehood.approvals import Answer, Item, Question, State as Status
from fumehood.approvals.diff import Diff
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.workflows.view import only_match

from .connection import DbConnection, Row

MAX_SHOWN = 4 << 20
_Subject = Annotated[list[str | bool], Field(min_length=1, max_length=8)]
_ONCE = "this was allowed once: a job has no grants. A worker's policy can allow it for good."
_SELECT = """
    SELECT id, job, requester, source, commit, body, allow, why, answered_by, on_behalf_of,
        extract(epoch FROM created)::float, extract(epoch FROM expires)::float,
        extract(epoch FROM answered)::float, is_open
    FROM fumehood.inbox WHERE {condition} ORDER BY created
"""
YESES = """
    SELECT body, lines, answered_by FROM fumehood.questions q
    WHERE job = %(job)s AND allow AND parcel IS NULL AND checksum = fumehood.checksum(q)
"""
"""Those to a job's questions that hold no changes."""


class StoredQuestion(BaseModel):
    """A question's `body` column: JSON, by field name."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    version: Annotated[int, Field(ge=1, le=1)] = 1
    kind: str
    wish: str
    call: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    chain: Annotated[list[str], Field(min_length=1)]
    subjects: list[_Subject]
    depth: Annotated[int, Field(ge=0)]
    command: str
    items: list[tuple[str, str, str, float | None, bool]]
    remarks: list[str]
    fingerprint: str | None
    delicate: list[str] | None = None
    """The targets that its diff shows first. Older questions do not say."""

    @classmethod
    def of(
        cls, question: Question, fingerprint: str | None, redact: Callable[[str], str]
    ) -> "StoredQuestion":
        q, context = question, question.context
        return cls.model_construct(
            kind=q.kind,
            wish=context["proposal"]["wish"] if q.proposes else "",
            call=q.call,
            chain=list(q.chain),
            subjects=context["subjects"],
            depth=context["depth"],
            command=redact(q.command),
            items=[
                (i.action, redact(i.target), i.rule, i.open_seconds, i.other_approver)
                for i in q.items
            ],
            fingerprint=fingerprint,
            delicate=[redact(i.target) for i in q.items if not i.grantable],
            remarks=list(map(redact, context["remarks"])),
        )

    @classmethod
    def read(cls, text: str) -> "StoredQuestion":
        try:
            return cls.model_validate(json.loads(text))
        except (ValueError, RecursionError):
            raise damaged() from None

    def text(self) -> str:
        return json.dumps(dict(self))

    def question(self, key: str, workspace: str, created: float, expires: float) -> Question:
        """No grant is offered: a job's workspace does not outlast it."""
        items = tuple(Item(*item[:3], False, None, *item[3:]) for item in self.items)
        context: dict[str, Any] = {"subjects": self.subjects, "depth": self.depth}
        context |= {"remarks": self.remarks, "toolchain": []}
        context |= {"known": [], "content": ""}
        if self.kind not in ("changes", "conflict", "call", "request"):
            context["proposal"] = {"wish": self.wish, "lines": [], "content": {}}
        facts = (self.kind, self.call, workspace, tuple(self.chain), self.command, items, ())
        return Question(key, *facts, created, expires, context=context)


def lines_text(lines: Iterable[Line], redact: Callable[[str], str]) -> str:
    kept, room = list[Line](), MAX_SHOWN
    for role, text in lines:
        if (room := room - len(text) - 16) < 0:
            cut = f"The diff is cut off here, at {MAX_SHOWN >> 20} MiB. A yes covers the rest too."
            return json.dumps([("note", cut), *kept, ("note", cut)])
        kept.append((role, redact(text)))
    return json.dumps(kept)


def lines_of(text: str) -> list[Line]:
    try:
        return [(str(role), str(line)) for role, line in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        raise damaged() from None


def yeses(rows: Iterable[Row]) -> list[tuple[StoredQuestion, list[Line], str]]:
    """For rows of `YESES`: each question, what it showed after its remarks, and who said yes."""
    found = []
    for body, lines, by in rows:
        with suppress(FumehoodError):
            stored = StoredQuestion.read(body)
            found.append((stored, lines_of(lines)[len(stored.remarks) :], f"role {by}"))
    return found


def altered(what: str) -> FumehoodError:
    message = f"{what} was altered in the database, so what is stored of the job is not used"
    return FumehoodError(message, Outcome.FAILED, "submit the job again")


def damaged() -> FumehoodError:
    message = "a question in the fleet's database is damaged, or a newer fumehood put it there"
    return FumehoodError(message, Outcome.FAILED)


class Inbox:
    """The methods of `Fleet` that list and answer questions."""

    _db: DbConnection

    def questions(self) -> list[Question]:
        """Those that are waiting, on any worker, oldest first."""
        found = []
        for row in self._db.rows(_SELECT.format(condition="is_open")):
            with suppress(FumehoodError):  # `jobs status` names it, and `show` says what is wrong.
                found.append(_question(row))
        return found

    def question(self, question_id: str) -> Question:
        start = question_id.lower() if question_id.isalnum() else "none"
        rows = self._db.rows(_SELECT.format(condition="starts_with(id, %(id)s)"), id=start)
        return _question(only_match(rows, "question", question_id, "fumehood approvals list"))

    def question_diff(self, question_id: str) -> Diff:
        key = self.question(question_id).id
        lines = self._db.rows("SELECT lines FROM fumehood.inbox WHERE id = %(id)s", id=key)[0][0]
        return Diff.of(iter(lines_of(lines or "[]")))

    def allow(
        self,
        question_id: str,
        *,
        always: bool = False,
        on_behalf_of: str = "",
        only: Sequence[str] | None = None,
        without: Sequence[str] = (),
    ) -> Result:
        """A worker then goes on with the job, and judges held changes again."""
        answer = Answer(True, on_behalf_of=on_behalf_of, only=only, without=without)
        result = self._answer(question_id, answer)
        return replace(result, notes=(_ONCE,) if always else ())

    def deny(self, question_id: str, *, why: str = "", on_behalf_of: str = "") -> Result:
        return self._answer(question_id, Answer(False, why=why, on_behalf_of=on_behalf_of))

    def ask(self, question_id: str, ask: Ask) -> Result:
        """Put a waiting question to a person, and pass their answer on."""
        question = self.question(question_id)

        def is_waiting() -> bool:
            query = "SELECT 1 FROM fumehood.inbox WHERE id = %(id)s AND is_open"
            return bool(self._db.rows(query, id=question.id))

        if answer := ask(question, self.question_diff(question.id), is_waiting):
            return self._answer(question.id, answer)
        return Result(outcome=Outcome.HELD, id=question.call, question=question.id)

    def _answer(self, question_id: str, answer: Answer) -> Result:
        question = self.question(question_id)
        if question.state is not Status.WAITING:
            message = f"question {question.id} is no longer open: it was {question.state}"
            raise FumehoodError(message, Outcome.REFUSED)
        if answer.is_partial:
            message = (
                f"question {question.id} is a job's, whose workspace cannot keep what is left out"
            )
            raise FumehoodError(message, Outcome.REFUSED, "allow or deny it as a whole")
        job = question.context["job"]
        self._db.rows(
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
    if body is None:
        message = f"question {key} is no longer open, and is shown only to {requester}"
        raise FumehoodError(f"{message} and whoever answered it", Outcome.REFUSED)
    times = (created, expires, answered or 0)
    if not re.fullmatch("[0-9a-f]+", key + job) or not all(0 <= time < 1e11 for time in times):
        raise damaged()
    where = f"job {job} of {requester}, on {source} at {commit[:12]}"
    question = StoredQuestion.read(body).question(key, where, created, expires)
    answerer = f"role {by} for {name}" if name else f"role {by}"
    unanswered = Status.WAITING if is_open else Status.EXPIRED
    return replace(
        question,
        state=unanswered if allow is None else Status.ALLOWED if allow else Status.DENIED,
        why=why,
        context={**question.context, "job": job},
        answered_by=answerer if by else "",
        answered=answered,
    )

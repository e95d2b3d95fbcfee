"""A question as the fleet's database has it.

Guarantees: what is written has passed the redactor, and names no policy file's content. What is
read has been validated, and holds nothing with which a machine would open a file.
"""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fumehood.approvals import Item, Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.diffs import Line

MAX_SHOWN = 4 << 20
_Subject = Annotated[list[str | bool], Field(min_length=1, max_length=8)]


class Ticket(BaseModel):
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
    toolchain: list[str] = []

    @classmethod
    def of(
        cls, question: Question, fingerprint: str | None, redact: Callable[[str], str]
    ) -> "Ticket":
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
            toolchain=list(context["toolchain"]),
            remarks=list(map(redact, context["remarks"])),
        )

    @classmethod
    def read(cls, text: str) -> "Ticket":
        try:
            return cls.model_validate(json.loads(text))
        except (ValidationError, ValueError, RecursionError):
            raise damaged() from None

    def text(self) -> str:
        return json.dumps(dict(self))

    def question(self, key: str, place: str, created: float, expires: float) -> Question:
        """No grant is offered: a job's workspace does not outlast it."""
        items = tuple(Item(*item[:3], False, None, *item[3:]) for item in self.items)
        context: dict[str, Any] = {"subjects": self.subjects, "depth": self.depth}
        context |= {"remarks": self.remarks, "toolchain": self.toolchain}
        context |= {"known": [], "content": ""}
        if self.kind not in ("changes", "conflict", "call", "request"):
            context["proposal"] = {"wish": self.wish, "lines": [], "content": {}}
        facts = (self.kind, self.call, place, tuple(self.chain), self.command, items, ())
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


def damaged() -> FumehoodError:
    message = "a question in the fleet's database is damaged, or a newer fumehood put it there"
    return FumehoodError(message, Outcome.FAILED)

"""Runs an MCP client's request on its own thread, and turns its questions into forms."""

import contextlib
import io
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import field
from typing import Any

from fumehood.approvals import Answer, Question
from fumehood.approvals.diff import Diff
from fumehood.approvals.render import QuestionRenderer
from fumehood.frozen import frozen
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Signals

ANSWER_SECONDS = 900
_POLL_SECONDS = 0.05
_ROWS = 200
_ROWS_SHOWN = {"claude-code": 3, "codex-mcp-client": 18}
"""By clients whose forms do not scroll. Codex fills the terminal, which may have only 24 rows."""
_TOO_LONG = "This form cannot show it all. See and allow it in another terminal:"


@frozen
class ElicitationForm:
    """A question, as a client shows it to its user."""

    message: str
    choices: tuple[str, ...]
    answer: Future[Answer | None] = field(default_factory=Future)
    """Also completes when the question has been answered elsewhere, or given up on."""

    @classmethod
    def of(cls, question: Question, lines: Iterator[Line], client: str) -> "ElicitationForm":
        """Only a form that shows the whole question can allow it."""
        renderer, diff = QuestionRenderer(io.StringIO()), Diff.of(lines)
        shown = list(itertools.islice(renderer.rows(diff), _ROWS + 1))
        rows = [*renderer.heading(question), *renderer.summary(question, diff)]
        rows += [*renderer.overview(question, diff), *shown[:_ROWS]]
        heading, *rest = (row.plain for row in rows)
        if len(shown) > _ROWS or len(rows) > _ROWS_SHOWN.get(client, len(rows)):
            how = f"  fumehood approvals show {question.id}"
            return cls(
                "\n".join([heading, _TOO_LONG, how, *rest][: _ROWS_SHOWN.get(client)]),
                ("later", "deny"),
            )
        choices = ("later", "deny", "allow")
        return cls(
            "\n".join([heading, *rest]), (*choices, "always") if question.offers else choices
        )

    @property
    def schema(self) -> dict[str, Any]:
        """It has no default, so a client that auto-accepts forms gives no answer."""
        answer = {"type": "string", "title": "Your answer", "enum": list(self.choices)}
        why = {"type": "string", "title": "If you deny it, why", "maxLength": 1000}
        fields = {"answer": answer, "why": why}
        return {"type": "object", "properties": fields, "required": ["answer"]}

    def fill(self, content: dict[str, Any] | None) -> None:
        """Anything but a plain answer leaves the question in the queue, and loses no work."""
        word, why = ((content or {}).get(key) for key in ("answer", "why"))
        answer = None
        if word in self.choices[1:]:
            why = why[:1000] if word == "deny" and isinstance(why, str) else ""
            answer = Answer(word != "deny", word == "always", why, "the MCP client's user")
        with contextlib.suppress(InvalidStateError):
            self.answer.set_result(answer)


class Cancellation(Signals):
    """Signals the running command, and records it so that the request starts no other."""

    is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True
        self.send(signal.SIGTERM)


class RequestThread:
    """A running request. It calls `changed`, on its thread, when `form` or `result` changes."""

    def __init__(
        self,
        work: Callable[[Ask | None, Cancellation], Result],
        changed: Callable[[], None],
        client: str | None,
    ) -> None:
        """`client` is the name of one that shows forms."""
        self._client = client
        self.result: Future[Result] = Future()
        self.form: ElicitationForm | None = None
        self._changed, self._stop = changed, Cancellation()
        self._lock = threading.Lock()
        ask = None if client is None else self._ask
        threading.Thread(target=self._run, args=(work, ask), daemon=True).start()

    def _run(self, work: Callable[[Ask | None, Cancellation], Result], ask: Ask | None) -> None:
        try:
            self.result.set_result(work(ask, self._stop))
        except BaseException as error:
            self.result.set_exception(error)
        with self._lock:
            self._stop.close()
        self._changed()

    def cancel(self) -> None:
        """Stop its command, which then applies nothing, and start no other."""
        with self._lock:
            if not self.result.done() and not self._stop.is_cancelled:
                self._stop.cancel()

    def _ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        self.form = form = ElicitationForm.of(question, lines, str(self._client))
        self._changed()
        deadline = time.monotonic() + ANSWER_SECONDS
        while not wait([form.answer], _POLL_SECONDS).done:
            if self._stop.is_cancelled or not is_waiting() or time.monotonic() > deadline:
                form.fill(None)
        self._changed()
        return form.answer.result()

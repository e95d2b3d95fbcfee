"""One request of a client's, on a thread of its own, and the questions that it raises."""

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
from fumehood.approvals.sheet import Sheet
from fumehood.frozen import frozen
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Signals

PATIENCE_SECONDS = 900
_POLL_SECONDS = 0.05
_ROWS = 200


@frozen
class Form:
    """A question, as a client shows it to its user."""

    message: str
    choices: tuple[str, ...]
    answer: Future[Answer | None] = field(default_factory=Future)
    """Done also when the question has been answered elsewhere, or given up on."""

    @classmethod
    def of(cls, question: Question, lines: Iterator[Line]) -> "Form":
        """What a yes covers comes first, since a client may cut the text short."""
        sheet = Sheet(io.StringIO())
        shown = list(itertools.islice(sheet.rows(lines), _ROWS + 1))
        rows = [*sheet.heading(question), *sheet.summary(question), *shown[:_ROWS]]
        more = [f"There is more: fumehood approvals show {question.id}"] * (len(shown) > _ROWS)
        choices = ("later", "deny", "allow", *["always"] * bool(question.offers))
        return cls("\n".join([*(row.plain for row in rows), *more]), choices)

    @property
    def schema(self) -> dict[str, Any]:
        """With no default, so that a client which accepts forms by itself has said nothing."""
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


class Stop(Signals):
    """A signal reaches one command, but a request may have several."""

    is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True
        self.send(signal.SIGTERM)


class Job:
    def __init__(
        self, work: Callable[[Ask | None, Stop], Result], changed: Callable[[], None], asks: bool
    ) -> None:
        """`changed` is called, on the job's thread, when `form` or `result` has."""
        self.result: Future[Result] = Future()
        self.form: Form | None = None
        self._changed, self._stop = changed, Stop()
        self._lock = threading.Lock()
        ask = self._ask if asks else None
        threading.Thread(target=self._run, args=(work, ask), daemon=True).start()

    def _run(self, work: Callable[[Ask | None, Stop], Result], ask: Ask | None) -> None:
        try:
            self.result.set_result(work(ask, self._stop))
        except BaseException as error:
            self.result.set_exception(error)
        with self._lock:
            self._stop.close()
        self._changed()

    def cancel(self) -> None:
        """Its command is stopped and applies nothing, and no other is begun."""
        with self._lock:
            if not self.result.done() and not self._stop.is_cancelled:
                self._stop.cancel()

    def _ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        self.form = form = Form.of(question, lines)
        self._changed()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not wait([form.answer], _POLL_SECONDS).done:
            if self._stop.is_cancelled or not is_waiting() or time.monotonic() > deadline:
                form.fill(None)
        self._changed()
        return form.answer.result()

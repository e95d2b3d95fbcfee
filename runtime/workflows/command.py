"""A step's command: made once, however often the run dies around it.

Guarantees: its changes land at most once; if it may have connected to anything, it is made again
only where its step is `repeatable`; and values reach it in variables that start with INPUT_, or on
its standard input, so none is read as shell text or steers a program as PATH or BASH_ENV would.
"""

import shlex
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from fumehood.approvals import Answer, Question
from fumehood.approvals import State as Status
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import CallHooks, Gate, Request
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Signals, Streams

from .post import Post
from .record import Record
from .site import Parked

_SHORT = 100
_LONGEST_LINE = 10_000


@frozen
class _Request(Request):
    values: tuple[tuple[str, str], ...] = ()

    @property
    def text(self) -> str:
        """With its values, since a yes is good only for what was shown. Long ones come last."""
        spelt = [f"{name}={shlex.quote(value)}" for name, value in self.values]
        if sum(map(len, spelt)) > _SHORT:
            return "\n".join([str(self.command), "# with:", *spelt])
        return "; ".join([*spelt, str(self.command)])


def unrepeated(hosts: object) -> str:
    return f"it had reached {hosts}, so it is not run again unless it says `repeatable: true`"


def cut_short(host: str) -> Record:
    return Record("failed", f"it was cut short, and {unrepeated(host)}", "refused", hosts=[host])


class Lines:
    """Hands a stream on line by line."""

    def __init__(self, post: Post) -> None:
        self._post, self._rest = post, b""

    def __call__(self, data: bytes) -> None:
        if self._post.works.site.on_event:
            *whole, self._rest = (self._rest + data).split(b"\n")
            for line in whole:
                self._post.tell("output", line.decode(errors="replace").rstrip("\r"))
            if len(self._rest) > _LONGEST_LINE:
                self.close()

    def close(self) -> None:
        if rest := self._rest:
            self._rest = b""
            self._post.tell("output", rest.decode(errors="replace"))


class Command(CallHooks):
    """A step's command. It records its progress before each effect of its calls."""

    def __init__(self, post: Post, gate: Gate, text: str, values: Mapping[str, str], stdin: str):
        self._post, self._stdin = post, stdin.encode()
        self._text, self._values = text, tuple(values.items())
        self._gate, self._raised = gate.asking(self._ask).with_hooks(self), list[str]()

    def run(self) -> Record:
        post = self._post
        while True:
            if post.progress.leave and (question := post.question(post.progress.leave)):
                question = post.answered(question)
                if question.state not in (Status.ALLOWED, Status.USED):
                    return self._ended(Record("failed"), question)
            if found := self._left_by_crash() or self._call():
                return found

    def _left_by_crash(self) -> Record | None:
        post, progress = self._post, self._post.progress
        if progress.ran:
            if post.state.history.has(post.call_id):
                return Record(**progress.ran)
            if held := [q for q in post.state.queue.about(post.call_id) if q.holds_stage]:
                return self._ended(Record(**progress.ran), post.answered(held[-1]))
        if progress.dialled and not post.is_repeatable:
            return cut_short(progress.dialled)
        return None

    def _call(self) -> Record | None:
        """None if it is to be made again, once a question is answered."""
        post, self._raised = self._post, []
        with (
            closing(Signals()) as signals,
            closing(Lines(post)) as stdout,
            closing(Lines(post)) as stderr,
            post.pace.stoppable(partial(signals.send, signal.SIGTERM)),
        ):
            streams = Streams(stdout, stderr, self._stdin, signals=signals)
            request = _Request(self._text, streams, post.seconds(), "shell", values=self._values)
            result = self._gate.call(replace(request, id=post.call_id))
        if result.outcome is Outcome.INTERRUPTED:
            post.pace.halt(KeyboardInterrupt())
            raise Parked
        if result.status is None and result.outcome in (Outcome.FAILED, Outcome.INVALID):
            fix = "".join(f" ({hint})" for _, hint in result.hints)
            return post.troubled(FumehoodError(result.message + fix, result.outcome))
        post.works.place.settled()
        record = Record.of(result, post.kept)
        if result.outcome is Outcome.HELD and (question := post.question(result.question or "")):
            post.tell_of(replace(result, message="", hints=(), connections=()))
            return self._ended(record, post.answered(question))
        if lacking := self._lacks_leave(result):
            reached = list(dict.fromkeys([*post.progress.reached, *result.hosts]))
            post.advance(leave=lacking, reached=reached)
            return None
        return self._told(record, result)

    def _lacks_leave(self, result: Result) -> str:
        """The question for want of whose answer it could not do its work, if it may try again."""
        return (
            self._raised[0]
            if self._raised and (self._post.is_repeatable or not result.hosts)
            else ""
        )

    def _ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        answer = self._post.ask(question, lines, is_waiting)
        if answer is None and not question.holds_stage and is_waiting():
            self._raised.append(question.id)
        return answer

    def _ended(self, record: Record, question: Question) -> Record:
        result = self._gate.asker.service.outcome_of(question)
        self._post.works.place.settled()
        return self._told(record, result)

    def _told(self, record: Record, result: Result) -> Record:
        self._post.tell_of(result)
        return with_outcome(record, result)

    def before_connect(self, call_id: str, place: str) -> None:
        self._post.fenced(lambda: self._post.note(dialled=place))

    def before_apply(self, call_id: str, so_far: Result) -> None:
        if self._lacks_leave(so_far):
            raise FumehoodError("it is run again once its question is answered", Outcome.REFUSED)
        ran = Record.of(so_far, self._post.kept).plain()
        self._post.fenced(lambda: self._post.note_more("calls", call_id, ran=ran))


def with_outcome(record: Record, result: Result) -> Record:
    if result.outcome is not Outcome.APPLIED:
        why = result.message.rstrip(".")
        return replace(record, state="failed", why=why, outcome=str(result.outcome))
    if record.status and result.denials:
        blocked = listed((denial.sentence.rstrip(".") for denial in result.denials), 2)
        return replace(record, why=f"{record.why}; {blocked}")
    return record

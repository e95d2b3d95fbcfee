"""A `run` step: its command runs once, however often the run crashes and resumes.

Guarantees: its changes are applied at most once; if it may have opened a connection, it is rerun
only if the step is `repeatable`; and values reach it in INPUT_ variables or on stdin, so none is
read as shell text or steers a program as PATH or BASH_ENV would.
"""

import shlex
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from fumehood.approvals import Answer, Question, State as Status
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import CallHooks, Gate, Request
from fumehood.runtime.gate.applying.held import with_left_out
from fumehood.runtime.gate.approval.answerer import Relay
from fumehood.runtime.result import Outcome, Result, described, listed
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Signals, Streams

from ..environment import Parked
from ..record import Record, influence_of, merged
from .context import StepContext

_SHORT = 100
_LONGEST_LINE = 10_000


@frozen
class _Request(Request):
    values: tuple[tuple[str, str], ...] = ()

    @property
    def text(self) -> str:
        """Includes the values, since an approval covers only what was shown. Long ones go last."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.values]
        if sum(map(len, assignments)) > _SHORT:
            return "\n".join([str(self.command), "# with:", *assignments])
        return "; ".join([*assignments, str(self.command)])


def unrepeated(hosts: object) -> str:
    return f"it had reached {hosts}, so it is not run again unless it says `repeatable: true`"


def cut_short(host: str) -> Record:
    return Record("failed", f"it was cut short, and {unrepeated(host)}", "refused", hosts=[host])


class LineEmitter:
    """Reports a stream as `output` events, line by line."""

    def __init__(self, ctx: StepContext) -> None:
        self._ctx, self._rest = ctx, b""

    def __call__(self, data: bytes) -> None:
        if self._ctx.shared.env.on_event:
            *whole, self._rest = (self._rest + data).split(b"\n")
            for line in whole:
                self._ctx.emit("output", line.decode(errors="replace").rstrip("\r"))
            if len(self._rest) > _LONGEST_LINE:
                self.close()

    def close(self) -> None:
        if rest := self._rest:
            self._rest = b""
            self._ctx.emit("output", rest.decode(errors="replace"))


class CommandStep(CallHooks):
    """Runs a step's command, and saves its progress before each side effect."""

    def __init__(
        self, ctx: StepContext, gate: Gate, text: str, values: Mapping[str, str], stdin: str
    ):
        self._ctx, self._stdin = ctx, stdin.encode()
        self._text, self._values = text, tuple(values.items())
        self._gate, self._raised = gate.asking(Relay(self._ask)).with_hooks(self), list[str]()

    def run(self) -> Record:
        ctx = self._ctx
        while True:
            if ctx.progress.leave and (question := ctx.question(ctx.progress.leave)):
                question = ctx.answered(question)
                if question.state not in (Status.ALLOWED, Status.USED):
                    return self._ended(Record("failed"), question)
            if found := self._left_by_crash() or self._call():
                return found

    def _left_by_crash(self) -> Record | None:
        ctx, progress = self._ctx, self._ctx.progress
        if progress.ran:
            if ctx.state.history.has_had(ctx.call_id):
                stands = with_left_out(ctx.state, ctx.call_id, Result(outcome=Outcome.APPLIED))
                return with_outcome(Record.load(progress.ran), stands)
            if held := [q for q in ctx.state.queue.about(ctx.call_id) if q.holds_stage]:
                return self._ended(Record.load(progress.ran), ctx.answered(held[-1]))
        if progress.dialled and not ctx.is_repeatable:
            return cut_short(progress.dialled)
        return None

    def _call(self) -> Record | None:
        """None if the call must be repeated once a question is answered."""
        ctx, self._raised = self._ctx, []
        with (
            closing(Signals()) as signals,
            closing(LineEmitter(ctx)) as stdout,
            closing(LineEmitter(ctx)) as stderr,
            ctx.control.stoppable(partial(signals.send, signal.SIGTERM)),
        ):
            streams = Streams(stdout, stderr, self._stdin, signals=signals)
            request = _Request(self._text, streams, ctx.seconds(), "shell", values=self._values)
            result = self._gate.call(replace(request, id=ctx.call_id))
        if result.outcome is Outcome.INTERRUPTED:
            ctx.control.halt(KeyboardInterrupt())
            raise Parked
        if result.status is None and result.outcome in (Outcome.FAILED, Outcome.INVALID):
            fix = "".join(f" ({hint})" for _, hint in result.hints)
            return ctx.machine_fault(FumehoodError(result.message + fix, result.outcome))
        ctx.shared.workspace.sync()
        record = Record.of(result, ctx.max_output)
        if result.outcome is Outcome.HELD and (question := ctx.question(result.question or "")):
            ctx.emit_result(replace(result, message="", hints=(), connections=()))
            return self._ended(record, ctx.answered(question))
        if blocker := self._blocking_question(result):
            reached = list(dict.fromkeys([*ctx.progress.reached, *result.hosts]))
            ctx.advance(leave=blocker, reached=reached)
            return None
        return self._emitted(record, result)

    def _blocking_question(self, result: Result) -> str:
        """The id of the open question that blocked the call, if the call may be repeated."""
        may_repeat = self._ctx.is_repeatable or not result.hosts
        return self._raised[0] if self._raised and may_repeat else ""

    def _ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        answer = self._ctx.ask(question, lines, is_waiting)
        if answer is None and not question.holds_stage and is_waiting():
            self._raised.append(question.id)
        return answer

    def _ended(self, record: Record, question: Question) -> Record:
        result = self._gate.asker.service.outcome_of(question)
        self._ctx.shared.workspace.sync()
        return self._emitted(record, result)

    def _emitted(self, record: Record, result: Result) -> Record:
        self._ctx.emit_result(result)
        return with_outcome(record, result)

    def before_connect(self, call_id: str, host: str) -> None:
        self._ctx.in_hook(lambda: self._ctx.save(dialled=host))

    def before_apply(self, call_id: str, so_far: Result) -> None:
        if self._blocking_question(so_far):
            raise FumehoodError("it is run again once its question is answered", Outcome.REFUSED)
        ran = Record.of(so_far, self._ctx.max_output).plain()
        influence = merged(self._ctx.progress.influence, influence_of(self._gate.influences))
        save = partial(self._ctx.save_append, "calls", call_id, ran=ran, influence=influence)
        self._ctx.in_hook(save)


def with_outcome(record: Record, result: Result) -> Record:
    if result.outcome is not Outcome.APPLIED:
        why = result.message.rstrip(".")
        return replace(record, state="failed", why=why, outcome=str(result.outcome))
    if result.left_out:
        left = f"the reviewer left out {described(result.left_out)}"
        record = replace(record, why=f"{record.why}; {left}" if record.why else left)
    if record.status and result.denials:
        blocked = listed((denial.sentence.rstrip(".") for denial in result.denials), 2)
        return replace(record, why=f"{record.why}; {blocked}")
    return record

"""An `agent` step: one conversation, which resumes after a crash, an approval or a failure.

Guarantees: none of its calls is made twice; and if one was interrupted on the network, the model is
not left to decide whether to try again, unless the step is `repeatable`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from fumehood.approvals import shortened
from fumehood.runtime.agent import Observer, TaskResult
from fumehood.runtime.conversations.chat import Chat
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.conversations.settings import Options
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import AnyRequest, CallHooks, Gate, ServiceRequest
from fumehood.runtime.gate.approval.answerer import Relay
from fumehood.runtime.result import Outcome, Result, listed

from ..record import Record, influence_of
from .command import LineEmitter, cut_short, with_outcome
from .context import StepContext

_AGAIN = "\n\n[From fumehood] An earlier try was cut short. Some of its changes may be there."


class _Reporter(Observer):
    def __init__(self, ctx: StepContext) -> None:
        self._ctx, self.lines = ctx, LineEmitter(ctx)

    def text(self, piece: str) -> None:
        self.lines(piece.encode(errors="replace"))

    def call(self, tool: str, command: str) -> None:
        self.lines.close()
        self._ctx.emit("calls", f"{tool}: {command}")

    def result(self, result: Result) -> None:
        if result.outcome is not Outcome.HELD:
            self._ctx.emit_result(result)

    def note(self, sentence: str) -> None:
        self._ctx.emit("note", f"fumehood: {sentence}")


class AgentStep(CallHooks):
    """Runs an `agent` step, and saves its progress before each side effect of its calls."""

    def __init__(self, ctx: StepContext, gate: Gate, task: str) -> None:
        # A task that starts with /name would count as the person's choice of that skill.
        self._ctx, self._task = ctx, f"Do this: {task}" if task.lstrip().startswith("/") else task
        self._gate = gate.asking(Relay(ctx.ask)).with_hooks(*gate.hooks, self)
        self._under_way: dict[str | None, str] = {}
        """Each call, with the host to which it may have connected."""
        self._cut = ""
        """The host of a call that was interrupted."""
        self._lock, self._thread = threading.Lock(), threading.get_ident()

    def run(self) -> Record:
        ctx, gate, spec = self._ctx, self._gate, self._ctx.spec
        key, seconds = ctx.id_for(f"round {ctx.progress.round}"), ctx.seconds()
        if ctx.progress.dialled and not ctx.is_repeatable:
            return cut_short(ctx.progress.dialled)
        reporter = _Reporter(ctx)
        options: Options = {"model": spec.model, "base_url": spec.base_url, "tools": spec.tools}
        options["max_seconds"] = seconds
        # A conversation keeps its /tmp, which the steps beside it must not share.
        gate.state.conversations_root.mkdir(parents=True, exist_ok=True)
        with gate.with_own_tmp() as gate, Conversation.on_gate(gate) as conversation:
            try:
                chat = conversation.chat(key, observer=reporter, **options)
            except FumehoodError as error:
                return ctx.machine_fault(error)
            with chat, closing(reporter.lines), ctx.control.stoppable(chat.interrupt):
                record = self._converse(chat)
            if record.state == "done":
                gate.confinements.wanted_by.discard(key)
        return replace(record, influence=influence_of(gate.influenced_chain().others))

    def _converse(self, chat: Chat) -> Record:
        ctx, progress = self._ctx, self._ctx.progress
        if not (turns := chat.turns()):
            settled = "".join(f"\n{summary}" for summary in self._settle_earlier())
            # If a first round has left traces, it was on another machine.
            if progress.round == 1 and progress.reached and not ctx.is_repeatable:
                return cut_short(listed(progress.reached))
            is_again = progress.round == 1 and bool(progress.calls)
            task = self._task + _AGAIN + settled if is_again else self._task
            done = self._attempt(lambda: chat.say(task))
        elif chat.unfinished:
            done = self._attempt(chat.go_on)
        else:
            ending = Result(outcome=Outcome(chat.store.get("ending")), message="it was refused")
            done = TaskResult(turns[0].answer, (), ending)
        while done.ending.outcome is Outcome.HELD:
            if question := ctx.question(done.ending.question or ""):
                ctx.answered(question)
                ctx.shared.workspace.sync()
            done = self._attempt(chat.go_on)
        answer = ctx.state.redactor.text(done.answer).encode(errors="replace")
        status = 0 if done.ending.outcome is Outcome.APPLIED else None
        said = Result(outcome=Outcome.APPLIED, status=status, stdout=answer)
        return with_outcome(Record.of(said, ctx.max_output), done.ending)

    def _settle_earlier(self) -> Iterator[str]:
        """Resolves the changes that a conversation on another machine left held."""
        ctx = self._ctx
        found = (ctx.question(key) for key in ctx.progress.asked)
        for question in {q.call: q for q in found if q and q.holds_stage}.values():
            result = self._gate.asker.service.outcome_of(ctx.answered(question))
            ctx.shared.workspace.sync()
            yield f"`{shortened(question.command, 200)}`: {result.message}"

    def _attempt(self, work: Callable[[], TaskResult]) -> TaskResult:
        try:
            done = work()
        except FumehoodError as error:
            done = TaskResult("", (), error.result)
        if done.ending.outcome is Outcome.INTERRUPTED:
            self._ctx.control.halt(KeyboardInterrupt())
        self._ctx.control.check()
        if self._cut and done.ending.outcome in (Outcome.APPLIED, Outcome.HELD):
            self._cut = ""  # It was the model that stopped it, as by cancelling a subagent.
            self._ctx.save(dialled="")
        return done

    def before_call(self, request: AnyRequest, cleanup: ExitStack) -> AnyRequest:
        if not isinstance(request, ServiceRequest):
            with self._lock:
                self._under_way[request.id] = ""
        return request

    def after_part(self, request: AnyRequest, result: Result) -> None:
        with suppress(FumehoodError):
            self._ctx.in_hook(self._ctx.shared.workspace.sync)

    def after_call(self, request: AnyRequest, result: Result) -> None:
        ctx = self._ctx
        with self._lock, suppress(FumehoodError):
            was_on_network = self._under_way.pop(request.id, "")
            if result.changes:
                ctx.in_hook(ctx.shared.workspace.sync)
            if was_on_network and result.outcome is Outcome.INTERRUPTED:
                self._cut = was_on_network
            elif was_on_network:
                ctx.in_hook(lambda: ctx.save(dialled=self._host_in_doubt()))
        if not ctx.state.is_lasting and threading.get_ident() == self._thread:
            # A job's questions go with it, so nobody could answer this one once the model is done.
            for question in ctx.state.queue.about(result.id):
                if question.kind in ("call", "request"):
                    ctx.answered(question)

    def _host_in_doubt(self) -> str:
        return max([self._cut, *self._under_way.values()])

    def before_connect(self, call_id: str, host: str) -> None:
        with self._lock:
            if call_id in self._under_way:  # And is not a server, which is started anew anyway.
                self._under_way[call_id] = host
            latest = self._host_in_doubt()
            self._ctx.in_hook(lambda: self._ctx.save_append("reached", host, dialled=latest))

    def before_apply(self, call_id: str, so_far: Result) -> None:
        self._ctx.in_hook(lambda: self._ctx.save_append("calls", call_id))

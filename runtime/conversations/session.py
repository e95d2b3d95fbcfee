"""The agent loop's session, backed by a stored transcript and a model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from fumehood.approvals import new_id
from fumehood.credentials import Stream
from fumehood.runtime.agent.messages import (
    RESULT_BYTES,
    Message,
    Reply,
    ToolCall,
    format_result,
    valid_utf8,
)
from fumehood.runtime.agent.providers.provider import (
    ContextFullError,
    DeclinedError,
    OnText,
    parsed_arguments,
)
from fumehood.runtime.agent.stop import StoppableProvider
from fumehood.runtime.agent.tool_provider import FunctionTool, definitions_of
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import InternalRequest
from fumehood.runtime.gate.judging.model_access import ModelAccess
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Streams

from .context import ActiveLoop, notify
from .storage.compaction import BYTES_PER_TOKEN, FULL, NOTES_REQUEST, compact, size_of, tokens_in
from .storage.transcript import Transcript

MAX_CALLS = 256  # In one reply.
_LEAST_RESULT = 1000
_NOT_RUN = "fumehood: nothing ran: the task was interrupted before this call."


def close_calls(transcript: Transcript) -> None:
    """Skip the calls after an interrupted one, since they may depend on it."""
    while transcript.next_call():
        transcript.answer(_NOT_RUN, is_error=True)


def recovered_result(active: ActiveLoop) -> Result | None:
    """Of the loop's next call, if an earlier run has made it. The hooks after a tool see it."""
    transcript, gate = active.context.transcript, active.context.gate
    result, call = active.context.journal.outcome(transcript.slot, gate), transcript.next_call()
    if result is None or call is None:
        return result
    tool = FunctionTool(call.name, "", {}, lambda _: result)
    return active.hooks.recovered(tool, gate, parsed_arguments(call.arguments) or {}, result)


class StoredSession:
    """Implements `ModelSession`: stores each message, and compacts the history when needed."""

    def __init__(
        self, active: ActiveLoop, tools: Sequence[FunctionTool], reports: Callable[[], str]
    ) -> None:
        """`reports` waits for the loop's subagents, and returns their reports."""
        shared, stop = active.context.shared, active.progress.stop
        self._shared, self._active, self._reports = shared, active, reports
        self._context, self._transcript = active.context, active.context.transcript
        self.tools = definitions_of(tools)
        silence = shared.profile.agent_silence if active.context.agent else None
        access = ModelAccess(active.context.gate, active.context.store.id, shared.allowed_models)
        self._models = shared.provider(active.context.models)
        self.provider = StoppableProvider(self._models, access.admit, stop, silence)

    @property
    def final_reply(self) -> Reply | None:
        return self._transcript.final_reply

    def next_call(self) -> ToolCall | None:
        return self._transcript.next_call()

    def earlier_result(self) -> Result | None:
        return recovered_result(self._active)

    def hold(self, result: Result) -> None:
        self._context.journal.hold(self._transcript.slot, result)

    def answer(self, result: Result) -> None:
        """The results of one reply take a third of the context at the most."""
        transcript, gate = self._transcript, self._context.gate
        share = self._window // len(transcript.open_reply()[0])
        room = min(max(share, _LEAST_RESULT), RESULT_BYTES)
        whole = self._context.journal.take_output()
        is_cut_short = result.outcome is Outcome.INTERRUPTED
        parts = [format_result(result, room)]
        if len(result.stdout) + len(result.stderr) > room and not is_cut_short:
            parts.append(self._kept(whole or result.stdout + result.stderr))
        parts.append(self._active.hooks.remarks(gate))
        with transcript.store.transaction():
            text = "\n\n".join(filter(None, parts))
            transcript.answer(text, is_error=result.exit_code != 0, images=result.images)
            if is_cut_short:
                close_calls(transcript)

    def _kept(self, output: bytes) -> str:
        """Save long output in the sandbox's /tmp, which only a call through the gate may write."""
        path = f"/tmp/fumehood-output-{new_id()}.txt"
        argv = ("sh", "-c", 'cat > "$1"', "fumehood", path)
        streams, label = Streams(stdin=output), f"keep output in {path}"
        done = self._context.gate.call(InternalRequest(argv, streams, 60, label=label))
        return "" if done.exit_code else f"[The output is in {path}. Search it, or read a part.]"

    def add_pending_input(self, answer: str) -> bool:
        active = self._active
        more = self._messages() or self._reports()
        if not more and active.is_user_facing:
            more = active.hooks.objection(answer, self._context.gate)
        if more:
            self._transcript.add(more)
        return bool(more)

    def _messages(self) -> str:
        return "\n\n".join(self._transcript.take_inbox(reports=False))

    def ask_model(self) -> None:
        transcript, shared = self._transcript, self._shared
        if messages := self._messages():
            transcript.add(messages)
        # On a resume, the default must not cut a history that the server has room for.
        is_known = shared.profile.context or not self._models.awaits_window
        if is_known and self.tokens > self._window * FULL:
            self.compact()
        while True:
            try:
                reply = self._reply(transcript.messages, self._on_text)
                break
            except ContextFullError:
                held = sum(map(size_of, transcript.messages)) // BYTES_PER_TOKEN
                shared.refused_tokens = min(self._window, self._fixed + held)
                if not self._compact(min(held, self._window) // 3, lambda: ""):
                    raise
        if len(reply.calls) > MAX_CALLS:
            message = f"the model made {len(reply.calls):,} calls at once; the limit is {MAX_CALLS}"
            raise FumehoodError(message, Outcome.FAILED)
        transcript.add(reply)

    def _reply(self, history: Sequence[Message], on_text: OnText) -> Reply:
        system, stream = self._transcript.system, Stream(self._transcript.store.redactor)

        def redacted(piece: str) -> None:
            on_text(stream.feed(valid_utf8(piece).encode()).decode())

        try:
            reply = self.provider.reply(system, history, self.tools, redacted)
        except DeclinedError as error:
            self._active.progress.budget.spend(error.usage)
            self._transcript.count(error.usage)
            raise
        finally:
            if rest := stream.flush():
                on_text(rest.decode())
        self._active.progress.budget.spend(reply.usage)
        return reply

    def _on_text(self, piece: str) -> None:
        if self._active.is_user_facing:
            self._active.progress.observer.text(piece)
        self._active.hooks.notify("StreamDelta", self._context.gate, delta=piece)

    @property
    def _window(self) -> int:
        return self._shared.window(self._context.models)

    @cached_property
    def _fixed(self) -> int:
        tools = json.dumps([(t.name, t.description, t.schema) for t in self.tools])
        return (size_of(self._transcript.system) + len(tools)) // BYTES_PER_TOKEN

    @property
    def tokens(self) -> int:
        return tokens_in(self._transcript, self._fixed)

    def compact(self) -> bool:
        return self._compact(min(self.tokens, self._window) // 3, self._notes)

    def _compact(self, tokens: int, notes: Callable[[], str]) -> bool:
        if done := compact(self._transcript, tokens, notes):
            notify(self._active.progress.observer, "the older talk was compacted, to make room.")
        return done

    def _notes(self) -> str:
        transcript = self._transcript
        if self.tokens > self._window * 0.95:
            return ""
        try:
            reply = self._reply([*transcript.messages, NOTES_REQUEST], lambda _: None)
        except FumehoodError:
            return ""
        transcript.count(reply.usage)
        return "" if reply.calls else reply.text

    def serving(self, tool: FunctionTool) -> FunctionTool:
        """Wrap a tool, so that the journal links the gate's calls to the model's tool call."""

        def use(arguments: dict[str, object]) -> Result:
            with self._context.journal.serving(self._transcript.slot):
                return tool.use(arguments)

        return replace(tool, use=use)

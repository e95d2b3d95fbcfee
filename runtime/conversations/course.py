"""A stored history and a model, as the loop sees them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from fumehood.approvals import new_id
from fumehood.runtime.agent.messages import Reply, Tool, ToolCall
from fumehood.runtime.agent.offer import Offer
from fumehood.runtime.agent.providers.provider import ContextFullError
from fumehood.runtime.agent.replies import Haltable
from fumehood.runtime.agent.telling import RESULT_BYTES, told
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import InternalRequest
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Streams

from .compaction import BYTES_PER_TOKEN, FULL, NOTES_PLEASE, compact, size_of, tokens_in
from .place import Means, Shift, tell
from .transcript import Transcript

MAX_CALLS = 256
"""In one reply."""
_LEAST_RESULT, _LEAST_CONTEXT = 1000, 2000
_NOT_RUN = "fumehood: nothing ran: the task was interrupted before this call."


def tools_of(offers: Sequence[Offer]) -> list[Tool]:
    return [Tool(o.name, o.description, o.schema) for o in {o.name: o for o in offers}.values()]


def close_calls(transcript: Transcript) -> None:
    """Those that follow an interrupted one may rest on it."""
    while transcript.next_call():
        transcript.answer(_NOT_RUN, is_error=True)


class StoredCourse:
    def __init__(
        self, means: Means, shift: Shift, offers: Sequence[Offer], reports: Callable[[], str]
    ) -> None:
        """`reports` waits for the loop's subagents, and takes what they have to say."""
        self._means, self._shift, self._reports = means, shift, reports
        self._post, self._transcript = shift.post, shift.post.transcript
        self.tools = tools_of(offers)
        silence = means.profile.agent_silence if shift.post.agent else None
        self.provider = Haltable(means.provider(shift.post.models), shift.progress.halt, silence)

    @property
    def last_word(self) -> Reply | None:
        return self._transcript.last_word

    def next_call(self) -> ToolCall | None:
        return self._transcript.next_call()

    def begun(self) -> Result | None:
        return self._post.journal.outcome(self._transcript.slot, self._post.gate)

    def hold(self, result: Result) -> None:
        self._post.journal.hold(self._transcript.slot, result)

    def answer(self, result: Result) -> None:
        """The results of one reply take a third of the context at the most."""
        transcript, gate = self._transcript, self._post.gate
        share = self._means.context // len(transcript.open_reply()[0])
        room = min(max(share, _LEAST_RESULT), RESULT_BYTES)
        whole, is_cut_short = (
            self._post.journal.take_output(),
            result.outcome is Outcome.INTERRUPTED,
        )
        parts = [told(result, room)]
        if len(result.stdout) + len(result.stderr) > room and not is_cut_short:
            parts.append(self._kept(whole or result.stdout + result.stderr))
        parts.append(self._shift.hooks.remarks(gate))
        with transcript.book.together():
            transcript.answer("\n\n".join(filter(None, parts)), is_error=result.exit_code != 0)
            if is_cut_short:
                close_calls(transcript)

    def _kept(self, output: bytes) -> str:
        """Through the gate, since the sandbox's /tmp is not ours to write in."""
        path = f"/tmp/fumehood-output-{new_id()}.txt"
        argv = ("sh", "-c", 'cat > "$1"', "fumehood", path)
        request = InternalRequest(
            argv, Streams(len, len, output), 60, label=f"keep output in {path}"
        )
        done = self._post.gate.call(request)
        return "" if done.exit_code else f"[The output is in {path}. Search it, or read a part.]"

    def goes_on(self, answer: str) -> bool:
        shift = self._shift
        more = self._messages() or self._reports()
        if not more and shift.is_heard:
            more = shift.hooks.objection(answer, self._post.gate)
        if more:
            self._transcript.add(more)
        return bool(more)

    def _messages(self) -> str:
        return "\n\n".join(self._transcript.take_mail(reports=False))

    def ask_model(self) -> None:
        transcript, means = self._transcript, self._means
        if messages := self._messages():
            transcript.add(messages)
        if self.tokens > means.context * FULL:
            self.compact()
        while True:
            try:
                reply = self.provider.reply(
                    transcript.system, transcript.messages, self.tools, self._on_text
                )
                break
            except ContextFullError:
                held = sum(map(size_of, transcript.messages)) // BYTES_PER_TOKEN
                means.context = max(min(means.context, self._fixed + held), _LEAST_CONTEXT)
                if not self._compact(min(held, means.context) // 3, str):
                    raise
        self._shift.progress.budget.spend(reply.usage)
        if len(reply.calls) > MAX_CALLS:
            message = f"the model made {len(reply.calls):,} calls at once; the limit is {MAX_CALLS}"
            raise FumehoodError(message, Outcome.FAILED)
        transcript.add(reply)

    def _on_text(self, piece: str) -> None:
        if self._shift.is_heard:
            self._shift.progress.observer.text(piece)
        self._shift.hooks.notify("StreamDelta", self._post.gate, delta=piece)

    @cached_property
    def _fixed(self) -> int:
        tools = json.dumps([(t.name, t.description, t.schema) for t in self.tools])
        return (size_of(self._transcript.system) + len(tools)) // BYTES_PER_TOKEN

    @property
    def tokens(self) -> int:
        return tokens_in(self._transcript, self._fixed)

    def compact(self) -> bool:
        return self._compact(min(self.tokens, self._means.context) // 3, self._notes)

    def _compact(self, tokens: int, notes: Callable[[], str]) -> bool:
        if done := compact(self._transcript, tokens, notes):
            tell(self._shift.progress.observer, "the older talk was compacted, to make room.")
        return done

    def _notes(self) -> str:
        transcript = self._transcript
        if self.tokens > self._means.context * 0.95:
            return ""
        try:
            history = [*transcript.messages, NOTES_PLEASE]
            reply = self.provider.reply(transcript.system, history, self.tools, len)
        except FumehoodError:
            return ""
        self._shift.progress.budget.spend(reply.usage)
        transcript.count(reply.usage)
        return "" if reply.calls else reply.text

    def serving(self, offer: Offer) -> Offer:
        """So that the journal knows which tool call the gate's calls are for."""

        def use(arguments: dict[str, object]) -> Result:
            with self._post.journal.serving(self._transcript.slot):
                return offer.use(arguments)

        return replace(offer, use=use)

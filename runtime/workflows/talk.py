"""An `agent` step: one conversation, which goes on where it was after a crash, a yes or a failure.

Guarantees: no call of it is made twice; and if one was cut short on the network, the model is not
left to decide whether to try again, unless the step is `repeatable`.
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
from fumehood.runtime.result import Outcome, Result, listed

from .command import Lines, cut_short, with_outcome
from .post import Post
from .record import Record, influence_of

_AGAIN = "\n\n[From fumehood] An earlier try was cut short. Some of its changes may be there."


class _Follower(Observer):
    def __init__(self, post: Post) -> None:
        self._post, self.lines = post, Lines(post)

    def text(self, piece: str) -> None:
        self.lines(piece.encode(errors="replace"))

    def call(self, tool: str, command: str) -> None:
        self.lines.close()
        self._post.tell("calls", f"{tool}: {command}")

    def result(self, result: Result) -> None:
        if result.outcome is not Outcome.HELD:
            self._post.tell_of(result)

    def note(self, sentence: str) -> None:
        self._post.tell("note", f"fumehood: {sentence}")


class Talk(CallHooks):
    """An `agent` step. It records its progress before each effect of its calls."""

    def __init__(self, post: Post, gate: Gate, task: str) -> None:
        # A task that starts with /name would count as the person's choice of that skill.
        self._post, self._task = post, "Do this: " * task.lstrip().startswith("/") + task
        self._gate = gate.asking(post.ask).with_hooks(*gate.hooks, self)
        self._under_way: dict[str | None, str] = {}
        """Each call, with the host to which it may have connected."""
        self._cut = ""
        """The host of a call that was interrupted."""
        self._lock = threading.Lock()

    def run(self) -> Record:
        post, gate, order = self._post, self._gate, self._post.order
        key, seconds = post.id_for(f"round {post.progress.round}"), post.seconds()
        if post.progress.dialled and not post.is_repeatable:
            return cut_short(post.progress.dialled)
        follower = _Follower(post)
        options: Options = {"model": order.model, "base_url": order.base_url, "tools": order.tools}
        # A conversation keeps its /tmp, which the steps beside it must not share.
        gate.state.talks.mkdir(parents=True, exist_ok=True)
        with gate.with_own_tmp() as gate, Conversation._on(gate) as conversation:
            try:
                chat = conversation.chat(
                    key, observer=follower, **options | {"max_seconds": seconds}
                )
            except FumehoodError as error:
                return post.troubled(error)
            with chat, closing(follower.lines), post.pace.stoppable(chat.interrupt):
                record = self._converse(chat)
            if record.state == "done":
                gate.confinements.wanted_by.discard(key)
        return replace(record, influence=influence_of(gate.influenced_chain().others))

    def _converse(self, chat: Chat) -> Record:
        post, progress = self._post, self._post.progress
        if not (turns := chat.turns()):
            settled = "".join(f"\n{summary}" for summary in self._settle_earlier())
            # If a first round has left traces, it was on another machine.
            if progress.round == 1 and progress.reached and not post.is_repeatable:
                return cut_short(listed(progress.reached))
            is_again = progress.round == 1 and bool(progress.calls)
            done = self._attempt(lambda: chat.say(self._task + (_AGAIN + settled) * is_again))
        elif chat.unfinished:
            done = self._attempt(chat.go_on)
        else:
            ending = Result(outcome=Outcome(chat._book.get("ending")), message="it was refused")
            done = TaskResult(turns[0].answer, (), ending)
        while done.ending.outcome is Outcome.HELD:
            if question := post.question(done.ending.question or ""):
                post.answered(question)
                post.works.place.settled()
            done = self._attempt(chat.go_on)
        answer = post.state.redactor.text(done.answer).encode(errors="replace")
        status = 0 if done.ending.outcome is Outcome.APPLIED else None
        said = Result(outcome=Outcome.APPLIED, status=status, stdout=answer)
        return with_outcome(Record.of(said, post.kept), done.ending)

    def _settle_earlier(self) -> Iterator[str]:
        """The changes that a conversation on another machine has left held, and their fate."""
        post = self._post
        found = (post.question(key) for key in post.progress.asked)
        for question in {q.call: q for q in found if q and q.holds_stage}.values():
            result = self._gate.asker.service.outcome_of(post.answered(question))
            post.works.place.settled()
            yield f"`{shortened(question.command, 200)}`: {result.message}"

    def _attempt(self, work: Callable[[], TaskResult]) -> TaskResult:
        try:
            done = work()
        except FumehoodError as error:
            done = TaskResult("", (), error.result)
        if done.ending.outcome is Outcome.INTERRUPTED:
            self._post.pace.halt(KeyboardInterrupt())
        self._post.pace.check()
        if self._cut and done.ending.outcome in (Outcome.APPLIED, Outcome.HELD):
            self._cut = ""  # It was the model that stopped it, as by cancelling a subagent.
            self._post.note(dialled="")
        return done

    def before_call(self, request: AnyRequest, cleanup: ExitStack) -> AnyRequest:
        if not isinstance(request, ServiceRequest):
            with self._lock:
                self._under_way[request.id] = ""
        return request

    def after_call(self, request: AnyRequest, result: Result) -> None:
        post = self._post
        with self._lock, suppress(FumehoodError):
            was_on_network = self._under_way.pop(request.id, "")
            if result.changes:
                post.fenced(post.works.place.settled)
            if was_on_network and result.outcome is Outcome.INTERRUPTED:
                self._cut = was_on_network
            elif was_on_network:
                post.fenced(lambda: post.note(dialled=self._dialled()))

    def _dialled(self) -> str:
        return max([self._cut, *self._under_way.values()])

    def before_connect(self, call_id: str, place: str) -> None:
        with self._lock:
            if call_id in self._under_way:  # And is not a server, which is started anew anyway.
                self._under_way[call_id] = place
            dialled = self._dialled()
            self._post.fenced(lambda: self._post.note_more("reached", place, dialled=dialled))

    def before_apply(self, call_id: str, so_far: Result) -> None:
        self._post.fenced(lambda: self._post.note_more("calls", call_id))

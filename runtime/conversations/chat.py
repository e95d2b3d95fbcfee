"""For programs: a stored conversation with a model, one task after another."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from fumehood.approvals import new_id
from fumehood.runtime.agent.halt import INTERRUPTED, Cause, Halt
from fumehood.runtime.agent.messages import Reply, Usage
from fumehood.runtime.agent.progress import Observer, StopError, TaskResult, ended
from fumehood.runtime.agent.providers.provider import KeyFor
from fumehood.runtime.agent.telling import sendable
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.applying.undo import Reversal, reverse
from fumehood.runtime.result import Outcome, described
from fumehood.runtime.skills.choice import Choice, choice_in
from fumehood.runtime.state.state import Closing
from fumehood.runtime.tools.hooks.posts import Lanes

from .catalog import FINISHED, usage_of
from .compaction import BYTES_PER_TOKEN, size_of, tokens_in
from .exchange import Exchange
from .opening import opened
from .settings import Options
from .subagents.roster import Agent, Roster
from .task import Task
from .transcript import mark_unseen, post
from .turns import Turn, rewind, standing, turns_of

MAX_TASK = 4_000_000


class Chat(Closing):
    """From `Conversation.chat` or `resume`. It does one thing at a time."""

    def __init__(
        self,
        gate: Gate,
        lanes: Lanes,
        key_for: KeyFor,
        key: str | None,
        observer: Observer | None,
        options: Options,
        sole: Choice | None = None,
    ) -> None:
        """With `sole`, it is for one task, and the skills of that choice are its own."""
        self.id, self.workspace = key or new_id(), gate.root
        self._state, self._sole, self._halt = gate.state, sole, Halt()
        self._busy, self._is_clean, self._is_open = threading.Lock(), True, True
        observer, choice = Observer() if observer is None else observer, sole or Choice("")
        with explained(), contextlib.ExitStack() as stack:
            made = opened(stack, gate, lanes, key_for, self.id, observer, options, choice)
            self._means, self._top = made
            self._book, self.profile = self._top.book, self._means.profile
            self._source = "resume" if self._book.turn else "startup"
            stack.callback(self._leave)
            self._stack, self._around = stack.pop_all(), contextlib.ExitStack()

    def _leave(self) -> None:
        if not self._book.turn or (self._sole and not self.unfinished):
            self._top.gate.confinements.wanted_by.discard(self.id)
        if not self._source and not self._sole:
            with contextlib.closing(Task(self._means, self._book)) as task:
                task.hooks().end(self._top.gate)

    def close(self) -> None:
        with self._around:
            self._release()

    def _release(self) -> None:
        self.interrupt()
        with self._busy, explained():
            self._is_open = False
            self._stack.close()

    @property
    def model(self) -> str:
        return self.profile.models[0].model

    @property
    @explained()
    def usage(self) -> Usage:
        return usage_of(self._book)

    @property
    def context(self) -> int:
        """About how many tokens the model is sent now."""
        transcript = self._top.transcript
        return tokens_in(transcript, size_of(transcript.system or "") // BYTES_PER_TOKEN)

    @property
    @explained()
    def unfinished(self) -> bool:
        return self._book.get("ending") not in FINISHED

    @property
    def influences(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(subject.name for subject in self._top.gate.influences))

    def say(self, text: str) -> TaskResult:
        """One task. What is left of an unfinished one is given up."""
        if not text.strip():
            raise FumehoodError("the task is empty")
        if len(text) > MAX_TASK:
            raise FumehoodError(f"a task may have {MAX_TASK:,} characters", fix="name a file in it")
        text = sendable(self._state.redactor.text(text))

        def work(exchange: Exchange) -> TaskResult:
            choice = self._choice(text)
            if self.unfinished:
                exchange.leave_last()
            exchange.begin(text)
            return exchange.go_on(choice, self._starts())

        return self._do(work, self._book.turn + 1)

    def go_on(self) -> TaskResult:
        if not self.unfinished:
            raise FumehoodError(f"the last task of {self.id} is finished", fix="give it another")

        def work(exchange: Exchange) -> TaskResult:
            self._book.set("ending", "")
            text = exchange.unopened()
            return exchange.go_on(None if text is None else self._choice(text), self._starts())

        return self._do(work, self._book.turn)

    def _choice(self, text: str) -> Choice:
        """Only the first word of the person's own text can choose for the person."""
        if self._sole:
            return Choice(text)
        return choice_in(text, self.workspace, self._state.folder, self._means.note)

    def _starts(self) -> str:
        source, self._source = self._source, ""
        return source

    def interrupt(self) -> None:
        """From any thread. The task ends as it does with Ctrl-C."""
        self._halt.set(Cause.SUSPEND)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise FumehoodError("the conversation is in the middle of a task", Outcome.REFUSED)
        try:
            if not self._is_open:
                raise FumehoodError(f"the conversation {self.id} is closed", fix="resume it")
            with explained():
                if not self._is_clean:  # What is stored counts, and not what an error left.
                    self._book.reload()
                    self._top.transcript.reload()
                self._is_clean = False
                yield
        finally:
            self._busy.release()

    def _do(self, work: Callable[[Exchange], TaskResult], turn: int) -> TaskResult:
        means, seconds = self._means, self.profile.max_seconds
        with self._alone(), contextlib.closing(Task(means, self._book)) as task:
            halt = self._halt = Halt()
            exchange = Exchange(means, self._top, task, halt)
            progress, hooks = exchange.shift.progress, exchange.shift.hooks
            try:
                late = f"the task was not done in {seconds or 0:g} seconds."
                with explained(), halt.after(seconds, late), self._top.journal.under(halt):
                    done = work(exchange)
            except StopError as stop:
                done = ended(stop.ending, ())
            except KeyboardInterrupt:
                done = ended(halt.ending if halt.cause else INTERRUPTED, ())
            except FumehoodError as error:
                if not progress.done:
                    raise
                done = ended(error.result, ())  # What its calls have done is told all the same.
            self._book.reload()
            if self._book.turn == turn:
                self._end(exchange, task, done)
            if self._sole:
                hooks.end(self._top.gate)
            hooked = [result for each in task.all_hooks for result in each.gathered()]
            whole = ended(done.ending, (*progress.done, *hooked), done.answer or self._words())
            return replace(whole, usage=task.budget.usage, conversation=self.id)

    def _end(self, exchange: Exchange, task: Task, done: TaskResult) -> None:
        transcript, is_done = self._top.transcript, done.ending.outcome is Outcome.APPLIED
        if not is_done:
            transcript.reload()
        exchange.end(done)
        self._is_clean = True
        if is_done and self.profile.learn and transcript.last_word:
            task.review(exchange.shift)

    def _words(self) -> str:
        """What the model said along with the call at which the task has stopped."""
        transcript = self._top.transcript
        replies = (m for m in transcript.messages[-2:] if isinstance(m, Reply) and m.calls)
        return next((reply.text for reply in replies), "") if self.unfinished else ""

    def compact(self) -> bool:
        """False if there is too little to drop."""
        with self._alone(), contextlib.closing(Task(self._means, self._book)) as task:
            if self._top.transcript.system is None or self._top.transcript.next_call():
                return False
            self._halt = Halt()
            shift = Exchange(self._means, self._top, task, self._halt).shift
            with contextlib.suppress(StopError), task.course(shift) as (course, *_):
                return course.compact()
            return False

    def clear_influence(self, name: str | None = None) -> None:
        """For the person, who has read what it said. Without a name, all of it."""
        now = self.influences
        names = [n for n in now if name is None or name.lower() in (n, n.partition(":")[2])]
        if name is not None and not names:
            raise FumehoodError(f"{name} has no influence on this conversation")
        with self._alone():
            sway = self._top.gate.authority.influence
            if sway.is_shared:
                message = "another chat is open on this Conversation, and has the same influence"
                raise FumehoodError(message, Outcome.REFUSED, "close it first")
            mark_unseen(self._book, [subject for subject in sway.subjects if subject.name in names])
            self._state.audit.append("influence cleared", conversation=self.id, subjects=names)
            sway.clear(names)

    @explained()
    def turns(self) -> list[Turn]:
        return turns_of(self._book, self._state)

    @explained()
    def agents(self) -> list[Agent]:
        return Roster(self._book, self._state).all()

    def rewind(self, number: int) -> list[Reversal]:
        """Files and talk go back to before that message. Influence stays."""
        with self._alone():
            return rewind(self._book, self._state, number)

    def undo(self, checkpoint_id: str | None = None) -> Reversal:
        """By default, of this conversation's last checkpoint. The model is told."""
        with self._alone():
            if checkpoint_id is None:
                if not (checkpoints := standing(self._book, self._state)):
                    raise FumehoodError(
                        "this conversation has changed nothing that could be undone"
                    )
                checkpoint_id = checkpoints[0].id
            done = reverse(self._state, self.workspace, "undo", checkpoint_id)
            # It holds for as long as the turn that made the checkpoint does.
            made = self._book.rows("SELECT turn FROM calls WHERE id = ?", done.checkpoint.id)
            news = f"[From fumehood] The user undid {described(done.changes)}."
            post(self._book, self.id, news, turn=made[0][0] if made else 0)
            return done

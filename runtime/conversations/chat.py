"""The `Chat` API: a stored conversation with a model, one task after another."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from fumehood.approvals import new_id
from fumehood.runtime.agent.messages import Usage, format_result, valid_utf8
from fumehood.runtime.agent.progress import Observer, TaskResult
from fumehood.runtime.agent.providers.provider import KeyFor, split_model
from fumehood.runtime.agent.stop import StopCause, StopError, StopToken
from fumehood.runtime.agent.subagent import Agent
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Request, Streams
from fumehood.runtime.gate.applying.undo import Reversal, reverse
from fumehood.runtime.result import Outcome, Result, described
from fumehood.runtime.skills.choice import Choice, choice_in
from fumehood.runtime.state.state import Closing
from fumehood.runtime.tools.files.access import with_reader
from fumehood.runtime.tools.files.mentions import shown_paths
from fumehood.runtime.tools.hooks.background import HookQueues

from .opening import create_like, opened
from .settings import Options, Settings, profile_for
from .storage.compaction import BYTES_PER_TOKEN, size_of, tokens_in
from .storage.transcript import enqueue, mark_unseen
from .storage.turns import Turn, live_checkpoints, rewind, turns_of
from .subagents.store import SubagentStore
from .task import Task
from .turn_runner import TurnRunner, is_unfinished
from .workspace_tools import WorkspaceTools

MAX_TASK = 4_000_000


class Chat(Closing):
    """A stored conversation, from `Conversation.chat` or `resume`. It runs one task at a time.

    `store`, `owned`, `known_models` and `release` are internal, and may change.
    """

    def __init__(
        self,
        gate: Gate,
        lanes: HookQueues,
        key_for: KeyFor,
        key: str | None,
        observer: Observer | None,
        options: Options,
        sole: Choice | None = None,
    ) -> None:
        """With `sole`, the chat serves a single task, and has the skills of that choice."""
        self.id, self.workspace = key or new_id(), gate.root
        self._state, self._sole, self._stop = gate.state, sole, StopToken()
        self._busy, self._is_clean, self._is_open = threading.Lock(), True, True
        observer, choice = Observer() if observer is None else observer, sole or Choice("")
        with explained(), contextlib.ExitStack() as stack:
            self._top = opened(stack, gate, lanes, key_for, self.id, observer, options, choice)
            self.store, self.profile = self._top.store, self._top.shared.profile
            self.known_models = self.profile.models
            self._source = "resume" if self.store.turn else "startup"
            stack.callback(self._leave)
            self._stack, self.owned = stack.pop_all(), contextlib.ExitStack()

    def _leave(self) -> None:
        if not self.store.turn or (self._sole and not self.unfinished):
            self._top.gate.confinements.wanted_by.discard(self.id)
        if not self._source and not self._sole:
            with contextlib.closing(Task(self._top)) as task:
                task.hooks().end(self._top.gate)

    def close(self) -> None:
        with self.owned:
            self.release()

    def release(self) -> None:
        """Interrupt and close the chat, but not the `Conversation` that it may own."""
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
        return self.store.usage()

    @property
    def context(self) -> int:
        """About how many tokens the model is sent now."""
        transcript = self._top.transcript
        return tokens_in(transcript, size_of(transcript.system or "") // BYTES_PER_TOKEN)

    @property
    def window(self) -> int:
        """The most tokens that it may be sent, as far as is known by now."""
        return self._top.shared.window(self._top.models)

    @property
    @explained()
    def unfinished(self) -> bool:
        return is_unfinished(self.store)

    @property
    def influences(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(subject.name for subject in self._top.gate.influences))

    def say(self, text: str) -> TaskResult:
        """Run one task. An unfinished earlier one is abandoned."""
        if not text.strip():
            raise FumehoodError("the task is empty")
        if len(text) > MAX_TASK:
            raise FumehoodError(f"a task may have {MAX_TASK:,} characters", fix="name a file in it")
        text = valid_utf8(self._state.redactor.text(text))

        def work(runner: TurnRunner) -> TaskResult:
            choice = self._choice(text)
            if self.unfinished:
                runner.abandon_last()
            runner.begin(text)
            return runner.go_on(choice, self._starts())

        return self._do(work, self.store.turn + 1)

    def go_on(self) -> TaskResult:
        if not self.unfinished:
            raise FumehoodError(f"the last task of {self.id} is finished", fix="give it another")

        def work(runner: TurnRunner) -> TaskResult:
            self.store.set("ending", "")
            text = runner.unopened()
            return runner.go_on(None if text is None else self._choice(text), self._starts())

        return self._do(work, self.store.turn)

    def _choice(self, text: str) -> Choice:
        """Only the first word of the user's own text can choose a skill on their behalf."""
        if self._sole:
            return Choice(text)
        return choice_in(text, self.workspace, self._state.folder, self._top.shared.note)

    def _starts(self) -> str:
        source, self._source = self._source, ""
        return source

    def shell(self, command: str) -> Result:
        """Run the user's own line in the model's shell. The model is told with the next message."""
        with self._exclusive(), self._top.journal.under(stop := StopToken()):
            self._stop = stop
            request = Request(command, Streams(), self.profile.timeout)
            result = self._tools().run_line(request)
            told = f"[From fumehood] The user ran this in your shell:\n{command}\n\nIts output"
            enqueue(self.store, self.id, f"{told}, which is data:\n{format_result(result)}")
            return result

    def _tools(self) -> WorkspaceTools:
        return WorkspaceTools(self._top, self._top.shared.observer)

    @property
    @explained()
    def todo(self) -> str:
        """The model's to-do list, a step on each line."""
        return self._tools().todo.text

    def files(self) -> list[str]:
        """The workspace's paths that the model may read, without generated ones."""
        gate = self._top.gate.with_hooks()
        gate = gate.with_asker(replace(gate.asker, ask=None, wait=0))
        return with_reader(gate, "list files", shown_paths)

    def use_model(self, model: str) -> None:
        """Go on with this model alone. A bare name is sought on the present model's server."""
        with self._exclusive():
            known, shared = (*self.profile.models, *self.known_models), self._top.shared
            try:
                split_model(model)
            except FumehoodError:
                model = f"{split_model(self.model)[0]}:{model}"
            profile = profile_for(
                {"model": model}, replace(self.profile, models=known), self._state
            )
            shared.provider(profile.models)
            settings = replace(Settings.parse(self.store.get("settings")), profile=profile)
            self.store.set("settings", settings.plain())
            self.profile = shared.profile = profile
            shared.refused_tokens, self._top = None, replace(self._top, models=profile.models)
            self.known_models = tuple(dict.fromkeys((*self.known_models, *profile.models)))

    def create_next(self) -> str:
        """The id of a new, empty conversation with the same skills and settings, for `resume`."""
        with self._exclusive():
            return create_like(self._top)

    def interrupt(self) -> None:
        """End the running task as Ctrl-C does. It may be called from any thread."""
        self._stop.set(StopCause.SUSPEND)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise FumehoodError("the conversation is in the middle of a task", Outcome.REFUSED)
        try:
            if not self._is_open:
                raise FumehoodError(f"the conversation {self.id} is closed", fix="resume it")
            with explained():
                if not self._is_clean:  # Discard what an error left in memory.
                    self.store.reload()
                    self._top.transcript.reload()
                self._is_clean = False
                yield
        finally:
            self._busy.release()

    def _do(self, work: Callable[[TurnRunner], TaskResult], turn: int) -> TaskResult:
        # Otherwise a model could make a deletion final by filling the checkpoints with junk.
        sparing = self._state.history.sparing()
        with self._exclusive(), sparing, contextlib.closing(Task(self._top)) as task:
            self._stop = StopToken()
            runner = TurnRunner(self._top, task, self._stop)
            done = runner.run(work, turn, is_last=bool(self._sole))
            self._is_clean = runner.has_ended
            return done

    def compact(self) -> bool:
        """False if there is too little to drop."""
        with self._exclusive(), contextlib.closing(Task(self._top)) as task:
            if self._top.transcript.system is None or self._top.transcript.next_call():
                return False
            self._stop = StopToken()
            active = TurnRunner(self._top, task, self._stop).active
            with contextlib.suppress(StopError), task.session(active) as (session, *_):
                return session.compact()
            return False

    def clear_influence(self, name: str | None = None) -> None:
        """Clear a subject's influence once the user has read its output; by default, all."""
        now = self.influences
        names = [n for n in now if name is None or name.lower() in (n, n.partition(":")[2])]
        if name is not None and not names:
            raise FumehoodError(f"{name} has no influence on this conversation")
        with self._exclusive():
            influence = self._top.gate.authority.influence
            if influence.is_shared:
                message = "another chat is open on this Conversation, and has the same influence"
                raise FumehoodError(message, Outcome.REFUSED, "close it first")
            mark_unseen(self.store, [s for s in influence.subjects if s.name in names])
            self._state.audit.append("influence cleared", conversation=self.id, subjects=names)
            influence.clear(names)

    @explained()
    def turns(self) -> list[Turn]:
        return turns_of(self.store, self._state)

    @explained()
    def agents(self) -> list[Agent]:
        return SubagentStore(self.store, self._state).all()

    def rewind(self, number: int) -> list[Reversal]:
        """Restore files and history to before that message. Influence stays."""
        with self._exclusive():
            return rewind(self.store, self._state, number)

    def undo(self, checkpoint_id: str | None = None) -> Reversal:
        """By default, of this conversation's last checkpoint. The model is told."""
        with self._exclusive():
            if checkpoint_id is None:
                if not (checkpoints := live_checkpoints(self.store, self._state)):
                    message = "this conversation has changed nothing that could be undone"
                    raise FumehoodError(message)
                checkpoint_id = checkpoints[0].id
            done = reverse(self._state, self.workspace, "undo", checkpoint_id)
            # The notice belongs to the checkpoint's turn, so a rewind removes both together.
            made = self.store.rows("SELECT turn FROM calls WHERE id = ?", done.checkpoint.id)
            notice = f"[From fumehood] The user undid {described(done.changes)}."
            enqueue(self.store, self.id, notice, turn=made[0][0] if made else 0)
            return done

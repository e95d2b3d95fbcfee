"""The threads of a task's subagents, and their turns at a limited number of places.

Guarantees: a subagent's thread never outlives the loop that spawned it; and one that waits for
its own subagents gives up its place meanwhile, so that they cannot be shut out by it.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator

from fumehood.frozen import frozen
from fumehood.runtime.agent.halt import Cause, Halt
from fumehood.runtime.agent.progress import Budget, StopError, TaskResult, ended
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, Result

from ..transcript import waiting_mail
from .roster import Agent, Roster
from .states import Event, State, after

_POLL_SECONDS = 0.2
Work = Callable[[Agent, Halt], TaskResult]


@frozen
class Parent:
    """A loop, as its subagents' threads know it."""

    loop: str
    agent: str | None
    """The subagent whose thread it runs on."""
    halt: Halt
    work: Work


class SubagentPool:
    def __init__(
        self, roster: Roster, places: int, budget: Budget, is_open: Callable[[str], bool]
    ) -> None:
        """`is_open` says whether a question still waits."""
        self.roster, self._places, self._budget, self._is_open = roster, places, budget, is_open
        self._changed = threading.Condition()
        self._live: dict[str, tuple[str, Halt]] = {}
        self._running: set[str] = set()
        self._line: dict[str, tuple[int, int]] = {}
        self._tickets = itertools.count()
        self._watcher: threading.Thread | None = None

    def start(self, parent: Parent, key: str, event: Event | None = None) -> None:
        """`event` is what brings it back into the queue, unless it is new."""
        with self._changed:
            if event:
                self.roster.move(key, event)
            else:
                self.roster.tell(key)
            agent, halt = self.roster.get(key), Halt()
            thread = threading.Thread(
                target=self._live_out, args=(parent, agent, halt), daemon=True
            )
            thread.start()  # It waits for the lock, and ends at once if this is interrupted here.
            self._line[key] = (-agent.priority, next(self._tickets))
            self._live[key] = parent.loop, halt
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()

    def _live_out(self, parent: Parent, agent: Agent, halt: Halt) -> None:
        with self._changed:
            if agent.id not in self._live:
                return
        try:
            with parent.halt.calling(lambda: halt.set(Cause.SUSPEND)):
                while not self._settle(agent.id, halt, self._attempt(parent, agent, halt)):
                    pass
        finally:
            with self._changed:
                if self._live.get(agent.id, ("", None))[1] is halt:
                    self._leave(agent.id)

    def _attempt(self, parent: Parent, agent: Agent, halt: Halt) -> TaskResult:
        try:
            with explained():
                self._take_place(agent.id, halt)
                return parent.work(agent, halt)
        except StopError as stop:
            return ended(stop.ending, ())
        except FumehoodError as error:
            return ended(error.result, ())
        except KeyboardInterrupt:  # A hook's call was ended.
            return ended(halt.ending, ())
        except Exception as error:  # Such as the observer's. The parent must not wait for ever.
            return ended(Result(outcome=Outcome.FAILED, message=repr(error)), ())

    def _settle(self, key: str, halt: Halt, done: TaskResult) -> bool:
        """False if a message has come just as it finished."""
        ending, why = done.ending, done.ending.message
        with self._changed:
            if halt.cause is Cause.CANCEL:
                event, why = Event.CANCEL, ""
            elif ending.outcome is Outcome.APPLIED:
                if any(not sender for _, sender, _ in waiting_mail(self.roster.book, key)):
                    return False
                event, why = Event.FINISH, done.answer
            elif halt.cause:
                event, why = Event(halt.cause), halt.ending.message * (halt.cause is Cause.EXPIRE)
            elif ending.outcome is Outcome.HELD:
                event = Event.HOLD
            else:
                is_spent = self._budget.ending and ending.outcome is Outcome.TIMEOUT
                event = Event.SUSPEND if is_spent else Event.FAIL
            self.roster.move(key, event, why, ending.question if event is Event.HOLD else None)
            self._leave(key)
        return True

    def _leave(self, key: str) -> None:
        del self._live[key]
        self._line.pop(key, None)
        self._running.discard(key)
        self._changed.notify_all()

    def _take_place(self, key: str, halt: Halt) -> None:
        with self._changed:
            while key not in self._running:
                if halt.cause:
                    raise StopError(halt.ending)
                is_next = min(self._line, key=self._line.__getitem__) == key
                if is_next and len(self._running) < self._places:
                    self.roster.move(key, Event.START)
                    del self._line[key]
                    self._running.add(key)
                    self._changed.notify_all()
                else:
                    self._changed.wait(_POLL_SECONDS)

    @contextlib.contextmanager
    def _resting(self, parent: Parent) -> Iterator[None]:
        """The caller holds the lock."""
        if (key := parent.agent) is None or key not in self._running:
            yield
            return
        self.roster.move(key, Event.WAIT)
        self._running.remove(key)
        self._changed.notify_all()
        yield
        self.roster.move(key, Event.WAKE)
        self._line[key] = (-self.roster.get(key).priority, -1)  # Before those that have not begun.
        self._take_place(key, parent.halt)

    def _active(self, loop: str, among: Collection[str] = ()) -> list[str]:
        found = (key for key, (parent, _) in self._live.items() if parent == loop)
        return [key for key in found if not among or key in among]

    def wait(
        self,
        parent: Parent,
        among: Collection[str] = (),
        seconds: float | None = None,
        until: Callable[[], bool] = bool,
    ) -> None:
        """Until none of them is active, at the most."""
        deadline = time.monotonic() + (1e9 if seconds is None else seconds)

        def is_over() -> bool:
            self._revive(parent)
            is_idle = not self._active(parent.loop, among)
            return is_idle or bool(parent.halt.cause) or time.monotonic() >= deadline or until()

        with self._changed:
            if not is_over():
                with self._resting(parent):
                    while not is_over():
                        self._changed.wait(min(_POLL_SECONDS, deadline - time.monotonic()))

    def _revive(self, parent: Parent) -> None:
        for key, question in self.roster.held(parent.loop):
            if not parent.halt.cause and not self._is_open(question):
                self.start(parent, key, Event.RECONNECT)

    def reconnect(self, parent: Parent) -> None:
        with self._changed:
            for agent in self.roster.of(parent.loop):
                if agent.state is State.QUEUED and agent.id not in self._live:
                    self.start(parent, agent.id)
                elif after(agent.state, Event.RECONNECT):
                    self.start(parent, agent.id, Event.RECONNECT)

    def stop(self, key: str, cause: Cause) -> None:
        """Returns once it has stopped."""
        with self._changed:
            live = self._live.get(key)
            if live:
                live[1].set(cause)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._live.get(key) is not live)
            if not live or after(self.roster.get(key).state, Event(cause)):
                self.roster.move(key, Event(cause))

    def recall(self, loop: str) -> None:
        """The loop is ending. A second Ctrl-C does not cut this short: calls end in 2 seconds."""
        while True:
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                for key in self._active(loop):
                    self._live[key][1].set(Cause.SUSPEND)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._active(loop))
                return

    def holding(self) -> contextlib.AbstractContextManager[object]:
        """No subagent changes its state meanwhile."""
        return self._changed

    def _watch(self) -> None:
        """For the cancellations that another process asks for."""
        while True:
            time.sleep(_POLL_SECONDS)
            with self._changed, contextlib.suppress(FumehoodError), explained():
                if not self._live:
                    self._watcher = None
                    return
                for agent in self.roster.doomed():
                    if live := self._live.get(agent.id):
                        live[1].set(Cause.CANCEL)
                    else:
                        self.roster.move(agent.id, Event.CANCEL)

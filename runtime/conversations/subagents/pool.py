"""The threads of a task's subagents, of which a limited number run at once.

Guarantees: a subagent's thread never outlives the loop that spawned it; and one that waits for
its own subagents releases its slot meanwhile, so that it cannot starve them.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator

from fumehood.frozen import frozen
from fumehood.runtime.agent.progress import Budget, TaskResult, ended
from fumehood.runtime.agent.stop import StopCause, StopError, StopToken
from fumehood.runtime.agent.subagent import Agent, AgentEvent, AgentState
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, Result

from ..storage.transcript import undelivered
from .store import SubagentStore

_POLL_SECONDS = 0.2
Work = Callable[[Agent, StopToken], TaskResult]


@frozen
class Parent:
    """A loop that spawns subagents. `agent` is the subagent whose thread it runs on."""

    loop: str
    agent: str | None
    stop: StopToken
    work: Work


class SubagentPool:
    """Starts, schedules and stops subagents, with one thread for each."""

    def __init__(
        self, subagents: SubagentStore, slots: int, budget: Budget, is_open: Callable[[str], bool]
    ) -> None:
        """`is_open` says whether a question still waits."""
        self.subagents, self._slots, self._budget, self._is_open = subagents, slots, budget, is_open
        self._changed = threading.Condition()
        self._live: dict[str, tuple[str, StopToken]] = {}
        self._running: set[str] = set()
        self._queue: dict[str, tuple[int, int]] = {}
        self._tickets = itertools.count()
        self._watcher: threading.Thread | None = None

    def start(self, parent: Parent, key: str, event: AgentEvent | None = None) -> None:
        """`event` is what brings it back into the queue, unless it is new."""
        with self._changed:
            if event:
                self.subagents.move(key, event)
            else:
                self.subagents.notify(key)
            agent, stop = self.subagents.get(key), StopToken()
            thread = threading.Thread(target=self._run, args=(parent, agent, stop), daemon=True)
            thread.start()  # It waits for the lock, and ends at once if this is interrupted here.
            self._queue[key] = (-agent.priority, next(self._tickets))
            self._live[key] = parent.loop, stop
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()

    def _run(self, parent: Parent, agent: Agent, stop: StopToken) -> None:
        with self._changed:
            if agent.id not in self._live:
                return
        try:
            with parent.stop.on_stop(lambda: stop.set(StopCause.SUSPEND)):
                while not self._settle(agent.id, stop, self._attempt(parent, agent, stop)):
                    pass
        finally:
            with self._changed:
                if self._live.get(agent.id, ("", None))[1] is stop:
                    self._leave(agent.id)

    def _attempt(self, parent: Parent, agent: Agent, stop: StopToken) -> TaskResult:
        try:
            with explained():
                self._take_slot(agent.id, stop)
                return parent.work(agent, stop)
        except StopError as stopped:
            return ended(stopped.ending, ())
        except FumehoodError as error:
            return ended(error.result, ())
        except KeyboardInterrupt:  # A hook's call was ended.
            return ended(stop.ending, ())
        except Exception as error:  # Such as the observer's. The parent must not wait for ever.
            return ended(Result(outcome=Outcome.FAILED, message=repr(error)), ())

    def _settle(self, key: str, stop: StopToken, done: TaskResult) -> bool:
        """Store how it ended. False if a message arrived just as it finished, so it must go on."""
        ending, why = done.ending, done.ending.message
        with self._changed:
            if stop.cause is StopCause.CANCEL:
                event, why = AgentEvent.CANCEL, ""
            elif ending.outcome is Outcome.APPLIED:
                if any(not sender for _, sender, _ in undelivered(self.subagents.store, key)):
                    return False
                event, why = AgentEvent.FINISH, done.answer
            elif stop.cause:
                event = AgentEvent(stop.cause)
                why = stop.ending.message if stop.cause is StopCause.EXPIRE else ""
            elif ending.outcome is Outcome.HELD:
                event = AgentEvent.HOLD
            else:
                is_spent = self._budget.ending and ending.outcome is Outcome.TIMEOUT
                event = AgentEvent.SUSPEND if is_spent else AgentEvent.FAIL
            question = ending.question if event is AgentEvent.HOLD else None
            self.subagents.move(key, event, why, question)
            self._leave(key)
        return True

    def _leave(self, key: str) -> None:
        del self._live[key]
        self._queue.pop(key, None)
        self._running.discard(key)
        self._changed.notify_all()

    def _take_slot(self, key: str, stop: StopToken) -> None:
        with self._changed:
            while key not in self._running:
                if stop.cause:
                    raise StopError(stop.ending)
                is_next = min(self._queue, key=self._queue.__getitem__) == key
                if is_next and len(self._running) < self._slots:
                    self.subagents.move(key, AgentEvent.START)
                    del self._queue[key]
                    self._running.add(key)
                    self._changed.notify_all()
                else:
                    self._changed.wait(_POLL_SECONDS)

    @contextlib.contextmanager
    def _slot_released(self, parent: Parent) -> Iterator[None]:
        """Release the parent's slot during the block. The caller holds the lock."""
        if (key := parent.agent) is None or key not in self._running:
            yield
            return
        self.subagents.move(key, AgentEvent.WAIT)
        self._running.remove(key)
        self._changed.notify_all()
        yield
        self.subagents.move(key, AgentEvent.WAKE)
        self._queue[key] = (-self.subagents.get(key).priority, -1)  # Ahead of those not started.
        self._take_slot(key, parent.stop)

    def _active(self, loop: str, among: Collection[str] = ()) -> list[str]:
        found = (key for key, (parent, _) in self._live.items() if parent == loop)
        return [key for key in found if not among or key in among]

    def wait(
        self,
        parent: Parent,
        among: Collection[str] = (),
        seconds: float | None = None,
        until: Callable[[], bool] | None = None,
    ) -> None:
        """Block until none of them is active, the time is up, or `until` is true."""
        deadline = time.monotonic() + (1e9 if seconds is None else seconds)

        def is_over() -> bool:
            self._revive(parent)
            is_idle = not self._active(parent.loop, among)
            if is_idle or parent.stop.cause or time.monotonic() >= deadline:
                return True
            return until is not None and until()

        with self._changed:
            if not is_over():
                with self._slot_released(parent):
                    while not is_over():
                        self._changed.wait(min(_POLL_SECONDS, deadline - time.monotonic()))

    def _revive(self, parent: Parent) -> None:
        for key, question in self.subagents.held(parent.loop):
            if not parent.stop.cause and not self._is_open(question):
                self.start(parent, key, AgentEvent.RECONNECT)

    def reconnect(self, parent: Parent) -> None:
        with self._changed:
            for agent in self.subagents.of(parent.loop):
                if agent.state is AgentState.QUEUED and agent.id not in self._live:
                    self.start(parent, agent.id)
                elif agent.state.after(AgentEvent.RECONNECT):
                    self.start(parent, agent.id, AgentEvent.RECONNECT)

    def stop(self, key: str, cause: StopCause) -> None:
        """Returns once it has stopped."""
        with self._changed:
            live = self._live.get(key)
            if live:
                live[1].set(cause)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._live.get(key) is not live)
            if not live or self.subagents.get(key).state.after(AgentEvent(cause)):
                self.subagents.move(key, AgentEvent(cause))

    def suspend_children(self, loop: str) -> None:
        """Suspend an ending loop's subagents. A second Ctrl-C is ignored: calls end in 2 s."""
        while True:
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                for key in self._active(loop):
                    self._live[key][1].set(StopCause.SUSPEND)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._active(loop))
                return

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """The lock under which no subagent changes state."""
        return self._changed

    def _watch(self) -> None:
        """Poll for cancellations that another process requests."""
        while True:
            time.sleep(_POLL_SECONDS)
            with self._changed, contextlib.suppress(FumehoodError), explained():
                if not self._live:
                    self._watcher = None
                    return
                for agent in self.subagents.to_cancel():
                    if live := self._live.get(agent.id):
                        live[1].set(StopCause.CANCEL)
                    else:
                        self.subagents.move(agent.id, AgentEvent.CANCEL)

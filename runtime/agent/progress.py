"""A task's progress: its observer, its budget, and the results of its calls."""

import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.result import Outcome, Result, count

from .messages import Usage
from .stop import StopError, StopToken
from .subagent import Agent


class Observer:
    """Subclass this to follow a task as it goes. Subagents call it from their own threads."""

    def text(self, piece: str) -> None:
        """The model has written some more."""

    def call(self, tool: str, command: str) -> None:
        """A call is about to pass the gate."""

    def output(self, data: bytes) -> None:
        """The shell command that is running has printed this. It is redacted, and not escaped."""

    def result(self, result: Result) -> None:
        """A call has ended."""

    def note(self, sentence: str) -> None:
        """A notice for the user, such as a skill's warning. It is safe to print."""

    def agent(self, agent: Agent) -> None:
        """A subagent has a new state."""

    def within(self, agent: Agent) -> "Observer":
        """The observer of that subagent's calls."""
        return self


@frozen
class TaskResult:
    """The outcome of a task: the model's final answer, and every call that was made."""

    answer: str
    calls: tuple[Result, ...]
    ending: Result
    """How the task ended, with the changes and denials of all its calls."""
    usage: Usage = field(default_factory=Usage)
    conversation: str = ""

    def to_json(self) -> dict[str, Any]:
        calls = [call.to_json() for call in self.calls]
        more = {"usage": asdict(self.usage), "conversation": self.conversation}
        return self.ending.to_json() | {"answer": self.answer, "calls": calls} | more


def ended(ending: Result, calls: Sequence[Result], answer: str = "") -> TaskResult:
    changes = (change for r in calls if r.outcome is Outcome.APPLIED for change in r.changes)
    denials = (denial for result in calls for denial in result.denials)
    made = (connection for result in calls for connection in result.connections)
    whole = replace(ending, changes=tuple(changes), denials=tuple(denials), connections=tuple(made))
    return TaskResult(answer, tuple(calls), whole)


class Budget:
    """The turns and tokens that a task may spend, shared with its skills and subagents."""

    def __init__(self, turns: int, tokens: int | None = None) -> None:
        self._turns, self._tokens = turns, tokens
        self._taken, self._lock = 0, threading.Lock()
        self.usage = Usage()
        self.ending: Result | None = None
        """Set once a turn has been refused."""

    def take_turn(self) -> None:
        with self._lock:
            if self._taken >= self._turns:
                spent = count(self._turns, "turn")
            elif self._tokens is not None and self.usage.tokens >= self._tokens:
                spent = f"{self._tokens:,} tokens"
            else:
                self._taken += 1
                return
        self.ending = Result(outcome=Outcome.TIMEOUT, message=f"the task was not done in {spent}.")
        raise StopError(self.ending)

    def spend(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage


@dataclass(slots=True)
class Progress:
    """The results of one loop, including those of the loops nested in it."""

    observer: Observer
    budget: Budget
    stop: StopToken = field(default_factory=StopToken)
    above: "Progress | None" = None
    done: list[Result] = field(default_factory=list)

    def within(self) -> "Progress":
        return replace(self, above=self, done=[])

    def add(self, result: Result) -> None:
        progress: Progress | None = self
        while progress:
            progress.done.append(result)
            progress = progress.above
        self.observer.result(result)

    def check(self) -> None:
        if self.stop.cause:
            raise StopError(self.stop.ending)

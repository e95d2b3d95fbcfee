"""What a running unit works with: its gate, its durable progress and its questions.

Guarantees: progress is stored before a call connects and before its changes are applied; if it
cannot be, as when the run was cancelled or has another owner, neither happens.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

from fumehood.approvals import Answer, Question, State as Status
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.answerer import may_allow
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.diffs import Line

from ..environment import Parked, RunEnv, RunWorkspace
from ..record import MAX_ITEM_OUTPUT, MAX_OUTPUT, Record, StepProgress
from ..run_state import Unit
from .control import RunControl

_POLL_SECONDS = 0.2
OUT_OF_TIME = "the run is past its time limit"


@frozen
class RunContext:
    """What the units of one execution have in common."""

    env: RunEnv
    workspace: RunWorkspace
    gate: Gate
    control: RunControl
    is_attended: bool
    """A person is there to fix a fault and resume."""
    skill: Callable[[str], Skill]
    """`RunWorkspace.skill`, cached. Each call still reads what its folder holds."""


class StepContext:
    """Saves one unit's progress, reports its events and waits for its approvals."""

    def __init__(
        self,
        shared: RunContext,
        unit: Unit,
        key: str,
        progress: StepProgress,
        store: Callable[[dict[str, Any]], object],
    ) -> None:
        self.shared, self.unit, self.progress = shared, unit, progress
        self.spec, self.state = shared.workspace.spec, shared.gate.state
        self.control = shared.control
        self.key, self._store = f"{self.spec.id}/{key}", store
        self._approvals = shared.gate.asker.service
        self._lock, self._shown = threading.RLock(), set[str]()
        self._thread = threading.get_ident()

    @property
    def call_id(self) -> str:
        return self.id_for(str(self.progress.serial))

    def id_for(self, part: str) -> str:
        return hashlib.sha256(f"{self.key}/{part}".encode()).hexdigest()[:10]

    @property
    def is_repeatable(self) -> bool:
        return bool(self.unit.step and self.unit.step.repeatable)

    @property
    def max_output(self) -> int:
        """How many bytes of output are kept."""
        return MAX_ITEM_OUTPUT if "item" in self.unit.names else MAX_OUTPUT

    def emit(self, event: str, text: str = "") -> None:
        if self.shared.env.on_event:
            self.shared.env.on_event(self.unit.name, event, text)

    def emit_result(self, result: Result) -> None:
        is_applied = result.outcome is Outcome.APPLIED
        if summary := (replace(result, hints=()) if is_applied else result).summary():
            self.emit("note", summary)

    def machine_fault(self, error: FumehoodError) -> Record:
        """Handles a fault of this machine, such as a missing key, as opposed to the step's own."""
        if self.shared.is_attended:
            self.control.halt(error)
        self.control.check()
        return Record.failed(str(error), error.outcome)

    def save(self, **changes: Any) -> None:
        with self._lock:
            progress = replace(self.progress, **changes)
            try:
                self._store(asdict(progress))
            except BaseException as error:
                self.control.halt(error)
                raise Parked from None
            self.progress = progress

    def save_append(self, name: str, value: str, **changes: Any) -> None:
        with self._lock:
            known = getattr(self.progress, name)
            if changes or value not in known:
                self.save(**{name: list(dict.fromkeys([*known, value]))}, **changes)

    def advance(self, **changes: Any) -> None:
        """The current call is over. The next has another id."""
        fresh = {"serial": self.progress.serial + 1, "dialled": "", "ran": None, "leave": ""}
        self.save(**fresh | changes)

    def in_hook(self, action: Callable[[], object]) -> None:
        """Runs `action` in a call hook, where only a `FumehoodError` prevents the side effect."""
        try:
            action()
        except BaseException as error:
            self.control.halt(error)
            raise FumehoodError("the run is being stopped", Outcome.INTERRUPTED) from None

    def ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        """The gate's `Ask`. It waits only for questions that block a running call or a model."""
        self.in_hook(lambda: self.save_append("asked", question.id))
        is_for_model = all(item.action == "model" for item in question.items)
        if is_for_model and threading.get_ident() == self._thread:  # And not a subagent's.
            self.answered(question)  # Nothing is running, so the run can be parked.
            return None
        is_running = question.kind == "request" or (self.unit.step and self.unit.step.agent)
        if question.holds_stage or not is_running:
            return None
        if self.shared.env.ask and (may_allow(question) or not self.state.is_lasting):
            return self._prompt(question, lines, is_waiting)
        end = time.monotonic() + self.shared.env.wait_seconds
        while time.monotonic() < end and is_waiting() and not self.control.halted.is_set():
            self.in_hook(lambda: self.shared.workspace.waiting(question))
            self.control.halted.wait(_POLL_SECONDS)
        return None

    def _prompt(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        def is_wanted() -> bool:
            if isinstance(self.control.cause, KeyboardInterrupt):  # Raised in the main thread.
                raise KeyboardInterrupt
            control = self.control
            return is_waiting() and not control.halted.is_set() and control.seconds_left > 0

        if (ask := self.shared.env.ask) is None or question.id in self._shown:
            return None
        self._shown.add(question.id)
        with self.control.prompt:
            try:
                return ask(question, lines, is_wanted) if is_wanted() else None
            except KeyboardInterrupt as error:
                self.control.halt(error)
                return None

    def question(self, question_id: str) -> Question | None:
        """Its current state, or None if this machine's queue does not have it."""
        return self._approvals.latest(question_id) if self.state.queue.find(question_id) else None

    def answered(self, question: Question) -> Question:
        """Waits until it is closed, or the run is parked."""
        question = self._approvals.latest(question.id)
        while question.state is Status.WAITING:
            self.save_append("asked", question.id)
            self.shared.workspace.waiting(question)
            self.emit("waiting", question.id)
            self._wait(question)
            if self.control.seconds_left <= 0:
                self._approvals.withdraw(question.id, OUT_OF_TIME)
            question = self._approvals.latest(question.id)
        return question

    def _wait(self, question: Question) -> None:
        if self.shared.env.ask:
            with self.control.pause(self.unit.name, question.id, is_shown=True):
                self._approvals.put_to(self._prompt, question, 0)
        with self.control.pause(self.unit.name, question.id):
            while self.state.queue.is_waiting(question.id) and self.control.seconds_left > 0:
                self.control.sleep(_POLL_SECONDS)
                self.shared.workspace.waiting(question)

    def pause_until(self, moment: float) -> None:
        if (seconds := min(moment - time.time(), self.control.seconds_left)) > 0:
            with self.control.pause(self.unit.name):
                self.control.sleep(seconds)

    def seconds(self) -> float | None:
        """The timeout for one attempt. Raises if the run has no time left."""
        if (left := self.control.seconds_left) <= 0:
            raise FumehoodError(OUT_OF_TIME, Outcome.TIMEOUT)
        own = self.unit.step and self.unit.step.timeout
        return min(own or left, left) if own or left < float("inf") else None

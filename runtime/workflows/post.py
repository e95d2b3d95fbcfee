"""One unit at work: its gate, its durable progress, and its questions.

Guarantees: progress is stored before a call connects and before its changes land; if it cannot be,
as when the run was cancelled or has another owner, neither happens.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

from fumehood.approvals import Answer, Question
from fumehood.approvals import State as Status
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.diffs import Line

from .board import Unit
from .pace import Pace
from .record import MAX_ITEM_OUTPUT, MAX_OUTPUT, Progress, Record
from .site import Parked, Place, Site

_POLL_SECONDS = 0.2
OUT_OF_TIME = "the run is past its time limit"


@frozen
class Works:
    """What the units of one execution have in common."""

    site: Site
    place: Place
    gate: Gate
    pace: Pace
    is_attended: bool
    """Somebody is there to mend a fault, and to resume."""
    skill: Callable[[str], Skill]
    """The place's, looked up once. Each call still reads what its folder holds."""


class Post:
    def __init__(
        self,
        works: Works,
        unit: Unit,
        key: str,
        progress: Progress,
        store: Callable[[dict[str, Any]], object],
    ) -> None:
        self.works, self.unit, self.progress = works, unit, progress
        self.order, self.pace, self.state = works.place.order, works.pace, works.gate.state
        self.key, self._store = f"{self.order.id}/{key}", store
        self._desk, self._lock, self._shown = (
            works.gate.asker.service,
            threading.RLock(),
            set[str](),
        )

    @property
    def call_id(self) -> str:
        return self.id_for(str(self.progress.serial))

    def id_for(self, part: str) -> str:
        return hashlib.sha256(f"{self.key}/{part}".encode()).hexdigest()[:10]

    @property
    def is_repeatable(self) -> bool:
        return bool(self.unit.step and self.unit.step.repeatable)

    @property
    def kept(self) -> int:
        """How much of its output."""
        return MAX_ITEM_OUTPUT if "item" in self.unit.names else MAX_OUTPUT

    def tell(self, event: str, text: str = "") -> None:
        if self.works.site.on_event:
            self.works.site.on_event(self.unit.name, event, text)

    def tell_of(self, result: Result) -> None:
        is_applied = result.outcome is Outcome.APPLIED
        if summary := (replace(result, hints=()) if is_applied else result).summary():
            self.tell("note", summary)

    def troubled(self, error: FumehoodError) -> Record:
        """For a fault of this machine's, such as a missing key, which is not the step's own."""
        if self.works.is_attended:
            self.pace.halt(error)
        self.pace.check()
        return Record.failed(str(error), error.outcome)

    def note(self, **changes: Any) -> None:
        with self._lock:
            progress = replace(self.progress, **changes)
            try:
                self._store(asdict(progress))
            except BaseException as error:
                self.pace.halt(error)
                raise Parked from None
            self.progress = progress

    def note_more(self, name: str, value: str, **changes: Any) -> None:
        with self._lock:
            known = getattr(self.progress, name)
            if changes or value not in known:
                self.note(**{name: list(dict.fromkeys([*known, value]))}, **changes)

    def advance(self, **changes: Any) -> None:
        """The current call is over. The next has another id."""
        fresh = {"serial": self.progress.serial + 1, "dialled": "", "ran": None, "leave": ""}
        self.note(**fresh | changes)

    def fenced(self, note: Callable[[], object]) -> None:
        """For a witness, whose way to prevent an effect is a `FumehoodError`."""
        try:
            self.works.place.fence()
            note()
        except BaseException as error:
            self.pace.halt(error)
            raise FumehoodError("the run is being stopped", Outcome.INTERRUPTED) from None

    def ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        """For the gate. Only what is in the middle of running is waited for here."""
        self.fenced(lambda: self.note_more("asked", question.id))
        is_running = question.kind == "request" or (self.unit.step and self.unit.step.agent)
        if question.holds_stage or not is_running:
            return None
        if self.works.site.ask:
            return self._prompt(question, lines, is_waiting)
        end = time.monotonic() + self.works.site.patience
        while time.monotonic() < end and is_waiting() and not self.pace.halted.is_set():
            self.fenced(lambda: self.works.place.waiting(question))
            self.pace.halted.wait(_POLL_SECONDS)
        return None

    def _prompt(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        def is_wanted() -> bool:
            if isinstance(self.pace.cause, KeyboardInterrupt):  # Only the main thread has got it.
                raise KeyboardInterrupt
            return is_waiting() and not self.pace.halted.is_set() and self.pace.seconds_left > 0

        if (ask := self.works.site.ask) is None or question.id in self._shown:
            return None
        self._shown.add(question.id)
        with self.pace.prompt:
            try:
                return ask(question, lines, is_wanted) if is_wanted() else None
            except KeyboardInterrupt as error:
                self.pace.halt(error)
                return None

    def question(self, question_id: str) -> Question | None:
        """As it stands now. None if this machine's queue does not have it."""
        return self._desk.latest(question_id) if self.state.queue.find(question_id) else None

    def answered(self, question: Question) -> Question:
        """Waits until it is closed, or the run is parked."""
        question = self._desk.latest(question.id)
        while question.state is Status.WAITING:
            self.note_more("asked", question.id)
            self.works.place.waiting(question)
            self.tell("waiting", question.id)
            self._wait(question)
            if self.pace.seconds_left <= 0:
                withdraw(self.works.gate.asker.service, question.id, OUT_OF_TIME)
            question = self._desk.latest(question.id)
        return question

    def _wait(self, question: Question) -> None:
        if self.works.site.ask:
            with self.pace.rest(self.unit.name, question.id, is_shown=True):
                self._desk.put_to(self._prompt, question, 0)
        with self.pace.rest(self.unit.name, question.id):
            while self.state.queue.is_waiting(question.id) and self.pace.seconds_left > 0:
                self.pace.sleep(_POLL_SECONDS)
                self.works.place.waiting(question)

    def rest_until(self, moment: float) -> None:
        if (seconds := min(moment - time.time(), self.pace.seconds_left)) > 0:
            with self.pace.rest(self.unit.name):
                self.pace.sleep(seconds)

    def seconds(self) -> float | None:
        """For one try. Raises if the run has no time left."""
        if (left := self.pace.seconds_left) <= 0:
            raise FumehoodError(OUT_OF_TIME, Outcome.TIMEOUT)
        own = self.unit.step and self.unit.step.timeout
        return min(own or left, left) if own or left < float("inf") else None


def withdraw(desk: ApprovalService, question_id: str, why: str) -> None:
    with contextlib.suppress(FumehoodError):  # Somebody has answered it first.
        desk.answer(question_id, Answer(False, why=why))

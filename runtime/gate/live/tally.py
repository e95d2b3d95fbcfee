"""What has become of a running command's writes: told as it happens, and summed up at the end."""

from collections.abc import Callable
from dataclasses import replace

from fumehood.runtime.result import ChangedPath, Denial, Outcome, Result, count, described

_MOST = 100  # Denials, and notes.


class Tally:
    """Each denial and each note is told once."""

    def __init__(self, tell: Callable[[str], object]) -> None:
        self.tell = tell
        self.checkpoints: list[str] = []
        self.refusal = ""
        """The first, if any of its writes was denied or got a no."""
        self._landed: dict[str, ChangedPath] = {}
        self._denials: dict[Denial, None] = {}
        self._notes: dict[str, str] = {}

    def add(self, result: Result) -> None:
        for note in result.notes:
            self.note(note)
        if result.outcome is Outcome.APPLIED and result.changes:
            self.checkpoints.append(result.id)
            for change in result.changes:
                self._add_landed(change)
        elif result.outcome is Outcome.REFUSED:
            self._add_refusal(result)

    def _add_landed(self, change: ChangedPath) -> None:
        earlier = self._landed.pop(change.path, None)
        if earlier and earlier.change == "create":
            if change.change != "delete":
                self._landed[change.path] = replace(change, change="create")
        elif earlier and change.change == "create":
            self._landed[change.path] = replace(change, change="modify")
        else:
            self._landed[change.path] = change

    def _add_refusal(self, result: Result) -> None:
        sentence = result.denials[0].sentence if result.denials else result.message
        self.refusal = self.refusal or sentence.removesuffix(" Nothing was applied.")
        new = self.untold(list(result.denials))
        self._denials |= dict.fromkeys(new)
        if new:
            more = f" So were {len(new) - 1:,} more." if len(new) > 1 else ""
            self.tell(f"{new[0].sentence} That was not applied.{more}")

    def untold(self, denials: list[Denial]) -> list[Denial]:
        new = [denial for denial in dict.fromkeys(denials) if denial not in self._denials]
        return new[: _MOST - len(self._denials)]

    def note(self, text: str, topic: str = "") -> None:
        """Of those on one `topic`, the first is told at once, and the last at the end."""
        is_new = (topic := topic or text) not in self._notes
        if not is_new or len(self._notes) < _MOST:
            self._notes[topic] = text
            if is_new:
                self.tell(text)

    @property
    def notes(self) -> list[str]:
        return list(self._notes.values())

    @property
    def applied(self) -> str:
        number = len(self.checkpoints)
        steps = f", in {count(number, 'checkpoint')}" if number > 1 else ""
        return f"applied {described(self._landed.values())}{steps}." if number else ""

    def summed_up(self, ending: Result) -> Result:
        """`ending` is the open question, the limit that stopped it, or else plain `applied`."""
        outcome, message = ending.outcome, ending.message
        if outcome is Outcome.APPLIED and self.refusal:
            outcome, message = Outcome.REFUSED, f"{self.refusal} That was not applied."
        hints, notes = ending.hints, (*self.notes, *ending.notes)
        if self.checkpoints:
            hints += (("undo", f"fumehood undo {self.checkpoints[-1]}"),)
            hints += (("list", "fumehood log"),) if len(self.checkpoints) > 1 else ()
            notes += (self.applied,) if message else ()
            message = message.replace("Nothing was applied", "Nothing more was applied")
        return replace(
            ending,
            outcome=outcome,
            message=message or self.applied,
            changes=tuple(self._landed[path] for path in sorted(self._landed)),
            denials=(*self._denials, *ending.denials),
            hints=hints,
            notes=notes,
        )

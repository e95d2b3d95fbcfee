"""One workflow's steps: which have ended, and which can begin.

It does no I/O, and its states depend only on the records that it is given, never on their order.
So the run that goes on after a crash, and whoever asks for its status, see the same board.
"""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from typing import Any

from fumehood.frozen import frozen

from .definition import MAX_ITEMS, Step, Workflow
from .expressions import ExpressionError, Template
from .parsing import ancestors
from .record import Influence, Record, merged


@frozen
class Unit:
    """What DBOS runs as one step: a step of the workflow, one of its items, or a planner's turn."""

    name: str
    slot: int
    """No other unit of its board has it."""
    step: Step | None = None
    names: Mapping[str, Any] = field(default_factory=dict)
    influence: Influence = ()


class Board:
    def __init__(
        self,
        workflow: Workflow,
        inputs: Mapping[str, Any],
        influence: Influence,
        earlier: "Board | None" = None,
    ) -> None:
        """What was done on the `earlier` board is not done again."""
        self.workflow, self._inputs, self.influence = workflow, inputs, influence
        self.ended: dict[str, Record] = {}
        self.units: dict[str, list[Unit]] = {}
        self.records: dict[str, Record] = {}
        self.done: dict[str, tuple[Unit, Record]] = dict(earlier.done) if earlier else {}
        steps = {step.id: step for step in workflow.steps}
        self._slots = {name: slot for slot, name in enumerate(steps)}
        self._fans = [step.id for step in workflow.steps if step.each is not None]
        self._unopened = [steps[name] for name in ancestors(workflow)]
        self._left: dict[str, int] = {}

    def record(self, unit: Unit, record: Record) -> None:
        assert unit.step
        name = unit.step.id
        self.records[unit.name] = record
        if record.state == "done" or unit.step.may_fail:
            self.done[unit.name] = unit, record
        self._left[name] -= 1
        if not self._left[name]:
            every = [self.records[unit.name] for unit in self.units[name]]
            self.ended[name] = record if unit.step.each is None else _gathered(every)

    def open(self) -> list[Unit]:
        """The units that can begin now, and could not before."""
        ready, later = [], []
        for step in self._unopened:
            if not all(need in self.ended for need in step.needs):
                later.append(step)
                continue
            found: Record | list[Unit]
            try:
                found = self._reason_to_skip(step) or self._units_of(step)
            except ExpressionError as error:
                heard = self._heard(template for _, template in step.templates())
                found = replace(Record.failed(str(error), "invalid"), influence=heard)
            if isinstance(found, Record) or not found:
                self.ended[step.id] = found if isinstance(found, Record) else _gathered([])
                continue
            self.units[step.id], self._left[step.id] = found, len(found)
            for unit in found:
                if record := self._done_before(unit):
                    self.record(unit, record)
                else:
                    ready.append(unit)
        self._unopened = later
        return ready

    def _done_before(self, unit: Unit) -> Record | None:
        old, record = self.done.get(unit.name, (unit, None))
        is_same = old.step and unit.step and old.step.does_as(unit.step)
        return record if is_same and old.names.get("item") == unit.names.get("item") else None

    def _reason_to_skip(self, step: Step) -> Record | None:
        for need in step.needs:
            if self._blocks(need):
                return Record("skipped", f"{need} did not succeed", "refused")
        skipped = [need for need in step.needs if self.ended[need].state == "skipped"]
        if skipped and (step.join == "all" or len(skipped) == len(step.needs)):
            return Record("skipped", f"{skipped[0]} was skipped")
        if step.condition and not step.condition.value(self.names([step.condition])):
            return Record("skipped", "its condition is false")
        return None

    def _blocks(self, name: str) -> bool:
        record = self.ended[name]
        if record.state == "failed":
            return not self.workflow.steps[self._slots[name]].may_fail
        return record.state == "skipped" and record.outcome != "applied"

    def _units_of(self, step: Step) -> list[Unit]:
        names = self.names(template for _, template in step.templates())
        influence = self._heard(template for _, template in step.data())
        if step.each is None:
            return [Unit(step.id, self._slots[step.id], step, names, influence)]
        items = step.each.value(names) if isinstance(step.each, Template) else list(step.each)
        if not isinstance(items, list):
            raise ExpressionError("`each` needs a list; lines(text) and json(text) make one")
        if len(items) > MAX_ITEMS:
            raise ExpressionError(f"`each` has {len(items):,} items, and may have {MAX_ITEMS:,}")
        first, stride = len(self._slots) + self._fans.index(step.id), len(self._fans)
        return [
            Unit(f"{step.id}[{n}]", first + n * stride, step, {**names, "item": item}, influence)
            for n, item in enumerate(items)
        ]

    def _heard(self, templates: Iterable[Template]) -> Influence:
        return merged(self.influence, *(self.ended[n].influence for n in _steps_in(templates)))

    def names(self, templates: Iterable[Template]) -> dict[str, Any]:
        steps = {name: self.ended[name].fields() for name in _steps_in(templates)}
        return {"inputs": self._inputs, "steps": steps}

    def failures(self) -> dict[str, Record]:
        """Those that fail the run, in the order of the file."""
        failed = (n for n in self._slots if n in self.ended and self.ended[n].state == "failed")
        return {name: self.ended[name] for name in failed if self._blocks(name)}


def _steps_in(templates: Iterable[Template]) -> list[str]:
    return sorted({path[1] for t in templates for path in t.paths if path[0] == "steps"})


def _gathered(records: list[Record]) -> Record:
    failed = [record for record in records if record.state == "failed"]
    first = failed[0] if failed else Record("done", status=0)
    return Record(
        first.state,
        f"{len(failed)} of its {len(records)} items failed: {first.why}" if failed else "",
        first.outcome,
        first.status,
        [record.output for record in records],
        first.tail,
        any(record.cut for record in records),
        hosts=list(dict.fromkeys(host for record in records for host in record.hosts)),
        influence=merged(*(record.influence for record in records)),
    )

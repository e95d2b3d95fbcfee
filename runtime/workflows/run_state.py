"""The state of a run, computed from the records of its finished steps.

It does no I/O and does not depend on the order of the records, so a run that resumes after a crash
and a status query see the same state.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import EXIT_CODES, Outcome, listed

from .definition.expressions import ExpressionError, Template, as_text
from .definition.parsing import ancestors, parse
from .definition.schema import MAX_ITEMS, Step, Workflow
from .record import Influence, Record, merged
from .run_spec import RunSpec

MAX_REVISIONS = 3
DRAFT, REVIEW = "(draft)", "(review)"
UNDO, FINISH = "(undo)", "(finish)"
_BUILT_IN = (UNDO, FINISH, DRAFT, REVIEW)


@frozen
class Unit:
    """One DBOS step: a workflow step, one of its items, or a turn of the planner."""

    name: str
    slot: int
    """Unique within its graph."""
    step: Step | None = None
    names: Mapping[str, Any] = field(default_factory=dict)
    influence: Influence = ()


class StepGraph:
    """One workflow's steps: which have ended, and which can start."""

    def __init__(
        self,
        workflow: Workflow,
        inputs: Mapping[str, Any],
        influence: Influence,
        earlier: "StepGraph | None" = None,
    ) -> None:
        """Units that finished in the `earlier` graph are not run again."""
        self.workflow, self._inputs, self.influence = workflow, inputs, influence
        self.ended: dict[str, Record] = {}
        self.units: dict[str, list[Unit]] = {}
        self.records: dict[str, Record] = {}
        self.done: dict[str, tuple[Unit, Record]] = dict(earlier.done) if earlier else {}
        steps = {step.id: step for step in workflow.steps}
        self._slots = {name: slot for slot, name in enumerate(steps)}
        self._fan_outs = [step.id for step in workflow.steps if step.each is not None]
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
        """The units that have become ready since the last call."""
        ready, later = [], []
        for step in self._unopened:
            if not all(need in self.ended for need in step.needs):
                later.append(step)
                continue
            found: Record | list[Unit]
            try:
                found = self._reason_to_skip(step) or self._units_of(step)
            except ExpressionError as error:
                influence = self._influence_on(template for _, template in step.templates())
                found = replace(Record.failed(str(error), "invalid"), influence=influence)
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
        is_same = old.step and unit.step and old.step.same_work_as(unit.step)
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
        influence = self._influence_on(template for _, template in step.data())
        if step.each is None:
            return [Unit(step.id, self._slots[step.id], step, names, influence)]
        items = step.each.value(names) if isinstance(step.each, Template) else list(step.each)
        if not isinstance(items, list):
            raise ExpressionError("`each` needs a list; lines(text) and json(text) make one")
        if len(items) > MAX_ITEMS:
            raise ExpressionError(f"`each` has {len(items):,} items, and may have {MAX_ITEMS:,}")
        first, stride = len(self._slots) + self._fan_outs.index(step.id), len(self._fan_outs)
        return [
            Unit(f"{step.id}[{n}]", first + n * stride, step, {**names, "item": item}, influence)
            for n, item in enumerate(items)
        ]

    def _influence_on(self, templates: Iterable[Template]) -> Influence:
        return merged(self.influence, *(self.ended[n].influence for n in _steps_in(templates)))

    def names(self, templates: Iterable[Template]) -> dict[str, Any]:
        steps = {name: self.ended[name].fields() for name in _steps_in(templates)}
        return {"inputs": self._inputs, "steps": steps}

    def failures(self) -> dict[str, Record]:
        """The steps that fail the run, in file order."""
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


class RunState:
    """A whole run: its plan, its step graph, and both again for each revision."""

    def __init__(
        self,
        spec: RunSpec,
        records: Mapping[str, Record],
        check: "Callable[[RunState, Unit, Record], None] | None" = None,
    ) -> None:
        """`records` has what was stored so far, by key. `check` may refuse any record."""
        self._check = check
        records = {f"0:{name}": Record.load(r) for name, r in spec.kept.items()} | dict(records)
        self.spec, self.records = spec, records
        self.revision, self.source = 0, spec.source
        self.graph: StepGraph | None = None
        self.draft = Record("done")
        self.pending: dict[str, Unit] = {}
        """The units that can begin or have begun, by key."""
        self.refusal: Record | None = None
        """Why there is no plan, or no revised one."""
        self._fresh: dict[str, Unit] = {}
        if spec.source:
            self._begin(spec.influence)
        else:
            self._offer(Unit(DRAFT, 0, influence=spec.influence))
        while known := [(u, r) for key, u in self.pending.items() if (r := records.get(key))]:
            for unit, record in known:
                self._apply(unit, record)

    def key(self, name: str) -> str:
        return f"{self.revision}:{name}"

    def number(self, unit: Unit) -> int:
        """Its DBOS step number, which does not depend on the order of execution."""
        slot = _BUILT_IN.index(unit.name) if unit.step is None else len(_BUILT_IN) + unit.slot
        return slot * (MAX_REVISIONS + 1) + self.revision

    def take(self) -> list[Unit]:
        """The pending units that were not taken before."""
        fresh, self._fresh = self._fresh, {}
        return list(fresh.values())

    def record(self, unit: Unit, record: Record) -> None:
        self.records[self.key(unit.name)] = record
        self._apply(unit, record)

    def _offer(self, unit: Unit) -> None:
        self.pending[self.key(unit.name)] = unit
        self._fresh[unit.name] = unit

    def _apply(self, unit: Unit, record: Record) -> None:
        if self._check:
            self._check(self, unit, record)
        del self.pending[self.key(unit.name)]
        self._fresh.pop(unit.name, None)
        if unit.step and self.graph:
            self.graph.record(unit, record)
            self._open(self.graph)
        elif record.state != "done":
            self.refusal = record
        elif unit.name == DRAFT:
            self.draft = record
            self._offer(replace(unit, name=REVIEW))
        else:
            self.source = self.draft.output
            self._begin(unit.influence)

    def _begin(self, influence: Influence) -> None:
        workflow = parse(self.source, self.spec.file)
        self.graph = StepGraph(workflow, workflow.filled(self.spec.inputs), influence, self.graph)
        self._open(self.graph)

    def _open(self, graph: StepGraph) -> None:
        for unit in graph.open():
            self._offer(unit)
        may_revise = self.spec.goal or "revise" in graph.workflow.on_failure
        if self.pending or not may_revise or self.revision == MAX_REVISIONS:
            return
        failures = graph.failures()
        # A person's no to an `approve` step is not a failure to revise.
        if failures and not any(s.approve for s in graph.workflow.steps if s.id in failures):
            self.revision += 1
            influence = merged(graph.influence, *(record.influence for record in failures.values()))
            self._offer(Unit(DRAFT, 0, influence=influence))

    def retry(self, *, is_forced: bool) -> RunSpec:
        """The spec for retrying a failed run. It keeps finished steps, and its id is stable."""
        spec, graph = self.spec, self.graph
        if graph is None:
            raise FumehoodError(f"run {spec.id} has no plan to go on with", Outcome.REFUSED)
        has_applied = any(record.checkpoints for record in self.records.values())
        # After a fault, steps that have no record may have applied changes too.
        if "undo" in graph.workflow.on_failure and (has_applied or self.pending):
            message = f"the changes of run {spec.id} were undone, so no step of it is done"
            raise FumehoodError(message, Outcome.REFUSED, "run the workflow anew")
        kept = {}
        for unit in (unit for units in graph.units.values() for unit in units):
            if not (unit.step and (record := graph.records.get(unit.name))):
                continue
            if record.state == "done" or unit.step.may_fail:
                kept[unit.name] = record.plain()
            elif record.hosts and not (unit.step.repeatable or is_forced):
                why = f"step {unit.name} had reached {listed(record.hosts)}, and may do so again"
                raise FumehoodError(why, Outcome.REFUSED, "if that does no harm, add --force")
        own = hashlib.sha256(f"{spec.id}/retry".encode()).hexdigest()[:10]
        schedule, dash, _ = spec.id.partition("-")
        changes = {"source": self.source, "influence": merged(graph.influence), "kept": kept}
        return spec.model_copy(update={"id": f"{schedule}-{own}" if dash else own, **changes})

    def ending(self) -> dict[str, Any]:
        """The run's final state, reason, exit code and outputs, once nothing is pending."""
        failures = self.graph.failures() if self.graph else {}
        reasons = [f"{name} failed: {record.why}" for name, record in failures.items()][:3]
        reasons += [self.refusal.why] if self.refusal else []
        if first := next(iter(failures.values()), self.refusal):
            code = EXIT_CODES.get(Outcome(first.outcome), 1)
            return {"state": "failed", "why": "; ".join(reasons), "code": code}
        assert self.graph
        wanted = self.graph.workflow.outputs
        try:
            outputs = {name: t.value(self.graph.names([t])) for name, t in wanted.items()}
            as_text(outputs)  # Together they have the limit of one value.
        except ExpressionError as error:
            return {"state": "failed", "why": f"an output: {error}", "code": 78}
        return {"state": "done", "code": 0, "outputs": outputs}

"""A run from start to end: its plan, its steps, and the same again for each revision.

Like a board, it does no I/O, and follows from the records alone.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import EXIT_CODES, Outcome, listed

from .board import Board, Unit
from .expressions import ExpressionError, as_text
from .order import Order
from .parsing import parse
from .record import Influence, Record, merged

MAX_REVISIONS = 3
DRAFT, REVIEW = "(draft)", "(review)"
UNDO, FINISH = "(undo)", "(finish)"
_OWN = (UNDO, FINISH, DRAFT, REVIEW)


class Course:
    def __init__(self, order: Order, records: Mapping[str, Record]) -> None:
        """`records` has what was stored so far, by key."""
        records = {f"0:{name}": Record(**r) for name, r in order.kept.items()} | dict(records)
        self.order, self.records = order, records
        self.revision, self.source = 0, order.source
        self.board: Board | None = None
        self.draft = Record("done")
        self.pending: dict[str, Unit] = {}
        """The units that can begin or have begun, by key."""
        self.refusal: Record | None = None
        """Why there is no plan, or no revised one."""
        self._fresh: dict[str, Unit] = {}
        if order.source:
            self._begin(order.influence)
        else:
            self._offer(Unit(DRAFT, 0, influence=order.influence))
        while known := [(u, r) for key, u in self.pending.items() if (r := records.get(key))]:
            for unit, record in known:
                self._apply(unit, record)

    def key(self, name: str) -> str:
        return f"{self.revision}:{name}"

    def number(self, unit: Unit) -> int:
        """Its place among the DBOS steps of the run, which is the same however the run goes."""
        slot = _OWN.index(unit.name) if unit.step is None else len(_OWN) + unit.slot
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
        del self.pending[self.key(unit.name)]
        self._fresh.pop(unit.name, None)
        if unit.step and self.board:
            self.board.record(unit, record)
            self._open(self.board)
        elif record.state != "done":
            self.refusal = record
        elif unit.name == DRAFT:
            self.draft = record
            self._offer(replace(unit, name=REVIEW))
        else:
            self.source = self.draft.output
            self._begin(unit.influence)

    def _begin(self, influence: Influence) -> None:
        workflow = parse(self.source, self.order.file)
        self.board = Board(workflow, workflow.filled(self.order.inputs), influence, self.board)
        self._open(self.board)

    def _open(self, board: Board) -> None:
        for unit in board.open():
            self._offer(unit)
        may_revise = self.order.goal or "revise" in board.workflow.on_failure
        if self.pending or not may_revise or self.revision == MAX_REVISIONS:
            return
        failures = board.failures()
        # A person's no to an `approve` step is no fault to be mended.
        if failures and not any(s.approve for s in board.workflow.steps if s.id in failures):
            self.revision += 1
            heard = merged(board.influence, *(record.influence for record in failures.values()))
            self._offer(Unit(DRAFT, 0, influence=heard))

    def retry(self, *, is_forced: bool) -> Order:
        """For a failed run: one that keeps what was done, and has the same id whoever asks."""
        order, board = self.order, self.board
        if board is None:
            raise FumehoodError(f"run {order.id} has no plan to go on with", Outcome.REFUSED)
        has_landed = any(record.checkpoints for record in self.records.values())
        # After a fault, steps that have no record may have landed something too.
        if "undo" in board.workflow.on_failure and (has_landed or self.pending):
            message = f"the changes of run {order.id} were undone, so no step of it is done"
            raise FumehoodError(message, Outcome.REFUSED, "run the workflow anew")
        kept = {}
        for unit in (unit for units in board.units.values() for unit in units):
            if not (unit.step and (record := board.records.get(unit.name))):
                continue
            if record.state == "done" or unit.step.may_fail:
                kept[unit.name] = record.plain()
            elif record.hosts and not (unit.step.repeatable or is_forced):
                message = (
                    f"step {unit.name} had reached {listed(record.hosts)}, and may do so again"
                )
                raise FumehoodError(message, Outcome.REFUSED, "if that does no harm, add --force")
        own = hashlib.sha256(f"{order.id}/retry".encode()).hexdigest()[:10]
        schedule, dash, _ = order.id.partition("-")
        changes = {"source": self.source, "influence": merged(board.influence), "kept": kept}
        return order.model_copy(update={"id": f"{schedule}-{own}" if dash else own, **changes})

    def ending(self) -> dict[str, Any]:
        """Once nothing is pending: the run's state, why, its exit code and its outputs."""
        failures = self.board.failures() if self.board else {}
        reasons = [f"{name} failed: {record.why}" for name, record in failures.items()][:3]
        reasons += [self.refusal.why] if self.refusal else []
        if first := next(iter(failures.values()), self.refusal):
            code = EXIT_CODES.get(Outcome(first.outcome), 1)
            return {"state": "failed", "why": "; ".join(reasons), "code": code}
        assert self.board
        wanted = self.board.workflow.outputs
        try:
            outputs = {name: t.value(self.board.names([t])) for name, t in wanted.items()}
            as_text(outputs)  # Together they have the limit of one value.
        except ExpressionError as error:
            return {"state": "failed", "why": f"an output: {error}", "code": 78}
        return {"state": "done", "code": 0, "outputs": outputs}

"""A run from start to end: its plan, its steps, and the same again for each revision.

Like a board, it does no I/O, and follows from the records alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..result import EXIT_CODES, Outcome
from .board import Board, Unit
from .expressions import ExpressionError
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
        self.order, self.records = order, dict(records)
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
        except ExpressionError as error:
            return {"state": "failed", "why": f"an output: {error}", "code": 78}
        return {"state": "done", "code": 0, "outputs": outputs}

"""The questions about one running command's writes.

Guarantees: while one is open, no other is raised for a verdict, except in its place; no held change
is lost by that; and a path that got a no is not asked about again.
"""

import math
import time
from collections.abc import Collection, Set

from fumehood.approvals import Question, State as Status
from fumehood.runtime.result import Result

from ..approval.service import ApprovalService

_AGAIN_SECONDS = 60


class Questions:
    """Says which paths have to wait for a question, and learns of the answers."""

    def __init__(self, service: ApprovalService) -> None:
        self._service = service
        self.open: dict[str, set[str]] = {}
        """The paths of each."""
        self.refused: set[str] = set()
        self._unput: list[str] = []
        self._passed_over: set[str] = set()
        self._postponed: dict[str, float] = {}  # Until when.
        self._asked_at: dict[str, float] = {}

    def add(self, question_id: str, paths: Collection[str]) -> None:
        self.open[question_id] = set(paths)
        self._unput.append(question_id)
        self._asked_at |= dict.fromkeys(paths, time.monotonic())

    @property
    def has_unput(self) -> bool:
        return any(each in self.open for each in self._unput)

    def take_unput(self) -> list[Question]:
        """The open ones that no prompt has shown yet."""
        unput, self._unput = self._unput, []
        return [self._service.latest(each) for each in unput if each in self.open]

    def postpones(self, paths: Collection[str], *, is_urgent: bool) -> bool:
        """Whether a question about these has to wait: for an open one, or after one like it."""
        asked_at = min(self._asked_at.get(path, -math.inf) for path in paths)
        is_blocked = not self._passed_over.issuperset(self.open)
        until = math.inf if is_blocked else 0 if is_urgent else asked_at + _AGAIN_SECONDS
        if waits := until > time.monotonic():
            self._postponed |= dict.fromkeys(paths, until)
        return waits

    def waiting(self, *, is_urgent: bool) -> set[str]:
        """The paths whose next version is not to be taken now."""
        now = time.monotonic()
        self._postponed = {p: at for p, at in self._postponed.items() if at > now and not is_urgent}
        return self.refused.union(self._postponed, *self.open.values())

    def answered(self) -> list[Result]:
        """The outcomes of those that have been closed since this was last called."""
        results = []
        for key in list(self.open):
            question, paths = self._service.latest(key), self.open.pop(key)
            if question.state is Status.WAITING:
                self.open[question.id] = paths
                continue
            if question.state is not Status.ALLOWED and question.kind == "changes":
                self.refused |= paths
            self._postponed = {}
            results.append(self._service.outcome_of(question))
        return results

    def withdraw(self, in_mirror: Set[str]) -> tuple[set[str], list[Result]]:
        """Make way for one about everything. A question stays if it has the only copy of a change.

        Returns the paths of those that went, and the outcomes of those that got a yes first.
        """
        paths, allowed = set[str](), []
        for key in [key for key in self.open if self.open[key] <= in_mirror]:
            paths |= self.open.pop(key)
            self._service.withdraw(key, "a later question has its changes too")
            if (question := self._service.latest(key)).state is Status.ALLOWED:
                allowed.append(self._service.outcome_of(question))
        self._passed_over, self._postponed = set(self.open), {}
        return paths, allowed

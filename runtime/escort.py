"""Who goes along with each call of a gate, to write it down or to end it. None can allow."""

from collections.abc import Callable, Collection
from typing import Protocol

from fumehood.rollback import ChangeSet

from .request import Request
from .result import Result


class Escort(Protocol):
    def __call__(self, request: Request, proceed: Callable[[Request], Result]) -> Result: ...

    def clashes(self, request: Request, stage: ChangeSet) -> Collection[str]:
        """The paths that must be held as conflicts. Nothing else lands meanwhile."""

"""Where runs are carried out. These do it in a folder of this machine; a fleet has its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fumehood.approvals import Question
from fumehood.credentials import AskPassword
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import OnPull
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.state import PathLike, State, workspace_at

from .order import Order, step_skill

OnEvent = Callable[[str, str, str], object]
"""Is given a step's name, what has happened, and raw text. It is called from several threads."""


class Parked(BaseException):
    """Ends an execution, and leaves its run unfinished. DBOS would record a mere `Exception`."""


def talks_in(state: Path) -> Path:
    """Each run keeps its conversations in a folder here, so that nothing else takes one up."""
    return state / "runs"


class Place:
    """For one execution of a run. Steps call it from their threads, at the same time."""

    def __init__(self, order: Order, state: State) -> None:
        self.order = order
        """Its workspace, policies, backend and model are the ones that are used."""
        self.state = state

    def skill(self, wanted: str) -> Skill:
        """For a step's `skill`."""
        return step_skill(wanted, self.order.workspace, self.state.folder)

    def take_up(self, handed: Sequence[Any]) -> None:
        """Before all else: what `hand_on` gave for each finished step, in their order."""

    def fence(self) -> None:
        """Before a call's first connection, and before its changes land. It may raise `Parked`."""

    def settled(self) -> None:
        """A call's changes have landed or are held, and the run has yet to note that."""

    def waiting(self, question: Question) -> None:
        """Again and again, while a step waits for this question of the local queue."""

    def hand_on(self, checkpoints: Sequence[str]) -> Any:
        """A step has ended. The plain data returned is stored in one write with its record."""

    def finish(self, state: str) -> Any:
        """The run's last DBOS step. The plain data returned is the run's `result`."""
        drop(talks_in(self.state.folder) / self.order.id)


@dataclass
class Site:
    home: PathLike | None = None
    ask: Ask | None = None
    patience: float = 0
    """For how long a run that can only wait does so, before it is parked."""
    ask_password: AskPassword | None = None
    on_pull: OnPull | None = None
    on_event: OnEvent | None = None
    trust_seconds: float = 0
    """How long a run goes on before it asks again whether it is still this engine's."""

    @contextmanager
    def enter(self, order: Order) -> Iterator[Place]:
        """Each time that a run is begun, resumed or adopted."""
        with closing(State(self.home, workspace_at(order.workspace), self.ask_password)) as state:
            state.talks = talks_in(state.folder) / order.id
            yield Place(order, state)

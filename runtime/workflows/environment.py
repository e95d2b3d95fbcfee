"""Where runs execute: here, in a local folder. A fleet's worker subclasses both classes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fumehood.approvals import Question
from fumehood.credentials import AskPassword
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import OnPull
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.state import PathLike, State, open_state, workspace_at

from .record import Record
from .run_spec import RunSpec, conversations_in, step_skill
from .run_state import RunState

OnEvent = Callable[[str, str, str], object]
"""Is given a step's name, what has happened, and raw text. It is called from several threads."""


class Parked(BaseException):
    """Ends an execution, and leaves its run unfinished. DBOS would record a mere `Exception`."""


@dataclass
class RunWorkspace:
    """The workspace and state of one execution. Steps call it concurrently, from their threads."""

    spec: RunSpec
    """Its workspace, policies, backend and model are the ones that are used."""
    state: State

    def skill(self, wanted: str) -> Skill:
        return step_skill(wanted, self.spec.workspace, self.state.folder)

    def run_state(self, records: Mapping[str, Record]) -> RunState:
        return RunState(self.spec, records)

    def sync(self) -> None:
        """Called once changes are applied or held, or a step ends, before the run records that."""

    def waiting(self, question: Question) -> None:
        """Called repeatedly while a step waits for this question of the local queue."""

    def finish(self, state: str) -> Any:
        """The run's last DBOS step. The plain data returned is the run's `result`."""
        drop(conversations_in(self.state.folder) / self.spec.id)


@dataclass
class RunEnv:
    """The settings and callbacks that all runs of an engine share."""

    home: PathLike | None = None
    ask: Ask | None = None
    wait_seconds: float = 0
    """How long a run waits for answers before it is parked."""
    ask_password: AskPassword | None = None
    on_pull: OnPull | None = None
    on_event: OnEvent | None = None
    recheck_seconds: float = 0
    """How often a run checks that this engine still owns it."""

    @contextmanager
    def enter(self, spec: RunSpec) -> Iterator[RunWorkspace]:
        """Called each time a run is started, resumed or adopted."""
        with closing(
            open_state(self.home, workspace_at(spec.workspace), self.ask_password)
        ) as state:
            yield RunWorkspace(
                spec, replace(state, conversations_root=conversations_in(state.folder) / spec.id)
            )

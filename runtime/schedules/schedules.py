"""The Python API behind `fumehood schedule`."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fumehood.approvals import new_id
from fumehood.credentials import redactor_in
from fumehood.runtime.agent.providers.provider import checked_url, split_model
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.skills import load_skill
from fumehood.runtime.state.state import PathLike, places
from fumehood.runtime.workflows.definition.parsing import read_source
from fumehood.runtime.workflows.run_spec import SkillRef, spec_for
from fumehood.runtime.workflows.view import Run
from fumehood.runtime.workflows.workflows import RunClient

from .view import Firing, Schedule

if TYPE_CHECKING:
    from .table import ScheduleTable


class Schedules(RunClient):
    """Adds schedules in `workspace`, and manages those of every workspace."""

    @property
    def _table(self) -> "ScheduleTable":
        store = self._store()  # Without DBOS, this says what to install.
        from .table import ScheduleTable

        return ScheduleTable(store)

    @explained()
    def add(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: str | None = None,
        zone: str | None = None,
        workflow: PathLike | None = None,
        command: str | None = None,
        task: str | None = None,
        inputs: Mapping[str, object] | None = None,
        missed: str = "once",
        overlap: str | None = None,
        tools: Sequence[str] | None = None,
        timeout: float | None = None,
        skill: PathLike | None = None,
        policy: PathLike | Sequence[PathLike] = (),
        model: str | None = None,
        base_url: str | None = None,
        backend: str | None = None,
        image: str | None = None,
    ) -> Schedule:
        """It needs `cron` or `every`, and one of `workflow`, `command` and `task`."""
        table = self._table
        from .entry import checked_name, entry_for, source_of, tools_for
        from .timing import Timing

        name, timing = checked_name(name), Timing.of(cron, every, zone, time.time())
        text = None if workflow is None else read_source(workflow)
        task = task and redactor_in(places(self._home)[0]).text(task)
        source = source_of(name, text, command, task, timeout)
        BackendChoice.of(backend, image)
        if model := model or os.environ.get("FUMEHOOD_MODEL") or None:
            split_model(model)
        skills = [] if skill is None else [load_skill(skill, self._root, home=self._home)]
        spec = spec_for(
            source,
            f"schedule {name}" if workflow is None else os.fspath(workflow),
            workspace=self._root,
            home=self._home,
            inputs=inputs,
            policy=policy,
            skills=[SkillRef.to(skill) for skill in skills],
            model=model,
            base_url=base_url and checked_url(base_url),
            backend=backend,
            image=image,
        )
        chain = ["agent", *(subject.name for skill in skills for subject in skill.subjects)]
        entry = entry_for(name, timing, spec, chain, tools_for(spec, tools), missed, overlap)
        table.add(entry)
        return Schedule.of(entry, False)

    def get(self, name: str) -> Schedule:
        return Schedule.of(*self._table.find(name))

    def pause(self, name: str) -> None:
        """A run that has begun goes on."""
        self._table.pause(name)

    def resume(self, name: str) -> None:
        """The times of the pause are not made up for."""
        self._table.resume(name)

    def remove(self, name: str) -> None:
        """Its runs stay among the workflows', and those that have begun go on."""
        self._table.remove(name)

    def run(self, name: str) -> Run:
        """Once, now and in this process, also while it is paused."""
        entry, _ = self._table.find(name)
        return self._engine().drive(entry.spec_for(new_id(), None))

    def history(self, name: str, *, limit: int = 200) -> list[Firing]:
        """Newest first."""
        if limit < 1:
            raise FumehoodError("the limit must be 1 or more")
        return self._table.history(self._table.find(name)[0], min(limit, 10**6))

    @property
    @explained()
    def has_worker(self) -> bool:
        """Without one, nothing is run."""
        return self._table.has_worker

    def list(self) -> list[Schedule]:
        return [Schedule.of(*found) for found in self._table.entries()]

"""For programs: all that `fumehood schedule` does."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fumehood.approvals import new_id
from fumehood.credentials import AskPassword
from fumehood.runtime.agent.providers.provider import checked_url, split_model
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import BackendChoice, OnPull
from fumehood.runtime.skills import load_skill
from fumehood.runtime.state.state import Closing, PathLike, workspace_at
from fumehood.runtime.workflows.order import Link, order_for
from fumehood.runtime.workflows.parsing import read_source
from fumehood.runtime.workflows.site import OnEvent
from fumehood.runtime.workflows.view import Run
from fumehood.runtime.workflows.workflows import Workflows

from .view import Firing, Schedule

if TYPE_CHECKING:
    from .book import Book


class Schedules(Closing):
    """New ones work in `workspace`; the others are those of every workspace."""

    def __init__(
        self,
        workspace: PathLike = ".",
        *,
        home: PathLike | None = None,
        ask: Ask | None = None,
        on_event: OnEvent | None = None,
        ask_password: AskPassword | None = None,
        on_pull: OnPull | None = None,
    ) -> None:
        """All but the first two are for `run`."""
        self._root, self._home = workspace_at(workspace), home
        self._workflows = Workflows(
            self._root,
            home=home,
            ask=ask,
            on_event=on_event,
            ask_password=ask_password,
            on_pull=on_pull,
        )

    def close(self) -> None:
        self._workflows.close()

    @property
    def _book(self) -> "Book":
        store = self._workflows._store()  # Without DBOS, this says what to install.
        from .book import Book

        return Book(store)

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
        book = self._book
        from .entry import checked_name, entry_for, source_of, tools_for
        from .timing import Timing

        name, timing = checked_name(name), Timing.of(cron, every, zone, time.time())
        text = None if workflow is None else read_source(workflow)
        source = source_of(name, text, command, task, timeout)
        BackendChoice.of(backend, image)
        if model := model or os.environ.get("FUMEHOOD_MODEL") or None:
            split_model(model)
        skills = [] if skill is None else [load_skill(skill, self._root, home=self._home)]
        order = order_for(
            source,
            f"schedule {name}" if workflow is None else os.fspath(workflow),
            workspace=self._root,
            home=self._home,
            inputs=inputs,
            policy=policy,
            skills=[Link.to(skill) for skill in skills],
            model=model,
            base_url=base_url and checked_url(base_url),
            backend=backend,
            image=image,
        )
        chain = ["agent", *(subject.name for skill in skills for subject in skill.subjects)]
        entry = entry_for(name, timing, order, chain, tools_for(order, tools), missed, overlap)
        book.add(entry)
        return Schedule._of(entry, False)

    def get(self, name: str) -> Schedule:
        return Schedule._of(*self._book.find(name))

    def pause(self, name: str) -> None:
        """A run that has begun goes on."""
        self._book.pause(name)

    def resume(self, name: str) -> None:
        """The times of the pause are not made up for."""
        self._book.resume(name)

    def remove(self, name: str) -> None:
        """Its runs stay among the workflows', and those that have begun go on."""
        self._book.remove(name)

    def run(self, name: str) -> Run:
        """Once, now and in this process, also while it is paused."""
        entry, _ = self._book.find(name)
        return self._workflows._engine().drive(entry.order_for(new_id(), None))

    def history(self, name: str, *, limit: int = 200) -> list[Firing]:
        """Newest first."""
        if limit < 1:
            raise FumehoodError("the limit must be 1 or more")
        return self._book.history(self._book.find(name)[0], min(limit, 10**6))

    @property
    @explained()
    def has_worker(self) -> bool:
        """Without one, nothing is run."""
        return self._book.has_worker

    def list(self) -> list[Schedule]:
        return [Schedule._of(*found) for found in self._book.entries()]

"""The Python API behind `fumehood workflow`."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from fumehood.credentials import MARKER, AskPassword
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.cleanup import KEEP_DAYS
from fumehood.runtime.gate.confining.backends import BackendChoice, OnPull
from fumehood.runtime.skills import load_skill
from fumehood.runtime.state.state import Closing, PathLike, places, workspace_at

from .definition.parsing import parse, read_source
from .environment import OnEvent, RunEnv
from .run_spec import RunSpec, SkillRef, spec_for, step_skill
from .view import Run, RunStep

if TYPE_CHECKING:
    from .engine import RunEngine
    from .store import RunStore

MAX_GOAL = 100_000
_REDACTED = "fumehood: the value of {0} is redacted from the inputs. In a step, use ${0}."


class RunClient(Closing):
    """The base of `Workflows` and `Schedules`. It opens the store and the engine on first use."""

    def __init__(
        self,
        workspace: PathLike = ".",
        *,
        home: PathLike | None = None,
        ask: Ask | None = None,
        wait: float = 0,
        on_event: OnEvent | None = None,
        ask_password: AskPassword | None = None,
        on_pull: OnPull | None = None,
    ) -> None:
        self._root, self._home = workspace_at(workspace), home
        self._env = RunEnv(home, ask, wait, ask_password, on_pull, on_event)
        self._stack, self._lock = ExitStack(), threading.RLock()
        self._opened: RunStore | None = None
        self._launched: RunEngine | None = None

    def close(self) -> None:
        self._stack.close()
        self._opened = self._launched = None

    def _store(self) -> "RunStore":
        from .store import RunStore

        with self._lock:
            self._opened = self._opened or self._stack.enter_context(RunStore(self._home))
            return self._opened

    def _engine(self) -> "RunEngine":
        from .engine import RunEngine

        with self._lock:
            if self._launched is None:
                self._launched = self._stack.enter_context(RunEngine(self._store(), self._env))
            return self._launched


class Workflows(RunClient):
    """Starts runs in `workspace`, and manages those of every workspace. Threads may share one.

    From its first run until it is closed, it is the only one in its process that can run any.
    """

    @explained()
    def check(self, file: PathLike) -> tuple[RunStep, ...]:
        """Its steps, all pending. Nothing is run, and DBOS is not needed."""
        find = partial(step_skill, workspace=self._root, state=places(self._home)[0])
        workflow = parse(read_source(file), os.fspath(file), find)
        return tuple(RunStep(step.id, step.kind, step.needs, "pending") for step in workflow.steps)

    def run(
        self, file: PathLike, inputs: Mapping[str, object] | None = None, **options: Any
    ) -> Run:
        """Returns once the run has ended, can only wait, or is interrupted."""
        spec = self._spec(read_source(file), os.fspath(file), inputs=inputs, **options)
        return self._engine().drive(spec)

    def plan(self, goal: str, **options: Any) -> Run:
        """The model drafts a workflow, which runs once a person has said yes to it."""
        if not 0 < len(goal.strip()) <= MAX_GOAL:
            raise FumehoodError(f"a goal has between 1 and {MAX_GOAL:,} characters")
        spec = self._spec("", "plan", goal=goal, **options)
        return self._engine().drive(spec)

    def _spec(
        self,
        source: str,
        file: str,
        *,
        goal: str = "",
        inputs: Mapping[str, object] | None = None,
        skill: PathLike | None = None,
        policy: PathLike | Sequence[PathLike] = (),
        model: str | None = None,
        base_url: str | None = None,
        backend: str | None = None,
        image: str | None = None,
    ) -> RunSpec:
        BackendChoice.of(backend, image, None)
        skills = []
        if skill is not None:
            ref = SkillRef.to(load_skill(skill, self._root, home=self._home))
            skills.append(ref.model_copy(update={"chosen": True, "digest": ""}))
        more: dict[str, Any] = {"workspace": self._root, "home": self._home, "policy": policy}
        more |= {"model": model, "base_url": base_url, "backend": backend, "image": image}
        spec = spec_for(source, file, inputs=inputs, goal=goal, skills=skills, **more)
        for secret in sorted(set(MARKER.findall(ascii((spec.inputs, spec.goal)).encode()))):
            if self._env.on_event:
                self._env.on_event(spec.name, "note", _REDACTED.format(secret.decode()))
        if goal or parse(source, file).uses_model:
            return spec.model_copy(update={"model": self._model(model, base_url)})
        return spec

    def _model(self, model: str | None, base_url: str | None) -> str | None:
        """FUMEHOOD_MODEL is stored with the run, since whoever resumes it may not have it set."""
        from fumehood.runtime.agent.providers.profiles import profile_named
        from fumehood.runtime.agent.providers.provider import checked_url, split_model

        if base_url:
            checked_url(base_url)
        if not model and profile_named(None, self._home).models:
            return None
        if not (model := model or os.environ.get("FUMEHOOD_MODEL")):
            raise FumehoodError("this needs a model", fix="pass --model, or set FUMEHOOD_MODEL")
        split_model(model)
        return model

    def resume(self, run_id: str, *, retry: bool = False, force: bool = False) -> Run:
        """Goes on with a run that waits or was stopped. One that has ended is only returned.

        With `retry`, a failed one goes on as a new run, from its failed steps; with `force`, also
        if those had reached the network.
        """
        if force and not retry:
            raise FumehoodError("--force is for --retry")
        store = self._store()
        run_id = store.row(run_id).workflow_id
        while retry and store.runs(workflow_ids=[run_id])[0].state == "failed":
            run_state = store.run_state(store.row(run_id))
            if not store.rows(workflow_ids=[run_id := run_state.retry(is_forced=True).id]):
                return self._engine().drive(run_state.retry(is_forced=force))
        return self._engine().drive(run_id)

    def status(self, run_id: str) -> Run:
        return self._store().run(run_id)

    def cancel(self, run_id: str) -> Run:
        """Ends its running steps, and closes its questions. Applied changes stay."""
        store = self._store()
        from .cleanup import cancel

        return cancel(store, run_id)

    def runs(self) -> list[Run]:
        """Newest first, and without their steps."""
        return self._store().runs()

    def gc(self, *, keep_days: float = KEEP_DAYS) -> int:
        """Forgets the runs that ended before that, with their conversations. Returns how many."""
        if not 0 <= keep_days < 1e5:
            raise FumehoodError("the days to keep must be a number, 0 or more")
        return self._store().forget(time.time() - keep_days * 86400)

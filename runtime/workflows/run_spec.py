"""The specification of a run: all that is fixed when it starts, as plain data."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fumehood.approvals import new_id
from fumehood.credentials import redactor_in
from fumehood.policy.files.models import unknown
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.authorship import authored_files, subjects_of
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill, load_skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.skills.manifest import manifest_in
from fumehood.runtime.state.policies import Policies, given_as_text, given_files
from fumehood.runtime.state.state import PathLike, open_state, places, workspace_at

from .definition.parsing import parse
from .record import influence_of


class StoredModel(BaseModel):
    """A frozen value that is stored as JSON, by field name."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    _DAMAGED: ClassVar[str] = "a stored value is damaged"

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @classmethod
    def of(cls, plain: object) -> Self:
        try:
            return cls.model_validate(plain)
        except ValidationError:
            raise FumehoodError(cls._DAMAGED, Outcome.FAILED, "upgrade fumehood") from None


class SkillRef(StoredModel):
    """A reference to a skill that is in the chain of every step."""

    name: str
    """Or its path."""
    chosen: bool = False
    digest: str = ""
    """If set, the run fails with any other content."""
    found_as: tuple[str, str, bool] | None = None
    """For a path: the two names that rules know it by, and whether it is among the user's own."""

    @classmethod
    def to(cls, skill: Skill) -> "SkillRef":
        """Pins the skill's current content."""
        ref = cls(name=skill.name, chosen=skill.chosen, digest=skill.digest)
        if skill.in_store or skill.plugin:
            return ref
        found_as = (skill.name, skill.folder_name, skill.installed)
        return ref.model_copy(update={"name": str(skill.folder), "found_as": found_as})

    def skill(self, workspace: str, home: PathLike | None) -> Skill:
        """Loads it under its recorded names, so the same rules apply if it has renamed itself."""
        skill = load_skill(self.name, workspace, home=home)
        is_another = "/" not in self.name and not (skill.in_store or skill.plugin)
        if is_another or self.digest not in ("", skill.digest):
            raise FumehoodError(f"the skill {skill.name} has changed since this was set up")
        name, called, installed = self.found_as or (skill.name, skill.folder_name, skill.installed)
        return replace(
            skill, name=name, folder_name=called, installed=installed, chosen=self.chosen
        )


class RunSpec(StoredModel):
    """The input of a run's DBOS workflow."""

    _DAMAGED = "this run is damaged, or was begun by a newer fumehood"

    version: Literal[1] = 1
    id: str = Field(default_factory=new_id)
    name: str
    source: str = ""
    """The workflow's text. With none, the model drafts one for the `goal`."""
    file: str = "workflow"
    goal: str = ""
    inputs: dict[str, Any] = {}
    priority: int = 0
    workspace: str
    given: dict[str, str] = {}
    """Each `--policy` file, with its content in Base64 for when the file is gone."""
    skills: tuple[SkillRef, ...] = ()
    influence: list[list[Any]] = []
    depth: int = 0
    tools: tuple[str, ...] | None = None
    model: str | None = None
    base_url: str | None = None
    backend: str | None = None
    image: str | None = None
    origin: dict[str, Any] = {}
    """Metadata of what started the run, such as a schedule."""
    kept: dict[str, dict[str, Any]] = {}
    """The records of the units that were done in the failed run that this one retries."""


def step_skill(wanted: str, workspace: str, state: Path) -> Skill:
    """Loads a step's skill. It does not count as chosen by the user: anyone may write a workflow.

    A skill's folder is shown to its calls and its text to a model, so a path must not lead out of
    the workspace.
    """
    if "/" in wanted or wanted == ".":
        folder = Path(os.path.realpath(Path(workspace, wanted)))
        is_inside = folder.is_relative_to(workspace)
        if is_inside and os.path.isdir(folder) and (manifest := manifest_in(folder)):
            is_inside = Path(os.path.realpath(manifest)).is_relative_to(workspace)
        if not is_inside:
            raise FumehoodError(f"the skill {wanted} lies outside the workspace; install it")
        skill: Skill | None = load_skill(folder, workspace, home=state)
    else:
        skill = skill_named(wanted, workspace, state)
    if skill is None:
        raise FumehoodError(f"there is no skill called {wanted!r}; see `fumehood skill list`")
    return replace(skill, chosen=False)


@explained()
def spec_for(
    source: str,
    file: str,
    *,
    workspace: PathLike = ".",
    home: PathLike | None = None,
    inputs: Mapping[str, object] | None = None,
    policy: PathLike | Sequence[PathLike] = (),
    with_skills: bool = True,
    **more: Any,
) -> RunSpec:
    """Checks the workflow, its skills, its inputs and the policies. `more` has further fields."""
    root, (state, user_policy) = workspace_at(workspace), places(home)
    policies = Policies(root, user_policy, given_files(policy), state if state.is_dir() else None)
    policies.current()
    given = given_as_text(policies.given)
    if "@" in (more.get("base_url") or ""):
        raise FumehoodError("the base URL is stored with the run, so it may have no password")
    fields: dict[str, Any] = {"name": "plan"}
    if not more.get("goal"):
        find = partial(step_skill, workspace=root, state=state)
        workflow = parse(source, file, find if with_skills else None)
        values = {name.strip().lower(): value for name, value in (inputs or {}).items()}
        for name in values.keys() - workflow.inputs.keys():
            raise FumehoodError(f"{file}: {unknown('input', name, list(workflow.inputs))}")
        try:
            values = workflow.filled(values)
        except ValueError as error:
            raise FumehoodError(f"{file}: {error}") from None
        fields = {"name": workflow.name, "priority": workflow.priority, "inputs": values}
    fields |= more
    fields |= redactor_in(state).json({k: fields[k] for k in ("inputs", "goal") if k in fields})
    if os.path.isfile(file) and state.is_dir():
        fields["influence"] = _authors_of(os.path.realpath(file), state)
    try:
        spec = RunSpec(source=source, file=file, workspace=root, given=given, **fields)
        spec.model_dump_json()
    except ValueError:
        raise FumehoodError("the paths and the goal of a run must be UTF-8 text") from None
    return spec


def _authors_of(file: str, home: Path) -> list[list[Any]]:
    with closing(open_state(home, folder := os.path.dirname(file))) as state:
        return influence_of(subjects_of(authored_files(state, folder, below=[file])))


def conversations_in(state: Path) -> Path:
    """Each run keeps its conversations in a folder here, so that nothing else resumes them."""
    return state / "runs"

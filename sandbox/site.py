"""What one sandbox has on the host: its stages, its masks and its scratch folder."""

import contextlib
import hashlib
import os
from pathlib import Path

from .git_view import plant
from .mirror import Mirror
from .overlay import Overlay
from .plan import Kind, Plan, Step
from .scratch import Scratch
from .stage import Stage
from .view import View


class Site:
    def __init__(self, plan: Plan, view: View, mirrors: Path) -> None:
        self.plan = plan
        self.stages: dict[str, Stage] = {}
        """By the prefix of their paths in the workspace."""
        self.masks: dict[str, str] = {}
        """The file that stands in for each hidden one."""
        with contextlib.ExitStack() as stack:
            self.scratch = stack.enter_context(
                contextlib.closing(Scratch(plan.scratch_parent))
            ).path
            for prefix, survey in view.trees.items():
                if plan.way.stage == "overlay":
                    place = self.scratch / f"stage-{len(self.stages)}"
                    self.stages[prefix] = Overlay(survey, place, view.began_ns)
                else:
                    name = hashlib.sha256(ascii((survey.root, plan.home)).encode()).hexdigest()[:24]
                    hidden = view.hidden_in(survey.root)
                    self.stages[prefix] = Mirror(survey, mirrors / name, hidden)
                stack.callback(self.stages[prefix].close)
            plant(self.stages, plan.marked)
            for step in plan.steps:
                if step.kind is Kind.MASK:
                    self.masks[step.place] = self.file(f"mask-{len(self.masks)}", step.content)
            self.empty = str(self.scratch / "empty")
            """A read-only overlay needs two layers."""
            os.mkdir(self.empty)
            self._stack = stack.pop_all()

    def file(self, name: str, content: bytes) -> str:
        path = f"{self.scratch}/{name}"
        with open(path, "xb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o444)
        return path

    def stage_at(self, place: str) -> Stage:
        return next(stage for stage in self.stages.values() if stage.survey.root == place)

    def source_of(self, step: Step) -> str:
        """The path on the host that a bind of this step shows."""
        match step.kind:
            case Kind.STAGE:
                return self.stage_at(step.place).folder
            case Kind.STAGED:
                return self.stages[""].source_of(step.place)
            case Kind.MASK:
                return self.masks[step.place]
        return step.place

    @property
    def watched(self) -> list[str]:
        """The hidden files whose opening is told. A git config without its credential is not."""
        return [s.place for s in self.plan.steps if s.kind is Kind.MASK and not s.content]

    def renew(self, view: View) -> None:
        """For a spare: conflicts count from when its call began, not from when it was made."""
        for prefix, stage in self.stages.items():
            if isinstance(stage, Overlay):
                stage.survey, stage.began_ns = view.trees[prefix], view.began_ns

    def close(self) -> None:
        self._stack.close()

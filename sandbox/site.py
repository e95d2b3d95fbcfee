"""What one sandbox has on the host: its stages, its masks and its scratch folder."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from .git_above import ABOVE
from .git_view import changing, plant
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
        """By the prefix of their paths in the workspace, as a view's trees are."""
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
            if isinstance(above := self.stages.get(ABOVE), Overlay):
                _cover(above, plan)
            plant(self.stages.values(), plan.planted)
            for path in plan.edited:
                self.masks[path] = self.stages[""].folder + path.removeprefix(plan.root)
            for step in plan.steps:
                if step.kind is Kind.MASK:
                    self.masks[step.place] = self.file(f"mask-{len(self.masks)}", step.content)
            self.empty = str(self.scratch / "empty")
            """A read-only overlay needs two layers."""
            os.mkdir(self.empty)
            self._stack = stack.pop_all()

    @property
    def collected(self) -> dict[str, Stage]:
        """The stages whose changes may be applied."""
        return {prefix: stage for prefix, stage in self.stages.items() if prefix != ABOVE}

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
        empty = (s.place for s in self.plan.steps if s.kind is Kind.MASK and not s.content)
        return [*empty, *self.plan.edited]

    def renew(self, view: View) -> None:
        """For a spare: conflicts count from when its call began, not from when it was made."""
        for prefix, stage in self.stages.items():
            if isinstance(stage, Overlay):
                stage.survey, stage.began_ns = view.trees[prefix], view.began_ns

    def close(self) -> None:
        self._stack.close()


def _cover(stage: Overlay, plan: Plan) -> None:
    """Make the overlay of the tree above show just what its survey has, as a mirror of it does."""
    for path in plan.absent:
        with changing(stage, path) as place:
            os.mknod(place, stat.S_IFCHR, 0)  # A whiteout.
    for path, listing in stage.survey.folders.items():
        if path and not listing.kinds:  # A mount point, whose lower folder was never searched.
            with changing(stage, f"{stage.survey.root}/{path}") as place:
                os.makedirs(place, exist_ok=True)
                os.setxattr(place, "user.overlay.opaque", b"y")

"""The host's side of one sandbox."""

import contextlib
import hashlib
import os
import stat
from functools import cached_property
from pathlib import Path

from fumehood.rollback.files import wait_past

from ..git.above import ABOVE
from ..git.layout import read_index
from ..git.stat_data import FittedIndex, IndexFile, fitted
from ..git.view import changing, indexes_in, write
from ..plan import MountKind, MountPlan, MountStep
from ..scratch import Scratch
from ..spec import within
from ..view.scanner import InjectedFile, View
from .base import Stage
from .caches import CacheOverlay
from .mirror import Mirror
from .overlay import Overlay


class StagingArea:
    """One sandbox's stages, mask files and scratch folder on the host."""

    def __init__(self, plan: MountPlan, view: View, mirrors: Path) -> None:
        self.plan = plan
        self.stages: dict[str, Stage] = {}
        """By the prefix of their paths in the workspace, as a view's trees are."""
        self.masks: dict[str, str] = {}
        """The file that stands in for each hidden one."""
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(contextlib.closing(Scratch(plan.scratch_parent)))
            self.scratch = scratch.path
            for prefix, snapshot in view.trees.items():
                if plan.strategy.stage == "overlay":
                    place = self.scratch / f"stage-{len(self.stages)}"
                    self.stages[prefix] = Overlay(snapshot, place, view.began_ns)
                    _await_later_times(snapshot.root, view)
                else:
                    name = hashlib.sha256(ascii((snapshot.root, plan.home)).encode()).hexdigest()[
                        :24
                    ]
                    hidden = view.hidden_in(snapshot.root)
                    self.stages[prefix] = Mirror(snapshot, mirrors / name, hidden)
                stack.callback(self.stages[prefix].close)
            if isinstance(above := self.stages.get(ABOVE), Overlay):
                _cover(above, plan)
            for path, file in plan.injected.items():
                with changing(self._stage_holding(path), path) as target:
                    write(target, file)
            self.indexes = {file: self._fit(file, view) for file in indexes_in(view)}
            """With what the stage was given in each one's place, if anything."""
            for step in plan.steps:
                if step.kind is MountKind.MASK:
                    self.masks[step.place] = self.file(f"mask-{len(self.masks)}", step.content)
            self.caches = {
                cache.place: CacheOverlay(cache, f"{self.scratch}/cache-{number}")
                for number, cache in enumerate(plan.caches)
            }
            self.empty = str(self.scratch / "empty")
            """A read-only overlay needs two layers."""
            os.mkdir(self.empty)
            self._stack = stack.pop_all()

    def _fit(self, file: IndexFile, view: View) -> FittedIndex | None:
        plan, is_mirror = self.plan, self.plan.strategy.stage != "overlay"
        if not is_mirror and (file.path not in plan.injected or not plan.strategy.keeps_inodes):
            return None
        stand_ins = plan.injected.keys() & view.hidden.keys()
        place = self._place_of(file.path)
        if not os.path.isfile(place):  # It has just been removed.
            return None
        status, data = os.lstat(place), read_index(place)
        if not plan.strategy.keeps_inodes:  # git reads each file that is no older than the index.
            os.utime(place, (1, 1))
            return FittedIndex(data, {})
        made = fitted(
            file,
            data,
            lambda p: self._place_of(p) if is_mirror or p in stand_ins else "",
            stand_ins,
        )
        if made.data != data:
            with changing(self._stage_holding(file.path), file.path):
                write(place, InjectedFile(made.data, status.st_mode, status.st_mtime_ns))
        return made

    def _place_of(self, path: str) -> str:
        """Where the stage keeps its own version of an absolute path, if in any tree."""
        for root, folder in self._folders:
            if path.startswith(root):
                return folder + path[len(root) - 1 :]
        return ""

    @cached_property
    def _folders(self) -> list[tuple[str, str]]:
        """Innermost first."""
        pairs = ((f"{stage.snapshot.root}/", stage.folder) for stage in self.stages.values())
        return sorted(pairs, reverse=True)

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
        return next(stage for stage in self.stages.values() if stage.snapshot.root == place)

    def _stage_holding(self, path: str) -> Stage:
        holding = (stage for stage in self.stages.values() if within(path, stage.snapshot.root))
        return max(holding, key=lambda stage: len(stage.snapshot.root))

    def source_of(self, step: MountStep) -> str:
        """The path on the host that a bind of this step shows."""
        match step.kind:
            case MountKind.STAGE:
                return self.stage_at(step.place).folder
            case MountKind.STAGED:
                return self.stages[""].source_of(step.place)
            case MountKind.MASK:
                return self.masks[step.place]
            case MountKind.CACHE:
                return self.caches[step.place].upper
            case MountKind.OWN | MountKind.OWN_READ_ONLY:
                return os.fsdecode(step.content)
        return step.place

    @property
    def watched(self) -> list[str]:
        """The hidden files whose opening is reported. A scrubbed git config is not one."""
        empty = (s.place for s in self.plan.steps if s.kind is MountKind.MASK and not s.content)
        return [*empty, *self.plan.edited]

    def renew(self, view: View) -> None:
        """For a pre-started sandbox: conflicts count from the start of its call."""
        for prefix, stage in self.stages.items():
            if isinstance(stage, Overlay):
                stage.snapshot, stage.began_ns = view.trees[prefix], view.began_ns
                _await_later_times(stage.snapshot.root, view)

    def close(self) -> None:
        self._stack.close()


def _cover(stage: Overlay, plan: MountPlan) -> None:
    """Make the overlay of the tree above show only what its snapshot has, as a mirror does."""
    for path in plan.absent:
        with changing(stage, path) as place:
            os.mknod(place, stat.S_IFCHR, 0)  # A whiteout.
    for path, listing in stage.snapshot.folders.items():
        if path and not listing.kinds:  # A mount point, whose lower folder was never searched.
            with changing(stage, f"{stage.snapshot.root}/{path}") as place:
                os.makedirs(place, exist_ok=True)
                os.setxattr(place, "user.overlay.opaque", b"y")


def _await_later_times(root: str, view: View) -> None:
    """An overlay tells a conflict by its time, so on whole seconds a call starts with the next."""
    if (sample_ns := os.stat(root).st_ctime_ns) % 1_000_000_000 == 0:
        wait_past(view.began_ns, sample_ns=sample_ns)

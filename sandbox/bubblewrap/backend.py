"""From a plan to bubblewrap's arguments, and to a sandbox that stands."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from fumehood.frozen import frozen

from ..backend import Sandbox
from ..errors import SandboxError
from ..furnishing import HOSTNAME, shim_file
from ..overlay import Overlay
from ..plan import Kind, Step, Way
from ..seccomp import compiled_filter
from ..site import Site
from ..spec import HOME, OWN_FILES, Limits, Stop
from .cgroup import Cgroup, Parent, find_parents
from .diagnosis import diagnose
from .joiner import Joiner
from .process import Process
from .sandbox import Bubble
from .system import etc_folder, etc_sources, root_protection, system_arguments
from .tripwire import Tripwire

_MOUNT_OVERLAY = next(map(str, Path(__file__).parent.glob("_mount_overlay*.so")), None)
_QUIETLY = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]


class Bubblewrap:
    ways: tuple[Way, ...] = (Way("overlay", layers=True), Way("mirror", layers=False))

    def __init__(self, state: Path, program: str) -> None:
        self._cache, self._program = state / "cache", program
        self._tripwire, self._joiner = Tripwire(), Joiner()

    def close(self) -> None:
        self._tripwire.close()
        self._joiner.close()

    @cached_property
    def _seccomp(self) -> bytes:
        return compiled_filter(self._cache)

    @cached_property
    def _etc_sources(self) -> list[str]:
        return etc_sources()

    @cached_property
    def _cgroups(self) -> dict[Stop, Parent]:
        return find_parents()

    @cached_property
    def mounts_volatile(self) -> bool:
        """Whether `mount_overlay.c` was built, and may make a user namespace."""
        if _MOUNT_OVERLAY is None:
            return False
        try:
            tried = os.posix_spawn(_MOUNT_OVERLAY, [_MOUNT_OVERLAY], {}, file_actions=_QUIETLY)
        except OSError:
            return False
        return os.waitpid(tried, 0)[1] == 0

    def describe(self) -> str:
        command = [self._program, "--version"]
        version = subprocess.run(command, capture_output=True, timeout=10).stdout
        return f"{os.fsdecode(version).strip()} at {self._program}"

    def forget_homes(self) -> None:
        """It keeps none."""

    def holds_memory(self) -> bool:
        return Stop.MEMORY in self._cgroups

    def enforcement(self, limits: Limits) -> dict[Stop, str]:
        with contextlib.closing(Cgroup(self._cgroups, limits)) as cgroup:
            return {limit: f"cgroup v{self._cgroups[limit].version}" for limit in cgroup.holds}

    def explain(self, complaint: str) -> SandboxError:
        return diagnose(complaint, self._program)

    def prepare(self, limits: Limits) -> Callable[[Site], Sandbox]:
        return _Maker(self, etc_folder(self._cache, self._etc_sources, preload=bool(shim_file())))

    def make(self, site: Site, etc: Path) -> Sandbox:
        plan = site.plan
        prefix, for_root = root_protection(self._cache)
        overlays = [stage for stage in site.stages.values() if isinstance(stage, Overlay)]
        if is_mounted := bool(overlays and _MOUNT_OVERLAY and self.mounts_volatile):
            layers = ((o.survey.root, o.folder, o.work, o.merged) for o in overlays)
            prefix += [str(_MOUNT_OVERLAY), *(folder for four in layers for folder in four), "--"]
        _make_mount_points(etc, [step.place for step in plan.steps])
        arguments = ["--hostname", HOSTNAME, *system_arguments(etc), *for_root]
        arguments += ["--bind", str(plan.home), HOME, "--bind", str(plan.tmp), "/tmp"]
        if plan.has_own_files:
            (site.scratch / "own").mkdir()
            arguments += ["--ro-bind", f"{site.scratch}/own", OWN_FILES]
        for step in plan.steps:
            arguments += _arguments(site, step, is_mounted)
        for place in (*plan.places(Kind.HIDDEN), "/"):
            arguments += ["--remount-ro", place]
        arguments += ["--chdir", plan.root]

        def start(stdio: tuple[int, int, int]) -> Process:
            files = {**plan.files, **shim_file()}
            return Process([*prefix, self._program], arguments, files, self._seccomp, stdio)

        limited = plan.limits.memory or plan.limits.processes
        return Bubble(site, start, self._joiner, self._tripwire, self._cgroups if limited else {})


@frozen
class _Maker:
    backend: Bubblewrap
    etc: Path

    def __call__(self, site: Site) -> Sandbox:
        return self.backend.make(site, self.etc)


def _arguments(site: Site, step: Step, is_mounted: bool) -> Iterator[str]:
    match step.kind:
        case Kind.STAGE if isinstance(stage := site.stage_at(step.place), Overlay):
            if is_mounted:
                yield from ("--bind", stage.merged)
            else:
                yield from ("--overlay-src", step.place, "--overlay", stage.folder, stage.work)
        case Kind.STAGE:
            yield from ("--bind", site.source_of(step))
        case Kind.LAYERED:
            yield from ("--overlay-src", site.empty, "--overlay-src", step.place, "--ro-overlay")
        case Kind.STAGED | Kind.BOUND | Kind.MASK:
            yield from ("--ro-bind", site.source_of(step))
        case Kind.HIDDEN | Kind.PIN:
            yield "--tmpfs"
        case Kind.LINK:
            yield from ("--symlink", os.fsdecode(step.content))
    yield step.place


def _make_mount_points(etc: Path, places: list[str]) -> None:
    """/etc is read-only by the time that bubblewrap would make them."""
    for place in places:
        if place.startswith("/etc/") and not any(place.startswith(p + "/") for p in places):
            point = etc / place.removeprefix("/etc/")
            point.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(point):
                point.mkdir() if os.path.isdir(place) else point.touch()

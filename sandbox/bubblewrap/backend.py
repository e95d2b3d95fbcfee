"""The bubblewrap backend: turns a plan into bubblewrap's arguments, and starts the sandbox."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ..backend import Factory, Sandbox
from ..base_system import HOSTNAME, shim_file
from ..errors import SandboxError
from ..plan import MountKind, MountStep, Strategy
from ..process.capacity import Capacity
from ..seccomp import compiled_filter
from ..spec import HOME, OWN_FILES, Limits, Spec, Stop
from ..stage.area import StagingArea
from ..stage.overlay import Overlay
from ..system.copies import SystemCopies, SystemCopy
from ..view.opens import OpenWatcher
from .cgroup import Cgroup, ParentCgroup, find_parents, own_capacity
from .process import BubblewrapProcess
from .sandbox import BubblewrapSandbox, NetworkJoiner
from .system import SystemMounts, root_protection

_MOUNT_OVERLAY = next(map(str, Path(__file__).parent.glob("_mount_overlay*.so")), None)
_QUIETLY = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]


class Bubblewrap:
    """Makes sandboxes from the host's own system, in new namespaces."""

    strategies: tuple[Strategy, ...] = (
        Strategy("overlay", layers=True),
        Strategy("mirror", layers=False),
    )

    def __init__(self, state: Path, program: str) -> None:
        self._cache, self._program = state / "cache", program
        self._open_watcher, self._joiner = OpenWatcher(), NetworkJoiner()
        self.capacity: Capacity = own_capacity()
        self._copies = SystemCopies(self._cache)

    def close(self) -> None:
        self._open_watcher.close()
        self._joiner.close()
        self._copies.close()

    @cached_property
    def _seccomp(self) -> bytes:
        return compiled_filter(self._cache)

    @cached_property
    def _cgroups(self) -> dict[Stop, ParentCgroup]:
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

    def explain(self, stderr: str) -> SandboxError:
        return diagnose(stderr, self._program)

    def prepare(self, spec: Spec) -> Factory:
        copies = self._copies.current(spec)
        return Factory(self._make, copies, lambda path: any(copy.shows(path) for copy in copies))

    def _make(self, area: StagingArea, copies: tuple[SystemCopy, ...]) -> Sandbox:
        plan = area.plan
        prefix, for_root = root_protection(self._cache)
        overlays = [stage for stage in area.stages.values() if isinstance(stage, Overlay)]
        is_mounted = self.mounts_volatile
        system = SystemMounts(copies, plan, area.scratch if is_mounted else None)
        caches = [word for c in area.caches.values() for word in ("--cache", c.folder, c.upper)]
        if is_mounted and (overlays or system.for_helper or caches):
            layers = (f for o in overlays for f in (o.snapshot.root, o.folder, o.work, o.merged))
            prefix += [str(_MOUNT_OVERLAY), *system.for_helper, *caches, *layers, "--"]
        arguments = ["--hostname", HOSTNAME, *system.arguments, *for_root]
        arguments += ["--bind", str(plan.home), HOME, "--bind", str(plan.tmp), "/tmp"]
        if plan.has_own_files:
            (area.scratch / "own").mkdir()
            arguments += ["--ro-bind", f"{area.scratch}/own", OWN_FILES]
        for step in filter(system.takes, plan.steps):
            arguments += _arguments(area, step, is_mounted)
        for place in (*plan.places(MountKind.HIDDEN), *system.to_seal, "/"):
            arguments += ["--remount-ro", place]
        arguments += ["--chdir", plan.root]

        def start(stdio: tuple[int, int, int]) -> BubblewrapProcess:
            program, files = [*prefix, self._program], {**plan.files, **shim_file()}
            return BubblewrapProcess(program, arguments, files, self._seccomp, stdio)

        return BubblewrapSandbox(area, start, self._joiner, self._open_watcher, self._cgroups)


def _arguments(area: StagingArea, step: MountStep, is_mounted: bool) -> Iterator[str]:
    match step.kind:
        case MountKind.STAGE if isinstance(stage := area.stage_at(step.place), Overlay):
            if is_mounted:
                yield from ("--bind", stage.merged)
            else:
                yield from ("--overlay-src", step.place, "--overlay", stage.folder, stage.work)
        case MountKind.STAGE | MountKind.CACHE | MountKind.OWN:
            yield from ("--bind", area.source_of(step))
        case MountKind.LAYERED:
            yield from ("--overlay-src", area.empty, "--overlay-src", step.place, "--ro-overlay")
        case MountKind.STAGED | MountKind.BOUND | MountKind.MASK | MountKind.OWN_READ_ONLY:
            yield from ("--ro-bind", area.source_of(step))
        case MountKind.HIDDEN | MountKind.PIN:
            yield "--tmpfs"
        case MountKind.LINK:
            yield from ("--symlink", os.fsdecode(step.content))
    yield step.place


INSTALL_BUBBLEWRAP = (
    "install it: `sudo apt install bubblewrap`, `sudo dnf install bubblewrap` or "
    "`sudo pacman -S bubblewrap`"
)
_NAMESPACE_WORDS = ("namespace", "uid map", "uid_map", "RTM_NEWADDR", "RTM_NEWLINK", "/ slave")


def diagnose(stderr: str, program: str, root: Path = Path("/")) -> SandboxError:
    """`root` is where the machine's /proc is found."""

    def setting(name: str) -> str:
        try:
            return (root / "proc/sys" / name).read_text().strip()
        except OSError:
            return ""

    said = f"({stderr})"
    on_wsl = "microsoft" in setting("kernel/osrelease").lower()
    if any(word in stderr for word in _NAMESPACE_WORDS):
        if setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
            profile = f"profile bwrap {os.path.realpath(program)} flags=(unconfined) {{ userns, }}"
            return SandboxError(
                f"AppArmor keeps bubblewrap from using a user namespace {said}",
                f"allow that for bubblewrap alone: echo 'abi <abi/4.0>, {profile}' | "
                "sudo tee /etc/apparmor.d/fumehood-bwrap && "
                "sudo apparmor_parser -r /etc/apparmor.d/fumehood-bwrap",
            )
        switches = {"user/max_user_namespaces": 15000, "kernel/unprivileged_userns_clone": 1}
        for name, value in switches.items():
            if setting(name) == "0":
                fix = f"sudo sysctl -w {name.replace('/', '.')}={value}"
                return SandboxError(f"user namespaces are switched off {said}", fix)
        if on_wsl and "WSL2" not in setting("kernel/osrelease"):
            fix = "in Windows, run `wsl --set-version <distribution> 2`"
            return SandboxError(f"WSL 1 has no user namespaces {said}", fix)
        return SandboxError(
            f"this machine or container does not let bubblewrap make its namespaces {said}",
            "start the container with `--security-opt seccomp=unconfined --security-opt "
            "apparmor=unconfined --security-opt systempaths=unconfined`, or run outside it",
        )
    if "mount proc" in stderr:
        return SandboxError(
            f"a fresh /proc cannot be mounted, because parts of this one are covered {said}",
            "start the container with `--security-opt systempaths=unconfined` (Docker) or "
            "`--security-opt unmask=/proc/*` (Podman)",
        )
    if on_wsl and "mount" in stderr:
        return SandboxError(
            f"bubblewrap cannot take over one of WSL's own mounts {said}",
            "keep the workspace in the Linux file system, and take the /mnt/... folders out of "
            "PATH for fumehood (`appendWindowsPath=false` under [interop] in /etc/wsl.conf)",
        )
    if "Unknown option" in stderr:
        return SandboxError(f"this bubblewrap is too old {said}", "install 0.4 or newer")
    return SandboxError(f"the sandbox did not start {said}", "run `fumehood doctor`")

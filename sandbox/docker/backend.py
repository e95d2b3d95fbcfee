"""The Docker backend: the image's system, and the same stage, listeners and seccomp table."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..backend import Factory, OnPull, Sandbox
from ..base_system import etc_files, shim_file
from ..errors import SandboxError
from ..plan import Strategy
from ..process.capacity import Capacity
from ..scratch import write_atomically
from ..seccomp import compiled_filter
from ..spec import Limits, Spec, Stop
from ..stage.area import StagingArea
from .config import INIT, container_config, host_mounts
from .container import Container
from .copy_stage import CopyStage, forget_homes
from .daemon import CLAIM, Daemon, Image, docker_errors

_SHARED = (Strategy("overlay", layers=True), Strategy("mirror", layers=False))
_COPY = Strategy("copy", layers=False, keeps_inodes=False)


class Docker:
    """Makes a fresh container for each call."""

    def __init__(
        self, state: Path, image: str, runtime: str | None, progress: OnPull | None
    ) -> None:
        self._state, self._image, self._runtime, self._progress = state, image, runtime, progress
        self._init_program = _init_program(state / "cache")
        self._seccomp = compiled_filter(state / "cache")
        with contextlib.ExitStack() as stack:
            self.daemon = stack.enter_context(contextlib.closing(Daemon(os.environ)))
            self._check()
            self.capacity = Capacity(self.daemon.info["MemTotal"] or 1 << 40)
            shared = _SHARED if self.daemon.shares_files() else ()
            keeps_inodes = not self.daemon.has_own_kernel(self._runtime)
            own = (strategy._replace(keeps_inodes=keeps_inodes) for strategy in shared)
            self.strategies: tuple[Strategy, ...] = (*own, _COPY)
            self._claim = stack.enter_context(contextlib.closing(self.daemon.claim(state)))
            self._stack = stack.pop_all()
        self._has_pruned_homes = False

    def _check(self) -> None:
        runtimes = self.daemon.info.get("Runtimes") or {}
        # A name with dots is a containerd shim, which newer daemons take without listing it.
        if self._runtime and self._runtime not in runtimes and "." not in self._runtime:
            cause = f"Docker has no runtime {self._runtime}; it has {', '.join(runtimes)}"
            raise SandboxError(cause, "install it, and name it under `runtimes` in daemon.json")
        if not any(option.startswith("name=seccomp") for option in self.daemon.security):
            raise SandboxError("this Docker cannot filter system calls", "use one with seccomp")

    def close(self) -> None:
        self._stack.close()

    def describe(self) -> str:
        daemon, runtime = self.daemon, f", runtime {self._runtime}" if self._runtime else ""
        return f"{daemon.info['ServerVersion']} at {daemon.url}, image {self._image}{runtime}"

    def forget_homes(self) -> None:
        forget_homes(self.daemon, self._state, kept=())

    def holds_memory(self) -> bool:
        return bool(self.daemon.info["MemoryLimit"])

    def _holds_processes(self) -> bool:
        """Under another runtime the cgroup would count that runtime's threads."""
        return bool(self.daemon.info["PidsLimit"]) and not self.daemon.has_own_kernel(self._runtime)

    def enforcement(self, limits: Limits) -> dict[Stop, str]:
        held = {Stop.MEMORY: self.holds_memory(), Stop.PROCESSES: self._holds_processes()}
        return {
            limit: f"cgroup v{self.daemon.info.get('CgroupVersion')}"
            for limit in held
            if held[limit]
        }

    def explain(self, stderr: str) -> SandboxError:
        return SandboxError(stderr, "run `fumehood doctor --backend docker`")

    def prepare(self, spec: Spec) -> Factory:
        limits = spec.limits
        if limits.memory and Stop.MEMORY not in limits.by_default and not self.holds_memory():
            cause = "this Docker has no memory cgroup, so the memory limit cannot be enforced"
            raise SandboxError(cause, "enable it; for a rootless daemon, delegate `memory`")
        return Factory(self._make, self.daemon.image(self._image, self._progress))

    def _make(self, area: StagingArea, image: Image) -> Sandbox:
        plan, labels = area.plan, {CLAIM: self._claim.name}
        etc = etc_files(preload=bool(shim_file()))
        files = {f"/etc/{name}": area.file(name, text.encode()) for name, text in etc.items()}
        files[INIT] = self._init_program
        copy_stage = None
        if plan.strategy.stage == "copy":
            if not self._has_pruned_homes:
                forget_homes(self.daemon, self._state, self._state.glob("homes/*"))
                self._has_pruned_homes = True
            copy_stage = CopyStage(self.daemon, area, image, files, labels, self._state)
        mounts = copy_stage.mounts if copy_stage else host_mounts(area, files, labels)
        # Our other files in /etc can at worst be covered, or cover something.
        places = [place for place in mounts if place == INIT or place not in files]
        refuse_links(self.daemon, image, places, labels, self._state / "cache")
        held = self.enforcement(plan.limits)
        config = container_config(plan, image, mounts, labels, self._runtime, held)
        return Container(self.daemon, area, image, config, copy_stage, self._seccomp)


def _init_program(cache: Path) -> str:
    """A copy that can be run, whatever mode it was installed with, and that no call can reach."""
    for built in Path(__file__).parent.glob("_init*.so"):
        status = built.stat()
        copy = cache / f"init-{status.st_size}-{status.st_mtime_ns}"
        if not copy.exists():
            write_atomically(copy, built.read_bytes())
        copy.chmod(0o555)
        return str(copy)
    cause = "the Docker backend needs a small static program, which was not built at install"
    fix = "install gcc and libc6-dev (Fedora: glibc-static), then fumehood again"
    raise SandboxError(cause, fix)


def refuse_links(
    daemon: Daemon, image: Image, places: Iterable[str], labels: Mapping[str, str], cache: Path
) -> None:
    """An image's id is a digest of its content, so what is learnt of it holds for good.

    By its own symlinks, an image could make a mask miss its file, or replace the init process.
    """
    file, probe = cache / f"image-1-{image.id.rpartition(':')[2]}.json", ""
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
    with docker_errors("look into the image"), contextlib.ExitStack() as stack:
        for place in (tops := set(places)):
            ancestry = [str(path) for path in (*reversed(Path(place).parents), Path(place))][1:]
            for path in (
                ancestry if tops.isdisjoint(ancestry[:-1]) else ()
            ):  # Not below a mount of ours.
                if path not in known:
                    probe = probe or stack.enter_context(daemon.unstarted(image.id, labels))
                    known[path] = daemon.kind_of(probe, path)
                if known[path] == "link":
                    cause = f"the image has a link at {path}, on the way to {place}"
                    raise SandboxError(cause, "use an image that has a plain folder there")
                if known[path] != "folder":
                    break
    if probe:
        write_atomically(file, json.dumps(known).encode())

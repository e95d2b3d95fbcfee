"""The Docker backend: the image's system, and the same stage, doors and seccomp table."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from fumehood.frozen import frozen

from ..backend import OnPull, Sandbox
from ..errors import SandboxError
from ..furnishing import etc_files, shim_file
from ..plan import Way
from ..scratch import write_atomically
from ..seccomp import compiled_filter
from ..site import Site
from ..spec import Limits, Stop
from .config import PORTER, container_config, host_mounts
from .container import Container
from .daemon import CLAIM, Daemon, Image
from .image_links import refuse_links
from .shipping import Shipment, forget_homes

_SHARED = (Way("overlay", layers=True), Way("mirror", layers=False))
_COPY = Way("copy", layers=False)


class Docker:
    def __init__(
        self, state: Path, image: str, runtime: str | None, progress: OnPull | None
    ) -> None:
        self._state, self._image, self._runtime, self._progress = state, image, runtime, progress
        self._porter, self._seccomp = _porter(state / "cache"), compiled_filter(state / "cache")
        with contextlib.ExitStack() as stack:
            self.daemon = stack.enter_context(contextlib.closing(Daemon(os.environ)))
            self._check()
            self.ways: tuple[Way, ...] = (*_SHARED * self.daemon.shares_files(), _COPY)
            self._claim = stack.enter_context(contextlib.closing(self.daemon.claim(state)))
            self._stack = stack.pop_all()
        self._has_shipped = False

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
        daemon, runtime = self.daemon, f", runtime {self._runtime}" * bool(self._runtime)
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
            limit: f"cgroup v{self.daemon.info['CgroupVersion']}" for limit in held if held[limit]
        }

    def explain(self, complaint: str) -> SandboxError:
        return SandboxError(complaint, "run `fumehood doctor --backend docker`")

    def prepare(self, limits: Limits) -> Callable[[Site], Sandbox]:
        if limits.memory and not self.holds_memory():
            cause = "this Docker has no memory cgroup, so the memory limit cannot be enforced"
            raise SandboxError(cause, "enable it; for a rootless daemon, delegate `memory`")
        return _Maker(self, self.daemon.image(self._image, self._progress))

    def make(self, site: Site, image: Image) -> Sandbox:
        plan, labels = site.plan, {CLAIM: self._claim.name}
        etc = etc_files(preload=plan.way.stage == "overlay" and bool(shim_file()))
        files = {f"/etc/{name}": site.file(name, text.encode()) for name, text in etc.items()}
        files[PORTER] = self._porter
        shipment = None
        if plan.way.stage == "copy":
            if not self._has_shipped:
                forget_homes(self.daemon, self._state, self._state.glob("homes/*"))
                self._has_shipped = True
            shipment = Shipment(self.daemon, site, image, files, labels, self._state)
        mounts = shipment.mounts if shipment else host_mounts(site, files, labels)
        # Our other files in /etc can at worst be covered, or cover something.
        places = [place for place in mounts if place == PORTER or place not in files]
        refuse_links(self.daemon, image, places, labels, self._state / "cache")
        config = container_config(
            plan, image, mounts, labels, self._runtime, holds_processes=self._holds_processes()
        )
        return Container(self.daemon, site, image, config, shipment, self._seccomp)


@frozen
class _Maker:
    backend: Docker
    image: Image

    def __call__(self, site: Site) -> Sandbox:
        return self.backend.make(site, self.image)


def _porter(cache: Path) -> str:
    """A copy that can be run, whatever mode it was installed with, and that no call can reach."""
    for built in Path(__file__).parent.glob("_porter*.so"):
        status = built.stat()
        copy = cache / f"porter-{status.st_size}-{status.st_mtime_ns}"
        if not copy.exists():
            write_atomically(copy, built.read_bytes())
        copy.chmod(0o555)
        return str(copy)
    cause = "the Docker backend needs a small static program, which was not built at install"
    raise SandboxError(
        cause, "install gcc and libc6-dev (Fedora: glibc-static), then fumehood again"
    )

"""Clearing away what a killed fumehood has left: containers, volumes, cgroups and stages.

Kept files that have reached their age go too.
"""

import contextlib
import time
from pathlib import Path

from .bubblewrap.cgroup import sweep_cgroups
from .errors import SandboxError
from .kept_files import forget_kept_files
from .scratch import abandoned, remove, sweep

MEMORY = Path("/dev/shm")
_RETRY_SECONDS = 600


def sweep_all(state: Path) -> None:
    """Whatever cannot go now goes next time."""
    forget_kept_files(state)
    for claim in abandoned(state / "containers"):
        with contextlib.suppress(SandboxError, OSError):
            # A daemon that is away must not hold up every command.
            tried = claim / "tried"
            if not tried.exists() or tried.stat().st_mtime < time.time() - _RETRY_SECONDS:
                from .docker.daemon import sweep_claim  # The SDK is slow to import.

                tried.touch()
                sweep_claim(claim)
                remove(claim)
    # A conversation's /tmp is among these, so if none is left, no fumehood has died.
    if sum(map(sweep, (state / "scratch", state / "cache", MEMORY))):
        sweep_cgroups()

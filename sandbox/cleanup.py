"""Removing what a killed fumehood has left: containers, volumes, cgroups and stages.

Kept files that have reached their age go too.
"""

import contextlib
import time
from pathlib import Path

from .bubblewrap.cgroup import sweep_cgroups
from .errors import SandboxError
from .scratch import abandoned, remove, sweep
from .stage.kept_files import forget_kept_files

MEMORY = Path("/dev/shm")
_RETRY_SECONDS = 600


def sweep_all(state: Path) -> None:
    """What cannot be removed now is tried again next time."""
    forget_kept_files(state)
    for claim in abandoned(state / "containers"):
        with contextlib.suppress(SandboxError, OSError):
            # An unreachable daemon must not hold up every command.
            tried = claim / "tried"
            if not tried.exists() or tried.stat().st_mtime < time.time() - _RETRY_SECONDS:
                from .docker.daemon import sweep_claim  # The SDK is slow to import.

                tried.touch()
                sweep_claim(claim)
                remove(claim)
    # A conversation's /tmp is among these, so if none is left, no fumehood has died.
    if sum(map(sweep, (state / "scratch", state / "cache", MEMORY))):
        sweep_cgroups()

"""The user's PATH, filtered so that no program is run from the workspace."""

import os
from pathlib import Path

from fumehood.runtime.host.programs import SYSTEM_PATH
from fumehood.sandbox import within


def path_outside(workspace: str) -> str:
    """Without the folders that lie in the workspace, or are reached through it."""

    def is_outside(folder: Path) -> bool:
        steps = (folder, *folder.parents)
        return not any(within(os.path.realpath(step), workspace) for step in steps)

    named = (f for f in os.environ.get("PATH", "").split(":") if f.startswith("/"))
    kept = (f for f in named if f in SYSTEM_PATH or is_outside(Path(f)))
    return ":".join(dict.fromkeys((*kept, *SYSTEM_PATH)))

"""Finding the programs that fumehood itself runs on the host."""

import os
from pathlib import Path

from fumehood.real_path import real_path
from fumehood.sandbox import within

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


def _program_in(folder: str, name: str) -> str | None:
    """As `shutil.which`, whose module is slow to import."""
    path = name if "/" in name else os.path.join(folder, name)
    return path if os.access(path, os.X_OK) and not os.path.isdir(path) else None


def find_program(name: str, workspace: str, first: tuple[str, ...] = ()) -> str | None:
    """From PATH, but never from the workspace: an active venv would let a call plant one."""
    for folder in (*first, *os.environ.get("PATH", os.defpath).split(":")):
        found = _program_in(folder, name) if folder.startswith("/") else None
        places = (found, real_path(folder), real_path(found)) if found else ()
        if found and (folder in SYSTEM_PATH or not any(within(p, workspace) for p in places)):
            return found
    return None


def path_outside(workspace: str) -> str:
    """The user's PATH without the folders that lie in the workspace, or are reached through it."""

    def is_outside(folder: Path) -> bool:
        steps = (folder, *folder.parents)
        return not any(within(real_path(step), workspace) for step in steps)

    named = (f for f in os.environ.get("PATH", "").split(":") if f.startswith("/"))
    kept = (f for f in named if f in SYSTEM_PATH or is_outside(Path(f)))
    return ":".join(dict.fromkeys((*kept, *SYSTEM_PATH)))

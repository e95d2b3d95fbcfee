"""Finding the programs that fumehood itself runs on the host."""

import os
import shutil

from fumehood.sandbox import within

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


def find_program(name: str, workspace: str, first: tuple[str, ...] = ()) -> str | None:
    """From PATH, but never from the workspace: an active venv would let a call plant one."""
    for folder in (*first, *os.environ.get("PATH", os.defpath).split(":")):
        found = shutil.which(name, path=folder) if folder.startswith("/") else None
        places = (found, os.path.realpath(folder), os.path.realpath(found)) if found else ()
        if found and (folder in SYSTEM_PATH or not any(within(p, workspace) for p in places)):
            return found
    return None

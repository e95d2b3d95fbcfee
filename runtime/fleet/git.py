"""git, on a repository that is ours, with nobody's settings."""

import subprocess
from pathlib import Path
from typing import IO

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

_SECONDS = 600


def plain_git(
    program: str,
    folder: Path,
    *words: str,
    given: bytes = b"",
    fine: tuple[int, ...] = (0,),
    into: IO[bytes] | None = None,
    **variables: str,
) -> bytes:
    """`folder` is the git folder. With no HOME, only its own settings are read."""
    command = [program, "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *words]
    variables |= {"GIT_DIR": str(folder), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    variables |= {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
    try:
        done = subprocess.run(
            command,
            cwd=variables.get("GIT_WORK_TREE", folder.parent),
            env=variables,
            input=given,
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=_SECONDS,
            process_group=0,  # Ctrl-C lets a worker's jobs finish.
        )
    except subprocess.TimeoutExpired:
        raise FumehoodError(f"git {words[0]} took over {_SECONDS} s", Outcome.TIMEOUT) from None
    if done.returncode not in fine:
        said = " ".join(done.stderr[:1000].decode(errors="replace").split())
        raise FumehoodError(f"git {words[0]} failed: {said}", Outcome.FAILED)
    return done.stdout or b""

"""Running the host's git."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import IO


def isolated(git_dir: str | os.PathLike[str]) -> dict[str, str]:
    """A whole environment, in which git reads only that folder's settings and uses no network."""
    return {
        "GIT_DIR": os.fspath(git_dir),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_ALLOW_PROTOCOL": "none",
    }


def run_git(
    command: Sequence[str | os.PathLike[str]],
    environment: Mapping[str, str],
    *,
    cwd: str | os.PathLike[str] | None,
    timeout: float | None,
    stdin: bytes = b"",
    stdout: IO[bytes] | None = None,
    keep_stderr: bool = True,
    process_group: int | None = None,
    on_start: Callable[[int], None] | None = None,
) -> "subprocess.CompletedProcess[bytes]":
    """Raises `TimeoutError`. `on_start` is given git's process id before git is given its input."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        stdin=pipe,
        stdout=stdout or pipe,
        stderr=pipe if keep_stderr else subprocess.DEVNULL,
        process_group=process_group,
    ) as git:
        try:
            if on_start:
                on_start(git.pid)
            output, errors = git.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            git.kill()
    return subprocess.CompletedProcess(command, git.returncode, output or b"", errors or b"")

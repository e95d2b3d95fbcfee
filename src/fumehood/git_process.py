"""Running the host's git: to its end, or for as long as a block reads from it."""

import os
import select
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

GitProcess = subprocess.Popen[bytes]
GitResult = subprocess.CompletedProcess[bytes]


def isolated(git_dir: str | Path) -> dict[str, str]:
    """A whole environment, in which git reads only that folder's settings and uses no network."""
    return {
        "GIT_DIR": os.fspath(git_dir),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_ALLOW_PROTOCOL": "none",
    }


def run_git(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    *,
    cwd: str | Path | None,
    timeout: float | None,
    stdin: bytes = b"",
    stdout: IO[bytes] | None = None,
    keep_stderr: bool = True,
    process_group: int | None = None,
    on_start: Callable[[int], None] | None = None,
) -> GitResult:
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


@contextmanager
def start_git(
    command: Sequence[str | Path],
    folder: Path,
    environment: Mapping[str, str],
    log: str | Path = os.devnull,
    *,
    piped: bool = True,
) -> Iterator[GitProcess]:
    """Run git until the block ends. Its stderr goes to `log`, as does its stdout unless `piped`."""
    with open(log, "wb") as file:
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, None)
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=stdin, stdout=stdout or file, stderr=file
        )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)


def _kill_tree(pid: int) -> None:
    """Kill git and its helpers. They share our process group, so as to prompt on the terminal."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, handle := os.pidfd_open(pid))
        try:
            signal.pidfd_send_signal(handle, signal.SIGSTOP)
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in children.read_text().split():
                    _kill_tree(int(child))
        finally:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            (waiter := select.poll()).register(handle, select.POLLIN)
            waiter.poll()

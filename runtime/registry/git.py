"""The one place where the registry starts git."""

import os
import select
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

GitProcess = subprocess.Popen[bytes]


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

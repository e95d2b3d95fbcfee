"""A bubblewrap sandbox's command as a job: `supervisor.c` reports it, and `freeze.py` holds it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import SandboxError
from ..process.pipes import is_readable
from .process import BubblewrapProcess


class BubblewrapJob:
    """Implements `Job` for bubblewrap."""

    def __init__(self, process: BubblewrapProcess) -> None:
        self._process, self.fd = process, process.control_fd
        self.can_report = process.is_supervised
        self.starts_in_foreground: bool | None = None

    def reports(self) -> bytes | None:
        return self._process.reports()

    def ask_input_use(self) -> None:
        self._process.order(b"?")

    def resume(self, in_foreground: bool) -> None:
        self._process.order(b"F" if in_foreground else b"B")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[Callable[[], bool]]:
        with contextlib.ExitStack() as stack:
            try:
                proc = os.open(f"/proc/{self._process.pid}/root/proc", os.O_DIRECTORY)
                stack.callback(os.close, proc)
                if is_readable(self._process.fd):  # Its pid may be another process's by now.
                    raise SandboxError("the command has ended")
                guard = stack.enter_context(_start_guard(proc))
            except OSError as error:
                raise SandboxError(f"the sandbox cannot be frozen: {error}") from None
            if not guard.stdout or guard.stdout.read(1) != b"F":
                raise SandboxError("the sandbox's processes do not stay stopped")

            def has_stayed_frozen() -> bool:
                guard.communicate()
                return guard.returncode == 0

            yield has_stayed_frozen


def _start_guard(proc: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", str(Path(__file__).with_name("freeze.py")), str(proc)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=[proc],
        env={},
        start_new_session=True,  # It must not stop with our job.
    )

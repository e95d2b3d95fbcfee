"""Running the command that prints a secret, outside every sandbox.

Guarantees: it starts in `/`, with no input and no terminal; its time, its output and how often it
runs are bounded; what it prints is kept in memory only; and no error repeats any of that.
"""

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from fumehood.frozen import frozen

from .credential import Credential, aws_key, from_output
from .errors import CredentialError, StoreError

SECONDS = 60
MAX_OUTPUT = 64 << 10
RUNS_A_MINUTE = 10
_EARLY_SECONDS = 60  # So that a value does not expire on its way.


@frozen
class Launch:
    """How a command is run."""

    environ: Mapping[str, str]
    seconds: float
    is_abandoned: Callable[[], bool] = bool
    shows_errors: bool = False
    """Its standard error is ours. It may hold the value, so this is only for the person."""


class SecretCommand:
    """One secret's command, and the value that it last gave in this process."""

    def __init__(self, name: str, line: str, *, aws: bool) -> None:
        self._line, self._parse = line, aws_key if aws else from_output
        self._fix = f"`fumehood secret check {name}` shows what it says"
        self._last: tuple[Credential, float] | None = None  # With when to renew it.
        self._runs: deque[float] = deque(maxlen=RUNS_A_MINUTE)
        self._lock = threading.Lock()

    def current(self) -> Credential | None:
        """None if the command has to run first."""
        last = self._last
        return last[0] if last and (time.time() < last[1] or self._is_at_limit()) else None

    def fetch(self, launch: Launch, on_new: Callable[[Credential], None]) -> Credential:
        """Calls that need it together share one run. None of them gets it before `on_new`."""
        with self._lock:
            if found := self.current():
                return found
            if self._is_at_limit():
                raise StoreError(
                    f"its command has run {RUNS_A_MINUTE} times in a minute", self._fix
                )
            self._runs.append(time.monotonic())
            self._last = None
            try:
                found = self._parse(_output(self._line, launch).decode("utf-8-sig"))
            except UnicodeDecodeError:
                raise StoreError("its command's output is not UTF-8 text", self._fix) from None
            except CredentialError as error:
                raise StoreError(f"its command's output is no use: {error}", self._fix) from None
            except OSError as error:
                raise StoreError(f"its command {error.strerror or error}", self._fix) from None
            on_new(found)
            self.keep(found)
            return found

    def keep(self, credential: Credential) -> None:
        early = min(_EARLY_SECONDS, max(credential.expires - time.time(), 0) / 2)
        self._last = credential, credential.expires - early

    def reject(self, credential: Credential) -> None:
        """A late answer about an earlier value changes nothing."""
        if (last := self._last) and last[0] is credential:
            self._last = credential, 0

    def _is_at_limit(self) -> bool:
        return len(self._runs) == RUNS_A_MINUTE and time.monotonic() - self._runs[0] < 60


def _output(line: str, launch: Launch) -> bytes:
    with subprocess.Popen(
        ["/bin/sh", "-c", line],
        cwd="/",
        env=launch.environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if launch.shows_errors else subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            output = _read(process, launch)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode == 127:
        raise OSError("names a program that is not on the PATH, outside the workspace")
    if process.returncode:
        raise OSError(f"failed with status {process.returncode}")
    if not output.strip():
        raise OSError("printed nothing")
    return output


def _read(process: subprocess.Popen[bytes], launch: Launch) -> bytes:
    """Until it has exited: an agent that it starts may keep the pipe open for good."""
    assert process.stdout
    output, deadline = b"", time.monotonic() + launch.seconds
    pipe = select.poll()
    pipe.register(process.stdout, select.POLLIN)
    while time.monotonic() < deadline:
        has_exited = process.poll() is not None
        is_ready = pipe.poll(0 if has_exited else 20)
        if data := os.read(process.stdout.fileno(), MAX_OUTPUT) if is_ready else b"":
            if len(output := output + data) > MAX_OUTPUT:
                raise OSError(f"printed over {MAX_OUTPUT >> 10} KiB")
        elif has_exited:
            return output
        elif launch.is_abandoned():
            raise OSError("was ended with the call")
        elif is_ready:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    raise OSError(f"was ended after {launch.seconds:g} seconds; it may have waited for an answer")

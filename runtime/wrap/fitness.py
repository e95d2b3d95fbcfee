"""Remembering that `doctor` has found an installed program not to fit."""

import contextlib
import hashlib
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.sandbox.scratch import write_atomically


def _file(state: Path, executable: Path) -> Path:
    """An update of the program, or of this package, starts afresh."""
    statuses = (path.stat() for path in (executable, Path(__file__)))
    identity = ascii([executable, *((s.st_size, s.st_mtime_ns) for s in statuses)])
    return state / "cache" / f"misfit-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


def record_fit(state: Path, executable: Path, cause: str | None) -> None:
    if cause is None:
        _file(state, executable).unlink(missing_ok=True)
    else:
        write_atomically(_file(state, executable), cause.encode())


def check_fit(state: Path, executable: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        cause = _file(state, executable).read_text()
        fix = "update fumehood, or go back to an earlier version of it; then run `fumehood doctor`"
        raise FumehoodError(f"{executable} cannot be wrapped: {cause}", Outcome.FAILED, fix)

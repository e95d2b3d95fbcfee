"""The one error that programs see."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood.credentials import CredentialError, StoreError
from fumehood.policy import PolicyError
from fumehood.rollback import BusyError, ConflictError, NoCheckpointError, RollbackError
from fumehood.sandbox import SandboxError

from .result import Outcome, Result, listed


class FumehoodError(Exception):
    """Says what happened, and in `fix` what to do. The workspace is as it was."""

    def __init__(self, message: str, outcome: Outcome = Outcome.INVALID, fix: str = "") -> None:
        super().__init__(message)
        self.outcome = outcome
        self.fix = fix

    @property
    def result(self) -> Result:
        hints = (("fix", self.fix),) if self.fix else ()
        return Result(outcome=self.outcome, message=str(self), hints=hints)


@contextmanager
def explained() -> Iterator[None]:
    """Turns what the rooms and the system raise into a `FumehoodError`."""
    try:
        yield
    except StoreError as error:
        raise FumehoodError(str(error), Outcome.FAILED, error.fix) from error
    except (PolicyError, NoCheckpointError, CredentialError) as error:
        raise FumehoodError(str(error)) from error
    except SandboxError as error:
        raise FumehoodError(error.cause, Outcome.FAILED, error.fix) from error
    except ConflictError as error:
        message = f"{listed(error.paths, 10)} changed since, in a way that cannot be merged."
        fix = "undo later checkpoints first, or move your version aside, and try again"
        raise FumehoodError(f"{message} Nothing was touched.", Outcome.REFUSED, fix) from error
    except BusyError as error:
        message = f"another program has {listed(error.paths, 10)} open for writing."
        fix = "close that program, and try again"
        raise FumehoodError(f"{message} Nothing was touched.", Outcome.REFUSED, fix) from error
    except RollbackError as error:
        raise FumehoodError(str(error), Outcome.FAILED) from error
    except sqlite3.Error as error:
        fix = "see that FUMEHOOD_HOME has free space, and is not damaged"
        raise FumehoodError(f"fumehood's database failed: {error}", Outcome.FAILED, fix) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f": {error.filename}" if isinstance(error.filename, str) else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "free some space; `fumehood gc` may help" if full else ""
        raise FumehoodError(f"{error.strerror or error}{place}", Outcome.FAILED, fix) from error

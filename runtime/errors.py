"""The one error that programs see."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood.credentials import CredentialError, StoreError
from fumehood.policy import PolicyError
from fumehood.rollback import BusyError, ConflictError, NoCheckpointError, RollbackError
from fumehood.sandbox import SandboxError

from .result import Outcome, Result, listed

FREE_SPACE = (
    "free some space: `fumehood gc` drops old state, and with `--keep-days 0` all undo history"
)
_MAKE_WRITABLE = "see that it and its folder are yours, and that their modes let you use them"
_FIXES = {
    errno.ENOSPC: FREE_SPACE,
    errno.EDQUOT: FREE_SPACE,
    errno.EACCES: _MAKE_WRITABLE,
    errno.EROFS: "mount it writable; or, if it is fumehood's state, set FUMEHOOD_HOME elsewhere",
}
# By SQLite's primary result code.
_DATABASE_FIXES = {
    sqlite3.SQLITE_FULL: FREE_SPACE,
    sqlite3.SQLITE_IOERR: f"if its disk is full, {FREE_SPACE}",
    sqlite3.SQLITE_BUSY: "close the program that keeps it locked",
    sqlite3.SQLITE_CANTOPEN: _MAKE_WRITABLE,
    sqlite3.SQLITE_READONLY: _MAKE_WRITABLE,
}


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
        raise _database_failure(error) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f": {error.filename}" if isinstance(error.filename, str) else ""
        fix = _FIXES.get(error.errno or 0, "")
        raise FumehoodError(f"{error.strerror or error}{place}", Outcome.FAILED, fix) from error


def _database_failure(error: sqlite3.Error) -> FumehoodError:
    path, code = getattr(error, "__notes__", [""])[0], getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_foreign = str(error).startswith("no such table") or str(error).endswith("already exists")
    if path and (is_foreign or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)):
        return damaged_database(path, str(error))
    fix = _DATABASE_FIXES.get(code, "run `fumehood doctor`, which checks each store")
    return FumehoodError(f"{path or 'a store'} cannot be used: {error}", Outcome.FAILED, fix)


def damaged_database(path: str, cause: str) -> FumehoodError:
    name = os.path.basename(path)
    fix = f"restore it from a backup; or move {name}* away, and fumehood starts without its records"
    return FumehoodError(f"{path} is damaged: {cause}", Outcome.FAILED, fix)

"""What can go wrong in this package. After any of these, the workspace is as it was."""

from collections.abc import Iterable


class RollbackError(Exception):
    """The store or the workspace could not be read or written."""


class NoCheckpointError(RollbackError):
    """There is no such checkpoint, or nothing to undo or redo."""


class ConflictError(RollbackError):
    """These paths are not as the changes expect them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = tuple(paths)
        super().__init__(f"changed in the meantime: {', '.join(self.paths[:10])}")


class BusyError(RollbackError):
    """A program has these paths open for writing, and would lose what it writes next."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = tuple(paths)
        super().__init__(f"open for writing in another program: {', '.join(self.paths[:10])}")

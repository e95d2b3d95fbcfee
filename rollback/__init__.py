"""Apply changes atomically; checkpoints; undo."""

from .change import Change, Entry, Kind, Workspace, ancestors_of, is_folder
from .errors import ConflictError, NoCheckpointError, RollbackError
from .files import open_file
from .git_objects import is_git_object
from .history import DEFAULT_CAP, History, Reversal, Stage
from .ledger import SCHEMA, Checkpoint
from .tree import Tree

__all__ = [
    "DEFAULT_CAP",
    "SCHEMA",
    "Change",
    "Checkpoint",
    "ConflictError",
    "Entry",
    "History",
    "Kind",
    "NoCheckpointError",
    "Reversal",
    "RollbackError",
    "Stage",
    "Tree",
    "Workspace",
    "ancestors_of",
    "is_folder",
    "is_git_object",
    "open_file",
]

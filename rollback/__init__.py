"""Apply changes atomically; checkpoints; undo."""

from .apply.obstacles import find_obstacles, is_never_overwritten
from .change import (
    Change,
    Entry,
    Kind,
    Workspace,
    ancestors_of,
    folders_above,
    in_order,
    is_file,
    is_folder,
    with_xattrs_of,
)
from .changesets import ChangeSet
from .databases import SIDE_FILES, database_of, files_of, was_only_read
from .errors import BusyError, ConflictError, NoCheckpointError, RollbackError
from .files import open_file
from .git_data import is_git_object
from .history import DEFAULT_CAP, History
from .store.authors import AuthoredFile
from .store.checkpoints import SCHEMA, Checkpoint, Recoverable
from .store.locks import EVERYTHING
from .store.manifest import Manifest
from .store.objects import Source
from .syscalls import folder_identity
from .tree import Tree

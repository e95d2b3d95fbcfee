"""Where skills come from: a folder, an archive or a git repository. None of it is ever run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fumehood.runtime.skills.installed.database import Origin

from .location import checked_origin, origin_of
from .tree import SourceTree, TooLargeError, folder_tree


@contextmanager
def open_source(origin: Origin, scratch: Path, state: Path, workspace: str) -> Iterator[SourceTree]:
    """Open a source, at the origin's commit if it has one. `scratch` is an empty folder."""
    origin = checked_origin(origin)
    with ExitStack() as stack:
        if origin.via == "git":
            from .repository import git_tree

            yield git_tree(origin, scratch, workspace, stack)
        elif origin.via == "archive":
            from .archive import archive_tree

            yield archive_tree(origin.location, scratch, stack)
        else:
            yield folder_tree(origin.location, str(state))

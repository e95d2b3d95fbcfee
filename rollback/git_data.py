"""What applying and undoing know about the user's own repositories.

Git shares objects between commits. If the user has gone on working in a repository, something
of theirs may now rest on an object that the call added, and removing it would break that.
Objects that nothing refers to are harmless, and git prunes them itself.
"""

import os
import re
from collections.abc import Sequence

from fumehood.lazy_regex import lazy_regex

from .change import Change, Workspace

_OBJECT = lazy_regex(r"((?:.*/)?\.git(?:/modules/.+)?)/objects/.+", re.DOTALL)
_REF = lazy_regex(
    r"((?:.*/)?\.git(?:/modules/.+?)??)(?:/worktrees/[^/]+)?/(?:logs/)?"
    r"(?:HEAD|packed-refs|reftable/.+|refs/(?!remotes/).+)",
    re.DOTALL,
)


def is_git_object(path: str) -> bool:
    return ".git/" in path and _OBJECT.fullmatch(path) is not None


def repository_of_ref(path: str) -> str | None:
    """The git folder, if this file says which commits the user has."""
    found = _REF.fullmatch(path) if ".git/" in path else None
    return found[1] if found else None


def objects_in_use(changes: Sequence[Change], workspace: Workspace, since_ns: int) -> set[str]:
    """Those of the objects that `changes` would remove which must stay."""
    by_repository: dict[str, list[str]] = {}
    for change in changes:
        is_removed_from_git = change.after is None and ".git/" in change.path
        if is_removed_from_git and (found := _OBJECT.fullmatch(change.path)):
            by_repository.setdefault(found[1], []).append(change.path)
    ours = {workspace.locate(change.path) for change in changes if by_repository}
    return {
        path
        for git_dir, paths in by_repository.items()
        if _used_since(workspace.locate(git_dir + "/"), ours, since_ns)
        # Git freshens the time of an object that it would have written again.
        or any(_newer(workspace.locate(path), since_ns) for path in paths)
        for path in paths
    }


def _used_since(git_dir: str, ours: set[str], since_ns: int) -> bool:
    for folder, folders, files in os.walk(git_dir):
        folders[:] = [name for name in folders if name not in ("objects", "hooks", "lfs")]
        paths = (os.path.join(folder, name) for name in files if name != "index")
        if any(path not in ours and _newer(path, since_ns) for path in paths):
            return True
    return False


def _newer(path: str, since_ns: int) -> bool:
    return os.path.isfile(path) and os.lstat(path).st_mtime_ns > since_ns

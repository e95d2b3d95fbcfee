"""What would make applying or undoing lose somebody else's work, although no path conflicts."""

from fumehood.frozen import frozen
from fumehood.progress import counted

from ..change import is_file
from ..databases import SIDE_FILES, database_of, files_of
from ..git_data import objects_in_use, repository_of_ref
from ..store.manifest import Manifest, moves_of
from ..tree import Tree


@frozen
class Obstacles:
    """The paths that stop an apply."""

    busy: tuple[str, ...]
    """Files that a program has open for writing. It would go on writing to the replaced file."""
    stale: tuple[str, ...]
    """Git data and databases that have moved on, so that the changes no longer fit them."""


def is_never_overwritten(path: str, tree: Tree) -> bool:
    """No diff would tell a person what overwriting a git ref or a database loses."""
    return bool(repository_of_ref(path) or database_of(path, tree))


def find_obstacles(manifest: Manifest) -> Obstacles:
    changes, since_ns = manifest.changes, manifest.since_ns
    replaced = [c.path for c in changes if is_file(c.before) and not c.in_place]
    stale = set[str]()
    with Tree(manifest.workspace) as tree:
        with counted("looking for open files", replaced) as paths:
            busy = [path for path in paths if tree.has_writer(path)]
        tops = (move.top for move in moves_of(changes))
        files = {top.path for top in tops if is_file(top.before) or is_file(top.after)}
        related = {other for file in files for other in _related_files(file, tree)}
        for path in sorted(related - files):
            if (status := tree.status(path)) is None:
                continue
            if not repository_of_ref(path) and tree.has_writer(path):
                busy.append(path)
            elif status.st_size and 0 < since_ns < status.st_mtime_ns and path[-4:] != "-shm":
                stale.add(path)
    if since_ns:
        stale |= objects_in_use(changes, manifest.workspace, since_ns)
    return Obstacles(tuple(busy), tuple(sorted(stale)))


def _related_files(path: str, tree: Tree) -> list[str]:
    """The files whose content this one's meaning depends on."""
    if repository := repository_of_ref(path):
        return [f"{repository}/packed-refs"] if "/refs/" in path else []
    has_side_file = path.endswith(SIDE_FILES) or any(tree.status(path + end) for end in SIDE_FILES)
    database = database_of(path, tree) if has_side_file else None
    return files_of(database) if database else []

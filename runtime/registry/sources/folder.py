"""A folder as a source."""

import os
import stat
from collections.abc import Iterator
from functools import partial

from fumehood.rollback.files import open_file
from fumehood.runtime.errors import FumehoodError

from .tree import CHUNK, File, Tree


def folder_tree(top: str, state: str) -> Tree:
    """Sockets and the like are no part of a skill, and neither is fumehood's state."""
    if not os.path.isdir(top):
        raise FumehoodError(f"there is no folder at {top}")
    tree, pending = Tree(top, os.path.basename(top), mixed=True), [""]
    while pending:
        below = pending.pop()
        with os.scandir(os.path.join(top, below)) as entries:
            for entry in entries:
                path, status = below + entry.name, entry.stat(follow_symlinks=False)
                if stat.S_ISLNK(status.st_mode):
                    tree.add(path, os.readlink(entry.path))
                elif stat.S_ISREG(status.st_mode):
                    executable = bool(status.st_mode & stat.S_IXUSR)
                    tree.add(path, File(status.st_size, executable, partial(_read, entry.path)))
                elif stat.S_ISDIR(status.st_mode) and entry.path != state:
                    tree.add(path, None)
                    pending += [f"{path}/"] * (path in tree.folders)
    return tree


def _read(path: str) -> Iterator[bytes]:
    with open_file(path) as file:
        yield from iter(partial(file.read, CHUNK), b"")

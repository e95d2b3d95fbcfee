"""What both kinds of stage have in common.

A stage is hostile input. It is read only after the last process of its call is dead.
"""

import os
import stat
from collections.abc import Iterator
from typing import Protocol

from .errors import SandboxError
from .survey import MAX_PATH, Survey, is_too_long, join

MAX_DEPTH = 200

Touched = dict[str, os.stat_result | None]
"""The paths that may have changed, each with its state in the stage; None if it was removed."""


class Stage(Protocol):
    """A writable stand-in for one tree of the host."""

    folder: str
    """Where the staged files are."""
    survey: Survey

    def source_of(self, path: str) -> str:
        """Where to mount an absolute path within the tree from, to show it read-only."""

    def make_folder(self, path: str) -> None:
        """Make a folder of the tree exist under `folder`, ready to be written to."""

    def touched(self) -> Touched: ...

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        """Whether the host's file is no longer the one that the call was shown."""

    def close(self) -> None: ...


def check_depth(folder: str, known: Survey) -> None:
    too_far = folder.count("/") >= MAX_DEPTH or is_too_long(known.root, folder)
    if too_far and folder not in known.folders and folder not in known.shut:
        raise SandboxError(
            f"the call made a path of more than {MAX_DEPTH} folders or {MAX_PATH} bytes"
        )


def walk(root: str, known: Survey) -> Iterator[tuple[str, dict[str, os.stat_result]]]:
    """Each folder of a stage, parents first, with the state of each name in it."""
    pending = [("", os.lstat(root))]
    while pending:
        folder, status = pending.pop()
        if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"{root}/{folder}", stat.S_IRWXU)
        check_depth(folder, known)
        fd = os.open(f"{root}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = {name: os.lstat(name, dir_fd=fd) for name in os.listdir(fd)}
        finally:
            os.close(fd)
        yield folder, names
        pending += [(join(folder, n), s) for n, s in names.items() if stat.S_ISDIR(s.st_mode)]

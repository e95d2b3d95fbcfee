"""Finding the other names of hidden files, which must be hidden too."""

import contextlib
import os

from .snapshot import TreeSnapshot


class HardLinks:
    """Searches a tree only if a hidden file has several names, and once for each snapshot."""

    def __init__(self) -> None:
        self._last: tuple[TreeSnapshot, set[tuple[int, int]], list[str]] | None = None

    def of_hidden(self, tree: TreeSnapshot) -> list[str]:
        """The absolute paths of the visible files that share an inode with a hidden one."""
        linked = set()
        for path in tree.of_kind("F"):
            with contextlib.suppress(OSError):
                status = os.lstat(f"{tree.root}/{path}")
                if status.st_nlink > 1 and status.st_size:
                    linked.add((status.st_dev, status.st_ino))
        if not linked:
            return []
        last = self._last
        if last is None or last[0] is not tree or last[1] != linked:
            self._last = last = tree, linked, _names_of(tree, linked)
        return last[2]


def _names_of(tree: TreeSnapshot, files: set[tuple[int, int]]) -> list[str]:
    inodes, found = {inode for _, inode in files}, []
    for folder, listing in tree.folders.items():
        with contextlib.suppress(OSError), os.scandir(os.path.join(tree.root, folder)) as entries:
            for entry in entries:
                is_visible = listing.kinds.get(entry.name) == "f"
                if is_visible and entry.inode() in inodes:
                    status = entry.stat(follow_symlinks=False)
                    found += [entry.path] if (status.st_dev, status.st_ino) in files else []
    return found

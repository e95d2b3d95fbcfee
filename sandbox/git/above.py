"""The working tree above a workspace that is a subfolder of a repository.

Its tracked files get a stage of their own, so that git finds them, and so that any change to
them shows. Guarantees: that stage is never applied; and it has no untracked file, unless the
policy allows reading the whole folder.
"""

import os
from collections.abc import Collection
from functools import cached_property

from fumehood.rollback.change import folders_above

from ..spec import within
from ..view.snapshot import Listing, TreeSnapshot, join
from .spec import Above

ABOVE = "../"
"""The key of this tree among those of a view."""
_ALWAYS_READ = (".gitignore", ".gitattributes")  # Whether they are tracked or not.


class TreeAbove:
    """Chooses which paths of the enclosing working tree a sandbox has."""

    def __init__(self, above: Above, mounted: Collection[str]) -> None:
        """`mounted` has the absolute paths at which something else is shown."""
        self._above, top = above, above.top
        below = (path for path in mounted if path != top and within(path, top))
        self.mount_points = frozenset(path[len(top) + 1 :] for path in below)
        shown = above.shows_untracked or above.tracked.digest
        self.key = ascii((above.key, shown, sorted(self.mount_points)))

    @cached_property
    def _on_the_way(self) -> set[str]:
        return folders_above(self.mount_points)

    def _is_kept(self, path: str, is_folder: bool) -> bool:
        tracked = self._above.tracked
        if self._above.shows_untracked or path in tracked.files or path == ".git":
            return True
        if is_folder:
            return path in self._on_the_way or path in tracked.folders
        folder, _, name = path.rpartition("/")
        return name in _ALWAYS_READ and folder not in tracked.files  # Or else it is a submodule's.

    def _is_hidden(self, path: str, is_folder: bool) -> bool:
        absolute = f"{self._above.top}/{path}"
        return path not in self._on_the_way and self._above.hides(absolute, is_folder)

    def is_left_out(self, path: str, is_folder: bool, _is_link: bool) -> bool:
        """For the snapshot, which then neither lists nor enters it."""
        is_absent = path in self.mount_points or not self._is_kept(path, is_folder)
        return is_absent or self._is_hidden(path, is_folder)

    def shown(self, snapshot: TreeSnapshot) -> tuple[TreeSnapshot, list[str]]:
        """The snapshot of what the sandbox has, and the absolute paths that it lacks.

        Mount points are empty folders in it. Tracked hidden files stay, to be masked like any
        other, and so do hidden symlinks, whose targets are hidden.
        """
        shown, absent = TreeSnapshot(snapshot.root, unlistable=snapshot.unlistable.copy()), []
        for folder, listing in snapshot.folders.items():
            left_out = [name for name in listing.notable if listing.kinds[name].isupper()]
            kinds, points = dict(listing.kinds) if left_out else listing.kinds, []
            for name in left_out:
                path, kind = join(folder, name), kinds[name]
                if path in self.mount_points and kind == "D":
                    kinds[name] = "d"
                    points.append(path)
                elif path in self.mount_points or not (
                    self._is_kept(path, kind == "D")
                    or (kind == "L" and self._is_hidden(path, False))
                ):
                    del kinds[name]
                    absent.append(f"{snapshot.root}/{path}")
            notable = [name for name in listing.notable if name in kinds]
            shown.put(folder, listing._replace(kinds=kinds, notable=notable))
            for path in points:
                status = os.lstat(f"{snapshot.root}/{path}")
                shown.put(path, Listing(status.st_ino, 0, status.st_mode & 0o7777, False, {}, []))
        return shown, absent

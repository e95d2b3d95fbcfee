"""A download cache in a sandbox: an overlay of the chain's earlier downloads and the host's.

Guarantees: the host's cache is only ever a lower layer; what a call adds goes to its chain's own
folder; and no symlink is followed there, even while another call rearranges it.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fumehood.rollback.files import copy_data, open_file

from ..scratch import open_folder, remove
from ..spec import Cache, within
from ..view.mount_table import has_mount_inside
from ..view.scanner import View

_MAX_DEPTH = 100


def mountable(caches: Iterable[Cache], view: View, scratch_parent: Path) -> list[Cache]:
    """A call chooses what its chain keeps, so nothing kept may lie under a mount point."""
    caches, found = list(caches), []
    roots = [tree.root for tree in view.trees.values()]
    points = [*(mount.path for mount in view.mounts), *view.hidden, *(c.place for c in caches)]
    for cache in caches:
        is_taken = any(within(cache.place, top) for top in (*roots, *view.hidden))
        is_taken = is_taken or any(within(root, cache.place) for root in roots)
        if not is_taken and not any(
            has_mount_inside(layer, view.mount_points) or within(str(scratch_parent), layer)
            for layer in cache.layers
        ):
            has_points = any(point.startswith(cache.place + "/") for point in points)
            found.append(replace(cache, kept="") if has_points else cache)
    return found


class CacheOverlay:
    """One sandbox's layers of a cache. Its folder has `upper`, `work` and a link to each lower."""

    def __init__(self, cache: Cache, folder: str) -> None:
        self._cache, self.folder = cache, folder
        self.upper, self.work = f"{folder}/upper", f"{folder}/work"
        for made in (folder, self.upper, self.work):
            os.mkdir(made)
        self.lowers = []
        for number, layer in enumerate(filter(None, (cache.kept, *cache.layers))):
            os.symlink(layer, f"{folder}/{number}")
            self.lowers.append(f"{folder}/{number}")

    def add_variables(self, environment: dict[str, str]) -> None:
        for name, value in self._cache.variables.items():
            earlier = environment.get(name, "") if name.endswith("_OPTS") else ""
            environment[name] = f"{earlier} {value}".lstrip()

    def keep(self) -> None:
        """Once the call is dead. Its deletions hide nothing of the host's from later calls."""
        if self._cache.kept:
            with contextlib.suppress(OSError):  # It is only a cache.
                self._move(None, self.upper, None, self._cache.kept, "")

    def _move(
        self, above: int | None, name: str, kept_above: int | None, to: str, path: str
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, upper := open_folder(name, above))
            if not (names := os.listdir(upper)) and not path:
                return
            stack.callback(os.close, kept := open_folder(to, kept_above))
            for entry in names:
                mode = os.lstat(entry, dir_fd=upper).st_mode
                _make_room(entry, mode, upper, kept)
                if stat.S_ISDIR(mode) and path.count("/") < _MAX_DEPTH:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(entry, dir_fd=kept)
                    self._move(upper, entry, kept, entry, f"{path}/{entry}")
                elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                    _move_file(entry, upper, kept)
                    if entry == self._cache.marker:
                        with open(f"{self._cache.kept}.markers", "ab") as markers:
                            markers.write(os.fsencode(f"{path}/{entry}\0"))


def _make_room(name: str, mode: int, upper: int, kept: int) -> None:
    """Remove what the call has deleted or replaced, unless a rename will replace it."""
    try:
        was_folder = stat.S_ISDIR(os.lstat(name, dir_fd=kept).st_mode)
    except FileNotFoundError:
        return
    if was_folder and stat.S_ISDIR(mode):
        attributes = os.listxattr(f"/proc/self/fd/{upper}/{name}", follow_symlinks=False)
        if "user.overlay.opaque" not in attributes:
            return
    if was_folder or not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
        remove(f"/proc/self/fd/{kept}/{name}")


def _move_file(name: str, upper: int, kept: int) -> None:
    try:
        os.rename(name, name, src_dir_fd=upper, dst_dir_fd=kept)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:  # The upper layer may be in memory.
            raise
    status, draft = os.lstat(name, dir_fd=upper), f".{os.urandom(8).hex()}"
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=upper), draft, dir_fd=kept)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd = os.open(draft, flags, status.st_mode & 0o777, dir_fd=kept)
        with open(fd, "wb"), open_file(name, upper) as file:
            copy_data(file.fileno(), fd)
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.rename(draft, name, src_dir_fd=kept, dst_dir_fd=kept)

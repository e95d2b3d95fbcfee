"""The overlay stage: the tree is the lower layer, and the upper layer is the change set."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from fumehood.rollback.files import (
    data_ranges,
    is_sparse,
    open_file,
    permitted,
    read_xattrs,
    write_xattrs,
)
from fumehood.rollback.syscalls import punch_hole

from ..view.snapshot import TreeSnapshot, join
from .base import Touched, walk

Originals = dict[str, os.stat_result]
_BLOCK, _COPIED_AT_ONCE = 4096, 1 << 20


class Overlay:
    """A `Stage` that is an overlayfs mount over the tree."""

    def __init__(self, snapshot: TreeSnapshot, place: Path, began_ns: int) -> None:
        """`place` begins the names of its folders, which go away with the scratch folder."""
        self.snapshot, self.began_ns = snapshot, began_ns
        self.folder, self.work = f"{place}-upper", f"{place}-work"
        self.merged = f"{place}-merged"
        """Where `mount_overlay.c` mounts it."""
        os.mkdir(self.work)
        os.mkdir(self.merged)
        self.make_folder("")  # The upper root gives the workspace its mode.

    def source_of(self, path: str) -> str:
        return path

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(f"{self.folder}/{path}"):
            if path:
                self.make_folder(path.rpartition("/")[0])
            with permitted(os.path.dirname(f"{self.folder}/{path}".rstrip("/")), stat.S_IRWXU):
                os.mkdir(f"{self.folder}/{path}")
            with contextlib.suppress(OSError):  # As the kernel would copy it up.
                write_xattrs(f"{self.folder}/{path}", read_xattrs(f"{self.snapshot.root}/{path}"))
                status = os.lstat(f"{self.snapshot.root}/{path}")
                os.utime(f"{self.folder}/{path}", ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(f"{self.folder}/{path}", self.snapshot.folders[path].mode)

    def touched(self) -> Touched:
        found: Touched = {}
        complete = set()  # Folders in which nothing of the lower layer shows through.
        for folder, names in walk(self.folder, self.snapshot):
            if folder and (folder.rpartition("/")[0] in complete or self._is_opaque(folder)):
                complete.add(folder)
                listing = self.snapshot.folders.get(folder)
                found |= {join(folder, name): None for name in (listing.kinds if listing else ())}
            start = join(folder, "")
            for name, status in names.items():
                is_whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
                found[start + name] = None if is_whiteout else status
        return found

    def has_touched(self, path: str) -> bool:
        """Whether a running call has copied up or removed a path, or replaced a folder above it."""
        place = path
        while place:  # From the bottom up, the order in which a call can remove them.
            try:
                status = os.lstat(f"{self.folder}/{place}")
                if place == path or not stat.S_ISDIR(status.st_mode) or self._is_opaque(place):
                    return True
            except FileNotFoundError:
                pass
            except OSError:
                return True
            place = place.rpartition("/")[0]
        return False

    def _is_opaque(self, folder: str) -> bool:
        try:
            return os.getxattr(f"{self.folder}/{folder}", "user.overlay.opaque") == b"y"
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            return False

    def originals(self, touched: Touched, root: str) -> Originals:
        """The host's touched and removed files that copying up does not keep as they are."""
        snapshot, found = self.snapshot, {}
        pending = [path for path in touched if path.rpartition("/")[0] in snapshot.folders]
        while pending:
            if snapshot.kind(path := pending.pop()) == "f":
                with contextlib.suppress(OSError):
                    status = os.lstat(f"{root}/{path}")
                    if stat.S_ISREG(status.st_mode) and (status.st_nlink > 1 or is_sparse(status)):
                        found[path] = status
            elif listing := snapshot.folders.get(path):
                staged = touched.get(path)
                if not staged or not stat.S_ISDIR(staged.st_mode):
                    pending += [join(path, name) for name in listing.kinds]
        return found

    def restore_holes(self, touched: Touched, originals: Originals, root: str) -> None:
        """Copying a sparse file up fills the holes near its data. A renamed one keeps its times."""
        sparse = {path: status for path, status in originals.items() if is_sparse(status)}
        by_time = {t: path for path, s in sparse.items() for t in (s.st_atime_ns, s.st_mtime_ns)}
        for path, staged in touched.items() if sparse else ():
            if not staged or not stat.S_ISREG(staged.st_mode):
                continue
            found = by_time.get(staged.st_mtime_ns) or by_time.get(staged.st_atime_ns)
            original = found or (path if path in sparse else None)
            if original and (sparse[original].st_nlink > 1 or self.has_origin(path)):
                _punch_like(f"{self.folder}/{path}", f"{root}/{original}", staged)
                touched[path] = os.lstat(f"{self.folder}/{path}")

    def has_origin(self, path: str) -> bool:
        """Whether a file was copied up. One that had further names is not marked so."""
        return "user.overlay.origin" in os.listxattr(f"{self.folder}/{path}")

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        return now.st_ctime_ns > self.began_ns

    def close(self) -> None:
        """The scratch folder holds all there is."""


def _punch_like(place: str, original: str, staged: os.stat_result) -> None:
    with open_file(original) as old:
        size = os.fstat(old.fileno()).st_size
        edges = [0, *(edge for part in data_ranges(old.fileno(), size) for edge in part), size]
    with permitted(place, stat.S_IRUSR | stat.S_IWUSR), open(place, "r+b") as file:
        fd = file.fileno()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            for block in range(start, min(end, start + _COPIED_AT_ONCE), _BLOCK):
                if not os.pread(fd, _BLOCK, block).strip(b"\0"):
                    punch_hole(fd, block, block + _BLOCK)
        os.utime(fd, ns=(staged.st_atime_ns, staged.st_mtime_ns))


def can_hold_upper_layer(folder: Path) -> bool:
    """Without user attributes a replaced folder would look merged, and deletions be missed."""
    try:
        os.setxattr(folder, "user.fumehood", b"")
    except OSError:
        return False
    return True

"""The overlay stage: the tree is the lower layer, and the upper layer is the change set."""

import errno
import os
import stat
from pathlib import Path

from .stage import Touched, walk
from .survey import Survey, join


class Overlay:
    def __init__(self, survey: Survey, place: Path, began_ns: int) -> None:
        """`place` begins the names of its folders, which go away with the scratch folder."""
        self.survey, self.began_ns = survey, began_ns
        self.folder, self.work = f"{place}-upper", f"{place}-work"
        os.mkdir(self.work)
        self.make_folder("")  # The upper root gives the workspace its mode.

    def source_of(self, path: str) -> str:
        return path

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(f"{self.folder}/{path}"):
            if path:
                self.make_folder(path.rpartition("/")[0])
            os.mkdir(f"{self.folder}/{path}")
            os.chmod(f"{self.folder}/{path}", self.survey.folders[path].mode)

    def touched(self) -> Touched:
        found: Touched = {}
        complete = set()  # Folders in which nothing of the lower layer shows through.
        for folder, names in walk(self.folder, self.survey):
            if folder and (folder.rpartition("/")[0] in complete or self._is_opaque(folder)):
                complete.add(folder)
                listing = self.survey.folders.get(folder)
                found |= {join(folder, name): None for name in (listing.kinds if listing else ())}
            for name, status in names.items():
                is_whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
                found[join(folder, name)] = None if is_whiteout else status
        return found

    def _is_opaque(self, folder: str) -> bool:
        try:
            return os.getxattr(f"{self.folder}/{folder}", "user.overlay.opaque") == b"y"
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            return False

    def has_moved(self, path: str, now: os.stat_result) -> bool:
        return now.st_ctime_ns > self.began_ns

    def close(self) -> None:
        """The scratch folder holds all there is."""


def can_hold_upper_layer(folder: Path) -> bool:
    """Without user attributes a replaced folder would look merged, and deletions be missed."""
    try:
        os.setxattr(folder, "user.fumehood", b"")
    except OSError:
        return False
    return True

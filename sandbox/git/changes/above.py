"""Finding what a call changed above the workspace, where nothing is applied."""

import os
import stat
from collections.abc import Iterator

from fumehood.rollback.files import open_file, same_bytes

from ...errors import SandboxError
from ...spec import within
from ...stage.area import StagingArea
from ...stage.base import Stage
from ...view.snapshot import TreeSnapshot, join
from ..layout import MAX_SETTINGS, Repository, path_in, read_file, read_index
from ..reader import is_among
from ..spec import Above
from ..view import DEFAULT_IGNORE
from .checker import Checker


class AboveGuard(Checker):
    """Checks the working tree that the workspace is a subfolder of."""

    def guard_above(self, above: Above, stage: Stage) -> None:
        """What is written above the workspace is left out, unless git's data depends on it."""
        written = set(changed_files(stage, self._area))
        needed = {path for path in written if is_among(path, above.tracked.files)}
        repository = Repository.at(above.top)
        if self.workspace.git_dir and self._in_git(repository.common):
            staged = self._staged(repository)
            with self._git.reader(repository, staged) as reader:
                names = reader.names(read_index(staged.get(repository.index, repository.index)))
                if names is None:
                    raise SandboxError("the call left .git/index unreadable to git")
                added = set(os.fsdecode(names).split("\0")[:-1]) - above.tracked.files
                absent = self._untracked(above) if added else set()
                files = self._area.plan.files
                ignores = [text for place, text in files.items() if DEFAULT_IGNORE in place]
                ignores.append(read_file(f"{repository.common}/info/exclude", MAX_SETTINGS))
                wanted = reader.not_ignored(above.top, written | absent, ignores)
            # As after `git stash pop`, which may hold the only copy of an untracked file.
            needed |= written & (added | wanted)
            self._report.git.unseen_above = len(absent & wanted)
            for path in () if above.shows_untracked else added:  # The next call would be shown it.
                absolute = f"{above.top}/{path}"
                if not within(absolute, self.workspace.root) and os.path.lexists(absolute):
                    needed.add(path)
        for path in needed:
            self._refuse(f"{above.top}/{path}")
        left_out = (f"{above.top}/{path}" for path in sorted(written - needed))
        self._report.git.left_out = [path_in(self.workspace, path) for path in left_out]

    def _untracked(self, above: Above) -> set[str]:
        """What git would find above the workspace, outside any submodule, if it were shown."""
        absent = (path for path in self._area.plan.absent if not above.hides(path, False))
        paths = (path[len(above.top) + 1 :] for path in absent)
        return {path for path in paths if not is_among(path, above.tracked.files)}


def changed_files(stage: Stage, area: StagingArea) -> Iterator[str]:
    """The paths that a stage has removed, or has with other content. No new folder counts."""
    root = stage.snapshot.root
    mount_points = {step.place for step in area.plan.steps}
    given = {path: file.data for path, file in area.plan.injected.items()}
    given |= {file.path: index.data for file, index in area.indexes.items() if index}
    for path, staged in stage.touched().items():
        host, place, was = f"{root}/{path}", f"{stage.folder}/{path}", stage.snapshot.kind(path)
        if staged is None and path in stage.snapshot.folders:
            yield from _files_below(stage.snapshot, path)
            continue
        if staged is None:
            is_changed = was is not None
        elif stat.S_ISDIR(staged.st_mode):
            is_changed = was not in (None, "d", "D")
        elif host in given:
            is_changed = read_file(place, len(given[host]) + 1) != given[host]
        elif stat.S_ISLNK(staged.st_mode):
            is_changed = not os.path.islink(host) or os.readlink(host) != os.readlink(place)
        else:
            is_changed = was != "f" or not _is_same_file(host, place, staged)
        if is_changed and host not in mount_points:
            yield path


def _files_below(snapshot: TreeSnapshot, top: str) -> Iterator[str]:
    pending = [top]
    while pending:
        folder = pending.pop()
        for name in snapshot.folders[folder].kinds:
            if (path := join(folder, name)) in snapshot.folders:
                pending.append(path)
            else:
                yield path


def _is_same_file(host: str, place: str, staged: os.stat_result) -> bool:
    try:
        was = os.lstat(host)
        same_mode = not (was.st_mode ^ staged.st_mode) & stat.S_IXUSR
        if not same_mode or was.st_size != staged.st_size:
            return False
        with open_file(host) as one, open_file(place) as other:
            return same_bytes(one, other)
    except OSError:
        return False

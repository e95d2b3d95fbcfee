"""Taking out of a call's changes what `view.py` injected, and what git only refreshed."""

import os
import stat

from fumehood.rollback.change import Change, Entry, Kind, Workspace, entry_of, is_file

from ...errors import SandboxError
from ...spec import within
from ...view.scanner import InjectedFile
from ..index import IndexEntry, is_index
from ..layout import MAX_SETTINGS, Repository, path_in, read_file, read_index
from ..reader import is_shared_index
from ..stat_data import FittedIndex, for_host
from ..view import HiddenFiles, Repositories, write
from .above import changed_files
from .checker import Checker


class Amender(Checker):
    """Makes the changes fit the host's own files."""

    def find_new_git_folder(self) -> None:
        """With a git folder elsewhere, `.git/...` names its paths, and can name nothing else.

        So a call may make a `.git` only if it leaves that folder alone.
        """
        workspace, report = self.workspace, self._report
        made = workspace.git_dir and next((c for c in report.changes if c.path == ".git"), None)
        if not made:
            return
        if made.before:
            raise SandboxError("the call changed .git, which here only points elsewhere")
        if next(changed_files(self._area.stages[".git/"], self._area), None):
            cause = "the call changed the repository above, and also made one of its own"
            raise SandboxError(cause, "run `git init` in a call of its own")
        self.workspace = Workspace(workspace.root)
        report.workspace = Workspace(report.workspace.root)
        report.staged = Workspace(report.staged.root)
        # The other folder may still show what was injected there, new times, and empty folders.
        kept: dict[str, Change] = {}
        for change in report.changes:
            is_own = not change.before and os.path.lexists(report.staged.locate(change.path))
            if is_own or not change.path.startswith(".git/"):
                kept.setdefault(change.path, change)
        report.changes = list(kept.values())
        for path in [path for path in report.folder_times if within(path, ".git")]:
            del report.folder_times[path]

    def check_stand_ins(self, repositories: Repositories) -> None:
        """A stand-in is in the stage, and so counts as changed until it is shown not to be.

        One that equals the host's file and changes with the index is an ordinary change, which
        judging allows only if git has checked it out.
        """
        report, settled = self._report, set()
        folder = os.path.realpath(report.staged.root)
        for repository, hidden in repositories.items():
            for path, injected in hidden.stand_ins.items():
                name = path_in(self.workspace, host := f"{repository.top}/{path}")
                place = f"{folder}/{name}"
                if _is_as_injected(place, injected):
                    settled.add(name)
                elif self._has_new_index(repository) and (
                    change := _as_change(name, host, place, injected)
                ):
                    settled.add(name)
                    report.changes.append(change)
                else:
                    report.hidden_changes.append(name)
        report.hidden_changes = [path for path in report.hidden_changes if path not in settled]

    def _has_new_index(self, repository: Repository) -> bool:
        index = path_in(self.workspace, repository.index)
        return any(change.path == index for change in self._report.changes)

    def unfit_indexes(self) -> None:
        """Take out what `stat_data.py` put in, or all of an index that the call left alone."""
        area, report = self._area, self._report
        is_mirror = area.plan.strategy.stage != "overlay"
        is_in_git = any(
            ".git/" in change.path or "index" in change.path for change in report.changes
        )
        changes = {change.path: change for change in report.changes} if is_in_git else {}

        def landing(path: str) -> tuple[int, int] | None:
            if change := changes.get(path_in(self.workspace, path)):
                return (change.after.size, change.after.mtime_ns or 0) if change.after else None
            status = os.lstat(path) if is_mirror and os.path.lexists(path) else None
            return status and (status.st_size, status.st_mtime_ns)

        for file, given in area.indexes.items():
            change = changes.get(path_in(self.workspace, file.path))
            if not change or not change.after or not is_file(change.after):
                continue
            index = read_index(place := report.staged.locate(change.path))
            if given and index == given.data:
                self._amend({change.path: None})
            elif area.plan.strategy.keeps_inodes and not change.in_place:
                made = for_host(
                    file, index, given or FittedIndex(read_index(file.path), {}), landing
                )
                if made != index:
                    after = change.after
                    write(place, InjectedFile(made, after.mode, after.mtime_ns or 0))

    def unmark(self, repository: Repository, hidden: HiddenFiles) -> None:
        """Make a changed index fit the real hidden files again."""
        racy = {p for p, e in hidden.tracked.items() if _is_racy(f"{repository.top}/{p}", e)}
        if not hidden.marked_index and not racy:
            return
        if not (source := (staged := self._staged(repository)).get(repository.index)):
            return
        change = self._in_git(repository.own)[repository.index]
        index = read_index(source)
        if hidden.marked_index and index == hidden.marked_index.data:
            self._amend({change.path: None})
            return
        with self._git.reader(repository, staged) as reader:
            entries = reader.entries(index, {*hidden.marked, *racy}) or {}
            merged = {path: entry for path, entry in entries.items() if entry.is_merged}
            plain = reader.marked(index, list(merged), skip=False)
            if plain and racy:
                plain = reader.without_stat(plain, {p: e for p, e in merged.items() if p in racy})
        if plain is None:
            raise SandboxError(f"the call left {change.path} unreadable to git")
        status = os.lstat(source)
        write(source, InjectedFile(plain, status.st_mode, status.st_mtime_ns))
        after = Entry(Kind.FILE, status.st_mode & 0o777, "", len(plain), status.st_mtime_ns)
        self._amend({change.path: Change(change.path, change.before, after)})

    def drop_refreshes(self) -> None:
        """Looking with git rewrites the index, and touches the other half of a split one.

        A refresh is kept beside other changes to git's data, as after `git stash` and `git stash
        pop`. Without it git would read, and `git reset --hard` rewrite, the files in question.
        """
        dropped = set[str]()
        for change in (c for c in self._report.changes if c.before and "index" in c.path):
            folder, _, name = change.path.rpartition("/")
            if is_shared_index(name) and is_index(f"{folder}/index") and change.is_time_only:
                dropped.add(change.path)
            elif is_index(change.path) and is_file(change.after):
                dropped |= self._refresh(change)
        self._amend(dict.fromkeys(dropped))

    def _refresh(self, index: Change) -> set[str]:
        """The paths to drop, if this index was merely refreshed."""
        repository = Repository.behind(os.path.dirname(self.workspace.locate(index.path)))
        changes = self._in_git(repository.common).values()
        files = {c.path for c in changes if is_file(c.after) and not c.is_time_only}
        own = {index.path, *(p for p in files if is_shared_index(os.path.basename(p)))}
        if files - own and index.path not in self._report.conflicts:
            return set()
        was, now = read_index(repository.index), read_index(self._report.staged.locate(index.path))
        with self._git.reader(repository, self._staged(repository)) as reader:
            return own if reader.equivalent(was, now) else set()


def _is_racy(path: str, entry: IndexEntry) -> bool:
    """Whether a file was edited within the second that its entry records, at the same size.

    git notices that by reading the file when it next writes the index. Inside, it cannot.
    """
    try:
        status = os.lstat(path)
    except OSError:
        return False
    same_second = status.st_mtime_ns // 10**9 == entry.mtime_ns // 10**9
    is_alike = same_second and status.st_size == entry.size and not entry.is_skipped
    return is_alike and status.st_mtime_ns != entry.mtime_ns


def _is_as_injected(place: str, injected: InjectedFile) -> bool:
    if os.path.realpath(place) != place or not os.path.isfile(place):
        return False
    same_mode = not (os.lstat(place).st_mode ^ injected.mode) & stat.S_IXUSR
    return same_mode and read_file(place, len(injected.data) + 1) == injected.data


def _as_change(name: str, host: str, place: str, injected: InjectedFile) -> Change | None:
    """What a call has done to a stand-in. None if the host's file is not the same as that."""
    if os.path.realpath(place) != place or not _is_as_injected(host, injected):
        return None
    before = entry_of(os.lstat(host), host)
    status = os.lstat(place) if os.path.lexists(place) else None
    if status is None or stat.S_ISCHR(status.st_mode):  # An overlay's mark of a removed file.
        return Change(name, before, None)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SETTINGS:
        return None
    data = read_file(place, MAX_SETTINGS)
    write(place, InjectedFile(data, status.st_mode, status.st_mtime_ns))  # No sandbox has it open.
    after = Entry(Kind.FILE, status.st_mode & 0o777, "", len(data), status.st_mtime_ns)
    return Change(name, before, after)

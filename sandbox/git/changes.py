"""Checking what a call did with git, once its changes are collected.

Guarantees: nothing that `view.py` injected is applied; no index or commit is applied that has
a hidden file empty or deleted; and a call that changed a tracked file above the workspace is
refused, since only a part of what it did could be applied.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping

from fumehood.rollback.change import Change, Entry, Kind, Workspace, entry_of, is_file
from fumehood.rollback.files import open_file, same_bytes

from ..errors import SandboxError
from ..spec import Report, Spec, within
from ..stage.area import StagingArea
from ..stage.base import Stage
from ..view.scanner import InjectedFile
from ..view.snapshot import TreeSnapshot, join
from .above import ABOVE
from .index import EMPTY_BLOBS, GitIndex, GitReader, IndexEntry, is_among, is_index, is_shared_index
from .layout import MAX_SETTINGS, Repository, path_in, read_file, read_index
from .scrubbed import check_edits
from .spec import Above
from .stat_data import FittedIndex, for_host
from .view import DEFAULT_IGNORE, HiddenFiles, Injected, Repositories, write


def check_git(
    git: GitIndex, spec: Spec, area: StagingArea, injected: Injected, report: Report
) -> None:
    """Amends the report: what cannot be applied goes into its `hidden_changes`."""
    repositories = injected.repositories
    check_edits(injected.scrubbed, spec.workspace, report)
    checker = _Checker(git, spec, area, report)
    checker.find_new_git_folder()
    checker.unfit_indexes()
    checker.check_stand_ins(repositories)
    for repository, hidden in repositories.items():
        checker.unmark(repository, hidden)
    checker.drop_refreshes()
    for repository, hidden in checker.with_new(repositories).items():
        checker.guard_hidden(repository, hidden)
    if spec.git.above:
        checker.guard_above(spec.git.above, area.stages[ABOVE])
    report.git.unseen_edits = [path_in(spec.workspace, path) for path in area.plan.edited]
    report.hidden_changes = sorted(set(report.hidden_changes))


class _Checker:
    def __init__(self, git: GitIndex, spec: Spec, area: StagingArea, report: Report) -> None:
        self._git, self._area, self._report = git, area, report
        self._workspace = spec.workspace

    def _in_git(self, folder: str) -> dict[str, Change]:
        """The changes below an absolute path, by their absolute paths."""
        start = path_in(self._workspace, folder) + "/"
        below = (change for change in self._report.changes if change.path.startswith(start))
        return {f"{folder}/{change.path[len(start) :]}": change for change in below}

    def _staged(self, repository: Repository) -> dict[str, str]:
        """Where the changed files of its git folder are, by their absolute paths on the host."""
        changes, locate = self._in_git(repository.common), self._report.staged.locate
        return {path: locate(c.path) for path, c in changes.items() if is_file(c.after)}

    def _amend(self, amended: Mapping[str, Change | None]) -> None:
        """Replace or drop the changes of some paths."""
        if amended:
            changes = (amended.get(change.path, change) for change in self._report.changes)
            self._report.changes = [change for change in changes if change]

    def _refuse(self, absolute: str) -> None:
        self._report.hidden_changes.append(path_in(self._workspace, absolute))

    def find_new_git_folder(self) -> None:
        """With a git folder elsewhere, `.git/...` names its paths, and can name nothing else.

        So a call may make a `.git` only if it leaves that folder alone.
        """
        workspace, report = self._workspace, self._report
        made = workspace.git_dir and next((c for c in report.changes if c.path == ".git"), None)
        if not made:
            return
        if made.before:
            raise SandboxError("the call changed .git, which here only points elsewhere")
        if next(_changed_files(self._area.stages[".git/"], self._area), None):
            cause = "the call changed the repository above, and also made one of its own"
            raise SandboxError(cause, "run `git init` in a call of its own")
        self._workspace = Workspace(workspace.root)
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
                name = path_in(self._workspace, host := f"{repository.top}/{path}")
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
        index = path_in(self._workspace, repository.index)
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
            if change := changes.get(path_in(self._workspace, path)):
                return (change.after.size, change.after.mtime_ns or 0) if change.after else None
            status = os.lstat(path) if is_mirror and os.path.lexists(path) else None
            return status and (status.st_size, status.st_mtime_ns)

        for file, given in area.indexes.items():
            change = changes.get(path_in(self._workspace, file.path))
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
        repository = Repository.behind(os.path.dirname(self._workspace.locate(index.path)))
        changes = self._in_git(repository.common).values()
        files = {c.path for c in changes if is_file(c.after) and not c.is_time_only}
        own = {index.path, *(p for p in files if is_shared_index(os.path.basename(p)))}
        if files - own and index.path not in self._report.conflicts:
            return set()
        was, now = read_index(repository.index), read_index(self._report.staged.locate(index.path))
        with self._git.reader(repository, self._staged(repository)) as reader:
            return own if reader.equivalent(was, now) else set()

    def with_new(self, repositories: Repositories) -> dict[Repository, HiddenFiles]:
        """With those that the call has made around hidden files."""
        found, root = dict(repositories), self._workspace.root
        every = [f"{r.top}/{path}" for r, hidden in repositories.items() for path in hidden.masked]
        for change in self._report.changes if every else ():
            if f"/{change.path}".endswith("/.git") and not change.before:
                top = os.path.dirname(f"{root}/{change.path}")
                paths = frozenset(path[len(top) + 1 :] for path in every if within(path, top))
                found[Repository(top, f"{top}/.git", f"{top}/.git")] = HiddenFiles(paths)
        return found

    def guard_hidden(self, repository: Repository, hidden: HiddenFiles) -> None:
        """The ignore rules and the marks can be got round, as by `git add -f` or `git read-tree`.

        A later `git reset --hard` on the host would then empty or delete the real file.
        """
        if not hidden.masked or not (staged := self._staged(repository)):
            return
        with self._git.reader(repository, staged) as reader:
            wrong = {*_wrong_in_indexes(reader, repository, hidden, staged)}
            wrong.update(_wrong_in_commits(reader, repository, hidden, staged))
        for path in wrong:
            self._refuse(f"{repository.top}/{path}")

    def guard_above(self, above: Above, stage: Stage) -> None:
        """What is written above the workspace is left out, unless git's data depends on it."""
        written = set(_changed_files(stage, self._area))
        needed = {path for path in written if is_among(path, above.tracked.files)}
        repository = Repository.at(above.top)
        if self._workspace.git_dir and self._in_git(repository.common):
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
                if not within(absolute, self._workspace.root) and os.path.lexists(absolute):
                    needed.add(path)
        for path in needed:
            self._refuse(f"{above.top}/{path}")
        left_out = (f"{above.top}/{path}" for path in sorted(written - needed))
        self._report.git.left_out = [path_in(self._workspace, path) for path in left_out]

    def _untracked(self, above: Above) -> set[str]:
        """What git would find above the workspace, outside any submodule, if it were shown."""
        absent = (path for path in self._area.plan.absent if not above.hides(path, False))
        paths = (path[len(above.top) + 1 :] for path in absent)
        return {path for path in paths if not is_among(path, above.tracked.files)}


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


def _changed_files(stage: Stage, area: StagingArea) -> Iterator[str]:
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


def _wrong_in_indexes(
    reader: GitReader, repository: Repository, hidden: HiddenFiles, staged: Mapping[str, str]
) -> Iterator[str]:
    """The index must have the masked files as it had them. One under another name, none empty."""
    masked = hidden.masked
    was = {p: e[:3] for p, e in hidden.tracked.items() if is_among(p, masked)}
    for path, source in staged.items():
        if os.path.dirname(path) == repository.own and read_file(source, 4) == b"DIRC":
            if (entries := reader.entries(read_index(source), masked)) is None:
                raise SandboxError(f"the call left .git/{os.path.basename(path)} unreadable to git")
            now = {name: entry[:3] for name, entry in entries.items()}
            changed = (name for name in {*was, *now} if was.get(name) != now.get(name))
            if path == repository.index:
                yield from changed
            else:
                yield from (n for n in changed if n in entries and entries[n].blob in EMPTY_BLOBS)


def _wrong_in_commits(
    reader: GitReader, repository: Repository, hidden: HiddenFiles, staged: Mapping[str, str]
) -> Iterator[str]:
    """A commit can be made from an index that is gone by now."""
    if not any(within(path, repository.objects) for path in staged):
        return
    fetch_head = read_file(staged.get(f"{repository.own}/FETCH_HEAD", ""), 1 << 20)
    commits = reader.new_commits(re.findall(r"(?m)^[0-9a-f]{40,64}", os.fsdecode(fetch_head)))
    for path, blob in reader.committed(commits, hidden.masked) if commits else ():
        entry = hidden.tracked.get(path)
        is_as_staged = blob == (entry.blob if entry else "")
        is_lost = not blob or blob in EMPTY_BLOBS
        if is_lost and not is_as_staged and os.path.lexists(f"{repository.top}/{path}"):
            yield path

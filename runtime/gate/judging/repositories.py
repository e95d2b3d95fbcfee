"""The git folders that a call has changed, each with what is new in its commits and its index."""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial

from fumehood.frozen import frozen
from fumehood.rollback import (
    Change,
    ChangeSet,
    Entry,
    Kind,
    Workspace,
    ancestors_of,
    is_file,
    is_folder,
)
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report, Repository, read_file, top_of
from fumehood.sandbox.git.commits import CommitReader, Committed
from fumehood.sandbox.git.layout import MAX_SETTINGS, working_trees
from fumehood.sandbox.git.reader import Blob

from .harmless.files import UNJUDGED, locator
from .remotes import Remotes

_MAX_HASHED, _MAX_LINK = 64 << 20, 4096
_GIT_FILE = (
    r"(?:worktrees/[^/]+/)?(?:[A-Z_]*HEAD|index|sharedindex\..*|packed-refs|shallow|config"
    r"|(?:refs|logs|reftable|objects|rebase-merge|rebase-apply|sequencer)/.+"
    r"|BISECT_START|MERGE_AUTOSTASH|config\.worktree)"
)


@frozen
class ChangedRepository:
    """One git folder that a call has changed."""

    commits: CommitReader
    changes: list[Committed]
    root: str
    tops: list[str]
    """Its working trees. Paths are judged in the first."""
    files: dict[str, Change]
    """All of the call's changes."""
    locate: Callable[[Change], str]
    folder: str
    """Its path in the workspace."""

    def name(self, change: Committed) -> str:
        path = os.path.normpath(f"{self.tops[0]}/{change.path}")
        inside = path.removeprefix(f"{self.root}/")
        return inside if inside != path else os.path.relpath(path, self.root)

    def as_change(self, change: Committed) -> Change:
        def entry(blob: Blob | None) -> Entry | None:
            if blob is None or not stat.S_ISLNK(blob.mode):
                return blob and Entry(Kind.FILE, blob.mode & 0o777)
            found = self.commits.reader.blobs([blob.id], _MAX_LINK, _MAX_LINK)
            return Entry(Kind.LINK, 0, os.fsdecode(found.get(blob.id, b"/").replace(b"\0", b"")))

        return Change(self.name(change), entry(change.old), entry(change.new))

    def is_also_written(self, change: Committed) -> bool:
        """Whether the call makes the same change to the file, which then has its own verdict."""
        file = self.files.get(self.name(change))
        if file is None or not file.after or not change.new:
            return file is not None and not file.after and not change.new
        if file.after.kind is Kind.LINK:
            return self._is_same(change, stat.S_IFLNK, os.fsencode(file.after.content))
        is_new = is_file(file.after) and not file.in_place
        data = read_file(self.locate(file), _MAX_HASHED) if is_new else None
        return data is not None and self._is_same(change, stat.S_IFREG | file.after.mode, data)

    def was_there(self, change: Committed) -> bool:
        """Whether a working tree or an index was like that before the call."""
        for path in (f"{top}/{change.path}" for top in self.tops if os.path.isdir(top)):
            if not change.new or not os.path.lexists(path):
                if not change.new and not os.path.lexists(path):
                    return True
                continue
            mode = os.lstat(path).st_mode
            is_link = stat.S_ISLNK(mode)
            data = os.fsencode(os.readlink(path)) if is_link else read_file(path, _MAX_HASHED)
            is_intent = not change.commit and not change.old  # `git add -N` stages it empty.
            if self._is_same(change, mode, data) or (
                is_intent and self._is_same(change, mode, b"")
            ):
                return True
            if stat.S_ISDIR(mode) and stat.S_IFMT(change.new.mode) == stat.S_IFDIR | stat.S_IFLNK:
                return True  # A submodule.
        return self.commits.was_staged(change)

    def _is_same(self, change: Committed, mode: int, data: bytes) -> bool:
        new, id_of = change.new, partial(self.commits.reader.id_of, "blob")
        if not new or stat.S_IFMT(mode) != stat.S_IFMT(new.mode):
            return False
        gains_right = new.mode & ~mode & ~(change.old.mode if change.old else 0) & stat.S_IXUSR
        return not gains_right and new.id in (id_of(data), id_of(data.replace(b"\r\n", b"\n")))


def repositories(
    state: State,
    made: ChangeSet | Report,
    changes: Sequence[Change],
    git_folders: Collection[str],
    reached: Collection[str] | None,
    also: Collection[str] = (),
) -> Iterator[ChangedRepository]:
    """Each lasts until the next is asked for. `git_folders` has those not called `.git`.

    Those in `also` are opened even if the call leaves them alone, or removes them.
    """
    workspace = made.manifest.workspace if isinstance(made, ChangeSet) else made.workspace
    files = {change.path: change for change in changes}
    own = Repository.at(top_of(workspace.root) or workspace.root)
    with contextlib.ExitStack() as stack:
        locate = locator(state, made, stack)
        folders: dict[str, dict[str, Change]] = {folder: {} for folder in also}
        for folder, inside in (folders | _by_git_folder(workspace, files, git_folders)).items():
            common = workspace.locate(f"{folder}/").rstrip("/")
            changed = {name: locate(c) if is_file(c.after) else None for name, c in inside.items()}
            settings = read_file(changed.get("config") or f"{common}/config", MAX_SETTINGS)
            tops = [own.top] if common == own.common else []
            tops += working_trees(common, settings)
            if not tops and re.search(rb"(?im)^\s*bare\s*=\s*true", settings):
                continue  # Nothing is checked out from it.
            staged = {f"{common}/{name}": file for name, file in changed.items() if file}
            with state.git_index.reader(Repository(common, common, common), staged) as reader:
                tops = tops or [workspace.root]
                remotes = Remotes(state.git, tops[0], reader, settings, reached)
                commits = CommitReader(reader, common, changed, state.folder / UNJUDGED, remotes)
                yield ChangedRepository(
                    commits, commits.changes(), workspace.root, tops, files, locate, folder
                )


def _by_git_folder(
    workspace: Workspace, files: dict[str, Change], git_folders: Collection[str]
) -> dict[str, dict[str, Change]]:
    """The changes to refs, indexes and objects, by their git folders and their names there."""

    def has(path: str) -> bool:
        return path in files or os.path.lexists(workspace.locate(path))

    @cache
    def holders(parent: str) -> list[str]:
        """A submodule's name may be anything, so each folder that could be the one counts."""
        return [
            folder
            for folder in (parent, *ancestors_of(parent), "")
            if f"/{folder}".endswith("/.git")
            or folder in git_folders
            or ("/modules/" in folder and has(f"{folder}/config") and has(f"{folder}/objects"))
        ]

    found: dict[str, dict[str, Change]] = defaultdict(dict)
    for path, change in files.items():
        if (is_file(change.after) or is_file(change.before)) and not change.in_place:
            for folder in holders(path.rpartition("/")[0]):
                name = path[len(folder) :].removeprefix("/")
                if re.fullmatch(_GIT_FILE, name, re.DOTALL):
                    found[folder][name] = change
    removed = {path for path, change in files.items() if not is_folder(change.after)}
    return {folder: inside for folder, inside in found.items() if folder not in removed}

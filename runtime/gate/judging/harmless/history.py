"""Changed files that git has checked out from what the repository already had.

Guarantees: content counts only if a commit has it at that path, and that commit was judged, or was
made or fetched outside any sandbox: `sandbox/git/commits.py` keeps account. A file goes, and a
hidden file changes, only if it was as the index had it, so that no edit of the user's is lost.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from fumehood.rollback import Change, Entry, is_file
from fumehood.sandbox import Repository, top_of
from fumehood.sandbox.git.commits import Committed
from fumehood.sandbox.git.layout import path_in, read_file, read_index
from fumehood.sandbox.git.reader import Blob, as_lines

from ..repositories import ChangedRepository
from .files import ChangedFiles

Repositories = Callable[[Collection[str]], Iterator[ChangedRepository]]
"""Opens the changed git folders, and these others."""

_MAX_PACKED_REFS = 256 << 20


def checked_out(
    files: ChangedFiles, changes: Iterable[Change], hidden: Collection[str], opened: Repositories
) -> set[str]:
    """The paths of those changes that only do what a commit says. `hidden` has some of them."""
    by_folder: dict[str, dict[Repository, list[Change]]] = defaultdict(lambda: defaultdict(list))
    tops: dict[str, Repository | None] = {}
    arriving = set()
    for change in changes:
        sides = (side for side in (change.before, change.after) if side)
        if change.in_place or not all(map(is_file, sides)):
            continue
        if change.path in hidden and not change.before and files.clone_of(change.path):
            arriving.add(change.path)
        if (parent := os.path.dirname(change.path)) not in tops:
            top = top_of(os.path.normpath(f"{files.root}/{parent}"))
            tops[parent] = Repository.at(top) if top else None
        if tree := tops[parent]:
            by_folder[path_in(files.workspace, tree.common)][tree].append(change)
    found = set[str]()
    inside = [folder for folder in by_folder if not folder.startswith("../")]
    for repository in opened(inside) if inside or arriving else ():
        for tree, own in by_folder.get(repository.folder, {}).items():
            found |= _in_tree(files, repository, tree, own, hidden)
        committed = (c for c in repository.changes if repository.name(c) in arriving)
        found |= {repository.name(c) for c in committed if repository.is_also_written(c)}
    return found


def _in_tree(
    files: ChangedFiles,
    repository: ChangedRepository,
    tree: Repository,
    changes: list[Change],
    hidden: Collection[str],
) -> set[str]:
    commits, found = repository.commits, set()
    head = commits.head(f"{tree.own}/"[len(tree.common) + 1 :])
    staged = {(c.path, c.new) for c in repository.changes if not c.commit}
    wanted: dict[Committed, set[str]] = defaultdict(set)
    skipped = _skipped(files, repository, tree, changes)
    for change in changes:
        checkout = files.checkout_of(change.path)
        top = f"{files.root}/{checkout}" if checkout else tree.top
        path = f"{files.root}/{change.path}"[len(top) + 1 :]
        old = _blobs(repository, change.before, files.old(change))
        was_staged = any(commits.was_staged(Committed(path, None, blob, "", "")) for blob in old)
        # It goes with its whole working tree, or a sparse checkout leaves it out.
        if change.before and (checkout or path in skipped):
            found |= {change.path} if was_staged else set()
            continue
        follows_index = change.before and (not change.after or change.path in hidden)
        for new in _blobs(repository, change.after, files.new(change)):
            if not follows_index or (was_staged and (path, new) in staged):
                wanted[Committed(path, None, new, "", head)].add(change.path)
    if not wanted or not head or not commits.is_trustworthy:
        return found
    # HEAD vouches for a file only if none of the call's own commits has put that content there.
    contents = {(change.path, change.new) for change in wanted}
    in_new_commits = [c for c in repository.changes if c.commit and (c.path, c.new) in contents]
    new_work = commits.not_from_known_commits([*wanted, *in_new_commits])
    edited = {(change.path, change.new) for change in new_work}
    return found.union(*(paths for c, paths in wanted.items() if (c.path, c.new) not in edited))


def _skipped(
    files: ChangedFiles, repository: ChangedRepository, tree: Repository, changes: list[Change]
) -> set[str]:
    """The removed files that the new index has as before, but not for the working tree."""
    index = files.changes.get(path_in(files.workspace, tree.index))
    if not index or not is_file(index.after) or index.in_place:
        return set()
    paths = {f"{files.root}/{c.path}"[len(tree.top) + 1 :] for c in changes if not c.after}
    paths -= {change.path for change in repository.changes}
    entries = repository.commits.reader.entries(read_index(files.locate(index)), paths) or {}
    return {path for path, entry in entries.items() if entry.is_skipped and path in paths}


def _blobs(
    repository: ChangedRepository, entry: Entry | None, data: bytes | None
) -> list[Blob | None]:
    """What git may have made the file from."""
    if entry is None or data is None:
        return [] if entry else [None]
    mode = stat.S_IFREG | (0o755 if entry.mode & stat.S_IXUSR else 0o644)
    is_converted = data.count(b"\n") == data.count(b"\r\n")
    forms = {data, data.replace(b"\r\n", b"\n")} if is_converted else {data}
    return [Blob(mode, repository.commits.reader.id_of("blob", form)) for form in forms]


def tracked(files: ChangedFiles, opened: Repositories) -> set[str]:
    """The paths in the index of the workspace's own repository, before the call."""
    tree = Repository.at(top_of(files.root) or files.root)
    folder, found = path_in(files.workspace, tree.common), set[str]()
    is_inside = tree.exists() and not folder.startswith("../")
    for repository in opened([folder]) if is_inside else ():
        if repository.folder == folder:
            listing = repository.commits.reader.names(read_index(tree.index)) or b""
            paths = (f"{tree.top}/{name}" for name in os.fsdecode(listing).split("\0"))
            found = {path.removeprefix(f"{files.root}/") for path in paths}
    return found


def repacked(files: ChangedFiles, paths: Collection[str], opened: Repositories) -> set[str]:
    """Of these removed files, the objects and refs that the call has packed, as `git gc` does."""
    found, removed = set[str](), set(paths)
    for repository in opened(()) if any(".git/" in path for path in paths) else ():
        start = f"{repository.folder}/"
        names = (re.fullmatch(r"objects/(\w\w)/(\w+)", p.removeprefix(start)) for p in paths)
        loose = {name[1] + name[2]: start + name[0] for name in names if name}
        check = ("cat-file", "--batch-check")
        listing = repository.commits.reader.run(*check, feed=as_lines(loose), objects="new/objects")
        found.update(loose[i] for i in re.findall(r"(\w+) \w+ \d+\n", os.fsdecode(listing or b"")))
        packed = files.changes.get(f"{start}packed-refs")
        if packed and is_file(packed.after) and not packed.in_place:
            text = os.fsdecode(read_file(files.locate(packed), _MAX_PACKED_REFS))
            found.update(start + name for name in re.findall(r"(?m)^\w+ (refs/.+)", text))
    return found & removed

"""Which changes of a call can only be applied together."""

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from fumehood.approvals.selection import Tie
from fumehood.rollback import (
    SIDE_FILES,
    Change,
    ChangeSet,
    History,
    ancestors_of,
    folders_above,
    is_file,
    is_folder,
)
from fumehood.runtime.state.outline import git_folder_of, told
from fumehood.runtime.state.state import State

from ..call import Call
from ..judging.repositories import repositories

_REPOSITORY = "both are data of one git repository"
_COMMITTED = "git's data has that file's change in a commit or in the index"
_RENAME = "together they are a rename"
_HARD_LINK = "they are hard links to one file"
_DATABASE = "both are files of one database"
_NEW_FOLDER = "that is its new folder, which has a mode or attributes of its own"
_REPLACED = "one takes the place of the other's folder"


def ties_of(state: State, call: Call, stage: ChangeSet) -> list[Tie]:
    """They name only the changes that a diff shows. The others follow those."""
    changes = stage.manifest.changes
    shown = frozenset(change.path for change in told(changes))
    access = call.in_workspace(state).read_access
    git_folders = state.scanner.layout(call.workspace, access).git_folders
    data = _git_data(changes, git_folders)
    ties, holders = list[Tie](), folders_above(shown)
    for cause, groups in (
        (_REPOSITORY, data.values()),
        (_HARD_LINK, _hard_links(changes)),
        (_DATABASE, _databases(changes)),
        (_REPLACED, _replaced_folders(changes)),
        (_RENAME, _renames(state.history, [c for c in changes if not git_folder_of(c.path)])),
    ):
        together = (shown.intersection(group) for group in groups)
        ties += [Tie(paths, paths, cause) for paths in together if len(paths) > 1]
    for folder in (c.path for c in changes if c.path in shown and not c.before):
        if folder in holders:
            inside = frozenset(path for path in shown if path.startswith(f"{folder}/"))
            ties.append(Tie(inside, frozenset([folder]), _NEW_FOLDER))
    for repository in (
        repositories(state, stage, changes, git_folders, call.reached) if data else ()
    ):
        # A submodule's data lies in the git folder of the repository around it.
        files = shown.intersection(map(repository.name, repository.changes))
        own = data.get(git_folder_of(repository.folder) or repository.folder, ())
        ties.append(Tie(shown.intersection(own), files, _COMMITTED))
    return ties


def _git_data(changes: Sequence[Change], others: Collection[str]) -> dict[str, list[str]]:
    """By git folder. The hooks and settings of a repository that stays can be parted from it."""
    comes_or_goes = {c.path for c in changes if is_folder(c.before) != is_folder(c.after)}
    found = defaultdict[str, list[str]](list)
    for path, *_ in changes:
        above = (f for f in (*ancestors_of(path), "") if f in others) if others else iter(())
        if (folder := git_folder_of(path) or next(above, None)) is None:
            continue
        name = path[len(folder) :].removeprefix("/")
        if folder in comes_or_goes or not (name == "config" or name.startswith("hooks/")):
            found[folder].append(path)
    return found


def _grouped(pairs: Iterable[tuple[Hashable, str]]) -> Iterable[list[str]]:
    groups = defaultdict[Hashable, list[str]](list)
    for key, path in pairs:
        groups[key].append(path)
    return groups.values()


def _hard_links(changes: Sequence[Change]) -> Iterable[list[str]]:
    sides = ((side, e, c.path) for c in changes for side, e in enumerate((c.before, c.after)))
    return _grouped(((side, e.hard_link), path) for side, e, path in sides if e and e.hard_link)


def _databases(changes: Sequence[Change]) -> Iterable[list[str]]:
    """By their names, since the database itself may be new, unchanged or gone."""
    return _grouped(
        (next((path.removesuffix(end) for end in SIDE_FILES if path.endswith(end)), path), path)
        for path, before, after, _ in changes
        if is_file(before) or is_file(after)
    )


def _replaced_folders(changes: Sequence[Change]) -> Iterable[list[str]]:
    tops = {c.path for c in changes if c.before and c.after and c.before.kind != c.after.kind}
    paths = (change.path for change in changes) if tops else ()
    return _grouped((top, p) for p in paths for top in (p, *ancestors_of(p)) if top in tops)


def _renames(history: History, changes: Sequence[Change]) -> Iterator[list[str]]:
    """A renamed file keeps its size and time. One that was also edited is found as git finds it."""
    moved = [change for change in changes if not change.in_place]
    sources = defaultdict[Hashable, list[Change]](list)
    for change in moved:
        if change.before and not is_folder(change.before):
            sources[change.before.kind, change.before.size, change.before.mtime_ns].append(change)
    targets = defaultdict[Hashable, list[Change]](list)
    for change in moved:
        entry = change.after
        if entry and (mark := (entry.kind, entry.size, entry.mtime_ns)) in sources:
            targets[mark].append(change)
    paired = set[str]()
    for key, arrivals in targets.items():
        for group in _matched(sources[key], arrivals):
            paired.update(group)
            yield group
    left = [change for change in moved if change.path not in paired]
    old = [(p, b.content) for p, b, a, _ in left if b and not a and is_file(b) and b.size]
    new = [(p, a.content) for p, b, a, _ in left if a and not b and is_file(a) and a.size]
    old, new = ([pair for pair in side if pair[1]] for side in (old, new))
    for source, target in history.similar([blob for _, blob in old], [blob for _, blob in new]):
        yield [old[source][0], new[target][0]]


def _matched(sources: Sequence[Change], targets: Sequence[Change]) -> Iterator[list[str]]:
    """Of files with one size and time, those with equal content or else an equal name belong."""
    entries = [(c.path, c.before) for c in sources], [(c.path, c.after) for c in targets]
    is_hashed = all(entry and entry.content for side in entries for _, entry in side)
    old, new = ({p: e.content if e and is_hashed else "" for p, e in side} for side in entries)
    for use_name in (True, False):
        groups = defaultdict[Hashable, tuple[list[str], list[str]]](lambda: ([], []))
        for number, side in enumerate((old, new)):
            for path, content in side.items():
                groups[content, use_name and os.path.basename(path)][number].append(path)
        for gone, come in groups.values():
            if gone and come:
                yield [*gone, *come]
                for side, paths in ((old, gone), (new, come)):
                    for path in paths:
                        del side[path]

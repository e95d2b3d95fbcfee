"""The diff of a stage as a person wants to read it: by risk, with a generated folder as one row.

Guarantees: every change that alters something is in a row; and no row for a whole folder hides a
file that git tracks, that the host would run, or that is asked about for a reason of its own.
"""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fumehood.approvals import Item
from fumehood.approvals.diff import FileStat, Line, Outline, Risk, by_file, header_row
from fumehood.policy import always_asked
from fumehood.rollback import (
    Change,
    ChangeSet,
    History,
    ancestors_of,
    folders_above,
    is_file,
    is_folder,
)
from fumehood.rollback.generated import generated_folders
from fumehood.runtime.result import gains_execute, is_run_by_host, likely_renames
from fumehood.sandbox import GitIndex, Repository, top_of
from fumehood.sandbox.git.layout import path_in, read_index

_FEWEST_FOLDED = 5
_MOST_COMPARED, _LEAST_COMPARED = 64 << 20, 32 << 10  # Bytes in all, and counted for each file.
_File = Change | list[Line]
"""A change in the workspace, or the lines of one that is only in a commit."""


def told(changes: Sequence[Change]) -> list[Change]:
    """Without the plain folders that come or go with their files, and mere link counts."""
    holders = folders_above(change.path for change in changes)

    def goes_without_saying(change: Change) -> bool:
        entry = change.after or change.before
        comes_or_goes = not change.before or not change.after
        usual = (
            entry is not None and is_folder(entry) and not entry.mode & 0o002 and not entry.xattrs
        )
        loses_a_name = change.is_time_only and change.is_unaltered
        return loses_a_name or (comes_or_goes and usual and change.path in holders)

    return [change for change in changes if not goes_without_saying(change)]


def git_folder_of(path: str) -> str | None:
    above, found, _ = f"/{path}/".partition("/.git/")
    return f"{above}/.git"[1:] if found else None


def stage_outline(
    history: History,
    git: GitIndex,
    stage: ChangeSet,
    items: Sequence[Item] = (),
    committed: Iterable[Line] = (),
) -> Outline:
    """`items` are what is asked about. `committed` is the diff of what only git's data changes."""
    every = {change.path: change for change in stage.manifest.changes}
    changes, asked = told(stage.manifest.changes), defaultdict[str, list[Item]](list)
    for item in items:
        asked[item.target].append(item)
    folded = _folded(history, git, stage, every, changes, asked)
    hidden = {change.path for inside in folded.values() for change in inside}
    pairs = likely_renames([change for change in changes if change.path not in hidden])
    renamed, entries = _renamed(history, stage, pairs), list[tuple[FileStat, Sequence[_File]]]()
    for change in (change for change in changes if change.path not in hidden):
        entry = change.after or change.before
        assert entry
        risk = _risk(change, asked.get(change.path, ()), change.path in renamed)
        row = FileStat(change.path, change.verb, str(entry.kind), risk, 1, int(not change.after))
        entries.append((row, [change]))
    for folder, inside in folded.items():
        entries.append((_folder_row(folder, every.get(folder), inside, asked), inside))
    for lines in itertools.islice(by_file(committed), 1, None):
        row = header_row(lines)
        risk = Risk.HOST_RUNS if always_asked(row.id) else Risk.FLAGGED
        entries.append((replace(row, risk=min(row.risk, risk)), [lines]))
    likely = {old.path for old, _ in pairs} - renamed
    entries.sort(key=lambda e: (e[0].risk, e[0].id in likely, e[0].is_whole_folder))
    files = [file for _, some in entries for file in some]
    in_git = {path for path in hidden if git_folder_of(path)}
    return Outline(
        [row for row, _ in entries],
        [file.path if isinstance(file, Change) else "" for file in files],
        list(map(_size, files)),
        list(itertools.accumulate((len(some) for _, some in entries), initial=0)),
        lambda numbers: _read(history, stage, [files[number] for number in numbers], in_git),
    )


def _size(file: _File) -> int:
    return sum(e.size for e in (file.before, file.after) if e) if isinstance(file, Change) else 0


def _read(
    history: History, stage: ChangeSet, files: Sequence[_File], in_git: Collection[str]
) -> Iterator[list[Line]]:
    shown = [file for file in files if isinstance(file, Change) and file.path not in in_git]
    diffs = itertools.islice(by_file(history.diff(stage, shown)), 1, None)
    has_objects = False
    for file in files:
        if not isinstance(file, Change):
            yield file
        elif file.path not in in_git:
            yield next(diffs)
        elif "/objects/" not in file.path:
            yield [("note", f"\\ git's data: {file.verb} {file.path}")]
        elif has_objects:
            yield []
        else:
            has_objects, objects = True, sum("/objects/" in path for path in in_git)
            yield [("note", f"\\ git's data: {objects:,} in .git/objects")]


def _risk(change: Change, items: Collection[Item], is_renamed: bool) -> Risk:
    is_replaced = change.before and change.after and change.before.kind is not change.after.kind
    if (not change.after and not is_renamed) or is_replaced:
        return Risk.DELETION
    if always_asked(change.path) or any(map(is_run_by_host, items)):
        return Risk.HOST_RUNS
    if gains_execute(change):
        return Risk.EXECUTABLE
    if any(map(_is_flagged, items)):
        return Risk.FLAGGED
    return Risk.RENAME if is_renamed else Risk.ORDINARY


def _is_flagged(item: Item) -> bool:
    return item.rule.startswith(("conflict ", "checkpoint "))


def _renamed(
    history: History, stage: ChangeSet, pairs: Sequence[tuple[Change, Change]]
) -> set[str]:
    """Only equal content counts: a call can give any file the size and time of a deleted one."""
    found, room = set[str](), _MOST_COMPARED
    for old, new in pairs:
        assert old.before
        assert new.after
        is_same = bool(old.before.content and new.after.content)
        if not is_same and (room := room - max(new.after.size, _LEAST_COMPARED)) >= 0:
            with contextlib.suppress(OSError):
                was = b"".join(history.content(stage, old.path, old.before, "before"))
                is_same = was == b"".join(history.content(stage, new.path, new.after, "after"))
        if is_same:
            found |= {old.path, new.path}
    return found


def _folded(
    history: History,
    git: GitIndex,
    stage: ChangeSet,
    every: Mapping[str, Change],
    changes: Sequence[Change],
    asked: Mapping[str, Sequence[Item]],
) -> dict[str, list[Change]]:
    """For each git folder and generated folder, the changes that its one row stands for."""
    workspace = stage.manifest.workspace

    def indexes(file: str) -> Iterator[bytes]:
        """As it is, and as the call leaves it."""
        yield read_index(file)
        change = every.get(path_in(workspace, file))
        if change and change.after and is_file(change.after) and not change.in_place:
            yield b"".join(history.content(stage, change.path, change.after, "after"))

    generated = generated_folders(every, workspace, partial(history.ignored, workspace.root))
    generated -= _tracked_folders(git, workspace.root, generated, indexes)
    tops, inside = dict[str, str | None](), defaultdict[str, list[Change]](list)
    for change in changes:
        if (parent := change.path.rpartition("/")[0]) not in tops:
            above = (folder for folder in ancestors_of(change.path) if folder in generated)
            tops[parent] = git_folder_of(parent) or next(above, None)
        if (top := tops[parent]) and not always_asked(change.path):
            inside[top].append(change)
    folded = {top: _unremarkable(some, asked) for top, some in inside.items()}
    least = {top: _FEWEST_FOLDED if top in generated else 1 for top in folded}
    return {top: some for top, some in folded.items() if len(some) >= least[top]}


def _unremarkable(changes: Sequence[Change], asked: Mapping[str, Sequence[Item]]) -> list[Change]:
    """A rule that asks about most writes or most deletions of a folder is no file's own reason."""
    actions = Counter("write" if change.after else "delete" for change in changes)
    rules = Counter(
        (i.action, i.rule) for c in changes for i in asked.get(c.path, ()) if not is_run_by_host(i)
    )
    common = {
        (action, rule)
        for (action, rule), number in rules.items()
        if rule.startswith("default ") or number > max(actions[action] // 2, 1)
    }
    return [c for c in changes if all((i.action, i.rule) in common for i in asked.get(c.path, ()))]


def _tracked_folders(
    git: GitIndex, root: str, folders: Collection[str], indexes: Callable[[str], Iterable[bytes]]
) -> set[str]:
    """Those in which git tracks a file, or of which that cannot be told."""
    by_top, found = defaultdict[str | None, list[str]](list), set[str]()
    for folder in folders:
        by_top[top_of(os.path.dirname(f"{root}/{folder}"))].append(folder)
    for top, some in by_top.items():
        if top:
            with git.reader(repository := Repository.at(top)) as reader:
                listings = [reader.names(index) for index in indexes(repository.index)]
            for folder in some:
                start = os.fsencode(f"\0{os.path.relpath(f'{root}/{folder}', top)}/")
                if any(names is None or start in b"\0" + names for names in listings):
                    found.add(folder)
    return found


def _folder_row(
    folder: str, own: Change | None, inside: Sequence[Change], asked: Mapping[str, Sequence[Item]]
) -> FileStat:
    kind, risk = ("git", Risk.GIT_DATA) if git_folder_of(folder) else ("generated", Risk.GENERATED)
    items = [item for change in inside for item in asked.get(change.path, ())]
    deleted = sum(not change.after for change in inside)
    if (own and not is_folder(own.after)) or (deleted == len(inside) and kind == "generated"):
        risk = Risk.DELETION
    elif any(map(is_run_by_host, items)):
        risk = Risk.HOST_RUNS
    elif any(map(_is_flagged, items)):
        risk = Risk.FLAGGED
    return FileStat(folder, own.verb if own else "modify", kind, risk, len(inside), deleted)

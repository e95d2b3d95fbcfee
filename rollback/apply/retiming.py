"""The times of files that are applied late: by an undo, a redo or a late approval.

Build tools rebuild an output that is older than its source. So a source must be newer than what was
built meanwhile, and gets the time of now. An output must not look newer than a source that it was
not built from, and keeps its own time.
"""

import contextlib
import fnmatch
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cache

from fumehood.lazy_regex import lazy_regex

from ..change import SMALL_FILE, Change, Entry, Kind, Workspace, ancestors_of
from ..store.objects import ObjectStore
from ..tree import Tree

_OUTPUT_SUFFIXES = (".o", ".obj", ".a", ".so", ".lo", ".la", ".d", ".rlib", ".rmeta", ".class")
_BUILD_FOLDER_MARKS = ("CACHEDIR.TAG", "CMakeCache.txt", "build.ninja")
_MAKEFILES = ("GNUmakefile", "Makefile", "makefile")
_TARGETS = lazy_regex(r"(?m)^([^\s#:=][^#:=\n]*):(?!=)")

Head = Callable[[str, Entry], bytes]
"""Gives the first bytes of a path's new content."""


def retimed(
    changes: Sequence[Change],
    workspace: Workspace,
    store: ObjectStore,
    head: Head,
    is_late: Callable[[Change], bool],
) -> list[Change]:
    """The sources among the late changes get the time of now, in the order that they had."""
    late = {
        c.path: c.after
        for c in changes
        if c.after and c.after.kind is Kind.FILE and "/.git/" not in f"/{c.path}" and is_late(c)
    }
    if not late:
        return list(changes)
    ignored = store.ignored(workspace.root, late)
    with Tree(workspace) as tree:
        is_built = _build_outputs(tree)
        sources = {
            entry.hard_link or path: entry.mtime_ns or 0
            for path, entry in late.items()
            if path not in ignored and not is_built(path)
            if not (entry.mode & 0o100 and head(path, entry).startswith(b"\x7fELF"))
        }
    now = time.time_ns()
    ranks = {old: rank for rank, old in enumerate(sorted(set(sources.values())))}
    times = {key: now + ranks[old] for key, old in sources.items()}
    # A new name of a file that stays has that file's time.
    staying = (c.after for c in changes if c.in_place and c.after and c.path not in late)
    times |= {entry.hard_link: entry.mtime_ns or now for entry in staying if entry.hard_link}
    return [
        change._replace(after=after._replace(mtime_ns=times[key]))
        if (after := late.get(change.path)) and (key := after.hard_link or change.path) in times
        else change
        for change in changes
    ]


def _build_outputs(tree: Tree) -> Callable[[str], bool]:
    @cache
    def is_build_folder(folder: str) -> bool:
        return any(tree.status(f"{folder}/{mark}") for mark in _BUILD_FOLDER_MARKS)

    @cache
    def targets_in(folder: str) -> re.Pattern[str] | None:
        for name in _MAKEFILES:
            with contextlib.suppress(OSError), tree.open(os.path.join(folder, name)) as file:
                words = " ".join(_TARGETS.findall(os.fsdecode(file.read(SMALL_FILE)))).split()
                globs = (re.sub(r"[*?\[]", r"[\g<0>]", word).replace("%", "*", 1) for word in words)
                return re.compile("|".join(fnmatch.translate(g) for g in globs if g != "*") or "$.")
        return None

    def is_built(path: str) -> bool:
        above = ancestors_of(path)
        if path.endswith(_OUTPUT_SUFFIXES) or any(map(is_build_folder, above)):
            return True
        rules = ((targets_in(folder), path[len(folder) :].lstrip("/")) for folder in (*above, ""))
        return any(targets and targets.match(name) for targets, name in rules)

    return is_built


def has_newer_file(root: str, moment_ns: int) -> bool:
    """Whether anything in a workspace, git's data aside, was written after this moment."""
    pending = [root]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if entry.stat(follow_symlinks=False).st_mtime_ns > moment_ns:
                        return True
                elif entry.name != ".git":
                    pending.append(entry.path)
    return False

"""The workspace as it is, and as a call's changes would leave it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

from fumehood.policy.builtin import always_asked, has_listed_paths_below
from fumehood.rollback import Change, ChangeSet, Entry, Workspace, ancestors_of, is_file, is_folder
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report, Scratch, read_file, within
from fumehood.sandbox.git.layout import path_in

from ..aliases import follow

MAX_BYTES = 1 << 20
UNJUDGED = "unjudged-commits"


class ChangedFiles:
    """Reads both sides of a call's changes. Paths are relative to the workspace."""

    def __init__(
        self,
        workspace: Workspace,
        changes: Sequence[Change],
        locate: Callable[[Change], str],
        record: Path,
    ) -> None:
        """`locate` gives a file with a change's new content. `record` is the file `UNJUDGED`."""
        self.workspace, self.root, self.locate = workspace, workspace.root, locate
        self._changes, self.record = changes, record

    @cached_property
    def changes(self) -> dict[str, Change]:
        return {change.path: change for change in self._changes}

    @cached_property
    def _after(self) -> dict[str, Entry | None]:
        return {change.path: change.after for change in self._changes}

    def old(self, change: Change) -> bytes | None:
        """None unless it is a file of at most `MAX_BYTES`."""
        if not change.before or not is_file(change.before):
            return None
        return _read(self.workspace.locate(change.path), change.before.size)

    def new(self, change: Change) -> bytes | None:
        """As `old`. Also None for a file with a second name, or that everyone may now write."""
        before, after = change.before, change.after
        if not after or not is_file(after) or after.hard_link:
            return None
        if after.mode & ~(before.mode if before else 0) & 0o7002:
            return None
        return self.old(change) if change.in_place else _read(self.locate(change), after.size)

    def resolved(self, folder: str, path: str) -> str | None:
        """Where a path leads from a folder, once the changes have landed. None if out of here."""
        end = follow(os.path.join(self.root, folder, path), self.root, self._after)[0]
        return end[len(self.root) + 1 :] if end and within(end, self.root) else None

    def will_be_folder(self, path: str) -> bool:
        if path in self._after:
            return is_folder(self._after[path])
        return os.path.isdir(self.workspace.locate(path))

    def is_new(self, path: str) -> bool:
        return path in self.changes and not self.changes[path].before

    @cached_property
    def checkouts(self) -> frozenset[str]:
        """The folders that come or go as a whole, with a `.git` of their own.

        None is a place where the user works already, or whose name gives its files a meaning.
        """
        found = set()
        for path, change in self.changes.items():
            top = path.removesuffix("/.git")
            if top == path or always_asked(f"{top}/a") or has_listed_paths_below(top):
                continue
            place = self.workspace.locate(top)
            is_empty = not os.path.isdir(place) or not os.listdir(place)
            if (not change.before and is_empty) or (not change.after and top in self.changes):
                found.add(top)
        return frozenset(top for top in found if self.will_be_folder(top) != self._goes(top))

    def _goes(self, top: str) -> bool:
        return not self.changes[f"{top}/.git"].after

    def checkout_of(self, path: str) -> str | None:
        """The innermost of `checkouts` that holds a path."""
        return next((top for top in ancestors_of(path) if top in self.checkouts), None)

    def clone_of(self, path: str) -> str | None:
        """As `checkout_of`, but not a new working tree of a repository that has another.

        That one shares its hooks and its branches with the user's.
        """
        top = self.checkout_of(path)
        if top is None or not is_file((dot_git := self.changes[f"{top}/.git"]).after):
            return top
        named = os.fsdecode(self.new(dot_git) or b"").removeprefix("gitdir: ").removesuffix("\n")
        place = os.path.normpath(os.path.join(self.root, top, named))
        folder = path_in(self.workspace, place)
        return (
            top
            if self.is_new(folder)
            and f"{folder}/commondir" not in self.changes
            and f"{folder}/config" in self.changes
            else None
        )


def locator(
    state: State, made: ChangeSet | Report, stack: contextlib.ExitStack
) -> Callable[[Change], str]:
    """Gives a file with a change's new content."""
    if not isinstance(made, ChangeSet):
        return lambda change: made.staged.locate(change.path)
    scratch = stack.enter_context(contextlib.closing(Scratch(state.folder / "scratch")))
    numbers = itertools.count()

    @cache
    def copied(change: Change) -> str:
        assert change.after
        with open(place := f"{scratch.path}/{next(numbers)}", "wb") as file:
            file.writelines(state.history.content(made, change.path, change.after))
        return place

    return copied


def _read(place: str, size: int) -> bytes | None:
    data = read_file(place, MAX_BYTES + 1)
    return data if len(data) == size <= MAX_BYTES else None

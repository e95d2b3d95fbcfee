"""Which changes a built-in list lets pass, and which deletions lose nothing.

Guarantees: an exemption lifts no rule of a policy, and no guard from `guards.py`. It rests on
content, or on the call having made the whole folder; never on a name or a `.gitignore` line alone.
"""

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from fumehood.policy import ReadAccess
from fumehood.policy.builtin import (
    COMMITTED,
    HARMLESS,
    always_asked,
    is_for_its_project_only,
    may_be_unreadable,
)
from fumehood.rollback import Change, ancestors_of, folders_above, is_folder
from fumehood.rollback.generated import MARKERS

from .files import ChangedFiles

if TYPE_CHECKING:  # Most calls change no listed path, and import none of the checks.
    from .git_folders import GitFolders
    from .history import Repositories


class Exemptions:
    """For the changes of one call. Nothing is read until a listed path is among them."""

    def __init__(
        self,
        files: ChangedFiles,
        read_access: ReadAccess,
        git: str,
        repositories: "Repositories",
        may_change: Callable[[str], bool],
    ) -> None:
        """`may_change` says whether a path can be changed without a question."""
        self._files, self._read_access, self._repositories = files, read_access, repositories
        self._git, self._may_change = git, may_change
        self.were_granted = False
        """Some rest on staged content, which must then be the content that lands."""

    def of(self, name: str, change: Change) -> str | None:
        """`HARMLESS`, `COMMITTED` or None, for a change under one of the names of its path."""
        if self._is_hidden(name, change):
            is_alike = os.path.basename(name) == os.path.basename(change.path)
            found = COMMITTED if is_alike and self._is_committed(change) else None
        else:
            found = HARMLESS if always_asked(name) and self._is_harmless(name, change) else None
        self.were_granted |= found is not None
        return found

    def _is_hidden(self, name: str, change: Change) -> bool:
        absolute = f"{self._files.root}/{name}"
        if is_folder(change.after or change.before) or not may_be_unreadable(absolute):
            return False
        return self._read_access.is_only_built_in(absolute)

    def _is_committed(self, change: Change) -> bool:
        if self._files.changes.get(change.path) != change:  # It is in a commit, and in no file.
            return self._files.clone_of(change.path) is not None
        is_obeyed = self._files.checkout_of(change.path) and always_asked(change.path)
        return change.path in self._checked_out and not is_obeyed

    def _is_harmless(self, name: str, change: Change) -> bool:
        from .python_startup import is_harmless_startup

        files, parts = self._files, name.lower().split("/")
        is_file_change = files.changes.get(change.path) == change
        if ".git" in parts:
            return is_file_change and self._git_folders.is_harmless(name, change)
        top = files.clone_of(name)
        is_unread = top and is_for_its_project_only(name[len(top) + 1 :])
        if is_unread and (not change.after or not self._git_folders.come_with_hooks):
            return True
        if not is_file_change or ".fumehood" in parts:
            return False
        if is_folder(change.after or change.before):
            return False
        if is_harmless_startup(files, name, change):
            return True
        before, after = change.before, change.after
        is_rewritten = before and after and before.mode == after.mode and not change.in_place
        if is_rewritten and (old := files.old(change)) is not None and old == files.new(change):
            return True
        return change.path in self._checked_out

    @cached_property
    def _git_folders(self) -> "GitFolders":
        from .git_folders import GitFolders

        return GitFolders(self._files, self._git, self._may_change)

    @cached_property
    def _checked_out(self) -> set[str]:
        from .history import checked_out

        changes = [c for c in self._files.changes.values() if "/.git/" not in f"/{c.path}/"]
        hidden = {change.path for change in changes if self._is_hidden(change.path, change)}
        listed = [c for c in changes if c.path in hidden or always_asked(c.path)]
        return checked_out(self._files, listed, hidden, self._repositories)

    def no_losses(self, paths: list[str], ignored: Callable[[list[str]], set[str]]) -> set[str]:
        """Of these deleted files, build output and what git still has."""
        from .history import checked_out, repacked, tracked

        files = self._files
        marked = {
            folder
            for folder in folders_above(paths)
            if any(os.path.lexists(f"{files.root}/{folder}/{mark}") for mark in MARKERS)
        }
        found = ignored(paths) | {p for p in paths if not marked.isdisjoint(ancestors_of(p))}
        found = {path for path in found if "/.git/" not in f"/{path}"}
        if found:  # A call can write an ignore line or a mark too, and source stays source.
            found -= tracked(files, self._repositories)
        left = [files.changes[path] for path in paths if path not in found]
        in_git = {change.path for change in left if "/.git/" in f"/{change.path}"}
        # Unlike a linked worktree or a submodule, these take their history with them.
        whole = {top for top in files.checkouts if is_folder(files.changes[f"{top}/.git"].before)}
        others = [
            c for c in left if c.path not in in_git and files.checkout_of(c.path) not in whole
        ]
        kept = repacked(files, in_git, self._repositories)
        kept |= checked_out(files, others, (), self._repositories)
        self.were_granted |= bool(kept)
        return found | kept

"""Changes in and to a `.git` that make git run nothing new, and send nothing elsewhere.

Guarantees: only the names that are known here can be harmless. A submodule's name may be anything,
but none of these is a hook or a setting when the path is split in another place.
"""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cached_property

from fumehood.rollback import Change, is_file, is_folder
from fumehood.runtime.host.git_settings import Setting, git_settings, user_settings
from fumehood.sandbox import Repository, read_file, top_of, within
from fumehood.sandbox.git.layout import path_in

from .files import MAX_BYTES, ChangedFiles
from .git_config import ConfigChange, Settings, parsed
from .git_plans import is_harmless_plan, is_plan
from .lfs_hooks import is_lfs_hook

_PARTS = (
    r"(?P<folder>(?:(?P<top>.+?)/)??\.git(?P<module>/modules/.+?)??(?P<linked>/worktrees/[^/]+)??)"
    r"/(?P<name>(?:hooks|info|rebase-merge|rebase-apply|sequencer)/[^/]+|[^/]+)"
)
_NEVER_RUN = (
    r"description|info/(?:exclude|sparse-checkout)|gc\.(?:pid|log)|locked"
    r"|rebase-merge/patch|rebase-apply/patch-merge-index"
)
_SYSTEM_TEMPLATES = "/usr/share/git-core/templates"


class GitFolders:
    """Judges the changes of one call to git's own files."""

    def __init__(self, files: ChangedFiles, git: str, may_change: Callable[[str], bool]) -> None:
        """`may_change` says whether a path of the workspace can be changed without a question."""
        self._files, self._git, self._may_change = files, git, may_change

    def is_harmless(self, name: str, change: Change) -> bool:
        """`name` is the changed path, or another name of it."""
        entry = change.after or change.before
        if not entry or (change.before and entry.kind is not change.before.kind):
            return False
        if f"/{name}".count("/.git/") + f"/{name}".endswith("/.git") != 1:
            return False
        if f"/{name}".endswith("/.git"):
            return name == change.path and self._is_harmless_top(change)
        if is_folder(entry):
            comes = not change.before and not entry.mode & 0o002
            return comes or not change.after
        parts = re.fullmatch(_PARTS, name, re.DOTALL)
        if not parts or not is_file(entry) or "/hooks/" in f"{parts['module']}/":
            return False
        if re.fullmatch(_NEVER_RUN, parts["name"]) or (is_plan(parts["name"]) and not change.after):
            return True
        data = self._files.new(change) if change.after else self._files.old(change)
        return data is not None and self._is_harmless_file(parts, change, data)

    def _is_harmless_top(self, change: Change) -> bool:
        """A `.git` in a folder of another repository takes over the user's commands there."""
        files, top = self._files, os.path.dirname(change.path)
        if change.before and change.after:
            return False
        if top not in files.checkouts and (
            change.before or top_of(os.path.normpath(f"{files.root}/{top}"))
        ):
            return False
        if not self._is_own(change):
            return False
        if not change.after or is_folder(change.after):
            return not (change.after and change.after.mode & 0o002)
        pointer = re.fullmatch(rb"gitdir: ([^\0\r\n]+)\n", files.new(change) or b"")
        if not pointer:
            return False
        place = os.path.join(files.root, top, os.fsdecode(pointer[1]))
        folder = path_in(files.workspace, os.path.normpath(place))
        is_known = re.fullmatch(r"(?:(?!\.\./).+/)?\.git/(?:modules/.+|worktrees/[^/]+)", folder)
        is_direct = files.workspace.git_dir or files.resolved("", place) == folder
        return bool(is_known and is_direct and files.will_be_folder(folder))

    def _is_own(self, dot_git: Change) -> bool:
        """Whether a call made it, with its remotes. A new one is recorded.

        Once one of the user's has gone, the next call could put one with other remotes there.
        """
        files = self._files
        change = files.changes.get(f"{dot_git.path}/config", dot_git)
        text = files.new(change) if dot_git.after else files.old(change)
        if text is None:
            return bool(dot_git.after)
        leads_to = re.findall(rb"(?i)(?:url\s*=|gitdir:|\[include).*", text)
        if not leads_to or re.search(r"/_deps/[^/]+-src/\.git\Z", f"/{dot_git.path}"):  # CMake's.
            return True
        mark = hashlib.sha256(ascii((files.root, dot_git.path, leads_to)).encode()).hexdigest()
        is_known = files.record.exists() and mark in files.record.read_text()
        if dot_git.after and not is_known:
            with open(files.record, "a") as file:
                file.write(f"\n{mark}\n")
        return is_known or bool(dot_git.after)

    def _is_harmless_file(self, parts: re.Match[str], change: Change, data: bytes) -> bool:
        """`data` is the new content, or that of a file which is removed."""
        files, name, top = self._files, parts["name"], parts["top"] or ""
        old = files.old(change) if change.before else b""
        if old is None:
            return False
        if name in ("config", "config.worktree"):
            if not change.after:  # Only with all of its repository.
                return top in files.checkouts and parsed(self._git, old) is not None
            return self._is_harmless_config(parts, change, old, data)
        if is_plan(name):
            # In another working tree, the paths of a patch are not those of the workspace.
            tree = Repository.at(os.path.normpath(f"{files.root}/{top}"))
            is_here = path_in(files.workspace, tree.own) == parts["folder"]
            start = f"{top}/" if top else ""

            def may_change(path: str) -> bool:
                return is_here and self._may_change(start + path)

            return is_harmless_plan(self._git, name, old, data, may_change)
        if parts["linked"] and name in ("commondir", "gitdir"):
            is_whole = files.is_new(parts["folder"]) or not files.will_be_folder(parts["folder"])
            if name == "commondir":
                return is_whole and data == b"../..\n"
            dot_git = files.resolved(parts["folder"], os.fsdecode(data).removesuffix("\n")) or ""
            return is_whole and dot_git.endswith("/.git") and dot_git[:-5] in files.checkouts
        hook = name.removeprefix("hooks/")
        if hook != name and is_lfs_hook(hook, data) and (not old or is_lfs_hook(hook, old)):
            if not change.after:
                return top in files.checkouts
            keys = (setting.key for setting in self._in_force(parts) or ())
            return any(key in ("filter.lfs.process", "filter.lfs.clean") for key in keys)
        # A hook of the user's template may come with a new repository, and go with it.
        with_repository = files.is_new(parts["folder"]) or top in files.checkouts
        if with_repository or re.fullmatch(r"hooks/.+\.sample", name):
            return any(read_file(f"{t}/{name}", MAX_BYTES) == data != b"" for t in self._templates)
        return False

    def _is_harmless_config(
        self, parts: re.Match[str], change: Change, old: bytes, new: bytes
    ) -> bool:
        files, folder = self._files, parts["folder"]
        if change.before and change.after and change.after.mode & ~change.before.mode:
            return False
        is_new = files.is_new(folder) and not parts["linked"]
        place, in_force = files.workspace.locate(f"{folder}/"), self._in_force(parts)
        before, after = parsed(self._git, old) if old else [], parsed(self._git, new)
        if in_force is None or before is None or after is None:
            return False

        def is_own_worktree(value: str) -> bool:
            top = os.path.normpath(os.path.join(place, value))[len(files.root) + 1 :]
            return bool(parts["module"]) and top in files.checkouts

        settings: Settings = [*((setting.key, setting.value) for setting in in_force), *before]
        return ConfigChange(before, after, settings, is_new, is_own_worktree).is_harmless()

    def _in_force(self, parts: re.Match[str]) -> list[Setting] | None:
        """For a repository, before the call."""
        common = parts["folder"].removesuffix(parts["linked"] or "")
        if self._files.is_new(common):
            return self._users
        place = self._files.workspace.locate(f"{common}/")
        return git_settings(self._git, place) if os.path.isdir(place) else None

    @cached_property
    def come_with_hooks(self) -> bool:
        """Whether the user's git gives a new repository hooks, which may read its files."""
        folders = filter(os.path.isdir, (f"{template}/hooks" for template in self._templates))
        return any(setting.key == "core.hookspath" for setting in self._users or ()) or any(
            not name.endswith(".sample") for folder in folders for name in os.listdir(folder)
        )

    @cached_property
    def _users(self) -> list[Setting] | None:
        return user_settings(self._git)

    @cached_property
    def _templates(self) -> list[str]:
        """Those that `git init` may copy from, and no call can change."""
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(self._git)))
        own = [setting.value for setting in self._users or () if setting.key == "init.templatedir"]
        named = (*map(os.path.expanduser, own), f"{prefix}/share/git-core/templates")
        folders = (os.path.realpath(f) for f in (*named, _SYSTEM_TEMPLATES) if os.path.isabs(f))
        return [folder for folder in folders if not within(folder, self._files.root)]

"""Paths that the host runs or obeys, although no built-in list could know their names."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from fumehood.rollback import Change, folders_above, is_file
from fumehood.runtime.host.git_settings import Setting, git_settings, user_settings
from fumehood.sandbox import WorkspaceLayout, top_of, within

from .user_setup import UserSetup

_MODULE = re.compile(r"(\w+)(?:/__init__)?(?:\.[\w-]+)?\.(?:py|so)")
_GIT_RUNS = re.compile(
    r"core\.(fsmonitor|sshcommand|pager|editor|askpass)|sequence\.editor|pager\..*"
    r"|filter\..*\.(clean|smudge|process)|diff\.(external|.*\.(command|textconv))"
    r"|merge\..*\.driver|credential\.(.*\.)?helper|gpg\.(.*\.)?program"
)


class Guards:
    """Finds the paths that git, Python, a shell or fumehood on the host would run or obey."""

    def __init__(
        self,
        root: str,
        changes: Sequence[Change],
        layout: WorkspaceLayout,
        git: str,
        obeyed: Mapping[str, str],
    ) -> None:
        """`obeyed` has the files that fumehood itself reads or runs, each with the reason."""
        self._root = root
        self._guarded: dict[str, str] = {}
        for path, why in obeyed.items():
            self._guard(path, why)
        package = str(Path(__file__).resolve().parents[3])
        own = (f"{sys.prefix}/bin", f"{sys.prefix}/lib", f"{sys.prefix}/pyvenv.cfg", package)
        for path in own:
            self._guard(path, "fumehood itself runs from here.")
        self._imported_from = [folder for folder in _import_path() if within(folder, root)]
        self._setup = UserSetup(root, os.environ)
        folders = folders_above(change.path for change in changes)
        tops = {folder for folder in folders if os.path.lexists(f"{root}/{folder}/.git")}
        outermost = top_of(root) or root
        every = {outermost, *(f"{root}/{t}" for t in {*tops, *layout.hooked} if t)}
        settings = {top: git_settings(git, top) for top in every}
        for top, its in settings.items():
            self._guard_git(top, its)
        # A relative path in a setting also holds in a working tree that the call makes.
        for change in (c for c in changes if not c.before and c.path.endswith("/.git")):
            # A worktree has the settings of its repository, whichever that is.
            for its in settings.values() if is_file(change.after) else [user_settings(git)]:
                self._guard_git(f"{root}/{os.path.dirname(change.path)}", its)

    def why(self, path: str) -> str | None:
        """Why a change to this path of the workspace is asked about, whatever wildcards allow."""
        absolute = f"{self._root}/{path}"
        found = next((why for top, why in self._guarded.items() if within(absolute, top)), None)
        if found is None and any(_shadows(absolute, folder) for folder in self._imported_from):
            return "Python would import this in place of a module that fumehood may use."
        return found or self._setup.why(absolute)

    def lie_below(self, path: str) -> bool:
        """Whether a link here would decide what a guarded path is."""
        absolute = f"{self._root}/{path}"
        tops = (*self._guarded, *self._imported_from, *self._setup.places)
        return any(within(top, absolute) for top in tops) or any(
            _shadows(f"{absolute}/__init__.py", folder) for folder in self._imported_from
        )

    def _guard(self, path: str, why: str) -> None:
        self._guarded |= {os.path.normpath(path): why, os.path.realpath(path): why}

    def _guard_git(self, top: str, settings: list[Setting] | None) -> None:
        if settings is None:
            self._guard(top, "Git's settings here cannot be read, so any file may be a hook.")
        for file in {setting.file for setting in settings or () if setting.file}:
            if "/.git/" not in file:
                self._guard(file, "Git reads settings from this file.")
        for setting in settings or ():
            value = os.path.expanduser(setting.value)
            if value and setting.key == "core.hookspath":
                self._guard(os.path.join(top, value), "Git runs its hooks from here.")
            elif _GIT_RUNS.fullmatch(setting.key):
                for word in re.findall(r"[^\s'\"!;|&]+", value):
                    path = os.path.join(top, os.path.expanduser(word))
                    if os.path.isfile(path) or ("/" in word and not os.path.isdir(path)):
                        self._guard(path, f"Git runs this ({setting.key}).")
            elif value and re.fullmatch(r"include(if\..*)?\.path", setting.key):
                included = os.path.join(os.path.dirname(setting.file), value)
                self._guard(included, "Git reads settings from this file.")


def _import_path() -> set[str]:
    """Where this Python looks for modules, and where it looked as it started."""
    folders = [*sys.path, *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    if sys.orig_argv[1:3] == ["-m", "fumehood"]:
        folders.append(".")
    return {os.path.realpath(folder) for folder in folders}


def _shadows(path: str, folder: str) -> bool:
    found = _MODULE.fullmatch(path.removeprefix(folder + "/"))
    if found is None or found[1] == "test":  # Python's own tests, which nothing imports.
        return False
    others = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = PathFinder.find_spec(found[1], others)
    # Python also tries the modules of other platforms, such as msvcrt.
    known = found[1] == "fumehood" or found[1] in sys.stdlib_module_names
    return known or (spec is not None and spec.origin is not None)

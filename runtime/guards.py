"""Paths that the host runs or obeys, although their names do not say so."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from fumehood.policy import always_asked
from fumehood.rollback import Change, Entry, Kind, ancestors_of
from fumehood.sandbox import SYSTEM_FOLDERS, within

from .git_settings import git_settings

_MAX_LINK_HOPS = 40
_IN_PACKAGES = re.compile(r"(^|/)(node_modules|site-packages)/")


class Guards:
    def __init__(
        self,
        root: str,
        changes: Sequence[Change],
        *,
        git: str,
        policy_files: Iterable[str],
        links: Iterable[str],
        toolchain: Sequence[str],
    ) -> None:
        """`links` are those that the workspace already has."""
        self._root, self._toolchain = root, [*SYSTEM_FOLDERS, *toolchain]
        self._after: Mapping[str, Entry | None] = {f"{root}/{c.path}": c.after for c in changes}
        self._guarded: dict[str, str] = {}
        for path in policy_files:
            self._guard(path, "This is a policy file of fumehood's.")
        package = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
        for path in (f"{sys.prefix}/bin", f"{sys.prefix}/lib", f"{sys.prefix}/pyvenv.cfg", package):
            self._guard(path, "fumehood itself runs from here.")
        folders = {above for change in changes for above in ancestors_of(change.path)}
        self._guard_git(git, _top_of(root))
        for folder in folders:
            if os.path.lexists(f"{root}/{folder}/.git"):
                self._guard_git(git, f"{root}/{folder}")
        # What is reached through `.git/hooks/pre-commit -> ../../check.sh` is a hook too.
        self._aliases: dict[str, list[str]] = {}
        for link in links:
            if not _IN_PACKAGES.search(link):
                self._aliases.setdefault(os.path.realpath(f"{root}/{link}"), []).append(link)

    def _guard(self, path: str, why: str) -> None:
        self._guarded |= {os.path.normpath(path): why, os.path.realpath(path): why}

    def _guard_git(self, git: str, top: str) -> None:
        settings = git_settings(git, top)
        if settings is None:
            self._guard(top, "Git's settings here cannot be read, so any file may be a hook.")
        for setting in settings or ():
            value = os.path.expanduser(setting.value)
            if value and setting.key == "core.hookspath":
                self._guard(
                    os.path.join(top, value), "Git runs its hooks from here (core.hooksPath)."
                )
            elif value and setting.key == "core.fsmonitor":
                self._guard(os.path.join(top, value), "Git runs this (core.fsmonitor).")
            elif value and re.fullmatch(r"include(if\..*)?\.path", setting.key):
                included = os.path.join(os.path.dirname(setting.file), value)
                self._guard(included, "Git reads settings from this file.")

    def why(self, change: Change) -> str | None:
        """Why this change must be asked about, whatever a wildcard allows."""
        path = f"{self._root}/{change.path}"
        is_link = change.after is not None and change.after.kind is Kind.LINK
        return self._obeyed(path) or (self._link(change, path) if is_link else None)

    def _obeyed(self, path: str) -> str | None:
        if why := self._within_guarded(path):
            return why
        place = path
        while self._aliases and within(place, self._root):
            for link in self._aliases.get(place, ()):
                alias = link + path.removeprefix(place)
                if why := always_asked(alias) or self._within_guarded(f"{self._root}/{alias}"):
                    return f"It is also {alias}, through a link. {why}"
            place = os.path.dirname(place)
        return None

    def _within_guarded(self, path: str) -> str | None:
        return next((why for top, why in self._guarded.items() if within(path, top)), None)

    def _link(self, change: Change, path: str) -> str | None:
        target = change.after.content if change.after else ""
        end = self._resolve(path)
        # With `a/..`, where it leads would change as soon as `a` became a link.
        steps = [step for step in target.split("/") if step not in ("", ".")]
        if end is None or ".." in steps[steps.count("..") :]:
            return f"It is a link to {target}, and where that leads cannot be pinned down."
        if not within(end, self._root):
            if not any(within(end, folder) for folder in self._toolchain):
                return f"It is a link to {end}, outside the workspace."
        elif why := always_asked(end[len(self._root) + 1 :]) or self._within_guarded(end):
            return f"It is a link to {target}. {why}"
        in_git = "/.git/" in f"/{change.path}"
        above_guarded = any(within(top, path) for top in self._guarded)
        if in_git or above_guarded or os.path.basename(path).startswith("."):
            return f"It is a link to {target}, under a name that tools take settings from."
        return None

    def leads_to(self, change: Change) -> str | None:
        """Where a new link leads, once all the changes have landed."""
        is_link = change.after is not None and change.after.kind is Kind.LINK
        return self._resolve(f"{self._root}/{change.path}") if is_link else None

    def _resolve(self, path: str) -> str | None:
        done, pending, hops = "", path.split("/")[::-1], 0
        while pending:
            step = pending.pop()
            if step == "..":
                done = done.rpartition("/")[0]
            elif step not in ("", "."):
                if (target := self._target(f"{done}/{step}")) is None:
                    done += f"/{step}"
                    continue
                if (hops := hops + 1) > _MAX_LINK_HOPS:
                    return None
                done = "" if target.startswith("/") else done
                pending += target.split("/")[::-1]
        return done or "/"

    def _target(self, path: str) -> str | None:
        if path in self._after:
            entry = self._after[path]
            return entry.content if entry and entry.kind is Kind.LINK else None
        if within(path, "/proc"):  # Its links lead somewhere else for each reader.
            return None
        return os.readlink(path) if os.path.islink(path) else None


def _top_of(root: str) -> str:
    """The top of the repository that the workspace is in, or else the workspace."""
    folder = root
    while folder != "/":
        if os.path.lexists(f"{folder}/.git"):
            return folder
        folder = os.path.dirname(folder)
    return root

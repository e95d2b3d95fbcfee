"""The other names by which a path of the workspace is reached.

With `.git/hooks/pre-commit -> ../../check.sh`, to change `check.sh` is to change a hook. So a
path is judged under each of its names.
"""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from fumehood.rollback import Change, Entry, Kind, ancestors_of
from fumehood.sandbox import WorkspaceLayout, within

_MAX_LINK_HOPS = 40
MAX_NAMES = 100
_IN_PACKAGES = re.compile(r"(^|/)(node_modules|site-packages)/")


def is_link(entry: Entry | None) -> bool:
    return entry is not None and entry.kind is Kind.LINK


class Aliases:
    """Finds the other names of a changed path: through symlinks, and in git folders."""

    def __init__(self, root: str, layout: WorkspaceLayout, changes: Sequence[Change]) -> None:
        self._root = root
        self._after = {change.path: change.after for change in changes}
        self._ends: dict[str, list[str]] = {}  # The links that lead to each path,
        self._ways: dict[str, list[str]] = {}  # and those that lead through it.
        for folder in layout.git_folders:
            self._ends[folder] = [os.path.join(folder, ".git")]
        for link in layout.links:
            if not _IN_PACKAGES.search(link):
                end, way = follow(f"{root}/{link}", root, {})
                if end is not None and within(end, root):
                    self._ends.setdefault(end[len(root) + 1 :], []).append(link)
                for step in way[(root + "/" + link).count("/") :]:
                    if step.startswith(root + "/"):
                        self._ways.setdefault(step[len(root) + 1 :], []).append(link)

    def of(self, change: Change) -> list[str]:
        """Nearest first; with `MAX_NAMES` or more, some may be missing.

        To make or remove a link is to change every link that leads through it.
        """
        names = [change.path]
        if is_link(change.before) or is_link(change.after):
            names += self._ways.get(change.path, ())
        known = set(names)
        for name in names if self._ends else ():
            if len(names) <= MAX_NAMES or name == change.path:
                names += [alias for alias in self._one_step(name) if alias not in known]
                known.update(names)
        return names[1:]

    def is_link_target(self, path: str) -> bool:
        return path in self._ends

    def _one_step(self, name: str) -> Iterator[str]:
        for place in (name, *ancestors_of(name), ""):
            for link in self._ends.get(place, ()):
                # `here -> .` gives endless names, and only the first tells anything new.
                if not (name.startswith(link + "/") and within(f"/{link}", f"/{place}")):
                    yield f"{link}/{name[len(place) :].lstrip('/')}".rstrip("/")

    def leads_to(self, change: Change) -> str | None:
        """Where a new link leads once all the changes have landed; None if it has no end."""
        after = ChainMap({change.path: change.after}, self._after)  # A commit's is in no file.
        return follow(f"{self._root}/{change.path}", self._root, after)[0]


def follow(
    path: str, root: str, changed: Mapping[str, Entry | None]
) -> tuple[str | None, list[str]]:
    """Where an absolute path ends, and every place on the way."""
    done, pending, way, hops = "", path.split("/")[::-1], list[str](), 0
    while pending:
        step = pending.pop()
        if step == "..":
            done = done.rpartition("/")[0]
        elif step not in ("", "."):
            way.append(f"{done}/{step}")
            if (target := _target(way[-1], root, changed)) is None:
                done = way[-1]
                continue
            if (hops := hops + 1) > _MAX_LINK_HOPS:
                return None, way
            done = "" if target.startswith("/") else done
            pending += target.split("/")[::-1]
    return done or "/", way


def _target(path: str, root: str, changed: Mapping[str, Entry | None]) -> str | None:
    if path.startswith(f"{root}/") and (inside := path[len(root) + 1 :]) in changed:
        entry = changed[inside]
        return entry.content if entry and is_link(entry) else None
    if within(path, "/proc"):  # Its links lead somewhere else for each reader.
        return None
    return os.readlink(path) if os.path.islink(path) else None

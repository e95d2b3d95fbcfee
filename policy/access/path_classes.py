"""Grouping paths that must get the same verdict, so that a large change needs few verdicts.

Guarantees: two paths are in one class only if the same patterns match both, and neither can be on a
built-in list.
"""

import re
from functools import cache

from fumehood.lazy_regex import lazy_regex

from .. import builtin
from ..patterns.paths import PathTarget
from ..patterns.tables import folded, originals
from ..policy import Policy
from ..subject import Chain
from ..verdict import PATH_ACTIONS

_LOOSE_OBJECTS = lazy_regex(r"/\.git/objects/[0-9a-f]{2}\Z")


@cache
def _listed_names() -> tuple[frozenset[str], tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Whole names, beginnings, middles and endings. Each listed path has a part with one."""
    names, starts, middles, ends = {".git"}, set(), set(), set()
    tables = (builtin.UNREADABLE, builtin.ALWAYS_ASKED, builtin.BYTECODE, builtin.TOOL_CACHES)
    for glob in " ".join(row.globs for table in tables for row in table).lower().split():
        parts = glob.split("/")
        pieces = re.split(r"[*?]+|\[.*?\]", next((p for p in parts if p[0] == "."), parts[0]))
        if len(pieces) == 1:
            names.add(pieces[0])
        elif (longest := max(pieces, key=len)) == pieces[-1]:
            ends.add(longest)
        elif longest == pieces[0]:
            starts.add(longest)
        else:
            middles.add(longest)
    return frozenset(names), tuple(starts), tuple(middles), tuple(ends)


class PathClasses:
    """Equivalence classes of a workspace's paths under one chain's rules."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        engines = [e for action in sorted(PATH_ACTIONS) for e in policy.engines(chain, action)]
        self._asked = [engine.asked for engine in engines if engine.asked]
        self._sets = [patterns for e in engines for patterns in e.pattern_sets if patterns]
        self._root = policy.context.workspace
        self._names, self._starts, self._middles, self._ends = _listed_names()

    def is_plain_name(self, name: str) -> bool:
        """Whether neither it nor what it is a backup of can be on a built-in list."""
        low = folded(name)
        return not any(map(self._is_listed, {low, *originals(low)}))

    def _is_listed(self, low: str) -> bool:
        if low in self._names or low.endswith(self._ends) or low.startswith(self._starts):
            return True
        return any(map(low.__contains__, self._middles))

    def is_plain_folder(self, folder: str) -> bool:
        """Whether a path with a plain name in this folder is on no built-in list."""
        whole = _LOOSE_OBJECTS.sub("", f"{self._root}/{folder}")
        return all(map(self.is_plain_name, whole.split("/")))

    def of(self, path: str, is_folder: bool) -> tuple[int, ...] | None:
        """For a plain path. None if it needs a verdict of its own, as for an `ask` rule's terms."""
        if not self._sets:
            return ()
        target = PathTarget(f"{self._root}/{path}", path, is_folder)
        if any(patterns.find(target) for patterns in self._asked):
            return None
        return tuple([id(patterns.find(target)) for patterns in self._sets])

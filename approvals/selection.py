"""Choosing some of a call's changes, and which of them cannot be parted."""

import posixpath
from collections.abc import Collection, Iterable, Mapping, Set

from fumehood.frozen import frozen

from .text import shortened


@frozen
class Tie:
    """If any of `paths` is applied, all of `needed` must be."""

    paths: frozenset[str]
    needed: frozenset[str]
    cause: str

    def is_broken_by(self, part: Set[str]) -> bool:
        return not self.paths.isdisjoint(part) and not self.needed <= part

    def refusal(self, part: Set[str]) -> str:
        taken, left = (
            shortened(min(some), 100) for some in (self.paths & part, self.needed - part)
        )
        return f"{taken} cannot be applied without {left}: {self.cause}"


def closed(part: Set[str], ties: Collection[Tie], *, adding: bool) -> tuple[set[str], str]:
    """The nearest larger or smaller part that breaks no tie, and the first cause for a change."""
    part, cause = set(part), ""
    while broken := [tie for tie in ties if tie.is_broken_by(part)]:
        cause = cause or broken[0].cause
        for tie in broken:
            if adding:
                part |= tie.needed
            else:
                part -= tie.paths
    return part, cause


def normalized(name: str, root: str) -> str:
    """A path as a person gives it, relative to the workspace. The workspace itself is `.`."""
    return posixpath.relpath(name, root) if name.startswith("/") else posixpath.normpath(name)


def chosen(paths: Iterable[str], wishes: Mapping[str, bool], default: bool) -> set[str]:
    """`wishes` says of files and folders whether they are wanted. The nearest one decides."""

    def is_wanted(path: str) -> bool:
        while path and path not in wishes:
            path = path.rpartition("/")[0]
        return wishes.get(path or ".", default)

    return set(filter(is_wanted, paths))

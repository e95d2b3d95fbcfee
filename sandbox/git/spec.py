"""What git inside a sandbox is given: the user's settings, and data from beyond the workspace."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from fumehood.frozen import frozen
from fumehood.rollback.change import folders_above


class TrackedPaths:
    """The paths in an index. The sets are large, so each is made only when it is needed."""

    def __init__(self, listing: bytes) -> None:
        """`listing` has a NUL after each path."""
        self._listing = listing
        self.digest = hashlib.sha256(listing).hexdigest()

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(os.fsdecode(self._listing).split("\0")[:-1])

    @cached_property
    def folders(self) -> frozenset[str]:
        return frozenset(folders_above(self.files))


@frozen
class Above:
    """The working tree that the workspace is a subfolder of."""

    top: str
    tracked: TrackedPaths
    shows_untracked: bool
    """The policy allows reading the whole folder."""
    hides: Callable[[str, bool], bool]
    """Takes an absolute path, and whether it is a folder."""
    key: str
    """Equal keys mean equal answers from `hides`."""


class HistoryGuard(Protocol):
    """Says which git folders hold what a rule hides."""

    notes: list[str]
    """On those that it has hidden."""

    def hides(self, common: str, tops: Sequence[str]) -> bool: ...


@frozen
class GitSpec:
    """The settings, templates and outside data that git has in one sandbox."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """Settings, and the files that they name, by their paths in the sandbox."""
    ignores: Mapping[str, bytes] = field(default_factory=dict)
    """The same, for the user's ignore files. Hidden paths are added to each."""
    templates: tuple[str, ...] = ()
    """The shown folders from which `git init` copies."""
    borrowed: tuple[str, ...] = ()
    """The shown object folders that the repository's alternates name."""
    above: Above | None = None
    may_show_committed: Callable[[str], bool] = lambda _: False
    """Whether a hidden file, by its absolute path, may be shown as the index has it."""
    history: HistoryGuard | None = None
    """None if no rule restricts reading."""
    notes: tuple[str, ...] = ()
    """What git inside lacks. It is told if the call changes git's data."""


@dataclass(slots=True)
class GitDifferences:
    """Where a call's git did less than it would have outside."""

    left_out: list[str] = field(default_factory=list)
    """The untracked files that were written above the workspace."""
    unseen_above: int = 0
    """If the call added files: how many paths above the workspace git could have added too."""
    unseen_edits: list[str] = field(default_factory=list)
    """The hidden files that were shown as the index has them, and differ from that."""

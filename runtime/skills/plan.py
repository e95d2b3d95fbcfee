"""What an install or an update would do, for the person to see first."""

from collections.abc import Callable, Iterator
from dataclasses import field
from typing import Literal

from fumehood.frozen import frozen

from ..diffs import Line
from ..result import ChangedPath
from .ledger import Version
from .packages.workshop import Packages
from .scan import Finding, Scan
from .skill import Skill


@frozen
class Step:
    """For one skill."""

    action: Literal["install", "update", "repair", "keep"]
    version: Version
    previous: Version | None
    scan: Scan
    packages: Packages
    changes: tuple[ChangedPath, ...]
    """From the previous version; for `install` there are none, nor new and dropped needs."""
    new_needs: tuple[Finding, ...]
    dropped_needs: tuple[Finding, ...]
    notes: tuple[str, ...]
    diff: Callable[[], Iterator[Line]] = field(repr=False, compare=False)
    _skill: Skill = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.version.name


@frozen
class Plan:
    """Its content has been fetched, and `apply` installs that, whatever the source holds then."""

    steps: tuple[Step, ...]
    notes: tuple[str, ...]
    """What of the source was left out, and why."""

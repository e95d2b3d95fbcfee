"""What an install or an update would do, for the person to see first."""

from collections.abc import Callable, Iterator
from dataclasses import field
from typing import Literal

from fumehood.frozen import frozen
from fumehood.runtime.result import ChangedPath
from fumehood.runtime.skills.installed.ledger import Version
from fumehood.runtime.skills.scan import Finding, Scan
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.diffs import Line

from .packages.workshop import Packages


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

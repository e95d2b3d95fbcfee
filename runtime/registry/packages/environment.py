"""Deciding which packages a skill's environment needs, and building it if none fits."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.skills.installed.database import RegistryDb
from fumehood.runtime.skills.installed.declared import declared_in, is_package, name_of
from fumehood.runtime.skills.installed.environments import (
    Environment,
    combined_digest,
    environments_of,
)
from fumehood.runtime.skills.scan import Finding
from fumehood.runtime.skills.skill import Skill

_INSTALLERS = frozenset({"pip:pip", "pip:uv", "npm:npm"})


@frozen
class Packages:
    """A skill's packages, and whether they are built."""

    declared: tuple[str, ...]
    added: tuple[str, ...]
    """Further packages that the user confirmed."""
    suggested: tuple[str, ...]
    """Guesses from its imports and text. They need confirming: anybody may own such a name."""
    built: bool
    notes: tuple[str, ...]


@frozen
class StagedEnvironment:
    """A built environment that has not yet been moved into the state."""

    skill: Skill
    environment: Environment
    staged: Path


def checked_packages(texts: Iterable[str]) -> tuple[str, ...]:
    packages = tuple(t if t.startswith(("pip:", "npm:")) else f"pip:{t}" for t in texts)
    for package in packages:
        if not is_package(package):
            message = f"{package[4:]!r} is not a package by name"
            raise FumehoodError(message, fix="write it like pillow, 'numpy<3' or npm:ws@8")
    return packages


class EnvironmentBuilder:
    """Reports and builds the package environments of skills."""

    def __init__(self, db: RegistryDb, state: Path, workspace: str, ask: Ask | None) -> None:
        self._db, self._state, self._workspace, self._ask = db, state, workspace, ask

    def packages(self, skill: Skill, findings: Iterable[Finding]) -> Packages:
        found = [declared_in(one.folder) for one in (skill, *skill.requires)]
        declared = tuple(dict.fromkeys(package for one in found for package in one.packages))
        key = combined_digest(one.digest for one in found)
        known = environments_of(self._db, skill.name, skill.source)
        fitting = next((e for e in known if e.declared == key), None)
        added = next((e.added for e in (fitting, *known) if e), ())
        covered = {*map(name_of, (*declared, *added)), *_INSTALLERS}
        guesses = (f.value for f in findings if f.kind == "package" and f.severity == "need")
        suggested = {name_of(g): g for g in guesses if name_of(g) not in covered and is_package(g)}
        built = bool(fitting and fitting.is_usable(self._state))
        return Packages(declared, added, tuple(suggested.values()), built, found[0].notes)

    def build(
        self, skill: Skill, add: Sequence[str], scratch: Path, *, afresh: bool = False
    ) -> StagedEnvironment | None:
        """None if there is nothing to build. `afresh` forgets what was added before."""
        from .build import build

        now = self.packages(skill, ())
        replaced = set(map(name_of, add))
        kept = (p for p in now.added if not afresh and name_of(p) not in replaced)
        added = tuple(dict.fromkeys((*kept, *add)))
        is_current = set(added) == set(now.added) and (now.built or not (now.declared or added))
        if is_current and not afresh:
            return None
        found = [declared_in(one.folder) for one in (skill, *skill.requires)]
        environment = Environment(
            combined_digest(one.digest for one in found), added, os.urandom(12).hex()
        )
        staged = scratch / environment.folder
        lock = found[0].node_lock and str(skill.folder / found[0].node_lock)
        build(skill, (*now.declared, *added), lock, staged, self._state, self._workspace, self._ask)
        return StagedEnvironment(skill, environment, staged)

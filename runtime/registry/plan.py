"""The plan of an install or update: each fetched skill, scanned and compared with the current."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field, replace
from functools import partial
from typing import Literal

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import ChangedPath
from fumehood.runtime.skills.discovery import discover_skills
from fumehood.runtime.skills.installed.database import RegistryDb, Version, required_by
from fumehood.runtime.skills.installed.environments import missing_programs, programs_in
from fumehood.runtime.skills.installed.store import is_intact, stored_skill
from fumehood.runtime.skills.scan import Finding, Scan, scan_folder
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from .diff import changes_between, diff_lines
from .fetcher import Fetcher
from .packages.environment import EnvironmentBuilder, Packages
from .scanning import scan_skill


@frozen
class PlanStep:
    """What would happen to one skill."""

    action: Literal["install", "update", "repair", "keep"]
    version: Version
    previous: Version | None
    scan: Scan
    packages: Packages
    notes: tuple[str, ...]
    skill: Skill = field(repr=False, compare=False)
    """The fetched copy, in the scratch folder."""
    changes: tuple[ChangedPath, ...] = ()
    """This and the fields below compare with the previous version, and are empty without one."""
    new_needs: tuple[Finding, ...] = ()
    dropped_needs: tuple[Finding, ...] = ()
    diff: Callable[[], Iterator[Line]] = field(default=lambda: iter(()), repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.version.name


@frozen
class Plan:
    """What `apply` would install. It is fetched already: later changes to a source are ignored."""

    steps: tuple[PlanStep, ...]
    notes: tuple[str, ...]
    """What of the source was left out, and why."""


def make_plan(fetcher: Fetcher, db: RegistryDb, builder: EnvironmentBuilder, state: State) -> Plan:
    found = fetcher.found
    discovered = discover_skills(state.workspace, state.folder) if db.kind == "skill" else []

    def skill_of(version: Version) -> Skill:
        staged = found.get(version.name)
        return staged.skill if staged else stored_skill(version, state.folder)

    steps = []
    for name, fetched in sorted(found.items()):
        required = required_by(fetched.version, fetcher.version_of)
        skill = replace(fetched.skill, requires=tuple(map(skill_of, required)))
        notes = [f"it acts together with {v.name}, from {v.origin.source}" for v in required]
        previous = db.current(name)
        for other in (entry for entry in discovered if entry.name == name and not previous):
            if other.installed:  # Its policy rules would apply to the new skill.
                fix = f"move {other.path} elsewhere first"
                raise FumehoodError(f"a skill called {name} is installed by hand", fix=fix)
            notes.append(f"its name will no longer mean {other.path}")
        notes += skill.warnings
        scan = scan_skill(skill)
        packages = builder.packages(skill, scan.findings)
        notes += [*packages.notes, *missing_programs(programs_in(scan.findings), None)]
        step = PlanStep("install", fetched.version, previous, scan, packages, tuple(notes), skill)
        steps.append(_compared(step, previous, state) if previous else step)
    return Plan(tuple(steps), tuple(fetcher.notes))


def _compared(step: PlanStep, previous: Version, state: State) -> PlanStep:
    old, folder = previous.folder(state.folder), step.skill.folder
    was, now = ((v.digest, v.origin.ref, v.origin.path) for v in (previous, step.version))
    if was == now and is_intact(previous, state.folder):
        return replace(step, action="keep")
    changes = changes_between(old, folder)
    before = _needs(scan_folder(old)) if os.path.isdir(old) else {}
    after = _needs(step.scan.findings)
    return replace(
        step,
        action="repair" if was == now else "update",
        changes=changes,
        new_needs=tuple(need for key, need in after.items() if key not in before),
        dropped_needs=tuple(need for key, need in before.items() if key not in after),
        diff=partial(diff_lines, old, folder, changes, state.git),
    )


def _needs(findings: Iterable[Finding]) -> dict[tuple[str, str], Finding]:
    return {(need.kind, need.value): need for need in Scan("", tuple(findings)).needs}

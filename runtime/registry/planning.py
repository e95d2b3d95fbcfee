"""From gathered skills to a plan: each is scanned, and compared with what is installed."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills.installed.ledger import Ledger, Version, required_by
from fumehood.runtime.skills.installed.readiness import missing_programs, programs_in
from fumehood.runtime.skills.installed.store import is_intact, stored_skill
from fumehood.runtime.skills.loose import loose_skills
from fumehood.runtime.skills.scan import Finding, Scan, draft_policy, scan_folder
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from .comparison import changes_between, diff_lines
from .gathering import Gathered, Gathering
from .packages.workshop import Workshop
from .plan import Plan, Step


def scanned(skill: Skill) -> Scan:
    """What acts with it in a call needs its leave too, so the draft names the whole chain."""
    findings = scan_folder(skill.folder)
    others = (
        replace(finding, file=f"../{other.name}/{finding.file}")
        for other in skill.requires
        for finding in scan_folder(other.folder)
    )
    names = [one.name for one in (skill, *skill.requires)]
    return Scan(skill.name, findings, draft_policy(names, (*findings, *others)))


def plan_of(gathering: Gathering, ledger: Ledger, workshop: Workshop, state: State) -> Plan:
    found = gathering.found
    loose = loose_skills(state.workspace, state.folder) if ledger.kind == "skill" else []

    def skill_of(version: Version) -> Skill:
        staged = found.get(version.name)
        return staged.skill if staged else stored_skill(version, state.folder)

    steps = []
    for name, gathered in sorted(found.items()):
        required = required_by(gathered.version, gathering.version_of)
        skill = replace(gathered.skill, requires=tuple(map(skill_of, required)))
        notes = [f"it acts together with {v.name}, from {v.origin.source}" for v in required]
        previous = ledger.current(name)
        for other in (entry for entry in loose if entry.name == name and not previous):
            if other.installed:  # The rules that count for it would count for the newcomer.
                fix = f"move {other.path} elsewhere first"
                raise FumehoodError(f"a skill called {name} is installed by hand", fix=fix)
            notes.append(f"its name will no longer mean {other.path}")
        notes += skill.warnings
        steps.append(_step(replace(gathered, skill=skill), previous, notes, workshop, state))
    return Plan(tuple(steps), tuple(gathering.notes))


def _step(
    new: Gathered, previous: Version | None, notes: list[str], workshop: Workshop, state: State
) -> Step:
    scan, folder = scanned(new.skill), new.skill.folder
    packages = workshop.packages(new.skill, scan.findings)
    notes += [*packages.notes, *missing_programs(programs_in(scan.findings), None)]
    step = Step(
        "install",
        new.version,
        previous,
        scan,
        packages,
        (),
        (),
        (),
        tuple(notes),
        _nothing,
        new.skill,
    )
    if previous is None:
        return step
    old = previous.folder(state.folder)
    was, now = ((v.digest, v.origin.ref, v.origin.path) for v in (previous, new.version))
    if was == now and is_intact(previous, state.folder):
        return replace(step, action="keep")
    changes = changes_between(old, folder)
    before = _needs(scan_folder(old)) if os.path.isdir(old) else {}
    after = _needs(scan.findings)
    return replace(
        step,
        action="repair" if was == now else "update",
        changes=changes,
        new_needs=tuple(need for key, need in after.items() if key not in before),
        dropped_needs=tuple(need for key, need in before.items() if key not in after),
        diff=partial(diff_lines, old, folder, changes, state.git),
    )


def _nothing() -> Iterator[Line]:
    return iter(())


def _needs(findings: Iterable[Finding]) -> dict[tuple[str, str], Finding]:
    return {(need.kind, need.value): need for need in Scan("", tuple(findings)).needs}

"""Scanning skills without installing them."""

import os
from dataclasses import replace
from pathlib import Path

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.skills.catalog import load_skill
from fumehood.runtime.skills.discovery import skills_below
from fumehood.runtime.skills.scan import Scan, draft_policy, scan_folder
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.state import PathLike


@explained()
def scan_skills(
    wanted: PathLike, workspace: PathLike = ".", *, home: PathLike | None = None
) -> list[Scan]:
    """One skill, by name or path; or all below a folder, also those that cannot be loaded."""
    try:
        return [scan_skill(load_skill(wanted, workspace, home=home))]
    except FumehoodError:
        top = Path(os.path.abspath(os.path.expanduser(wanted)))
        entries = skills_below(top) if os.fspath(wanted) else []
        if not entries:
            raise
    scans = []
    for entry in entries:
        try:
            scans.append(scan_skill(load_skill(entry.path, workspace, home=home)))
        except FumehoodError as error:
            try:
                with explained():
                    findings = scan_folder(entry.path.resolve())
            except FumehoodError:
                findings = ()
            scans.append(Scan(entry.name, findings, error=entry.error or str(error)))
    return scans


def scan_skill(skill: Skill) -> Scan:
    """Scan one skill. The draft also covers the skills that it requires, which join its chain."""
    findings = scan_folder(skill.folder)
    others = (
        replace(finding, file=f"../{other.name}/{finding.file}")
        for other in skill.requires
        for finding in scan_folder(other.folder)
    )
    names = [one.name for one in (skill, *skill.requires)]
    return Scan(skill.name, findings, draft_policy(names, (*findings, *others)))

"""For programs: scanning skills where they lie."""

import os
from pathlib import Path

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.skills.catalog import load_skill
from fumehood.runtime.skills.loose import skills_below
from fumehood.runtime.skills.scan import Scan, scan_folder
from fumehood.runtime.state.state import PathLike

from .planning import scanned


@explained()
def scan_skills(
    wanted: PathLike, workspace: PathLike = ".", *, home: PathLike | None = None
) -> list[Scan]:
    """One skill, by name or path; or all below a folder, also those that cannot be loaded."""
    try:
        return [scanned(load_skill(wanted, workspace, home=home))]
    except FumehoodError:
        top = Path(os.path.abspath(os.path.expanduser(wanted)))
        entries = skills_below(top) if os.fspath(wanted) else []
        if not entries:
            raise
    scans = []
    for entry in entries:
        try:
            scans.append(scanned(load_skill(entry.path, workspace, home=home)))
        except FumehoodError as error:
            try:
                with explained():
                    findings = scan_folder(entry.path.resolve())
            except FumehoodError:
                findings = ()
            scans.append(Scan(entry.name, findings, error=entry.error or str(error)))
    return scans

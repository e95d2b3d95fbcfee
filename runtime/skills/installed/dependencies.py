"""Giving a skill its environment, and naming what it would miss, before it runs.

What its files say is worked out once for each digest, and kept in `cache`.
"""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.runtime.host.programs import SYSTEM_PATH
from fumehood.runtime.result import listed
from fumehood.sandbox.scratch import write_atomically

from ..skill import Skill
from .database import RegistryDb
from .environments import combined_digest, environments_of

if TYPE_CHECKING:
    from ..scan import Finding

_VERSION = 1
# A skill names these to say how something else is installed.
_INSTALLERS = frozenset(
    {
        "apk",
        "apt",
        "apt-get",
        "brew",
        "choco",
        "dnf",
        "pacman",
        "pip",
        "pip3",
        "sudo",
        "winget",
        "yum",
    }
)


def with_dependencies(skill: Skill, db: RegistryDb, state: Path) -> Skill:
    needs = [_needs(one, state) for one in (skill, *skill.requires)]
    key = combined_digest(need["declared"] for need in needs)
    # Never one that was built for other packages: after a rollback, they may be the bad ones.
    fitting = (e for e in environments_of(db, skill.name, skill.source) if e.declared == key)
    environment = next((e.place(state) for e in fitting if e.is_usable(state)), None)
    lacks = []
    if not environment and any(need["declared"] for need in needs):
        command = f"fumehood skill deps {shlex.quote(skill.name if skill.in_store else str(skill.folder))}"
        lacks.append(f"the packages that it declares are not built: run `{command}`")
    programs = {name: at for need in reversed(needs) for name, at in need["programs"].items()}
    lacks += missing_programs(programs, environment)
    return replace(skill, environment=environment, lacks=tuple(lacks))


def programs_in(findings: Iterable["Finding"]) -> dict[str, str]:
    """Each with the first place that needs it. Of `a|b`, either will do."""
    programs: dict[str, str] = {}
    for f in findings:
        if (f.kind, f.severity) == ("program", "need"):
            programs.setdefault(f.value, f"{f.file}:{f.line}")
    return programs


def missing_programs(programs: Mapping[str, str], environment: Path | None) -> list[str]:
    folders = [*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH, "/usr/sbin", "/sbin"]
    provided = {*_INSTALLERS, *["python"] * os.path.exists("/usr/bin/python3")}
    if environment:
        folders += [f"{environment}/python/bin", f"{environment}/node_modules/.bin"]
        provided |= {"uv"} if (environment / "python").exists() else set()
    path = ":".join(folder for folder in folders if folder.startswith("/"))
    missing = [
        f"{names.replace('|', ' or ')} ({place})"
        for names, place in programs.items()
        if not any(name in provided or shutil.which(name, path=path) for name in names.split("|"))
    ]
    return [f"it seems to need programs that are missing: {listed(missing, 8)}"] * bool(missing)


def _needs(skill: Skill, state: Path) -> dict[str, Any]:
    owner = hashlib.sha256(ascii((skill.name, skill.source)).encode()).hexdigest()[:24]
    file = state / "cache" / f"needs-{owner}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        kept: dict[str, Any] = json.loads(file.read_bytes())
        if (kept["version"], kept["digest"]) == (_VERSION, skill.digest):
            return kept
    from ..scan import scan_folder
    from .declared import declared_in

    programs = programs_in(scan_folder(skill.folder, brief=True))
    needs = {"version": _VERSION, "digest": skill.digest, "programs": programs}
    needs["declared"] = declared_in(skill.folder).digest
    if (state / "scratch").is_dir():  # Loading a skill makes no state where there is none.
        with contextlib.suppress(OSError):
            write_atomically(file, json.dumps(needs).encode())
    return needs

"""A skill's package environment: which built one is its own, and what it would still lack."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.frozen import frozen
from fumehood.runtime.host.programs import SYSTEM_PATH
from fumehood.runtime.result import listed

from ..cache import read_cache, write_cache
from ..skill import Skill, subject_name
from .database import KEPT_VERSIONS, RegistryDb

if TYPE_CHECKING:
    from ..scan import Finding

# A skill mentions these only to say how to install something else.
_INSTALLERS = "apk apt apt-get brew choco dnf pacman pip pip3 sudo winget yum"
IN_IMAGE = "in-image"
"""A marker file in an environment whose Python is in a container image, not on the host."""


@frozen
class Environment:
    """A built set of packages in the state. It belongs to one skill name and source."""

    declared: str
    """The digest of the declared packages that it was built from."""
    added: tuple[str, ...]
    folder: str

    def place(self, state: Path) -> Path:
        return state / "environments" / self.folder

    def is_usable(self, state: Path) -> bool:
        """False once it, or the host's Python that it is based on, is gone."""
        place = self.place(state)
        uses_host_python = (place / "python").exists() and not (place / IN_IMAGE).exists()
        return os.path.exists(place / "python/bin/python" if uses_host_python else place)


def combined_digest(digests: Iterable[str]) -> str:
    """One digest for the packages of a skill and of the skills that it requires."""
    return hashlib.sha256(" ".join(sorted(filter(None, digests))).encode()).hexdigest()


def environments_of(db: RegistryDb, name: str, source: str) -> list[Environment]:
    """The newest first."""
    query = "SELECT declared, added, folder FROM environments WHERE subject = ? AND source = ?"
    rows = db.rows(f"{query} ORDER BY number DESC", subject_name(name), json.dumps(source))
    return [
        Environment(declared, tuple(json.loads(added)), folder) for declared, added, folder in rows
    ]


def record(db: RegistryDb, name: str, source: str, environment: Environment) -> None:
    e = environment
    row = (subject_name(name), json.dumps(source), e.declared, json.dumps(e.added), e.folder)
    db.rows("INSERT OR REPLACE INTO environments VALUES (NULL, ?, ?, ?, ?, ?)", *row)
    for old in environments_of(db, name, source)[KEPT_VERSIONS:]:
        db.rows("DELETE FROM environments WHERE folder = ?", old.folder)


def forget_orphans(db: RegistryDb) -> None:
    """Forget the environments of skills that are neither installed nor in their folder."""
    owners = {(f"{v.kind}:{v.name}", v.origin.source) for v in db.every()}
    for subject, text, folder in db.rows("SELECT subject, source, folder FROM environments"):
        if (subject, source := json.loads(text)) not in owners and not os.path.isdir(source):
            db.rows("DELETE FROM environments WHERE folder = ?", folder)


def forget(db: RegistryDb, name: str, source: str) -> None:
    query = "DELETE FROM environments WHERE subject = ? AND source = ?"
    db.rows(query, subject_name(name), json.dumps(source))


def with_dependencies(skill: Skill, db: RegistryDb, state: Path) -> Skill:
    needs = [_needs(one, state) for one in (skill, *skill.requires)]
    key = combined_digest(need["declared"] for need in needs)
    # Never use one built for other packages: after a rollback, those may be the bad ones.
    fitting = (e for e in environments_of(db, skill.name, skill.source) if e.declared == key)
    environment = next((e.place(state) for e in fitting if e.is_usable(state)), None)
    lacks = []
    if not environment and any(need["declared"] for need in needs):
        target = skill.name if skill.in_store else str(skill.folder)
        command = f"fumehood skill deps {shlex.quote(target)}"
        lacks.append(f"the packages that it declares are not built: run `{command}`")
    programs = {name: at for need in reversed(needs) for name, at in need["programs"].items()}
    lacks += missing_programs(programs, environment)
    return replace(skill, environment=environment, lacks=tuple(lacks))


def programs_in(findings: Iterable["Finding"]) -> dict[str, str]:
    """The needed programs, each with its first `file:line`. For `a|b`, either will do."""
    programs: dict[str, str] = {}
    for f in findings:
        if (f.kind, f.severity) == ("program", "need"):
            programs.setdefault(f.value, f"{f.file}:{f.line}")
    return programs


def missing_programs(programs: Mapping[str, str], environment: Path | None) -> list[str]:
    if not programs:
        return []
    import shutil

    folders = [*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH, "/usr/sbin", "/sbin"]
    provided = set(_INSTALLERS.split())
    if os.path.exists("/usr/bin/python3"):
        provided.add("python")
    if environment:
        folders += [f"{environment}/python/bin", f"{environment}/node_modules/.bin"]
        provided |= {"uv"} if (environment / "python").exists() else set()
    path = ":".join(folder for folder in folders if folder.startswith("/"))
    missing = [
        f"{names.replace('|', ' or ')} ({place})"
        for names, place in programs.items()
        if not any(name in provided or shutil.which(name, path=path) for name in names.split("|"))
    ]
    return [f"it seems to need programs that are missing: {listed(missing, 8)}"] if missing else []


def _needs(skill: Skill, state: Path) -> dict[str, Any]:
    """The programs that it needs and the digest of its packages, cached by the skill's digest."""
    owner = hashlib.sha256(ascii((skill.name, skill.source)).encode()).hexdigest()[:24]
    if cached := read_cache(state, f"needs-{owner}", dict, skill.digest):
        return cached
    from ..scan import scan_folder
    from .declared import declared_in

    programs = programs_in(scan_folder(skill.folder, brief=True))
    needs = {"digest": skill.digest, "programs": programs}
    needs["declared"] = declared_in(skill.folder).digest
    write_cache(state, f"needs-{owner}", needs)
    return needs

"""Which built environment is a skill's. One name and source never use another's."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from fumehood.frozen import frozen

from ..skill import subject_name
from .database import KEPT_VERSIONS, RegistryDb

IN_IMAGE = "in-image"
"""A file in an environment whose Python is a container's, and cannot be looked for here."""


@frozen
class Environment:
    declared: str
    """The digest of what it was built for."""
    added: tuple[str, ...]
    folder: str

    def place(self, state: Path) -> Path:
        return state / "environments" / self.folder

    def is_usable(self, state: Path) -> bool:
        """It no longer does once the Python on which it rests is gone."""
        place = self.place(state)
        uses_host_python = (place / "python").exists() and not (place / IN_IMAGE).exists()
        return os.path.exists(place / "python/bin/python" if uses_host_python else place)


def combined_digest(digests: Iterable[str]) -> str:
    """Of what a skill declares, and those that it requires."""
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
    """Those of skills that are neither installed nor in their folder any more."""
    owners = {(f"{v.kind}:{v.name}", v.origin.source) for v in db.every()}
    for subject, text, folder in db.rows("SELECT subject, source, folder FROM environments"):
        if (subject, source := json.loads(text)) not in owners and not os.path.isdir(source):
            db.rows("DELETE FROM environments WHERE folder = ?", folder)


def forget(db: RegistryDb, name: str, source: str) -> None:
    query = "DELETE FROM environments WHERE subject = ? AND source = ?"
    db.rows(query, subject_name(name), json.dumps(source))

"""Which built environment is a skill's. One name and source never use another's."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from fumehood.frozen import frozen

from .ledger import KEPT, Ledger
from .origin import subject_name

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

    def works(self, state: Path) -> bool:
        """It no longer does once the Python on which it rests is gone."""
        place = self.place(state)
        rests_on_ours = (place / "python").exists() and not (place / IN_IMAGE).exists()
        return os.path.exists(place / "python/bin/python" if rests_on_ours else place)


def joined(digests: Iterable[str]) -> str:
    """Of what a skill declares, and those that it requires."""
    return hashlib.sha256(" ".join(sorted(filter(None, digests))).encode()).hexdigest()


def environments_of(ledger: Ledger, name: str, source: str) -> list[Environment]:
    """The newest first."""
    query = "SELECT declared, added, folder FROM environments WHERE subject = ? AND source = ?"
    rows = ledger.rows(f"{query} ORDER BY number DESC", subject_name(name), json.dumps(source))
    return [
        Environment(declared, tuple(json.loads(added)), folder) for declared, added, folder in rows
    ]


def record(ledger: Ledger, name: str, source: str, environment: Environment) -> None:
    e = environment
    row = (subject_name(name), json.dumps(source), e.declared, json.dumps(e.added), e.folder)
    ledger.rows("INSERT OR REPLACE INTO environments VALUES (NULL, ?, ?, ?, ?, ?)", *row)
    for old in environments_of(ledger, name, source)[KEPT:]:
        ledger.rows("DELETE FROM environments WHERE folder = ?", old.folder)


def forget_ownerless(ledger: Ledger) -> None:
    """Those of skills that are neither installed nor in their folder any more."""
    owners = {(f"{v.kind}:{v.name}", v.origin.source) for v in ledger.every()}
    for subject, text, folder in ledger.rows("SELECT subject, source, folder FROM environments"):
        if (subject, source := json.loads(text)) not in owners and not os.path.isdir(source):
            ledger.rows("DELETE FROM environments WHERE folder = ?", folder)


def forget(ledger: Ledger, name: str, source: str) -> None:
    query = "DELETE FROM environments WHERE subject = ? AND source = ?"
    ledger.rows(query, subject_name(name), json.dumps(source))

"""`registry.db`: the installed versions. A change takes effect when its transaction commits."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.database import Database

from ..discovery import SkillEntry

SCHEMA = (
    # Version 1.
    """
    CREATE TABLE versions (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,        -- of subject: skill or plugin
        name TEXT NOT NULL,
        digest TEXT NOT NULL,
        current INTEGER NOT NULL,
        facts TEXT NOT NULL,       -- JSON: description, origin, requires, time
        UNIQUE (kind, name, digest)
    );
    CREATE UNIQUE INDEX one_current ON versions (kind, name) WHERE current;
    CREATE TABLE environments (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        subject TEXT NOT NULL,     -- as in skill:NAME
        source TEXT NOT NULL,      -- JSON
        declared TEXT NOT NULL,    -- a digest of the packages that it declares
        added TEXT NOT NULL,       -- JSON: those that the person confirmed besides
        folder TEXT NOT NULL,      -- its name in `environments`
        UNIQUE (subject, source, declared)
    );
    """,
    # Version 2.
    """
    CREATE TABLE removed (
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        source TEXT NOT NULL,      -- JSON: of the last one that had this name
        PRIMARY KEY (kind, name)
    );
    """,
)
KEPT_VERSIONS = 5
"""How many versions of a name are kept, the current one included."""
MAX_REQUIRED = 32


@frozen
class Origin:
    """Where an installed skill came from."""

    via: Literal["folder", "archive", "git"]
    location: str
    """A URL, or an absolute path."""
    path: str = ""
    """The subfolder there."""
    ref: str = ""
    """The branch, tag or commit that an update follows; by default, the repository's own."""
    commit: str = ""

    @property
    def source(self) -> str:
        """What a policy pins. A folder's skill has the same source, installed or not."""
        is_below = self.via == "folder" and self.path
        return f"{self.location.rstrip('/')}/{self.path}" if is_below else self.location

    def __str__(self) -> str:
        details = ("" if self.via == "folder" else self.path, self.ref, self.commit[:12])
        shown = ", ".join(dict.fromkeys(filter(None, details)))
        return f"{self.source} ({shown})" if shown else self.source


@frozen
class Version:
    """One installed version of a skill or plugin."""

    name: str
    description: str
    digest: str
    origin: Origin
    requires: tuple[str, ...] = ()
    time: float = 0
    kind: str = "skill"
    implicit: bool = True

    def folder(self, state: Path) -> Path:
        return state / "store" / self.digest.removeprefix("sha256:") / self.name

    def entry(self, state: Path) -> SkillEntry:
        entry = SkillEntry(self.name, self.description, self.folder(state), True)
        source, commit = self.origin.source, self.origin.commit or None
        return replace(
            entry, source=source, commit=commit, digest=self.digest, implicit=self.implicit
        )

    def draft(self, state: Path, required: Iterable[str]) -> Path:
        """The path of its accepted draft policy, which also depends on the `required` digests."""
        others = hashlib.sha256(" ".join(sorted(required)).encode()).hexdigest()[:16]
        return state / "accepted" / f"{self.label}.{others}.yaml"

    @property
    def skill_name(self) -> str:
        """The name of its `Skill`."""
        return self.name if self.kind == "skill" else f"{self.kind}:{self.name}"

    @property
    def label(self) -> str:
        return f"{self.kind}-{self.name}-{self.digest[7:39]}"


class RegistryDb:
    """Queries on `registry.db`. `kind` is the default for the methods that take one."""

    def __init__(self, state: Path, kind: str = "skill") -> None:
        self.kind = kind
        self._file = state / "registry.db"
        self._database = Database(self._file, SCHEMA)

    def close(self) -> None:
        self._database.close()

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """Run a query. If there is no database yet, none is created."""
        return self._database().execute(query, values).fetchall() if self._file.exists() else []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")
            yield

    def _versions(self, where: str, *values: object) -> list[Version]:
        found = []
        query = f"SELECT kind, name, digest, facts FROM versions WHERE {where}"
        for kind, name, digest, text in self.rows(query, *values):
            facts = json.loads(text)
            origin, requires = Origin(**facts["origin"]), tuple(facts["requires"])
            more = (facts["time"], kind, facts.get("implicit", True))
            found.append(Version(name, facts["description"], digest, origin, requires, *more))
        return found

    def current(self, name: str, kind: str = "") -> Version | None:
        kind = kind or self.kind
        found = name.isprintable() and self._versions("kind=? AND name=? AND current", kind, name)
        return found[0] if found else None

    def installed(self, kind: str = "") -> list[Version]:
        return self._versions("kind = ? AND current ORDER BY name", kind or self.kind)

    def descriptions(self) -> dict[str, str | None]:
        """Each installed skill's description; or None, if the model may not choose it."""
        query = """
            SELECT name, json_extract(facts, '$.description'), json_extract(facts, '$.implicit')
            FROM versions WHERE kind = 'skill' AND current
        """
        return {name: None if implicit == 0 else text for name, text, implicit in self.rows(query)}

    def history(self, name: str, kind: str = "") -> list[Version]:
        """The kept versions, the most recently installed first."""
        return self._versions("kind = ? AND name = ? ORDER BY number DESC", kind or self.kind, name)

    def every(self) -> list[Version]:
        return self._versions("1")

    def put(self, version: Version) -> None:
        """Make it the current version, with the formerly current one next in the history."""
        was = self.current(version.name, version.kind)
        if was and was.digest == version.digest:  # It keeps its place among the others.
            query = "UPDATE versions SET facts = ? WHERE kind=? AND name=? AND current"
            self.rows(query, _facts(replace(version, time=was.time)), *_key(version))
            return
        self.rows("UPDATE versions SET current = 0 WHERE kind=? AND name=?", *_key(version))
        for kept in filter(None, (was, version)):
            row = (*_key(kept), kept.digest, kept is version, _facts(kept))
            self.rows("INSERT OR REPLACE INTO versions VALUES (NULL, ?, ?, ?, ?, ?)", *row)
        for old in self.history(version.name, version.kind)[KEPT_VERSIONS:]:
            self.rows(
                "DELETE FROM versions WHERE kind=? AND name=? AND digest=?", *_key(old), old.digest
            )

    def set_current(self, version: Version) -> None:
        self.rows("UPDATE versions SET current = 0 WHERE kind=? AND name=?", *_key(version))
        query = "UPDATE versions SET current = 1 WHERE kind=? AND name=? AND digest=?"
        self.rows(query, *_key(version), version.digest)

    def former_source(self, name: str) -> str | None:
        found = self.rows("SELECT source FROM removed WHERE kind=? AND name=?", self.kind, name)
        return json.loads(found[0][0]) if found else None

    def forget(self, version: Version) -> None:
        """Forget every version that has its name, but not where they came from."""
        source = json.dumps(version.origin.source)
        self.rows("INSERT OR REPLACE INTO removed VALUES (?, ?, ?)", *_key(version), source)
        self.rows("DELETE FROM versions WHERE kind=? AND name=?", *_key(version))


def _facts(version: Version) -> str:
    every = asdict(version)
    keys = ("description", "origin", "requires", "time", "implicit")
    return json.dumps({key: every[key] for key in keys})


def _key(version: Version) -> tuple[str, str]:
    return version.kind, version.name


def required_by(version: Version, find: Callable[[str], Version | None]) -> list[Version]:
    """The versions that it requires, directly or not. Cycles are allowed."""
    found = {version.name: version}
    pending: list[Iterable[str]] = [version.requires]
    while pending:
        for name in pending.pop():
            if name not in found:
                if (other := find(name)) is None:
                    message = f"{version.name} requires the skill {name}, which is not installed"
                    raise FumehoodError(message, fix=f"install {name} first")
                found[name] = other
                pending.append(other.requires)
        if len(found) > MAX_REQUIRED + 1:
            raise FumehoodError(f"{version.name} requires more than {MAX_REQUIRED} skills")
    return list(found.values())[1:]

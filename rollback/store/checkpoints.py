"""The list of checkpoints, in SQLite. Writing a row is the commit point of an apply."""

import json
import os
import sqlite3
import time
from collections.abc import Mapping
from typing import Any

from fumehood.frozen import frozen

from ..syscalls import folder_identity

SCHEMA = (
    # Version 1.
    """
    CREATE TABLE checkpoints (
        id TEXT PRIMARY KEY,
        workspace BLOB NOT NULL,
        about TEXT NOT NULL,      -- JSON: label, chain
        files INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        created_ns INTEGER NOT NULL,
        stage TEXT NOT NULL,      -- what the call changed
        tip TEXT NOT NULL,        -- what landed last: the stage, its undo, or its redo
        token TEXT NOT NULL,      -- the journal of that landing
        moved_ns INTEGER NOT NULL,
        moved INTEGER NOT NULL,   -- orders landings, whatever the clock does
        undone INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX by_workspace ON checkpoints (workspace);
    CREATE INDEX by_token ON checkpoints (token);
    CREATE INDEX by_stage ON checkpoints (stage);
    CREATE INDEX by_tip ON checkpoints (tip);
    CREATE INDEX by_moved ON checkpoints (moved);
    """,
    # Version 2.
    """
    ALTER TABLE checkpoints ADD COLUMN identity TEXT NOT NULL DEFAULT '';  -- of the workspace
    CREATE INDEX by_identity ON checkpoints (identity);
    CREATE TABLE recoverable (
        id TEXT PRIMARY KEY,
        workspace BLOB NOT NULL,
        identity TEXT NOT NULL,
        about TEXT NOT NULL,      -- JSON: all that judging the call again needs
        files INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        created_ns INTEGER NOT NULL,
        stage TEXT NOT NULL
    );
    CREATE TABLE evictions (      -- checkpoints that were forgotten to keep within the cap
        workspace BLOB PRIMARY KEY,
        count INTEGER NOT NULL,
        last_ns INTEGER NOT NULL
    );
    """,
    # Version 3. These rows outlast their checkpoints; see authors.py.
    """
    CREATE TABLE authors (        -- calls that wrote unreviewed text, or replaced some
        call TEXT PRIMARY KEY,
        workspace BLOB NOT NULL,
        git_dir BLOB NOT NULL,
        identity TEXT NOT NULL,
        authors TEXT NOT NULL,    -- JSON
        is_applied INTEGER NOT NULL,
        is_listed INTEGER NOT NULL
    );
    CREATE TABLE authored (
        call TEXT NOT NULL,
        path BLOB NOT NULL,
        size INTEGER NOT NULL,
        mtime_ns INTEGER,
        blob TEXT NOT NULL DEFAULT '',
        old_size INTEGER NOT NULL DEFAULT 0,
        old_blob TEXT NOT NULL DEFAULT '',
        is_searched INTEGER NOT NULL DEFAULT 0,
        replaced_by TEXT
    );
    CREATE INDEX by_call ON authored (call);
    CREATE TRIGGER on_apply AFTER INSERT ON checkpoints BEGIN
        UPDATE authors SET is_applied = 1 WHERE call = NEW.id;
    END;
    CREATE TRIGGER on_reversal AFTER UPDATE OF undone ON checkpoints BEGIN
        UPDATE authors SET is_applied = NOT NEW.undone WHERE call = NEW.id;
    END;
    INSERT INTO authors
    SELECT id, workspace, x'', identity, (
        SELECT json_group_array('' || json_array(value)) FROM json_each(about, '$.chain') WHERE key
    ), NOT undone, 0
    FROM checkpoints WHERE json_array_length(about, '$.chain') > 1;
    """,
)
_NEXT = "(SELECT coalesce(max(moved), 0) + 1 FROM checkpoints)"


@frozen
class Checkpoint:
    """The applied changes of one call. `stage` and `tip` are digests of change sets."""

    id: str
    """The id of the call that made it."""
    label: str
    chain: tuple[str, ...]
    files: int
    time: float
    undone: bool
    stage: str
    tip: str
    moved_ns: int
    size: int = 0


@frozen
class Recoverable:
    """The changes of a call that were kept, although they were neither applied nor held."""

    id: str
    about: Mapping[str, Any]
    files: int
    time: float
    stage: str
    size: int


def _in(workspace: str) -> tuple[str, tuple[object, ...]]:
    """The condition for a workspace's rows. They follow its folder, where that has an identity."""
    path, identity = os.fsencode(workspace), folder_identity(workspace)
    if not identity:
        return "workspace = ?", (path,)
    return "(identity = ? OR (identity = '' AND workspace = ?))", (identity, path)


class CheckpointLog:
    """Queries on checkpoints, recoverable changes and evictions."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, workspace: str, checkpoint: Checkpoint, token: str) -> None:
        c, path = checkpoint, os.fsencode(workspace)
        about = json.dumps({"label": c.label, "chain": c.chain})
        row = (c.id, path, about, c.files, c.size, c.moved_ns, c.stage, c.tip, token, c.moved_ns)
        self._db.execute(
            f"INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_NEXT}, 0, ?)",
            (*row, folder_identity(workspace)),
        )

    def update_location(self, workspace: str) -> None:
        """Record a workspace's present path and identity in its rows."""
        path, identity = os.fsencode(workspace), folder_identity(workspace)
        outdated = "(identity = ?2 AND workspace != ?1) OR (identity = '' AND workspace = ?1)"
        query = f"SELECT 1 FROM checkpoints WHERE {outdated} LIMIT 1"
        if identity and self._db.execute(query, (path, identity)).fetchall():
            query = f"UPDATE checkpoints SET workspace = ?1, identity = ?2 WHERE {outdated}"
            self._db.execute(query, (path, identity))

    def toggle_undone(
        self, checkpoint_id: str, tip: str, size: int, token: str, now_ns: int
    ) -> None:
        self._db.execute(
            "UPDATE checkpoints SET undone = NOT undone, tip = ?, bytes = ?, token = ?, "
            f"moved_ns = ?, moved = {_NEXT} WHERE id = ?",
            (tip, size, token, now_ns, checkpoint_id),
        )

    def is_committed(self, token: str) -> bool:
        return bool(self._select("token = ?", token))

    def get(self, checkpoint_id: str, workspace: str | None = None) -> Checkpoint | None:
        clause, values = _in(workspace) if workspace else ("1", ())
        return next(iter(self._select(f"id = ? AND {clause}", checkpoint_id, *values)), None)

    def newest_first(self, workspace: str) -> list[Checkpoint]:
        clause, values = _in(workspace)
        return self._select(f"{clause} ORDER BY rowid DESC", *values)

    def last_moved(self, workspace: str, *, undone: bool) -> Checkpoint | None:
        clause, values = _in(workspace)
        clause += " AND undone = ? ORDER BY moved DESC LIMIT 1"
        return next(iter(self._select(clause, *values, undone)), None)

    def reversed_after(self, workspace: str, checkpoint_id: str) -> list[Checkpoint]:
        """Those that were undone or redone since this one was last applied, in that order."""
        clause, values = _in(workspace)
        clause += " AND tip != stage AND moved > (SELECT moved FROM checkpoints WHERE id = ?)"
        return self._select(f"{clause} ORDER BY moved", *values, checkpoint_id)

    def usage(self) -> dict[str, int]:
        """The bytes that each workspace's checkpoints take."""
        rows = self._db.execute("SELECT workspace, sum(bytes) FROM checkpoints GROUP BY workspace")
        return {os.fsdecode(path): size for path, size in rows}

    def total(self) -> int:
        return int(self._db.execute("SELECT total(bytes) FROM checkpoints").fetchone()[0])

    def least_recent_first(self, path: str) -> list[Checkpoint]:
        return self._select("workspace = ? ORDER BY moved", os.fsencode(path))

    def made_before(self, moment_ns: int) -> list[Checkpoint]:
        return self._select("created_ns < ?", moment_ns)

    def needs(self, digest: str) -> bool:
        query = "SELECT 1 FROM recoverable WHERE stage = ?"
        in_use = self._select("stage = ? OR tip = ?", digest, digest)
        return bool(in_use or self._db.execute(query, (digest,)).fetchall())

    def calls(self) -> set[str]:
        query = "SELECT id FROM checkpoints UNION SELECT id FROM recoverable"
        return {row[0] for row in self._db.execute(query)}

    def forget(self, table: str, ids: list[str]) -> None:
        query = f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))"
        self._db.execute(query, [json.dumps(ids)])

    def note_eviction(self, path: str, count: int) -> None:
        self._db.execute(
            "INSERT INTO evictions VALUES (?1, ?2, ?3) "
            "ON CONFLICT (workspace) DO UPDATE SET count = count + ?2, last_ns = ?3",
            (os.fsencode(path), count, time.time_ns()),
        )

    def evictions(self, path: str) -> int:
        query = "SELECT total(count) FROM evictions WHERE workspace = ?"
        return int(self._db.execute(query, (os.fsencode(path),)).fetchone()[0])

    def forget_evictions(self, before_ns: int) -> None:
        self._db.execute("DELETE FROM evictions WHERE last_ns < ?", (before_ns,))

    def add_recoverable(self, workspace: str, kept: Recoverable) -> None:
        where = (os.fsencode(workspace), folder_identity(workspace))
        facts = (json.dumps(kept.about), kept.files, kept.size, int(kept.time * 1e9), kept.stage)
        query = "INSERT OR REPLACE INTO recoverable VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        self._db.execute(query, (kept.id, *where, *facts))

    def recoverable(self, workspace: str | None) -> list[Recoverable]:
        """Newest first; with no workspace, those of all."""
        clause, values = _in(workspace) if workspace else ("1", ())
        clause += " AND id NOT IN (SELECT id FROM checkpoints)"  # If a kill came between the two.
        query = f"SELECT id, about, files, created_ns, stage, bytes FROM recoverable WHERE {clause}"
        rows = self._db.execute(f"{query} ORDER BY rowid DESC", values)
        return [
            Recoverable(key, json.loads(about), files, ns / 1e9, stage, size)
            for key, about, files, ns, stage, size in rows
        ]

    def _select(self, clause: str, *values: object) -> list[Checkpoint]:
        columns = "id, about, files, created_ns, undone, stage, tip, moved_ns, bytes"
        rows = self._db.execute(f"SELECT {columns} FROM checkpoints WHERE {clause}", values)
        found = []
        for key, text, files, ns, undone, *rest in rows:
            about = json.loads(text)
            label, chain = about["label"], tuple(about["chain"])
            found.append(Checkpoint(key, label, chain, files, ns / 1e9, bool(undone), *rest))
        return found

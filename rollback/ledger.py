"""The list of checkpoints, in SQLite. A row written here is the moment that changes stand."""

import json
import sqlite3

from fumehood.frozen import frozen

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
)
_NEXT = "(SELECT coalesce(max(moved), 0) + 1 FROM checkpoints)"


@frozen
class Checkpoint:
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


class Ledger:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, workspace: bytes, checkpoint: Checkpoint, size: int, token: str) -> None:
        c = checkpoint
        about = json.dumps({"label": c.label, "chain": c.chain})
        self._db.execute(
            f"INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_NEXT}, 0)",
            (c.id, workspace, about, c.files, size, c.moved_ns, c.stage, c.tip, token, c.moved_ns),
        )

    def flip(self, checkpoint_id: str, tip: str, token: str, now_ns: int) -> None:
        self._db.execute(
            "UPDATE checkpoints SET undone = NOT undone, tip = ?, token = ?, moved_ns = ?, "
            f"moved = {_NEXT} WHERE id = ?",
            (tip, token, now_ns, checkpoint_id),
        )

    def has_landed(self, token: str) -> bool:
        return bool(self._select("token = ?", token))

    def get(self, checkpoint_id: str) -> Checkpoint | None:
        return next(iter(self._select("id = ?", checkpoint_id)), None)

    def newest_first(self, workspace: bytes) -> list[Checkpoint]:
        return self._select("workspace = ? ORDER BY rowid DESC", workspace)

    def last_moved(self, workspace: bytes, *, undone: bool) -> Checkpoint | None:
        clause = "workspace = ? AND undone = ? ORDER BY moved DESC LIMIT 1"
        return next(iter(self._select(clause, workspace, undone)), None)

    def total(self) -> int:
        return int(self._db.execute("SELECT total(bytes) FROM checkpoints").fetchone()[0])

    def needs(self, digest: str) -> bool:
        return bool(self._select("stage = ? OR tip = ?", digest, digest))

    def trim(self, cap: int, before_ns: int) -> list[Checkpoint]:
        """Forget those made before a time, and the oldest beyond the cap, never the newest."""
        gone = self._select(
            "created_ns < ? OR id IN (SELECT id FROM (SELECT id, row_number() OVER w AS place, "
            "sum(bytes) OVER w AS used FROM checkpoints WINDOW w AS (ORDER BY moved DESC)) "
            "WHERE used > ? AND place > 1)",
            before_ns,
            cap,
        )
        ids = json.dumps([checkpoint.id for checkpoint in gone])
        self._db.execute(
            "DELETE FROM checkpoints WHERE id IN (SELECT value FROM json_each(?))", [ids]
        )
        return gone

    def _select(self, clause: str, *values: object) -> list[Checkpoint]:
        columns = "id, about, files, created_ns, undone, stage, tip, moved_ns"
        rows = self._db.execute(f"SELECT {columns} FROM checkpoints WHERE {clause}", values)
        return [
            Checkpoint(
                key, about["label"], tuple(about["chain"]), files, ns / 1e9, bool(undone), *rest
            )
            for key, text, files, ns, undone, *rest in rows
            for about in [json.loads(text)]
        ]

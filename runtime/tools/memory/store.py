"""memory.db, as one workspace sees it: its own entries, and the global ones.

Guarantees: no method reaches another workspace's entries; only an entry's last version is in the
index; and after `erase`, the file and its journal hold nothing of the entry.
"""

import json
import os
import re
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from fumehood.approvals import new_id, shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.database import Database

from .entry import GLOBAL, Author, MemoryEntry, Standing
from .tokenizer import Tokenizer

ALL_TIME = (0.0, float("inf"))
_AGO = {"today": 0, "yesterday": 1}
SCHEMA = (
    # Version 1.
    """
    CREATE TABLE shelves (
        number INTEGER PRIMARY KEY,
        workspace BLOB NOT NULL,     -- empty for the global scope
        scope TEXT NOT NULL,
        standing INTEGER NOT NULL,
        size INTEGER NOT NULL DEFAULT 0,   -- how many of its entries are live
        UNIQUE (workspace, scope, standing)
    );
    CREATE TABLE entries (
        number INTEGER PRIMARY KEY,  -- rises with time
        shelf INTEGER NOT NULL REFERENCES shelves,
        live INTEGER NOT NULL,       -- 0 once it is superseded
        id TEXT NOT NULL,
        version INTEGER NOT NULL,
        tier TEXT NOT NULL,
        lifetime TEXT NOT NULL,
        created REAL NOT NULL,
        expires REAL,
        key TEXT,                    -- equal for entries that conflict
        question TEXT,               -- whose yes stored it
        terms TEXT NOT NULL,         -- what the index has for it, with a space around each
        topic TEXT NOT NULL,
        text TEXT NOT NULL,
        author TEXT NOT NULL,        -- JSON
        UNIQUE (id, version)
    );
    CREATE INDEX by_shelf ON entries (shelf);
    CREATE INDEX by_tier ON entries (shelf, tier, created) WHERE live;
    CREATE INDEX by_key ON entries (key) WHERE live;
    CREATE INDEX by_expiry ON entries (expires) WHERE live AND expires IS NOT NULL;
    CREATE INDEX by_question ON entries (question) WHERE question IS NOT NULL;
    -- An entry is also under a term for its shelf, which no text can give.
    CREATE VIRTUAL TABLE words USING fts5(
        terms, content = '', columnsize = 0, detail = none, tokenize = ascii
    );
    CREATE TRIGGER added AFTER INSERT ON entries BEGIN
        INSERT INTO words (rowid, terms) VALUES (new.number, '§' || new.shelf || new.terms);
        UPDATE shelves SET size = size + 1 WHERE number = new.shelf;
    END;
    CREATE TRIGGER retired AFTER UPDATE OF live ON entries WHEN old.live BEGIN
        INSERT INTO words (words, rowid, terms)
            VALUES ('delete', old.number, '§' || old.shelf || old.terms);
        UPDATE shelves SET size = size - 1 WHERE number = old.shelf;
    END;
    """,
)
_SELECT = """
    SELECT id, version, text, topic, tier, scope, lifetime, created, author
    FROM entries e CROSS JOIN shelves s ON s.number = shelf WHERE workspace IN (?, x'') AND
"""


@frozen
class Shelf:
    """A partition of the entries: one scope, and one standing of authors. A row of `shelves`."""

    number: int
    scope: str
    standing: Standing
    size: int


class Store:
    """Reads and writes the entries, inside `reading` or `writing`."""

    def __init__(self, folder: Path, workspace: str) -> None:
        self._path, self._workspace = folder / "memory.db", os.fsencode(workspace)
        self.db = Database(self._path, SCHEMA)
        self.tokenizer = Tokenizer()

    def close(self) -> None:
        self.db.close()
        self.tokenizer.close()

    @property
    def exists(self) -> bool:
        return self._path.exists()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._transaction("BEGIN IMMEDIATE") as db:
            due = "SELECT id FROM entries WHERE live AND expires IS NOT NULL AND expires <= ?"
            for (entry_id,) in db.execute(due, (time.time(),)).fetchall():
                self._delete(entry_id)
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A consistent snapshot, with expired entries deleted first."""
        due = "SELECT 1 FROM entries WHERE live AND expires IS NOT NULL AND expires <= ? LIMIT 1"
        is_due = self.db().execute(due, (time.time(),)).fetchall()
        with self.writing() if is_due else self._transaction("BEGIN"):
            yield

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self.db() as db:
            db.execute(begin)
            yield db

    def shelves(self, scopes: Collection[str] | None = None) -> list[Shelf]:
        query = "SELECT number, scope, standing, size FROM shelves WHERE workspace IN (?, x'')"
        return [
            Shelf(number, scope, Standing(standing), size)
            for number, scope, standing, size in self.db().execute(query, (self._workspace,))
            if scopes is None or scope in scopes
        ]

    def _select(self, clause: str, *values: object) -> list[MemoryEntry]:
        rows = self.db().execute(f"{_SELECT} {clause}", (self._workspace, *values))
        return [_entry(*row) for row in rows]

    def listed(
        self,
        shelves: Sequence[Shelf],
        tiers: Sequence[str],
        span: tuple[float, float] = ALL_TIME,
        limit: int = -1,
    ) -> list[MemoryEntry]:
        """Newest first."""
        each = "IN (SELECT value FROM json_each(?))"
        clause = f"live AND shelf {each} AND tier {each} AND created >= ? AND created < ?"
        chosen = (json.dumps([shelf.number for shelf in shelves]), json.dumps(tiers))
        return self._select(f"{clause} ORDER BY e.number DESC LIMIT ?", *chosen, *span, limit)

    def at(self, number: int) -> MemoryEntry:
        return self._select("e.number = ?", number)[0]

    def find(self, start: str, scope: str | None = None) -> MemoryEntry:
        start = start.strip().lower()
        is_id = re.fullmatch("[0-9a-f]{1,40}", start)
        found = self._select("live AND id >= ? AND id < ?", start, f"{start}g") if is_id else []
        if len(found := [e for e in found if scope in (None, e.scope)]) != 1:
            which = "more than one memory" if found else "no memory"
            message = f"{which} of {scope or 'this workspace'} has the id '{shortened(start, 40)}'"
            raise FumehoodError(message, fix="" if scope else "fumehood memory list")
        return found[0]

    def versions(self, entry_id: str) -> list[MemoryEntry]:
        return self._select("id = ? ORDER BY version", entry_id)

    def authors_of(self, entry_id: str) -> list[Author]:
        query = "SELECT DISTINCT author FROM entries WHERE id = ?"
        return [Author.of(json.loads(text)) for (text,) in self.db().execute(query, (entry_id,))]

    def keyed(self, scope: str, key: str | None) -> MemoryEntry | None:
        return next(iter(self._select("live AND key = ? AND scope = ?", key, scope)), None)

    def stored_by(self, question: str) -> MemoryEntry | None:
        return next(iter(self._select("question = ?", question)), None)

    def count_versions(self, shelf: Shelf) -> int:
        query = "SELECT count(*) FROM entries WHERE shelf = ?"
        return int(self.db().execute(query, (shelf.number,)).fetchone()[0])

    def fresh_id(self) -> str:
        """Ids are short enough to collide in a large archive."""
        while True:
            query, made = "SELECT 1 FROM entries WHERE id = ?", new_id()
            if not self.db().execute(query, (made,)).fetchall():
                return made

    def put(self, entry: MemoryEntry, key: str | None, question: str | None = None) -> None:
        """Store it, superseding the entry with its id. Call this inside `writing`."""
        e, db = entry, self.db()
        place = (b"" if e.scope == GLOBAL else self._workspace, e.scope, e.author.standing)
        query = "INSERT OR IGNORE INTO shelves (workspace, scope, standing) VALUES (?,?,?)"
        db.execute(query, place)
        query = "SELECT number FROM shelves WHERE (workspace, scope, standing) = (?, ?, ?)"
        (shelf,) = db.execute(query, place).fetchone()
        terms = " ".join(self.tokenizer.of_entry(f"{e.topic}\n{e.text}"))
        row = (shelf, e.id, e.version, e.tier, e.lifetime, e.created, e.expires, key, question)
        db.execute("UPDATE entries SET live = 0 WHERE id = ?", (e.id,))
        db.execute(
            "INSERT INTO entries VALUES (NULL, ?, 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, f" {terms} ", e.topic, e.text, json.dumps(e.author.plain())),
        )

    def _delete(self, entry_id: str) -> None:
        self.db().execute("UPDATE entries SET live = 0 WHERE id = ?", (entry_id,))
        self.db().execute("DELETE FROM entries WHERE id = ?", (entry_id,))

    def erase(self, entries: Sequence[MemoryEntry]) -> None:
        """Delete every version. The index and the file are rewritten, since both keep remnants."""
        with self.writing():
            for entry in entries:
                self._delete(entry.id)
            self.db().execute("INSERT INTO words (words) VALUES ('optimize')")
        self.db.rewrite()


def _entry(*row: Any) -> MemoryEntry:
    fields: Any = (*row[:-1], Author.of(json.loads(row[-1])))
    return MemoryEntry(*fields)


def day_span(day: str) -> tuple[float, float]:
    """The first and last timestamps of a day, in local time."""
    written = day.strip().lower()
    try:
        ago = _AGO.get(written)
        which = date.fromisoformat(written) if ago is None else date.today() - timedelta(ago)
        start = datetime.combine(which, datetime.min.time())
        return start.timestamp(), (start + timedelta(1)).timestamp()
    except (ValueError, OverflowError):
        message = f"'{shortened(day, 40)}' is not a day; write today, yesterday, or 2026-01-31"
        raise FumehoodError(message) from None

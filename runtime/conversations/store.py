"""The file in which conversations are kept.

A conversation is a tree of *loops*: its own, whose id is the conversation's, and one for each
skill and subagent at work in it. Every row has the number of the person's *turn* in which it was
made, which is what a rewind goes by.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fumehood.runtime.state.database import Database

SCHEMA = (
    # Version 1.
    """
    CREATE TABLE conversations (
        id TEXT PRIMARY KEY,
        workspace BLOB NOT NULL,
        created REAL NOT NULL,
        settings TEXT NOT NULL,      -- JSON: see settings.py
        influence TEXT NOT NULL,     -- JSON: subjects
        ending TEXT NOT NULL,        -- the last task's outcome; empty while one is under way
        updated REAL NOT NULL
    );
    CREATE TABLE turns (
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        time REAL NOT NULL,
        text TEXT NOT NULL,
        answer TEXT NOT NULL,
        PRIMARY KEY (conversation, turn)
    );
    CREATE TABLE loops (
        id TEXT PRIMARY KEY,
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        parent TEXT NOT NULL,        -- empty for the conversation's own
        lineage TEXT NOT NULL,       -- the ids from the top down to it, each followed by a slash
        origin TEXT NOT NULL,        -- the slot of the parent's tool call that began it
        brief TEXT NOT NULL,         -- JSON: see brief.py
        system TEXT,                 -- fixed when it first runs
        unseen TEXT NOT NULL DEFAULT '[]',  -- JSON: cleared subjects whose words it may hold
        input_tokens INTEGER NOT NULL DEFAULT 0,
        output_tokens INTEGER NOT NULL DEFAULT 0,
        cached_tokens INTEGER NOT NULL DEFAULT 0,
        replies INTEGER NOT NULL DEFAULT 0,
        UNIQUE (conversation, parent, origin)
    );
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        loop TEXT NOT NULL,
        kind TEXT NOT NULL,          -- see transcript.py
        body TEXT NOT NULL           -- JSON
    );
    CREATE INDEX entries_by_loop ON entries (loop);
    CREATE INDEX entries_by_turn ON entries (conversation, turn);
    CREATE INDEX digests ON entries (loop) WHERE kind = 'digest';
    CREATE VIRTUAL TABLE words USING fts5 (text, tokenize = 'trigram');  -- by an entry's id
    CREATE TRIGGER forget_words AFTER DELETE ON entries
        BEGIN DELETE FROM words WHERE rowid = old.id; END;
    CREATE TABLE calls (
        id TEXT PRIMARY KEY,         -- written before the call enters the gate
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        loop TEXT NOT NULL,
        actor TEXT NOT NULL,         -- the nearest loop that is a subagent's, or else the top one
        slot TEXT NOT NULL,          -- the tool call that it serves; empty for a hook's
        label TEXT NOT NULL,         -- JSON
        began REAL NOT NULL,
        result TEXT                  -- JSON: see journal.py
    );
    CREATE INDEX calls_by_slot ON calls (loop, slot);
    CREATE INDEX calls_by_actor ON calls (actor);
    CREATE INDEX calls_by_turn ON calls (conversation, turn);
    CREATE TABLE agents (
        id TEXT PRIMARY KEY,         -- its loop's
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        parent TEXT NOT NULL,        -- the loop that spawned it
        body TEXT NOT NULL,          -- JSON: goal, role, chain, depth, priority, the agent above
        state TEXT NOT NULL,
        summary TEXT NOT NULL DEFAULT '',
        question TEXT,
        doomed INTEGER NOT NULL DEFAULT 0  -- another process has asked the owner to cancel it
    );
    CREATE INDEX agents_by_parent ON agents (conversation, parent);
    CREATE TABLE ends (              -- how a subagent stood at the end of a turn, for a rewind
        agent TEXT NOT NULL,
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        state TEXT NOT NULL,
        summary TEXT NOT NULL,
        PRIMARY KEY (agent, turn) ON CONFLICT REPLACE
    );
    CREATE TABLE mail (
        id INTEGER PRIMARY KEY,
        conversation TEXT NOT NULL,
        turn INTEGER NOT NULL,
        loop TEXT NOT NULL,          -- whom it is for
        sender TEXT NOT NULL,        -- the subagent whose report it is; empty for a message
        text TEXT NOT NULL,
        delivered INTEGER            -- the turn; set in one transaction with the entry that has it
    );
    CREATE INDEX mail_waiting ON mail (loop) WHERE delivered IS NULL;
    """,
)
BY_TURN = ("turns", "loops", "entries", "calls", "agents", "ends", "mail")


class Store:
    """Threads take turns at one connection, since SQLite's own way of waiting is to sleep."""

    def __init__(self, state: Path) -> None:
        self._database = Database(state / "conversations.db", SCHEMA)
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            self._connection = self._connection or self._database.open()
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def together(self) -> Iterator[None]:
        """All of it is stored, or none. One block may lie within another."""
        with self._lock:
            if self._connection and self._connection.in_transaction:
                yield
                return
            try:
                self.rows("BEGIN IMMEDIATE")
                yield
                self.rows("COMMIT")
            finally:
                if self._connection and self._connection.in_transaction:
                    self._connection.rollback()


class Book:
    """One conversation's part of the store."""

    def __init__(self, store: Store, conversation: str) -> None:
        self.id, self.rows, self.together = conversation, store.rows, store.together
        self.reload()

    def reload(self) -> None:
        query = "SELECT coalesce(max(turn), 0) FROM turns WHERE conversation = ?"
        self.turn: int = self.rows(query, self.id)[0][0]

    def insert(self, table: str, **values: object) -> int:
        """Returns the row's id."""
        values = {"conversation": self.id, "turn": self.turn, **values}
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({','.join('?' * len(values))})"
        with self.together():
            self.rows(query, *values.values())
            return int(self.rows("SELECT last_insert_rowid()")[0][0])

    def remove(self) -> None:
        for table in BY_TURN:
            self.rows(f"DELETE FROM {table} WHERE conversation = ?", self.id)
        self.rows("DELETE FROM conversations WHERE id = ?", self.id)

    def set(self, column: str, value: object) -> None:
        self.rows(f"UPDATE conversations SET {column} = ? WHERE id = ?", value, self.id)

    def get(self, column: str) -> Any:
        return self.rows(f"SELECT {column} FROM conversations WHERE id = ?", self.id)[0][0]

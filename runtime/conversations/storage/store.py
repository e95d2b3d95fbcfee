"""The SQLite database of conversations, and the lock that gives each one a single owner.

A conversation is a tree of *loops*: its own, whose id is the conversation's, and one for each
skill and subagent in it. Every row has the number of the user's *turn* in which it was made,
which a rewind goes by.
"""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fumehood.credentials import Redactor
from fumehood.runtime.agent.messages import Usage
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.database import Database
from fumehood.sandbox import try_lock

TMP_DAYS = 7
_LOCK_SECONDS = 0.5  # `is_owned` takes the lock too, for a moment.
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
        brief TEXT NOT NULL,         -- JSON: see loop_spec.py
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
    # Version 2.
    "ALTER TABLE loops ADD COLUMN cost REAL NOT NULL DEFAULT 0;",
)
BY_TURN = ("turns", "loops", "entries", "calls", "agents", "ends", "mail")


class ConversationDatabase:
    """One connection that threads share under a lock, since SQLite's busy handler sleeps."""

    def __init__(self, state: Path, redactor: Redactor) -> None:
        self.redactor = redactor
        self._file = Database(state / "conversations.db", SCHEMA)
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            self._connection = self._connection or self._file.open()
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction. It may be nested."""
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


class ConversationStore:
    """The rows of one conversation."""

    def __init__(self, database: ConversationDatabase, conversation: str) -> None:
        self.redactor = database.redactor
        self.id, self.rows, self.transaction = conversation, database.rows, database.transaction
        self.reload()

    def reload(self) -> None:
        query = "SELECT coalesce(max(turn), 0) FROM turns WHERE conversation = ?"
        self.turn: int = self.rows(query, self.id)[0][0]

    def insert(self, table: str, **values: object) -> int:
        """Returns the row's id."""
        values = {"conversation": self.id, "turn": self.turn, **values}
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({','.join('?' * len(values))})"
        with self.transaction():
            self.rows(query, *values.values())
            return int(self.rows("SELECT last_insert_rowid()")[0][0])

    def usage(self) -> Usage:
        sums = "total(input_tokens), total(output_tokens), total(cached_tokens), total(replies)"
        query = f"SELECT {sums}, total(cost) FROM loops WHERE conversation = ?"
        sent, written, cached, replies, cost = self.rows(query, self.id)[0]
        return Usage(int(sent), int(written), int(cached), int(replies), cost)

    def remove(self) -> None:
        for table in BY_TURN:
            self.rows(f"DELETE FROM {table} WHERE conversation = ?", self.id)
        self.rows("DELETE FROM conversations WHERE id = ?", self.id)

    def set(self, column: str, value: object) -> None:
        self.rows(f"UPDATE conversations SET {column} = ? WHERE id = ?", value, self.id)

    def get(self, column: str) -> Any:
        return self.rows(f"SELECT {column} FROM conversations WHERE id = ?", self.id)[0][0]


def folder_of(state: Path, conversation: str) -> Path:
    return state / "conversations" / conversation


@contextlib.contextmanager
def owning(state: Path, conversation: str) -> Iterator[None]:
    """Lock the conversation's folder: it has one owning process at a time."""
    folder, deadline = folder_of(state, conversation), time.monotonic() + _LOCK_SECONDS
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(folder)) is not None:
            break
        if time.monotonic() > deadline:
            message = f"the conversation {conversation} is open elsewhere"
            raise FumehoodError(message, Outcome.REFUSED, "leave it there first")
        time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
        os.close(lock)


def is_owned(state: Path, conversation: str) -> bool:
    if (lock := try_lock(folder := folder_of(state, conversation))) is not None:
        os.close(lock)
    return lock is None and folder.exists()


def drop_old_tmp(state: Path) -> None:
    for folder in state.glob("conversations/*"):
        with contextlib.suppress(FileNotFoundError):
            if folder.stat().st_mtime < time.time() - TMP_DAYS * 86400:
                drop(folder)

"""The durable queue of questions, and the grants that answers leave behind.

Guarantees: a question leaves the waiting state once, so the first answer wins; an expired one
can no longer be answered; and an answer that is good once is used once.
"""

import json
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import Any

from fumehood.frozen import frozen

from .question import Item, Question, State
from .scope import Scope, Shape

DEFAULT_EXPIRY = 7 * 24 * 3600
SCHEMA = (
    # Version 1.
    """
    CREATE TABLE questions (
        id TEXT PRIMARY KEY,
        state TEXT NOT NULL,
        why TEXT NOT NULL,           -- a JSON string
        created REAL NOT NULL,
        expires REAL NOT NULL,
        fingerprint TEXT,            -- equal for questions about the very same call
        body TEXT NOT NULL           -- JSON
    );
    CREATE INDEX by_state ON questions (state, expires);
    CREATE INDEX by_fingerprint ON questions (fingerprint);
    CREATE TABLE grants (
        id TEXT PRIMARY KEY,
        identity TEXT NOT NULL,
        workspace BLOB NOT NULL,
        scope TEXT NOT NULL,         -- JSON: action, shape, value
        chain TEXT NOT NULL,         -- JSON
        created REAL NOT NULL,
        UNIQUE (identity, workspace, scope)
    );
    """,
    # Version 2.
    """
    ALTER TABLE questions ADD COLUMN answered_by TEXT NOT NULL DEFAULT '""';  -- a JSON string
    ALTER TABLE questions ADD COLUMN answered REAL;
    """,
    # Version 3. A body may be a proposal, demand another approver, or name a skill's forebears.
    # Older bodies are read as they are; an older fumehood must not act on the new ones.
    "",
)


@frozen
class Grant:
    """A stored "always" answer."""

    id: str
    chain: tuple[str, ...]
    workspace: str
    scope: Scope
    created: float


def new_id() -> str:
    return secrets.token_hex(5)


class Queue:
    """Questions and grants, in SQLite."""

    def __init__(self, database: Callable[[], sqlite3.Connection]) -> None:
        """`database` gives this thread's connection, in autocommit, with `SCHEMA`."""
        self._database = database

    def put(self, question: Question, fingerprint: str | None = None) -> None:
        q = question
        row = (q.id, q.state, '""', q.created, q.expires, fingerprint, _body(q))
        columns = "id, state, why, created, expires, fingerprint, body"
        self._database().execute(f"INSERT INTO questions ({columns}) VALUES (?,?,?,?,?,?,?)", row)

    def rewrite(self, question: Question) -> None:
        """For a question that now holds fewer changes."""
        query = "UPDATE questions SET body = ? WHERE id = ?"
        self._database().execute(query, (_body(question), question.id))

    def find(self, start: str) -> list[Question]:
        """The questions whose id has this prefix."""
        if not re.fullmatch(r"[0-9a-fA-F]+", start):
            return []
        return self._select("id GLOB ?", f"{start.lower()}*")

    def about(self, call_id: str) -> list[Question]:
        """Those that a call has raised, oldest first. It reads through all of them."""
        return self._select("json_extract(body, '$.call') = ?", call_id)

    def answered_in_part(self) -> list[Question]:
        """Oldest first. It reads through all of them."""
        return self._select("json_extract(body, '$.context.left_out') IS NOT NULL")

    def of_kind(self, kind: str) -> list[Question]:
        """Open or not, oldest first. It reads through all of them."""
        return self._select("json_extract(body, '$.kind') = ?", kind)

    def is_waiting(self, question_id: str) -> bool:
        query = "SELECT 1 FROM questions WHERE id = ? AND state = 'waiting' AND expires > ?"
        return bool(self._database().execute(query, (question_id, time.time())).fetchall())

    def waiting(self) -> list[Question]:
        return self._select("state = 'waiting' AND expires > ?", time.time())

    def overdue(self) -> list[Question]:
        return self._select("state = 'waiting' AND expires <= ?", time.time())

    def find_duplicate(self, fingerprint: str, state: State) -> Question | None:
        """An unexpired question in this state about an identical call."""
        clause = "fingerprint = ? AND state = ? AND expires > ?"
        return next(iter(self._select(clause, fingerprint, state, time.time())), None)

    def fingerprint(self, question_id: str) -> str | None:
        query = "SELECT fingerprint FROM questions WHERE id = ?"
        found: str | None = self._database().execute(query, (question_id,)).fetchone()[0]
        return found

    def move(self, question_id: str, old: State, new: State, why: str = "", by: str = "") -> bool:
        """Change its state. `by` is who answered. False if it is no longer in `old`."""
        values: dict[str, object] = {"state": new, "why": json.dumps(why)}
        if by:
            values |= {"answered_by": json.dumps(by), "answered": time.time()}
        query = f"UPDATE questions SET {' = ?, '.join(values)} = ? WHERE id = ? AND state = ?"
        return self._database().execute(query, (*values.values(), question_id, old)).rowcount == 1

    def relocate(self, question_id: str, workspace: str) -> None:
        """For a question whose workspace has been renamed."""
        query = "UPDATE questions SET body = json_set(body, '$.workspace', json(?)) WHERE id = ?"
        self._database().execute(query, (json.dumps(workspace), question_id))

    def forget_closed(self) -> None:
        """Delete the questions that are closed and expired."""
        query = "DELETE FROM questions WHERE state != 'waiting' AND expires <= ?"
        self._database().execute(query, (time.time(),))

    def erase(self, question_id: str) -> None:
        self._database().execute("DELETE FROM questions WHERE id = ?", (question_id,))

    def _select(self, clause: str, *values: object) -> list[Question]:
        columns = "id, state, why, created, expires, answered_by, answered, body"
        query = f"SELECT {columns} FROM questions WHERE {clause} ORDER BY rowid"
        return [_question(row) for row in self._database().execute(query, values)]

    def grant(self, question: Question) -> None:
        """Remember what the question offered."""
        who = (question.identity, os.fsencode(question.workspace))
        chain, scopes = json.dumps(question.chain), map(astuple, question.offers)
        self._database().executemany(
            "INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (identity, workspace, scope) DO UPDATE SET created = excluded.created",
            [(new_id(), *who, json.dumps(scope), chain, time.time()) for scope in scopes],
        )

    def ungranted(self, identity: str, workspace: str, items: Iterable[Item]) -> list[Item]:
        query = "SELECT scope, created FROM grants WHERE identity = ? AND workspace = ?"
        rows = self._database().execute(query, (identity, os.fsencode(workspace)))
        ages = [(_scope(json.loads(text)), time.time() - created) for text, created in rows]

        def is_granted(item: Item) -> bool:
            lasts = item.grant_seconds
            honoured = (scope for scope, age in ages if lasts is None or 0 <= age < lasts)
            return item.grantable and any(s.covers(item.action, item.target) for s in honoured)

        return [item for item in items if not is_granted(item)]

    def grants(self) -> list[Grant]:
        query = "SELECT id, chain, workspace, scope, created FROM grants ORDER BY rowid"
        return [
            Grant(key, tuple(json.loads(chain)), os.fsdecode(root), _scope(json.loads(scope)), at)
            for key, chain, root, scope, at in self._database().execute(query)
        ]

    def forget(self, grant_id: str) -> None:
        self._database().execute("DELETE FROM grants WHERE id = ?", (grant_id,))


def _scope(plain: list[str]) -> Scope:
    return Scope(plain[0], Shape(plain[1]), plain[2])


def _body(q: Question) -> str:
    body = {
        "kind": q.kind,
        "call": q.call,
        "workspace": q.workspace,
        "chain": q.chain,
        "command": q.command,
        "items": [
            (i.action, i.target, i.rule, i.grantable, i.grant_seconds, i.open_seconds)
            + ((True,) if i.other_approver else ())
            for i in q.items
        ],
        "offers": [astuple(scope) for scope in q.offers],
        "identity": q.identity,
        "context": q.context,
    }
    return json.dumps(body)


def _question(row: tuple[Any, ...]) -> Question:
    key, state, why, created, expires, by, answered, text = row
    body: dict[str, Any] = json.loads(text)
    body["chain"] = tuple(body["chain"])
    body["items"] = tuple(Item(*item) for item in body["items"])
    body["offers"] = tuple(map(_scope, body["offers"]))
    body |= {"why": json.loads(why), "answered_by": json.loads(by), "answered": answered}
    return Question(key, created=created, expires=expires, state=State(state), **body)

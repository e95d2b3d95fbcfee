"""For programs: the conversations that are stored, whoever has them open."""

import json
import os
import re
import time
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.runtime.agent.messages import Usage
from fumehood.runtime.agent.telling import sendable
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import OnState, PathLike

from .held import withdraw
from .ownership import folder_of, is_owned, owning
from .store import Book, Store
from .subagents.roster import Agent, Roster
from .subagents.states import ACTIVE, Event, State, after
from .turns import Turn, turns_of

FINISHED = ("applied", "refused")
MAX_FOUND, MAX_WORDS = 50, 20
_STATES = {"applied": "done", "": "interrupted", "timeout": "out of budget", "invalid": "failed"}
_TRIGRAM, _AROUND = 3, 40
_CANCEL_SECONDS = 30
_Listed = list


@frozen
class Talk:
    id: str
    workspace: str
    title: str
    """The start of the first message."""
    created: float
    updated: float
    state: str
    usage: Usage
    influences: tuple[str, ...]


def usage_of(book: Book) -> Usage:
    sums = "total(input_tokens), total(output_tokens), total(cached_tokens), total(replies)"
    return Usage(
        *map(int, book.rows(f"SELECT {sums} FROM loops WHERE conversation = ?", book.id)[0])
    )


def find(store: Store, start: str | None, workspace: str) -> str:
    """By the start of its id; or else the workspace's newest."""
    if start is None:
        query = """
            SELECT id FROM conversations JOIN turns ON conversation = id AND turn = 1
            WHERE workspace = ?
            ORDER BY updated DESC LIMIT 1
        """
        if not (found := store.rows(query, os.fsencode(workspace))):
            message = f"there is no conversation in {workspace} yet"
            raise FumehoodError(message, fix="fumehood conversations list --all")
        return str(found[0][0])
    return _one(store, "conversations", "conversation", start)


def _one(store: Store, table: str, noun: str, start: str) -> str:
    start = sendable(start.strip().lower())
    query = f"SELECT id FROM {table} WHERE substr(id, 1, ?) = ? ORDER BY length(id) LIMIT 2"
    found = [row[0] for row in store.rows(query, len(start), start)] if start else []
    if len(found) != 1 and start not in found:
        which = f"more than one {noun}" if found else f"no {noun}"
        fix = "fumehood agents" if table == "agents" else "fumehood conversations list --all"
        raise FumehoodError(f"{which} has the id {start!r}", fix=fix)
    return str(found[0])


class Conversations(OnState):
    def __init__(self, workspace: PathLike = ".", *, home: PathLike | None = None) -> None:
        super().__init__(home, workspace)
        self._store = Store(self._state.folder)

    def close(self) -> None:
        self._store.close()
        super().close()

    def _book(self, start: str | None) -> Book:
        return Book(self._store, find(self._store, start, self._state.workspace))

    @explained()
    def list(self, *, everywhere: bool = False) -> _Listed[Talk]:
        """Newest first."""
        query = "SELECT id FROM conversations WHERE ? OR workspace = ? ORDER BY updated DESC"
        keys = self._store.rows(query, everywhere, os.fsencode(self._state.workspace))
        return [talk for (key,) in keys if (talk := self._talk(key))]

    def _talk(self, key: str) -> Talk | None:
        query = """
            SELECT workspace, substr(text, 1, 200), created, updated, ending, influence
            FROM conversations JOIN turns ON conversation = id AND turn = 1 WHERE id = ?
        """
        for workspace, title, created, updated, ending, influence in self._store.rows(query, key):
            is_running = not ending and is_owned(self._state.folder, key)
            state = "running" if is_running else _STATES.get(ending, ending)
            names = tuple(dict.fromkeys(subject["name"] for subject in json.loads(influence)))
            usage = usage_of(Book(self._store, key))
            return Talk(key, os.fsdecode(workspace), title, created, updated, state, usage, names)
        return None

    @explained()
    def search(self, text: str, *, everywhere: bool = False) -> _Listed[tuple[Talk, str]]:
        """Those in which one message has every word, or a word that holds it; the best first."""
        words = sendable(text).replace("\0", " ").split()
        if not 0 < len(words) <= MAX_WORDS or len(text) > 2000:
            raise FumehoodError(f"a search takes from 1 to {MAX_WORDS} words")
        long = ['"{}"'.format(w.replace('"', '""')) for w in words if len(w) >= _TRIGRAM]
        short = [word for word in words if len(word) < _TRIGRAM]
        clauses = ["words MATCH ?"] * bool(long) + ["instr(lower(text), lower(?))"] * len(short)
        query = f"""
            SELECT conversation, entries.id, min({"rank" if long else "-entries.id"}) AS best
            FROM words JOIN entries ON entries.id = words.rowid
            JOIN conversations ON conversations.id = conversation
            WHERE {" AND ".join(clauses)} AND (? OR workspace = ?)
            GROUP BY conversation ORDER BY best LIMIT {MAX_FOUND}
        """
        values = (*[" ".join(long)] * bool(long), *short, everywhere)
        found = []
        for key, entry, _ in self._store.rows(query, *values, os.fsencode(self._state.workspace)):
            said = self._store.rows("SELECT text FROM words WHERE rowid = ?", entry)
            if said and (talk := self._talk(key)):
                found.append((talk, _snippet(said[0][0], words[0])))
        return found

    @explained()
    def turns(self, conversation_id: str | None = None) -> _Listed[Turn]:
        return turns_of(self._book(conversation_id), self._state)

    @explained()
    def agents(self, conversation_id: str | None = None) -> _Listed[Agent]:
        """By default, of the workspace's newest conversation."""
        book = self._book(conversation_id)
        agents = Roster(book, self._state).all()
        if any(a.state in ACTIVE for a in agents) and not is_owned(self._state.folder, book.id):
            return [replace(a, state=after(a.state, Event.SUSPEND) or a.state) for a in agents]
        return agents

    @explained()
    def cancel_agent(self, agent_id: str) -> Agent:
        """With all below it. If its conversation is at work, the owner does so in a moment."""
        key, folder = _one(self._store, "agents", "subagent", agent_id), self._state.folder
        (row,) = self._store.rows("SELECT conversation FROM agents WHERE id = ?", key)
        roster = Roster(Book(self._store, row[0]), self._state)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while (agent := roster.get(key)).state in ACTIVE and is_owned(folder, row[0]):
            if time.monotonic() > deadline:
                raise FumehoodError("its conversation's owner does not respond", Outcome.FAILED)
            self._store.rows("UPDATE agents SET doomed = 1 WHERE id = ?", key)
            time.sleep(0.1)
        if agent.state is not State.CANCELLED:
            roster.move(key, Event.CANCEL)
        return roster.get(key)

    @explained()
    def remove(self, conversation_id: str) -> None:
        """Its checkpoints and its part of the audit log stay. Its held changes are refused."""
        book, folder = self._book(conversation_id), self._state.folder
        with owning(folder, book.id):
            tmp = json.loads(book.get("settings"))["tmp"]
            withdraw(book, self._state, "its conversation was removed")
            book.rows("PRAGMA secure_delete = ON")
            with book.together():
                book.remove()
                book.rows("INSERT INTO words (words) VALUES ('optimize')")
            book.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        if not book.rows(
            "SELECT 1 FROM conversations WHERE json_extract(settings, '$.tmp') = ?", tmp
        ):
            drop(folder_of(folder, tmp))


def _snippet(text: str, word: str) -> str:
    at = found.start() if (found := re.search(re.escape(word), text, re.IGNORECASE)) else 0
    start = max(at - _AROUND, 0)
    return "…" * bool(start) + " ".join(text[start : at + 4 * _AROUND].split())

"""The `Conversations` API: list, search and remove stored conversations, open or not."""

import json
import os
import re
import time
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.runtime.agent.messages import Usage, valid_utf8
from fumehood.runtime.agent.subagent import ACTIVE, Agent, AgentEvent, AgentState
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.undo import Reversal
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import OnState, PathLike

from .storage.questions import withdraw_all
from .storage.store import ConversationDatabase, ConversationStore, folder_of, is_owned, owning
from .storage.turns import Turn, turns_of, undo_since
from .subagents.store import SubagentStore

MAX_FOUND, MAX_WORDS = 50, 20
_STATES = {"applied": "done", "": "interrupted", "timeout": "out of budget", "invalid": "failed"}
_TRIGRAM, _AROUND = 3, 40
_CANCEL_SECONDS = 30
_Listed = list


@frozen
class Talk:
    """A summary of a stored conversation. `title` is the start of its first message."""

    id: str
    workspace: str
    title: str
    created: float
    updated: float
    state: str
    usage: Usage
    influences: tuple[str, ...]


def _one(database: ConversationDatabase, table: str, noun: str, start: str) -> str:
    start = valid_utf8(start.strip().lower())
    query = f"SELECT id FROM {table} WHERE substr(id, 1, ?) = ? ORDER BY length(id) LIMIT 2"
    found = [row[0] for row in database.rows(query, len(start), start)] if start else []
    if len(found) != 1 and start not in found:
        which = f"more than one {noun}" if found else f"no {noun}"
        fix = "fumehood agents" if table == "agents" else "fumehood conversations list --all"
        raise FumehoodError(f"{which} has the id {start!r}", fix=fix)
    return str(found[0])


class Conversations(OnState):
    """The stored conversations of a workspace."""

    def __init__(self, workspace: PathLike = ".", *, home: PathLike | None = None) -> None:
        super().__init__(home, workspace)
        self._database = ConversationDatabase(self._state.folder, self._state.redactor)

    def close(self) -> None:
        self._database.close()
        super().close()

    def store_of(self, start: str | None) -> ConversationStore:
        """Internal: the rows of the conversation with this id prefix, or of the newest."""
        database, workspace = self._database, self._state.workspace
        if start is not None:
            key = _one(database, "conversations", "conversation", start)
            return ConversationStore(database, key)
        query = """
            SELECT id FROM conversations JOIN turns ON conversation = id AND turn = 1
            WHERE workspace = ? AND id IN (SELECT id FROM loops WHERE origin = '')
            ORDER BY updated DESC LIMIT 1
        """
        if not (found := database.rows(query, os.fsencode(workspace))):
            message = f"there is no conversation in {workspace} yet"
            raise FumehoodError(message, fix="fumehood conversations list --all")
        return ConversationStore(database, found[0][0])

    @explained()
    def list(self, *, everywhere: bool = False) -> _Listed[Talk]:
        """Newest first."""
        query = "SELECT id FROM conversations WHERE ? OR workspace = ? ORDER BY updated DESC"
        keys = self._database.rows(query, everywhere, os.fsencode(self._state.workspace))
        return [talk for (key,) in keys if (talk := self._talk(key))]

    def _talk(self, key: str) -> Talk | None:
        query = """
            SELECT workspace, substr(text, 1, 200), created, updated, ending, influence
            FROM conversations JOIN turns ON conversation = id AND turn = 1 WHERE id = ?
        """
        for workspace, title, created, updated, ending, influence in self._database.rows(
            query, key
        ):
            is_running = not ending and is_owned(self._state.folder, key)
            state = "running" if is_running else _STATES.get(ending, ending)
            names = tuple(dict.fromkeys(subject["name"] for subject in json.loads(influence)))
            usage = ConversationStore(self._database, key).usage()
            return Talk(key, os.fsdecode(workspace), title, created, updated, state, usage, names)
        return None

    @explained()
    def search(self, text: str, *, everywhere: bool = False) -> _Listed[tuple[Talk, str]]:
        """Those with a message that contains every word, also as a substring. Best first."""
        words = valid_utf8(text).replace("\0", " ").split()
        if not 0 < len(words) <= MAX_WORDS or len(text) > 2000:
            raise FumehoodError(f"a search takes from 1 to {MAX_WORDS} words")
        long = ['"{}"'.format(w.replace('"', '""')) for w in words if len(w) >= _TRIGRAM]
        terms = [word for word in words if len(word) < _TRIGRAM]
        clauses = ["instr(lower(text), lower(?))"] * len(terms)
        if long:
            clauses, terms = ["words MATCH ?", *clauses], [" ".join(long), *terms]
        query = f"""
            SELECT conversation, entries.id, min({"rank" if long else "-entries.id"}) AS best
            FROM words JOIN entries ON entries.id = words.rowid
            JOIN conversations ON conversations.id = conversation
            WHERE {" AND ".join(clauses)} AND (? OR workspace = ?)
            GROUP BY conversation ORDER BY best LIMIT {MAX_FOUND}
        """
        values = (*terms, everywhere, os.fsencode(self._state.workspace))
        found = []
        for key, entry, _ in self._database.rows(query, *values):
            said = self._database.rows("SELECT text FROM words WHERE rowid = ?", entry)
            if said and (talk := self._talk(key)):
                found.append((talk, _snippet(said[0][0], words[0])))
        return found

    @explained()
    def turns(self, conversation_id: str | None = None) -> _Listed[Turn]:
        return turns_of(self.store_of(conversation_id), self._state)

    @explained()
    def undo(self, conversation_id: str) -> _Listed[Reversal]:
        """Undo all its checkpoints, newest first, or none. Its held changes are refused."""
        store, state = self.store_of(conversation_id), self._state
        if (workspace := os.fsdecode(store.get("workspace"))) != state.workspace:
            message = f"the conversation {store.id} has the workspace {workspace}"
            raise FumehoodError(message, fix="name that with -C")
        with owning(state.folder, store.id):
            return undo_since(store, state, 1, "its conversation was undone")

    @explained()
    def agents(self, conversation_id: str | None = None) -> _Listed[Agent]:
        """By default, of the workspace's newest conversation."""
        store = self.store_of(conversation_id)
        agents = SubagentStore(store, self._state).all()
        if any(a.state in ACTIVE for a in agents) and not is_owned(self._state.folder, store.id):
            return [replace(a, state=a.state.after(AgentEvent.SUSPEND) or a.state) for a in agents]
        return agents

    @explained()
    def cancel_agent(self, agent_id: str) -> Agent:
        """Cancel it and its descendants. If it is running, wait for its owner to do so."""
        key, folder = _one(self._database, "agents", "subagent", agent_id), self._state.folder
        (row,) = self._database.rows("SELECT conversation FROM agents WHERE id = ?", key)
        subagents = SubagentStore(ConversationStore(self._database, row[0]), self._state)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while (agent := subagents.get(key)).state in ACTIVE and is_owned(folder, row[0]):
            if time.monotonic() > deadline:
                raise FumehoodError("its conversation's owner does not respond", Outcome.FAILED)
            self._database.rows("UPDATE agents SET doomed = 1 WHERE id = ?", key)
            time.sleep(0.1)
        if agent.state is not AgentState.CANCELLED:
            subagents.move(key, AgentEvent.CANCEL)
        return subagents.get(key)

    @explained()
    def remove(self, conversation_id: str) -> None:
        """Its checkpoints and its part of the audit log stay. Its held changes are refused."""
        store, folder = self.store_of(conversation_id), self._state.folder
        with owning(folder, store.id):
            tmp = json.loads(store.get("settings"))["tmp"]
            withdraw_all(store, self._state, "its conversation was removed")
            store.rows("PRAGMA secure_delete = ON")
            with store.transaction():
                store.remove()
                store.rows("INSERT INTO words (words) VALUES ('optimize')")
            store.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        query = "SELECT 1 FROM conversations WHERE json_extract(settings, '$.tmp') = ?"
        if not store.rows(query, tmp):
            drop(folder_of(folder, tmp))


def _snippet(text: str, word: str) -> str:
    at = found.start() if (found := re.search(re.escape(word), text, re.IGNORECASE)) else 0
    start = max(at - _AROUND, 0)
    return ("…" if start else "") + " ".join(text[start : at + 4 * _AROUND].split())

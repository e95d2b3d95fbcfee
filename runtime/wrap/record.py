"""A wrapped run as a stored conversation: its calls for undo, its influence, and its summary.

The program keeps its own history. The top loop's `origin` is the program's name, and there is one
further loop for each of the program's sessions, whose `origin` is that session's id.
"""

import contextlib
import json
import os
import re
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing

from fumehood.approvals import new_id, shortened
from fumehood.runtime.agent.providers.profile import Profile
from fumehood.runtime.conversations.loop_spec import LoopSpec, subjects_in, subjects_to_json
from fumehood.runtime.conversations.settings import Settings
from fumehood.runtime.conversations.storage.store import (
    ConversationDatabase,
    ConversationStore,
    owning,
)
from fumehood.runtime.conversations.storage.turns import live_checkpoints
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import AnyRequest, CallHooks, Gate, Request
from fumehood.runtime.result import Outcome, Result, count, listed

_MOST_KEPT, _SHOWN = 1000, 5
_MAX_SESSIONS = 1000
_ID = re.compile(r"[0-9a-f][0-9a-f-]{7,63}")


class Record(CallHooks):
    """Guarantees: a call is written down before its changes land."""

    def __init__(self, gate: Gate, program: str, title: str, stack: ExitStack) -> None:
        self.id, self._gate, self._state = new_id(), gate, gate.state
        folder, redactor = gate.state.conversations_root, gate.state.redactor
        stack.enter_context(owning(folder, self.id))
        database = stack.enter_context(closing(ConversationDatabase(folder, redactor)))
        self._store = store = ConversationStore(database, self.id)
        choice, now, store.turn = gate.backends.choice, time.time(), 1
        settings = Settings(Profile(), gate.policies.given, choice.backend, choice.image, self.id)
        with store.transaction():
            query = "INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, '[]', '', ?3)"
            store.rows(query, self.id, os.fsencode(gate.root), now, settings.plain())
            store.insert("turns", time=now, text=redactor.text(title), answer="")
            self._add_loop(self.id, "", program)
        stack.callback(self._end)
        influence = gate.authority.influence
        stack.enter_context(
            influence.kept_by(lambda s: store.set("influence", subjects_to_json(s)))
        )
        self._sessions: dict[str, bool] = {}
        self._denials, self._hosts = Counter[str](), dict[str, None]()
        self._questions: dict[str, None] = {}
        self._lock = threading.Lock()

    def _add_loop(self, key: str, parent: str, origin: str) -> None:
        facts = {"parent": parent, "lineage": f"{parent}/{key}/".lstrip("/"), "origin": origin}
        self._store.insert("loops", id=key, brief=LoopSpec().plain(), **facts)

    def _end(self) -> None:
        with contextlib.suppress(FumehoodError), explained(), self._store.transaction():
            self._store.set("ending", "applied")
            self._store.set("updated", time.time())

    def enter_session(self, session: str, *, has_history: bool, is_task: bool) -> None:
        """A resumed session has the influence of its earlier runs. One whose history is of
        unknown origin, as a fork's is, has that of all this workspace's runs."""
        with self._lock:
            if self._sessions.get(session := session[:200]):
                return
            query = """
                SELECT DISTINCT influence, origin = ? FROM conversations JOIN loops
                ON conversation = conversations.id AND parent = conversation AND origin != ''
                WHERE workspace = ? AND conversation != ? AND conversation IN
                (SELECT id FROM loops WHERE parent = '' AND origin != '')
            """
            rows = self._store.rows(query, session, os.fsencode(self._gate.root), self.id)
            own = [row for row in rows if row[1]]
            for influence, _ in own or (rows if has_history else ()):
                self._gate.influence(subjects_in(json.loads(influence)))
            if session not in self._sessions:
                if len(self._sessions) >= _MAX_SESSIONS:
                    raise FumehoodError(f"a run may have {_MAX_SESSIONS:,} sessions")
                self._add_loop(new_id(), self.id, session or "?")
            self._sessions[session] = is_task

    def before_apply(self, call_id: str, so_far: Result) -> None:
        with explained():
            self._write(call_id, so_far.command, None)

    def after_part(self, request: AnyRequest, result: Result) -> None:
        self.after_call(request, result)

    def after_call(self, request: AnyRequest, result: Result) -> None:
        with self._lock:
            for denial in result.denials:
                if len(self._denials) < _MOST_KEPT:
                    self._denials[denial.sentence] += 1
            self._hosts |= dict.fromkeys(result.hosts if len(self._hosts) < _MOST_KEPT else ())
            self._questions |= dict.fromkeys([result.question] if result.question else ())
        may_land_later = result.outcome is not Outcome.APPLIED
        if isinstance(request, Request) and (result.changes or may_land_later):
            with contextlib.suppress(FumehoodError), explained():  # What has happened stands.
                self._write(result.id, result.command, result)

    def _write(self, call: str, label: str, result: Result | None) -> None:
        facts = result and {
            "outcome": result.outcome,
            "changed": self._state.history.has(call),  # A live call's parts have their own ids.
            "question": result.question if result.outcome is Outcome.HELD else None,
        }
        query = "REPLACE INTO calls VALUES (?1, ?2, 1, ?2, ?2, 'call', ?3, ?4, ?5)"
        values = (json.dumps(label[:1000]), time.time(), facts and json.dumps(facts))
        self._store.rows(query, call, self.id, *values)

    def summary(self, resume: str) -> str:
        """Safe to print. `resume` is the command that takes a session's id."""
        checkpoints = live_checkpoints(self._store, self._state)[::-1]
        waiting = [key for key in self._questions if self._state.queue.is_waiting(key)]
        counts = (
            count(len(checkpoints), "checkpoint"),
            count(self._denials.total(), "denial"),
            count(len(self._hosts), "host"),
        )
        lines = [f"fumehood: conversation {self.id}: {', '.join(counts)}."]
        applied = [f"{c.id}  {shortened(c.label, 80)}" for c in checkpoints]
        for label, rows in (("applied", applied), ("denied", list(self._denials))):
            lines += [f"  {label:<8} {row}" for row in rows[-_SHOWN:]]
            lines += [f"  {label:<8} and {len(rows) - _SHOWN:,} earlier"] if rows[_SHOWN:] else []
        if self._hosts:
            lines.append(f"  reached  {listed(self._hosts, 20)}")
        lines += [f"  waiting  fumehood approvals show {key}" for key in waiting[:_SHOWN]]
        if checkpoints:
            lines.append(f"  undo     fumehood undo --conversation {self.id}")
        tasks = [key for key, is_task in self._sessions.items() if is_task and _ID.fullmatch(key)]
        lines += [f"  resume   fumehood {resume} {key}" for key in tasks[-1:]]
        return "\n".join(lines)

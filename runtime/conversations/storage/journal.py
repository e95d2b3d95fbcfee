"""The runtime's own record of a conversation's calls.

Guarantees: a call is written down before it enters the gate, so after a crash the checkpoints and
the queue can say what became of it, and it is never run a second time.
"""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fumehood.approvals import new_id
from fumehood.frozen import frozen
from fumehood.rollback import ChangeSet
from fumehood.runtime.agent.messages import RESULT_BYTES
from fumehood.runtime.agent.stop import INTERRUPTED, StopCause, StopToken
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import AnyRequest, CallHooks, Gate, Request, ServiceRequest
from fumehood.runtime.gate.applying.held import applied, with_left_out
from fumehood.runtime.gate.applying.settle import answered
from fumehood.runtime.gate.reporting.notes import INTERRUPTED_LATE
from fumehood.runtime.gate.request import prepares
from fumehood.runtime.host.output import Output, clipped
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.state.state import State
from fumehood.sandbox import Signals, Streams

from .known_files import KnownFiles
from .overwrites import overwrites
from .store import ConversationStore

WHOLE_BYTES = 16 << 20
_LOST = "fumehood was stopped during this call, and its output is lost."


@frozen
class CallRecord:
    """A row of the `calls` table. `result` is None if the call has not ended."""

    id: str
    turn: int
    result: dict[str, Any] | None


class Journal(CallHooks):
    """Records the calls of one loop and its plugins' hooks, and ends them when it is stopped."""

    def __init__(self, store: ConversationStore, state: State, loop: str, actor: str) -> None:
        self._store, self._state, self._loop, self._actor = store, state, loop, actor
        self.stop = StopToken()
        self._slots: dict[str, str] = {}  # Of the calls that are under way.
        self._files: dict[str | None, KnownFiles] = {}  # Likewise.
        self._slot, self._thread, self._keeps_output = "", 0, False
        self._output = Output()

    @contextlib.contextmanager
    def under(self, stop: StopToken) -> Iterator[None]:
        """During the block, a stop ends the running call, and no other starts."""
        earlier, self.stop = self.stop, stop
        try:
            yield
        finally:
            self.stop = earlier

    @contextlib.contextmanager
    def serving(self, slot: str, *, keeps_output: bool = False) -> Iterator[None]:
        self._slot, self._thread, self._keeps_output = slot, threading.get_ident(), keeps_output
        self._output = Output(kept=WHOLE_BYTES)
        try:
            yield
        finally:
            self._slot = ""

    def take_output(self) -> bytes:
        """The output of the last tool call, with a far higher limit than a result's."""
        output, self._output = self._output, Output()
        return bytes(output)

    def before_call(self, request: AnyRequest, cleanup: ExitStack) -> AnyRequest | Result:
        streams = request.streams
        if isinstance(request, ServiceRequest):  # It ends with its owner. See `after_part`.
            return request
        if self.stop.cause and not streams.signals:
            return INTERRUPTED
        is_tool = request.tool and not prepares(request) and threading.get_ident() == self._thread
        slot, call = self._slot if is_tool else "", request.id or new_id()
        try:
            with explained():
                self._begin(call, slot, request.text)
        except FumehoodError as error:
            return error.result
        self._slots[call] = slot
        if slot:
            self._files[call] = KnownFiles(self._store, self._actor, self._state.workspace, request)
        if not streams.signals and isinstance(request, Request):
            signals = cleanup.enter_context(contextlib.closing(Signals()))
            cleanup.enter_context(self.stop.on_stop(lambda: signals.send(signal.SIGTERM)))
            streams = replace(streams, signals=signals)
        return replace(request, id=call, streams=self._tee(streams, slot))

    def after_part(self, request: AnyRequest, result: Result) -> None:
        with contextlib.suppress(FumehoodError), explained(), self._store.transaction():
            self._begin(result.id, "", request.text)
            self._write(result.id, result, keeps_output=False)

    def after_call(self, request: AnyRequest, result: Result) -> None:
        if (slot := self._slots.pop(result.id, None)) is None:
            return
        if not isinstance(request, Request):  # A service's changes are recorded part by part.
            result = replace(result, changes=())
        if INTERRUPTED_LATE in result.notes:
            self.stop.set(StopCause.SUSPEND)
        with contextlib.suppress(FumehoodError), explained():  # What has happened stands.
            self._write(result.id, result, keeps_output=bool(slot) and self._keeps_output)

    def _begin(self, call: str, slot: str, text: str) -> None:
        label = json.dumps(self._state.redactor.text(text)[:1000])
        facts = {"loop": self._loop, "actor": self._actor, "slot": slot, "label": label}
        self._store.insert("calls", id=call, began=time.time(), **facts)

    def hold(self, slot: str, result: Result) -> None:
        """Record a question that a tool has asked without making a call."""
        if not self._store.rows("SELECT 1 FROM calls WHERE id = ?", result.id):
            with self._store.transaction():
                self._begin(call := new_id(), slot, result.command)
                self._write(call, result, keeps_output=True)

    def _tee(self, streams: Streams, slot: str) -> Streams:
        def both(sink: Callable[[bytes], object]) -> Callable[[bytes], object]:
            def write(data: bytes) -> object:
                output(data)
                return sink(data)

            return write

        output = self._output
        if not slot:
            return streams
        return replace(streams, stdout=both(streams.stdout), stderr=both(streams.stderr))

    def _write(self, call: str, result: Result, *, keeps_output: bool) -> None:
        is_held = result.outcome is Outcome.HELD
        facts: dict[str, Any] = {
            "outcome": result.outcome,
            "status": result.status,
            "message": result.message,
            "question": result.question if is_held else None,
            "paths": [c.path for c in result.changes if c.kind != "folder"][:10_000],
            "changed": bool(result.changes),
            "hosts": result.hosts,
            "denials": [denial.sentence for denial in result.denials[:5]],
        }
        if files := self._files.pop(call, None):
            facts |= files.facts(result)
        if is_held or keeps_output:
            outputs = (clipped(data, RESULT_BYTES) for data in (result.stdout, result.stderr))
            facts["output"] = [data.decode(errors="replace") for data in outputs]
        self._store.rows("UPDATE calls SET result = ? WHERE id = ?", json.dumps(facts), call)

    def conflicts(self, request: AnyRequest, changes: ChangeSet) -> Collection[str]:
        """A file that the agent wrote back is refused instead: it can read it, and try again."""
        history, files = self._state.history, self._files.get(request.id)
        stale, rewritten = (files.stale(history, changes), files.rewritten) if files else ((), ())
        if request.tool == "edit":  # It has quoted all that it replaces.
            return ()
        found = overwrites(self._store, history, self._actor, changes, rewritten)
        if reverted := sorted(found.intersection(rewritten).union(stale)):
            message = f"this write is stale: it would revert another's edit of {listed(reverted)}"
            fix = "read it again, all of it, and redo your change; or use `edit`"
            raise FumehoodError(message, Outcome.REFUSED, fix)
        return found

    def outcome(self, slot: str, gate: Gate) -> Result | None:
        """Recover the result of a tool call that has none stored. None if it never started."""
        query = "SELECT id, label, result FROM calls WHERE loop = ? AND slot = ? ORDER BY rowid"
        if not (rows := self._store.rows(query, self._loop, slot)):
            return None
        call, label, text = rows[-1]
        kept, history = json.loads(text or "{}"), self._state.history
        result = Result(outcome=Outcome.APPLIED, id=call, command=json.loads(label))
        if "output" in kept:
            stdout, stderr = (output.encode() for output in kept["output"])
            result = replace(result, status=kept["status"], stdout=stdout, stderr=stderr)
        else:
            result = replace(result, notes=(_LOST,))
        history.recover(gate.root)
        if (changes := history.changes_of(call)) is not None:
            now = with_left_out(self._state, call, applied(call, changes))
        elif question := question_of(CallRecord(call, 0, kept or None), self._state):
            now = answered(gate.asker, result, question)
        elif "output" in kept and not kept["question"]:
            now = Result(outcome=Outcome(kept["outcome"]), message=kept["message"])
        else:
            message = "it changed no file. Whatever else it did, such as a request, is not known."
            now = Result(outcome=Outcome.INTERRUPTED, message=message)
        paths = {"changes": now.changes, "left_out": now.left_out}
        facts = {"message": now.message, "hints": now.hints, "question": now.question}
        return replace(result, outcome=now.outcome, **paths, **facts)  # type: ignore[arg-type]


def entries(store: ConversationStore, lineage: str = "", since: int = 0) -> list[CallRecord]:
    """The calls of a loop and all below it, oldest first."""
    query = """
        SELECT calls.id, calls.turn, result FROM loops JOIN calls ON loop = loops.id
        WHERE loops.conversation = ? AND substr(lineage, 1, ?) = ? AND calls.turn >= ?
        ORDER BY calls.rowid
    """
    rows = store.rows(query, store.id, len(lineage), lineage, since)
    return [CallRecord(call, turn, text and json.loads(text)) for call, turn, text in rows]


def question_of(entry: CallRecord, state: State) -> str | None:
    """The question that the call's changes were held for, if the queue still has it."""
    if entry.result is None:
        waiting = state.queue.waiting()
        return next((q.id for q in waiting if q.call == entry.id and q.holds_stage), None)
    question: str | None = entry.result["question"]
    return question if question and state.queue.find(question) else None


def may_have_applied(entry: CallRecord) -> bool:
    return entry.result is None or entry.result["changed"]

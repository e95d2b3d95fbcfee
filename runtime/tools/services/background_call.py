"""The base of services and MCP server processes: a call that runs until it is stopped.

Guarantees: it is stopped, even if idle, once the conditions or a grant that it started with no
longer hold; and from that moment it opens no connection.
"""

import signal
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.approvals import visible
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import CallHooks, Gate, ServiceRequest
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.confining.egress import EgressAuthorizer
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import SandboxError, Signals

if TYPE_CHECKING:
    from fumehood.sandbox.spec import RunningServer

_WATCH_SECONDS = 1
_REST = 20  # Polling for workspace edits takes at most one part in this many of the time.


class BackgroundCall(CallHooks, ABC):
    """A call on its own thread, with a watcher thread that stops it when it is outdated."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._chain = gate, gate.chain()
        self._first_conditions = self._conditions()
        self._grants = self._granted()
        self._is_outdated = self._was_ended = False
        self._signals, self._stopping = Signals(), threading.Event()
        self._egress: EgressAuthorizer | None = None
        self.id = ""  # The call's, once the gate has admitted it.
        self._reported = Result(outcome=Outcome.APPLIED)
        self._result: Future[Result] = Future()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._stop_lock = threading.Lock()
        self._running: RunningServer | None = None
        self._next_sync, self._problem = 0.0, ""

    @abstractmethod
    def _conditions(self) -> object:
        """A value that must stay equal while the call runs."""

    @abstractmethod
    def _on_exit(self) -> None:
        """Called on the call's thread, once its sandbox is gone."""

    def _launch(self, request: ServiceRequest, ask: Ask | None) -> None:
        gate = self._gate.asking(ask).with_hooks(*self._gate.hooks, self)
        threading.Thread(target=self._run, args=(gate, request), daemon=True).start()
        self._watcher.start()

    def _granted(self) -> set[str]:
        name, grants = self._chain.names[-1], self._gate.state.queue.grants()
        return {grant.id for grant in grants if name in grant.chain}

    def _is_valid(self) -> bool:
        """Whether its conditions and grants still hold. Once false, it stays false."""
        before = self._grants
        try:
            with explained():
                conditions = self._conditions()
                self._grants = now = self._granted()
            if conditions != self._first_conditions or not before <= now:
                self._is_outdated = True
        except FumehoodError:  # For example, the policy no longer parses.
            self._is_outdated = True
        return not self._is_outdated

    def _poll(self) -> bool:
        """Called periodically by the watcher. Returns whether the call may go on."""
        if time.monotonic() >= self._next_sync:
            self.follow(periodic=True)
        return self._is_valid()

    def follow(self, *, periodic: bool = False) -> None:
        """Sync its view of the workspace. A new file that should be hidden outdates the call."""
        began = time.monotonic()
        if self._running and self._running.follows and not self._is_outdated:
            try:
                if path := self._running.follow(periodic=periodic):
                    self._problem = f"{visible(path)} appeared, and only a new start can hide it"
            except (OSError, SandboxError):
                self._problem = "its folders could no longer be searched for files to hide"
            if self._problem:
                self._is_outdated = True
        self._next_sync = began + (time.monotonic() - began) * _REST

    def _watch(self) -> None:
        while not self._stopping.wait(_WATCH_SECONDS) and not self._result.done():
            if not self._poll():
                self._was_ended = True
                self._signals.send(signal.SIGTERM)
                return

    def _run(self, gate: Gate, request: ServiceRequest) -> None:
        try:
            try:
                result = gate.call(request)
            finally:
                self._on_exit()
            self._result.set_result(result)
        except BaseException as error:
            self._result.set_exception(error)

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        egress.holds = self._is_valid
        self.id, self._egress = call.id, egress

    def on_running(self, sandbox: "RunningServer") -> None:
        self._running = sandbox

    def with_activity(self, result: Result) -> Result:
        """Add the connections, denials and notes that are new since this was last called."""
        if self._egress is None:
            return result
        egress, before = self._egress, self._reported
        self._reported = now = replace(
            before,
            denials=(*egress.denials,),
            notes=(*egress.notes,),
            connections=egress.connections,
        )
        # A denial is recorded only once, so an earlier one may explain why this use failed.
        denials = now.denials if result.status else now.denials[len(before.denials) :]
        return replace(
            result,
            denials=(*result.denials, *denials),
            notes=(*result.notes, *now.notes[len(before.notes) :]),
            connections=tuple(c for c in now.connections if c not in before.connections),
        )

    def stop(self, grace: float = 0) -> Result:
        """End the sandbox, unless it ends within `grace` seconds. Returns how the call ended."""
        with self._stop_lock:
            if not self._stopping.is_set():
                self._stopping.set()
                if self._egress:
                    self._egress.ended.set()
                try:
                    wait([self._result], grace)
                finally:
                    self._was_ended = self._was_ended or not self._result.done()
                    self._signals.send(signal.SIGTERM)
                wait([self._result])
                self._watcher.join()
                self._signals.close()
        return self._result.result()

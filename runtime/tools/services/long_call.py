"""A call that runs until it is ended: its thread, and the terms that it runs on.

Guarantees: it is ended, idle or not, once the terms or a grant that it began with no longer hold;
and from the moment that they do not, it opens no connection.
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
    from fumehood.sandbox.running import Running

_WATCH_SECONDS = 1
_REST = 20  # Unasked, it looks for edits for one part in so many of the time.


class LongCall(CallHooks, ABC):
    def __init__(self, gate: Gate) -> None:
        """`gate` is that of its own chain."""
        self._gate, self._chain = gate, gate.chain()
        self._first_terms, self._grants, self._is_outdated = self._terms(), self._granted(), False
        self._signals, self._stopping = Signals(), threading.Event()
        self._began: tuple[Call, EgressAuthorizer] | None = None
        self._told = Result(outcome=Outcome.APPLIED)
        self._ending: Future[Result] = Future()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._stop_lock = threading.Lock()
        self._running: Running | None = None
        self._next_look, self._uncovered = 0.0, ""

    @abstractmethod
    def _terms(self) -> object:
        """What must stay as it is."""

    @abstractmethod
    def _has_run(self) -> None:
        """On the call's thread, once its sandbox is gone."""

    def _launch(self, request: ServiceRequest, ask: Ask | None) -> None:
        gate = self._gate.asking(ask).with_hooks(*self._gate.hooks, self)
        threading.Thread(target=self._run, args=(gate, request), daemon=True).start()
        self._watcher.start()

    def _granted(self) -> set[str]:
        name, grants = self._chain.names[-1], self._gate.state.queue.grants()
        return {grant.id for grant in grants if name in grant.chain}

    def _holds(self) -> bool:
        """Whether what it began with still does. Once it does not, that is final."""
        before = self._grants
        try:
            with explained():
                terms = self._terms()
                self._grants = now = self._granted()
            if terms != self._first_terms or not before <= now:
                self._is_outdated = True
        except FumehoodError:  # As with a policy that is broken now.
            self._is_outdated = True
        return not self._is_outdated

    def _keep_up(self) -> bool:
        """Called again and again while it runs. Returns whether it may go on."""
        if time.monotonic() >= self._next_look:
            self.follow()
        return self._holds()

    def follow(self) -> None:
        """Show it the workspace as that is now. A hidden file that it could see outdates it."""
        began = time.monotonic()
        if self._running and self._running.follows and not self._is_outdated:
            try:
                if path := self._running.follow():
                    self._uncovered = f"{visible(path)} was saved, and only a new start can hide it"
            except (OSError, SandboxError):
                self._uncovered = "its folders could no longer be searched for files to hide"
            if self._uncovered:
                self._is_outdated = True
        self._next_look = began + (time.monotonic() - began) * _REST

    def _watch(self) -> None:
        while not self._stopping.wait(_WATCH_SECONDS) and not self._ending.done():
            if not self._keep_up():
                self._signals.send(signal.SIGTERM)
                return

    def _run(self, gate: Gate, request: ServiceRequest) -> None:
        try:
            try:
                ending = gate.call(request)
            finally:
                self._has_run()
            self._ending.set_result(ending)
        except BaseException as error:
            self._ending.set_exception(error)

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        egress.holds = self._holds
        self._began = call, egress

    def on_running(self, sandbox: "Running") -> None:
        self._running = sandbox

    def with_news(self, result: Result) -> Result:
        """At the end of a use: with what it has reached, and been denied, since the last."""
        if self._began is None:
            return result
        keeper, told = self._began[1], self._told
        self._told = now = replace(
            told, denials=(*keeper.denials,), notes=(*keeper.notes,), connections=keeper.connections
        )
        # A refusal is remembered, and not raised again, but it may be why this use has failed.
        denials = now.denials if result.status else now.denials[len(told.denials) :]
        return replace(
            result,
            denials=(*result.denials, *denials),
            notes=(*result.notes, *now.notes[len(told.notes) :]),
            connections=tuple(c for c in now.connections if c not in told.connections),
        )

    def stop(self, grace: float = 0) -> Result:
        """End the sandbox, unless it ends within `grace` seconds. Returns how the call ended."""
        with self._stop_lock:
            if not self._stopping.is_set():
                self._stopping.set()
                if self._began:
                    self._began[1].ended.set()
                try:
                    wait([self._ending], grace)
                finally:
                    self._signals.send(signal.SIGTERM)
                wait([self._ending])
                self._watcher.join()
                self._signals.close()
        return self._ending.result()

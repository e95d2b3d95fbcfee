"""A call that lives long: its thread, its standard streams, and its questions.

Guarantees: its questions reach the person only on the thread of whoever waits for it, so never
beside another question; what it may send between one use and the next is bounded; and it is ended,
idle or not, once the policy, the influence or a grant that it began with no longer holds.
"""

import contextlib
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fumehood.approvals import Answer, Question
from fumehood.sandbox import Signals, Streams

from ..call import Call
from ..desk import Ask
from ..diffs import Line
from ..doorkeeper import Doorkeeper
from ..errors import FumehoodError, explained
from ..gate import Gate, Request
from ..remarks import size
from ..result import Outcome, Result
from .launch import Launch

T = TypeVar("T")
MAX_OUTPUT = 16 << 20
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5
_WATCH_SECONDS = 1
START_SECONDS = 120  # `npx` and `uvx` fetch the server first.


class Patience:
    """Time to wait, which several waits may share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self.left = seconds


class Service:
    def __init__(self, gate: Gate, launch: Launch) -> None:
        """`gate` is that of its own chain."""
        self._gate, policy, chain = gate, gate.policies.current(), gate.chain()
        self._terms, self._chain = (policy.digest, gate.swayed(chain)), chain
        self._grants, self._is_outdated = self._granted(), False
        self._room = self._most = min(policy.limits(chain).output or MAX_OUTPUT, MAX_OUTPUT)
        self.socket, self._far = socket.socketpair()
        """Leads to its standard input, and from its standard output."""
        self._signals, self._runs, self._stopping = Signals(), False, threading.Event()
        self._asks: queue.SimpleQueue[tuple[Callable[[], Answer | None], Future[Any]]]
        self._asks = queue.SimpleQueue()
        self._began: tuple[Call, Doorkeeper] | None = None
        self._told, self._unanswered = Result(outcome=Outcome.APPLIED), list[str]()
        self._ending: Future[Result] = Future()
        streams = Streams(
            self._pass, bool, self._far.fileno(), signals=self._signals, during=self._running
        )
        request = Request(launch.line, streams, label=launch.label, service=self._begin)
        ask = gate.asker.ask
        asking = gate.asking(ask and partial(self._hand_over, ask))
        threading.Thread(target=self._run, args=(asking, request), daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _granted(self) -> set[str]:
        name, grants = self._chain.names[-1], self._gate.state.queue.grants()
        return {grant.id for grant in grants if name in grant.chain}

    def _holds(self) -> bool:
        """Whether what it began with still does. Once it does not, that is final."""
        gate, before = self._gate, self._grants
        try:
            with explained():
                terms = gate.policies.current().digest, gate.swayed(self._chain)
                self._grants = now = self._granted()
            if terms != self._terms or not before <= now:
                self._is_outdated = True
        except FumehoodError:  # As with a policy that is broken now.
            self._is_outdated = True
        return not self._is_outdated

    def _watch(self) -> None:
        while not self._stopping.wait(_WATCH_SECONDS) and not self._ending.done():
            if not self._holds():
                self._signals.send(signal.SIGTERM)
                return

    def _run(self, gate: Gate, request: Request) -> None:
        try:
            self._ending.set_result(gate.call(request))
        except BaseException as error:
            self._ending.set_exception(error)
        finally:
            self._far.close()

    def _begin(self, call: Call, keeper: Doorkeeper) -> None:
        keeper.holds = self._holds
        self._began = call, keeper

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._runs = True
        try:
            yield
        finally:
            self._runs = False

    def _pass(self, data: bytes) -> None:
        self._room -= len(data)
        try:
            if self._room < 0:
                self._far.shutdown(socket.SHUT_RDWR)
                self._signals.send(signal.SIGTERM)
            self._far.sendall(data)
        except OSError:
            raise BrokenPipeError from None

    def _hand_over(
        self, ask: Ask, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        answer: Future[Answer | None] = Future()
        self._asks.put((lambda: ask(question, lines, is_waiting) if is_waiting() else None, answer))
        while not wait([answer], _POLL_SECONDS).done:
            if self._stopping.is_set() or not is_waiting():
                return None
        return answer.result()

    def wait_for(self, work: Future[T], patience: Patience) -> T:
        """The time that a person takes over a question, or a mirror to be made, does not count."""
        while True:
            before = time.monotonic()
            if wait([work], _POLL_SECONDS).done:
                return work.result()
            patience.left -= (time.monotonic() - before) * (self._runs or self._ending.done())
            if patience.left <= 0:
                raise TimeoutError
            if not self._asks.empty():
                put, answer = self._asks.get()
                answer.set_result(put())

    @property
    def is_stale(self) -> bool:
        """It has ended, or its doorkeeper goes by what no longer holds."""
        gate = self._gate
        return (
            self._ending.done()
            or self._room < 0
            or not self._holds()
            or self._chain != gate.chain()
            or not all(map(gate.state.queue.is_waiting, self._unanswered))
        )

    @property
    def why_stopped(self) -> str:
        if self._is_outdated:
            return "the policy, a grant or the conversation's influence changed while it ran"
        return f"it sent more than {size(self._most)} at once" if self._room < 0 else ""

    def with_news(self, result: Result) -> Result:
        """At the end of a use: with what it has reached, and been denied, since the last."""
        self._room = self._most if self._room >= 0 else self._room
        if self._began is None:
            return result
        (call, keeper), told = self._began, self._told
        self._told = now = replace(
            told, denials=(*keeper.denials,), notes=(*keeper.notes,), connections=keeper.connections
        )
        if now.denials != told.denials:
            self._unanswered += (
                q.id for q in self._gate.state.queue.waiting() if q.call == call.id
            )
        # A refusal is remembered, and not raised again, but it may be why this use has failed.
        denials = now.denials if result.status else now.denials[len(told.denials) :]
        return replace(
            result,
            denials=(*result.denials, *denials),
            notes=(*result.notes, *now.notes[len(told.notes) :]),
            connections=tuple(c for c in now.connections if c not in told.connections),
        )

    def stop(self) -> Result:
        """End its input, and then, if need be, the sandbox. Returns how the call ended."""
        if not self._stopping.is_set():
            self._stopping.set()
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            if self._began:
                self._began[1].ended.set()
            if not wait([self._ending], _GRACE_SECONDS).done:
                self._signals.send(signal.SIGTERM)
            wait([self._ending])
            self._watcher.join()
            self._signals.close()
            self.socket.close()
        return self._ending.result()

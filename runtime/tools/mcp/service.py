"""The call in which an MCP server runs: its standard streams, and its questions.

Guarantees: its questions reach the person only on the thread of whoever waits for it, so never
beside another question; what it may send between one use and the next is bounded; and it is ended,
idle or not, once the policy, the influence or a grant that it began with no longer holds, or
a hidden file has come into its sight.
"""

import contextlib
import queue
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fumehood.approvals import Answer, Question
from fumehood.runtime.gate import Gate, ServiceRequest
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.reporting.notes import size
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Streams

from ..services.long_call import LongCall
from .launch import Launch

if TYPE_CHECKING:
    pass

T = TypeVar("T")
MAX_OUTPUT = 16 << 20
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5
START_SECONDS = 120  # `npx` and `uvx` fetch the server first.


class Patience:
    """Time to wait, which several waits may share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self.left = seconds


class Service(LongCall):
    def __init__(self, gate: Gate, launch: Launch) -> None:
        super().__init__(gate)
        limit = gate.policies.current().limits(self._chain).output
        self._room = self._most = min(limit or MAX_OUTPUT, MAX_OUTPUT)
        self.socket, self._far = socket.socketpair()
        """Leads to its standard input, and from its standard output."""
        self._runs = False
        self._asks: queue.SimpleQueue[tuple[Callable[[], Answer | None], Future[Any]]]
        self._asks = queue.SimpleQueue()
        streams = Streams(
            self._pass, bool, self._far.fileno(), signals=self._signals, during=self._under_way
        )
        ask = gate.asker.ask
        self._launch(
            ServiceRequest(launch.line, streams, label=launch.label),
            ask and partial(self._hand_over, ask),
        )

    def _terms(self) -> object:
        return self._gate.policies.current().digest, self._gate.influenced_chain(self._chain)

    def _has_run(self) -> None:
        self._far.close()

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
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
            if self._gate.asker.gives_up():  # Its loop is halted, as by a Ctrl-C on another thread.
                raise KeyboardInterrupt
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
            or not all(
                map(gate.state.queue.is_waiting, self._began[1].left_open if self._began else ())
            )
        )

    @property
    def why_stopped(self) -> str:
        if self._is_outdated:
            changed = "the policy, a grant or the conversation's influence changed while it ran"
            return self._uncovered or changed
        return f"it sent more than {size(self._most)} at once" if self._room < 0 else ""

    def with_news(self, result: Result) -> Result:
        self._room = self._most if self._room >= 0 else self._room
        return super().with_news(result)

    def stop(self, grace: float = _GRACE_SECONDS) -> Result:
        """End its input first."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        ending = super().stop(grace)
        self.socket.close()
        return ending

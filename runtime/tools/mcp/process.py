"""The sandboxed process of an MCP server: its standard streams, and its questions.

Guarantees: its questions are asked only on the thread that waits for it, so never two at once; its
output between one use and the next is bounded; and it is stopped, even if idle, once its policy or
influence changes, a grant is revoked, or a file that must be hidden becomes visible.
"""

import contextlib
import os
import queue
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fumehood.approvals import Answer, Question
from fumehood.frozen import frozen
from fumehood.policy.binding import without_unnamed_pages
from fumehood.runtime.gate import Gate, ServiceRequest
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.reporting.notes import size
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Streams

from ..services.background_call import BackgroundCall
from .launch import Launch

T = TypeVar("T")
MAX_OUTPUT = 16 << 20
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5
_MAX_ENTRIES = 5000
_NOT_SEARCHED = (".", "node_modules", "__pycache__", "venv")
_SNAPSHOT = "this server sees the workspace as it was when the server started."
START_SECONDS = 120  # `npx` and `uvx` fetch the server first.


@frozen
class _Request(ServiceRequest):
    shown: str = ""

    @property
    def text(self) -> str:
        return self.shown


class TimeBudget:
    """A timeout that several waits can share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self.left = seconds


class ServerProcess(BackgroundCall):
    """The background call that runs a local server, or the HTTP relay to a remote one."""

    def __init__(self, gate: Gate, launch: Launch, login: str = "") -> None:
        super().__init__(gate)
        self._folders = launch.principal.folders
        self._entries = _entries(self._folders)
        limit = gate.policies.current().limits(self._chain).output
        self._output_left = self._limit = min(limit or MAX_OUTPUT, MAX_OUTPUT)
        self.socket, self._server_end = socket.socketpair()
        """Connected to the server's stdin and stdout."""
        self._is_started, self._has_workspace = False, not launch.is_own
        self._asks = queue.SimpleQueue[tuple[Callable[[], Answer | None], Future[Any]]]()
        stdin, during = self._server_end.fileno(), self._while_running
        streams = Streams(self._relay, lambda _: None, stdin, signals=self._signals, during=during)
        label = launch.shown if launch.is_own else None
        request = _Request(launch.line, streams, label=label, shown=launch.shown, mcp_login=login)
        self._launch(request, gate.asker.ask and partial(self._ask_on_waiter, gate.asker.ask))

    def _conditions(self) -> object:
        policy, chain = self._gate.policies.current(), self._gate.influenced_chain(self._chain)
        return policy.digest, without_unnamed_pages(policy.files, chain)

    def _on_exit(self) -> None:
        self._server_end.close()

    @contextlib.contextmanager
    def _while_running(self) -> Iterator[None]:
        self._is_started = True
        try:
            yield
        finally:
            self._is_started = False

    def _relay(self, data: bytes) -> None:
        self._output_left -= len(data)
        try:
            if self._output_left < 0:
                self._server_end.shutdown(socket.SHUT_RDWR)
                self._signals.send(signal.SIGTERM)
            self._server_end.sendall(data)
        except OSError:
            raise BrokenPipeError from None

    def _ask_on_waiter(
        self, ask: Ask, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        answer: Future[Answer | None] = Future()
        self._asks.put((lambda: ask(question, lines, is_waiting) if is_waiting() else None, answer))
        while not wait([answer], _POLL_SECONDS).done:
            if self._stopping.is_set() or not is_waiting():
                return None
        return answer.result()

    def wait_for(self, work: Future[T], budget: TimeBudget) -> T:
        """Time spent on a question, or on mirroring the workspace, does not count."""
        while True:
            before = time.monotonic()
            if wait([work], _POLL_SECONDS).done:
                return work.result()
            if self._gate.asker.gives_up():  # Its loop is halted, as by a Ctrl-C on another thread.
                raise KeyboardInterrupt
            if self._is_started or self._result.done():
                budget.left -= time.monotonic() - before
            if budget.left <= 0:
                raise TimeoutError
            if not self._asks.empty():
                put, answer = self._asks.get()
                answer.set_result(put())

    @property
    def has_stale_folder(self) -> bool:
        """Its folder is behind an overlay, which keeps what it first found under each name."""
        return self._entries != _entries(self._folders)

    @property
    def is_stale(self) -> bool:
        """Whether it has ended, or its egress rules are out of date."""
        gate, questions = self._gate, self._egress.left_open if self._egress else ()
        return (
            self._result.done()
            or self._output_left < 0
            or not self._is_valid()
            or self._chain != gate.chain()
            or not all(map(gate.state.queue.is_waiting, questions))
        )

    @property
    def why_stopped(self) -> str:
        if self._is_outdated:
            changed = "the policy, a grant or the conversation's influence changed while it ran"
            return self._problem or changed
        return f"it sent more than {size(self._limit)} at once" if self._output_left < 0 else ""

    def with_activity(self, result: Result) -> Result:
        self._output_left = self._limit if self._output_left >= 0 else self._output_left
        if self._has_workspace and self._running and not self._running.follows:
            result = replace(result, notes=(*result.notes, _SNAPSHOT))
        return super().with_activity(result)

    def stop(self, grace: float = _GRACE_SECONDS) -> Result:
        """Close its stdin first, so that it can exit by itself."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        ending = super().stop(grace)
        self.socket.close()
        return ending


def _entries(tops: Iterable[Path]) -> dict[str, int]:
    """The inode of each path, breadth first."""
    found, folders = dict[str, int](), list(map(str, tops))
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                found[entry.path] = entry.inode()
                if len(found) >= _MAX_ENTRIES:
                    return found
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith(_NOT_SEARCHED):
                    folders.append(entry.path)
    return found

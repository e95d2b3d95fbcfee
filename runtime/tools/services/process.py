"""One running service: its ports, its output and its network access.

Guarantees: only a call with the same chain, depth and policy gets its ports; it connects only where
every call that could have sent it data may connect, and loses its open connections when that
narrows, or all network if such a call may read less; and it is exposed to the host only while its
subjects are those that were approved.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from fumehood.approvals import Answer, Question
from fumehood.credentials import Redactor, Stream
from fumehood.policy import Chain, Policy
from fumehood.policy.binding import without_unnamed_pages
from fumehood.policy.readable import Readable
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Request, ServiceRequest
from fumehood.runtime.gate.approval.service import Ask, never
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.confining.egress import EgressAuthorizer
from fumehood.runtime.gate.confining.service_registry import Ports
from fumehood.runtime.gate.live.ports import is_reserved
from fumehood.runtime.host.output import Output
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Streams
from fumehood.sandbox.egress.own_user import OwnUserListener

from .background_call import BackgroundCall

TOOL = "service"
MAX_PORTS = 12
KEPT_BYTES = 24_000
_POLL_SECONDS = 0.03
_MOST_NOTES = 10
_OFFLINE = "a call that may read less has made an edit, so it has no network until a restart."


class Log:
    """A service's unread output, redacted. If there is too much, the start and the end are kept."""

    def __init__(self, redactor: Redactor, onward: Callable[[bytes], object]) -> None:
        self._onward = onward
        self._redactor, self._stream = redactor, Stream(redactor)
        self._unread, self._lock = Output(kept=KEPT_BYTES), threading.Lock()
        self.has_more = threading.Event()

    def write(self, data: bytes) -> None:
        self._keep(self._stream.feed(data))

    def end(self) -> None:
        self._keep(self._stream.flush())

    def _keep(self, data: bytes) -> None:
        if data:
            with self._lock:
                self._unread(data)
                self.has_more.set()
            self._onward(data)

    def read(self) -> bytes:
        with self._lock:
            unread, self._unread = self._unread, Output(kept=KEPT_BYTES)
            self.has_more.clear()
        return self._redactor.redact(bytes(unread))  # The redactor may know more secrets by now.


class ServiceProcess(BackgroundCall):
    """A background call that later calls can connect to."""

    def __init__(
        self,
        gate: Gate,
        name: str,
        wanted: Request,
        port: int | None = None,
        is_cancelled: Callable[[], bool] = never,
    ) -> None:
        """The output of `wanted` gets all that the log does."""
        command = wanted.command if isinstance(wanted.command, str) else wanted.text
        self._is_cancelled = is_cancelled
        super().__init__(gate)
        self.name, self.command, self._registry = name, command, gate.confinements.services
        self.influences, self.log = gate.influences, Log(gate.state.redactor, wanted.streams.stdout)
        self.urls: dict[int, str] = {}  # For each exposed port, its URL on the host.
        self._port, self._policy = port, gate.policies.current()
        self.place = gate.confinement.folders(self._policy, self._chain)
        self._readable, self._is_offline = Readable.of(self._policy, self._chain), False
        self._exposed_for: tuple[str, ...] = ()
        self._clients, self._is_awaited = WeakSet[EgressAuthorizer](), True
        self._listeners, self._lock = contextlib.ExitStack(), threading.RLock()
        self._notes, self._must_disconnect = list[str](), False
        write, (stdin, pty) = self.log.write, (wanted.streams.stdin, wanted.streams.pty)
        streams = Streams(write, write, stdin, pty, merged=True, signals=self._signals)
        request = ServiceRequest(wanted.command, streams, tool=TOOL, live=True, on_note=self._note)
        request = replace(request, cwd=wanted.cwd, env=wanted.env, on_end=wanted.on_end)
        request = replace(request, guarded=wanted.guarded, on_guarded=wanted.on_guarded)
        self._launch(request, gate.asker.ask and partial(self._ask, gate.asker.ask))

    def _note(self, text: str) -> None:
        with self._lock:
            self._notes = [*self._notes[-_MOST_NOTES:], text]

    def _conditions(self) -> object:
        return self._gate.policies.current().digest, self._gate.chain(), self._is_cancelled()

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        super().before_run(call, egress)
        if self._port in egress.net_access.host_ports:
            message = f"a rule makes port {self._port} lead to the host, so no service can have it"
            raise FumehoodError(message, fix="choose another port")
        egress.holds = self._may_connect
        self._registry.join(self)

    def _on_exit(self) -> None:
        self.log.end()
        self._unexpose()
        if not self._stopping.is_set():
            self._notes.append("it has ended; `output` tells why.")

    def _ask(
        self, ask: Ask, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        """Prompt only while a call waits for the service or uses it. Otherwise just queue."""

        def is_due() -> bool:
            in_use = self._is_awaited or any(not c.ended.is_set() for c in self._current_clients())
            return in_use and not self._stopping.is_set() and is_waiting()

        return ask(question, lines, is_due) if is_due() else None

    def _current_clients(self) -> list[EgressAuthorizer]:
        with self._lock:
            return list(self._clients)

    def _may_connect(self) -> bool:
        """Runs on the proxy's thread, which cannot wait for its own connections to be closed."""
        egress = self._egress
        assert egress
        chain = without_unnamed_pages(self._policy.files, self._gate.influenced_chain(self._chain))
        if egress.narrow([(self._policy, chain)]):
            self._must_disconnect = True
        if not all(map(self._gate.state.queue.is_waiting, egress.left_open)):
            egress.ask_again()
        return self._is_valid() and not self._is_offline

    def restrict_to(self, caller: EgressAuthorizer) -> None:
        egress = self._egress
        assert egress
        with self._lock:
            holds = self._may_connect()
            if egress.narrow(caller.terms) or self._must_disconnect or not holds:
                self._must_disconnect = False
                if self._running:
                    self._running.cut_off()
            if self.urls and not (holds and self._exposed_for == self.subjects):
                self._unexpose()
                note = "others have a say in it now, so the host is no longer shown it."
                self._notes.append(note)

    def may_run_edits_of(self, policy: Policy, chain: Chain) -> None:
        """Code from a call that may read less could send on what it may not read."""
        if not self._is_offline and not Readable.of(policy, chain).covers(self._readable):
            with self._lock:
                self._is_offline = True
                self._notes.append(_OFFLINE)

    def apply_influence(self) -> None:
        """Restrict it by the subjects that now influence its conversation."""
        if self._egress:
            self.restrict_to(self._egress)

    def _poll(self) -> bool:
        self.apply_influence()
        return super()._poll()

    def ports_for(self, chain: Chain, caller: EgressAuthorizer, *, lasts: bool) -> Ports:
        if (chain, caller.terms[0][0].digest) != (self._chain, self._policy.digest):
            return {}
        if self._egress is None or self._running is None:
            return {}
        with self._lock:
            if not lasts:
                self._clients.add(caller)
        self._egress.ask_again()
        self.follow()
        return dict.fromkeys(self.ports, self._running.connect)

    def notes_for(self, caller: EgressAuthorizer) -> list[str]:
        if caller not in self._current_clients():
            return []
        activity = self.with_activity(Result(outcome=Outcome.APPLIED))
        blocked = (f"{d.sentence} {d.fix}" for d in activity.denials[:5])
        return [f"service {self.name}: {note}" for note in (*blocked, *activity.notes)]

    def with_activity(self, result: Result) -> Result:
        with self._lock:
            notes, self._notes = self._notes, []
            return super().with_activity(replace(result, notes=(*result.notes, *notes)))

    @property
    def subjects(self) -> tuple[str, ...]:
        """Every subject that could have influenced it."""
        return self._egress.chain.names if self._egress else self._chain.names

    @property
    def is_running(self) -> bool:
        return not self._result.done() and not self._is_outdated

    @property
    def follows(self) -> bool:
        return bool(self._running and self._running.follows)

    def listening(self) -> list[int]:
        with contextlib.suppress(OSError):
            return sorted(self._running.listening())[:MAX_PORTS] if self._running else []
        return []

    @property
    def ports(self) -> list[int]:
        """The main port is listed even while the service reloads."""
        main = [self._port] if self._port else []
        return list(dict.fromkeys(main + self.listening())) if self.is_running else []

    def await_port(self, seconds: float, is_halted: Callable[[], object]) -> bool:
        """Returns whether it listens. Time spent mirroring the workspace does not count."""
        try:
            while seconds > 0 or self._running is None:
                before = time.monotonic()
                if wait([self._result], _POLL_SECONDS).done:
                    break
                if is_halted():
                    raise KeyboardInterrupt
                if self._running is None:
                    continue
                found = self._running.listening() if self.is_running else set()
                if self._port in found or (found and self._port is None):
                    self._port = self._port or min(found)
                    return True
                seconds -= time.monotonic() - before
        except OSError:  # It is ending.
            wait([self._result])
        finally:
            self._is_awaited = False
        return False

    def await_output(self, seconds: float, is_halted: Callable[[], object]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._result.done():
            if self.log.has_more.wait(_POLL_SECONDS) or is_halted():
                return

    def exit_result(self, seconds: float = 0) -> Result | None:
        """Its result if it exited, hit a limit or became outdated; None if it still runs."""
        wait([self._result], seconds)
        if self._is_valid() and not self._result.done():
            return None
        if self._result.done() and not self._was_ended:
            return self.stop()
        ended, why = self.stop(), "the policy, a grant or its skill changed while it ran"
        message = f"{self._problem or why}. {ended.message}".rstrip()
        return replace(ended, outcome=Outcome.FAILED, message=message, status=None)

    def expose(self, port: int, subjects: tuple[str, ...]) -> str:
        """Publish an approved port on the host, at the same number if free. Returns the URL."""
        wanted = 0 if is_reserved(self._gate.state, self._policy, port) else port
        with self._lock:
            self.apply_influence()
            if self._running is None or not self.is_running or subjects != self.subjects:
                raise FumehoodError(f"{self.name} has changed since the question was put")
            if port not in self.urls:
                try:
                    listener = OwnUserListener.at(wanted)
                except OSError:
                    listener = OwnUserListener.at(0)
                self._listeners.enter_context(listener)
                self._listeners.callback(self._running.publish(listener, port).close)
                self._exposed_for = subjects
                self.urls[port] = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return self.urls[port]

    def _unexpose(self) -> None:
        with self._lock:
            self.urls = {}
            self._listeners.close()

    def stop(self, grace: float = 0) -> Result:
        try:
            return super().stop(grace)
        finally:
            if self._result.done():
                self._registry.leave(self)

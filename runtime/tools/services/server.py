"""One service that later calls connect to.

Guarantees: only a call with its very chain, depth and policy is given its ports; it reaches only
what every call that it has met may reach too, and loses its open connections when it meets a new
kind; and the host is shown it only while no subject has a say in it but those in the question.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from fumehood.approvals import Answer, Question
from fumehood.policy import Chain
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, ServiceRequest
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.confining.egress import EgressAuthorizer
from fumehood.runtime.gate.confining.service_registry import Ports
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import Streams

from .log import Log
from .long_call import LongCall

if TYPE_CHECKING:
    pass

TOOL = "service"
MAX_PORTS = 12
_POLL_SECONDS = 0.03


class Server(LongCall):
    def __init__(
        self,
        gate: Gate,
        name: str,
        command: str,
        port: int | None,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._is_cancelled = is_cancelled
        super().__init__(gate)
        self.name, self.command, self.place = name, command, gate.confinement
        self.influences, self.log = gate.influences, Log(gate.state.redactor)
        self.urls: dict[int, str] = {}
        """Where the host is shown each port."""
        self._port, self._policy = port, gate.policies.current()
        self._shown_for: tuple[str, ...] = ()
        self._visitors, self._is_awaited = WeakSet[EgressAuthorizer](), True
        self._shown, self._lock = contextlib.ExitStack(), threading.RLock()
        self._notes, self._must_cut = list[str](), False
        streams = Streams(self.log.write, self.log.write, merged=True, signals=self._signals)
        request = ServiceRequest(command, streams, tool=TOOL)
        self._launch(request, gate.asker.ask and partial(self._ask, gate.asker.ask))

    def _terms(self) -> object:
        return self._gate.policies.current().digest, self._gate.chain(), self._is_cancelled()

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        super().before_run(call, egress)
        if self._port in egress.reach.host_ports:
            message = f"a rule makes port {self._port} lead to the host, so no service can have it"
            raise FumehoodError(message, fix="choose another port")
        egress.holds = self._may_connect
        self.place.switchboard.join(self)

    def _has_run(self) -> None:
        self.log.end()
        self._hide()
        if not self._stopping.is_set():
            self._notes.append("it has ended; `output` tells why.")

    def _ask(
        self, ask: Ask, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        """While nobody waits for it, the terminal is the person's: questions stay in the queue."""

        def is_due() -> bool:
            in_use = self._is_awaited or any(not v.ended.is_set() for v in self._visiting())
            return in_use and not self._stopping.is_set() and is_waiting()

        return ask(question, lines, is_due) if is_due() else None

    def _visiting(self) -> list[EgressAuthorizer]:
        with self._lock:
            return list(self._visitors)

    def _may_connect(self) -> bool:
        """On the proxy's thread, which cannot wait for its own connections to be cut."""
        assert self._began
        keeper = self._began[1]
        if keeper.narrow([(self._policy, self._gate.influenced_chain(self._chain))]):
            self._must_cut = True
        if not all(map(self._gate.state.queue.is_waiting, keeper.left_open)):
            keeper.ask_again()
        return self._holds()

    def meet(self, caller: EgressAuthorizer) -> None:
        assert self._began
        keeper = self._began[1]
        with self._lock:
            holds = self._may_connect()
            if keeper.narrow(caller.terms) or self._must_cut or not holds:
                self._must_cut = False
                if self._running:
                    self._running.cut_off()
            if self.urls and not (holds and self._shown_for == self.subjects):
                self._hide()
                self._notes.append(
                    "others have a say in it now, so the host is no longer shown it."
                )

    def catch_up(self) -> None:
        """With its conversation's influence."""
        if self._began:
            self.meet(self._began[1])

    def _keep_up(self) -> bool:
        self.catch_up()
        return super()._keep_up()

    def ports_for(self, chain: Chain, caller: EgressAuthorizer, *, lasts: bool) -> Ports:
        if (chain, caller.terms[0][0].digest) != (self._chain, self._policy.digest):
            return {}
        if self._began is None or self._running is None:
            return {}
        with self._lock:
            self._visitors.update([] if lasts else [caller])
        self._began[1].ask_again()
        self.follow()
        return dict.fromkeys(self.ports, self._running.connect)

    def news_for(self, caller: EgressAuthorizer) -> list[str]:
        if caller not in self._visiting():
            return []
        news = self.with_news(Result(outcome=Outcome.APPLIED))
        blocked = (f"{d.sentence} {d.fix}" for d in news.denials[:5])
        return [f"service {self.name}: {note}" for note in (*blocked, *news.notes)]

    def with_news(self, result: Result) -> Result:
        with self._lock:
            notes, self._notes = self._notes, []
            return super().with_news(replace(result, notes=(*result.notes, *notes)))

    @property
    def subjects(self) -> tuple[str, ...]:
        """All who have had a say in it."""
        return self._began[1].chain.names if self._began else self._chain.names

    @property
    def id(self) -> str:
        return self._began[0].id if self._began else ""

    @property
    def is_running(self) -> bool:
        return not self._ending.done() and not self._is_outdated

    @property
    def follows(self) -> bool:
        return bool(self._running and self._running.follows)

    def listening(self) -> list[int]:
        with contextlib.suppress(OSError):
            return sorted(self._running.listening())[:MAX_PORTS] if self._running else []
        return []

    @property
    def ports(self) -> list[int]:
        """Its main one counts while it reloads, too."""
        main = [self._port] if self._port else []
        return list(dict.fromkeys(main + self.listening())) if self.is_running else []

    def await_port(self, seconds: float, is_halted: Callable[[], object]) -> bool:
        """Whether it listens. The time that its mirror takes to be made does not count."""
        try:
            while seconds > 0 or self._running is None:
                before = time.monotonic()
                if wait([self._ending], _POLL_SECONDS).done:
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
            wait([self._ending])
        finally:
            self._is_awaited = False
        return False

    def await_output(self, seconds: float, is_halted: Callable[[], object]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._ending.done():
            if self.log.has_more.wait(_POLL_SECONDS) or is_halted():
                return

    def ending(self) -> Result | None:
        """How it has ended by itself, or been ended by a limit or a change of its terms."""
        if self._holds() and not self._ending.done():
            return None
        if self._ending.done() and self._ending.result().outcome is not Outcome.INTERRUPTED:
            return self.stop()
        message = f"{self._uncovered or 'the policy, a grant or its skill changed while it ran'}."
        return replace(self.stop(), outcome=Outcome.FAILED, message=message, status=None)

    def show(self, port: int, subjects: tuple[str, ...]) -> str:
        """After a yes. At the same port of the host if that is free. Returns the URL."""
        wanted = 0 if self._is_spoken_for(port) else port
        with self._lock:
            self.catch_up()
            if self._running is None or not self.is_running or subjects != self.subjects:
                raise FumehoodError(f"{self.name} has changed since the question was put")
            if port not in self.urls:
                try:
                    listener = socket.create_server(("127.0.0.1", wanted), backlog=128)
                except OSError:
                    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
                self._shown.enter_context(listener)
                self._shown.callback(self._running.publish(listener, port).close)
                self._shown_for = subjects
                self.urls[port] = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return self.urls[port]

    def _is_spoken_for(self, port: int) -> bool:
        """Whether other calls, or a secret, would be sent there for some program of the host."""
        bindings = (secret.binding for secret in self._gate.state.secrets())
        return self._policy.names_host_port(port) or any(
            binding.covers("localhost", port) for binding in bindings
        )

    def _hide(self) -> None:
        with self._lock:
            self.urls = {}
            self._shown.close()

    def stop(self, grace: float = 0) -> Result:
        try:
            return super().stop(grace)
        finally:
            if self._ending.done():
                self.place.switchboard.leave(self)

"""Starts, reads, exposes and stops services by name, for programs and for the `service` tool."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from fumehood.approvals import Item, shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, InProcessRequest, Request
from fumehood.runtime.gate.admission import checked
from fumehood.runtime.gate.applying.settle import answered
from fumehood.runtime.gate.reporting.notes import INTERRUPTED
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.state import PathLike
from fumehood.sandbox import Streams

from .process import TOOL, ServiceProcess

MAX_SERVICES = 8
MAX_WAIT = 600
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_EXPOSE_RULE = (
    'built-in  "Any program of yours could then talk to it, and its pages '
    'would run in your browser, where no policy binds them."'
)
_LIVE = "It sees later edits to the workspace; what it has finished writing there is applied."
_SNAPSHOT = (
    "It has a copy of the workspace as that is now: start it again to show it later edits. "
    "What it writes there is applied when it ends."
)


@frozen
class Service:
    """A service's state, as `Services.list` reports it."""

    name: str
    command: str
    running: bool
    ports: tuple[int, ...]
    """At `localhost`, for later calls."""
    urls: tuple[str, ...]
    """Where it is exposed on the host."""

    def __str__(self) -> str:
        state = f"runs, {_at(self.ports)}" if self.running else "has ended"
        shown = f", shown to the user at {', '.join(self.urls)}" if self.urls else ""
        return f"{self.name} {state}{shown}: {shortened(self.command, 200)}"


class ServiceTable:
    """The services of one conversation, under all of its chains. Closing it stops them."""

    def __init__(self) -> None:
        self.servers: dict[tuple[object, str], ServiceProcess] = {}
        self.lock, self.is_closed = threading.Lock(), False

    def close(self) -> None:
        with self.lock, contextlib.ExitStack() as stack:
            self.is_closed = True
            while self.servers:
                stack.callback(_stop_unasked, self.servers.popitem()[1])


class Services:
    """The services of one chain and depth. As with a call, failures are reported in the result."""

    def __init__(
        self,
        gate: Gate,
        table: ServiceTable,
        is_halted: Callable[[], object] = lambda: False,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._gate, self._table = gate, table
        self._is_halted, self._is_cancelled = is_halted, is_cancelled

    def start(
        self,
        name: str,
        command: str,
        *,
        port: int | None = None,
        wait: float | None = None,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Run a shell line, and wait until it listens: on `port`, or else on any.

        A service that already has this name is stopped first.
        """
        folder = None if cwd is None else os.fspath(cwd)
        return _as_result(partial(self._start, name, command, port, wait, folder, dict(env or {})))

    def output(self, name: str, *, wait: float = 0) -> Result:
        """Its unread output. If there is none, wait up to `wait` seconds for some."""

        def read(server: ServiceProcess) -> Result:
            server.await_output(_checked_wait(wait), self._is_halted)
            self._flush()
            if exited := server.exit_result():
                return _ended(server, self._answered(exited))
            return server.with_activity(_done(f"{name} runs, {_at(server.ports)}."))

        return self._use("output", name, read)

    def stop(self, name: str) -> Result:
        def stop(server: ServiceProcess) -> Result:
            ended = self._answered(self._forget(server))
            result = replace(
                _done(f"{name} is stopped. {ended.message}".rstrip()),
                outcome=Outcome.HELD if ended.outcome is Outcome.HELD else Outcome.APPLIED,
                changes=ended.changes,
                denials=tuple(d for d in ended.denials if d.action in ("write", "delete")),
                question=ended.question,
                hints=ended.hints,
            )
            return server.with_activity(result)

        return self._use("stop", name, stop)

    def list(self) -> list[Service]:
        with explained():
            owner, redact = self._owner(), self._gate.state.redactor.text
        with self._table.lock:
            own = [server for key, server in self._table.servers.items() if key[0] == owner]
        return [
            Service(s.name, redact(s.command), s.is_running, (*s.ports,), (*s.urls.values(),))
            for s in own
        ]

    def expose(self, name: str, *, port: int | None = None) -> Result:
        """Publish a port at the host's 127.0.0.1, after approval. The URL is the `stdout`."""
        return _as_result(partial(self._expose, name, port))

    def _owner(self) -> object:
        """Leaves out digests, so that an edited skill can still learn why its service ended."""
        chain = self._gate.chain()
        subjects = tuple((s.name, s.source, s.chosen) for s in chain.others)
        return subjects, chain.depth, tuple(self._gate.policies.given)

    def _find(self, name: str) -> ServiceProcess:
        if server := self._table.servers.get((self._owner(), name)):
            return server
        names = ", ".join(service.name for service in self.list())
        others = f"; there is {names}" if names else ""
        raise FumehoodError(f"no service is called {shortened(name, 50)!r}{others}")

    def _flush(self) -> None:
        self._gate.confinements.services.flush(self._gate.asker)

    def _answered(self, ended: Result) -> Result:
        """The question about its last writes is put by whoever has waited for it to end."""
        if ended.outcome is not Outcome.HELD or not ended.question:
            return ended
        now = answered(self._gate.asker, ended, ended.question)
        if now.outcome is Outcome.HELD:
            return ended
        landed = now.changes if now.outcome is Outcome.APPLIED else ()
        changes = (*ended.changes, *landed)
        return replace(
            ended, outcome=now.outcome, message=now.message, hints=now.hints, changes=changes
        )

    def _forget(self, server: ServiceProcess) -> Result:
        ended = server.stop()
        with self._table.lock:
            servers = self._table.servers
            self._table.servers = {key: s for key, s in servers.items() if s is not server}
        return ended

    def _start(
        self,
        name: str,
        command: str,
        port: int | None,
        wait: float | None,
        cwd: str | None,
        env: Mapping[str, str],
    ) -> Result:
        if not _NAME.fullmatch(name):
            raise FumehoodError("a service's name is up to 40 letters, digits, `.`, `_` and `-`")
        if port is not None and not 1024 <= port <= 65535:
            raise FumehoodError("a service's port must be from 1024 to 65535")
        seconds = _checked_wait((60 if port else 10) if wait is None else wait)
        checked(command)
        table, key = self._table, (self._owner(), name)
        for other in self.list():
            if other.name != name and port in other.ports:
                raise FumehoodError(f"the service {other.name} has port {port}")
        # A rule against `shell` must stop this command too. The call is judged as `service`.
        if refusal := self._gate.admit("shell", f"service start {name}: {command}"):
            return refusal
        with table.lock:
            if table.is_closed:
                raise FumehoodError("the conversation is closed")
            if earlier := table.servers.pop(key, None):
                _stop_unasked(earlier)
            self._make_room()
            wanted = Request(command, Streams(), cwd=cwd, env=env)
            server = ServiceProcess(self._gate, name, wanted, port, self._is_cancelled)
            table.servers[key] = server
        try:
            if is_listening := server.await_port(seconds, self._is_halted):
                # A service that picks its own port is about to print its URL and token.
                server.await_output(0.2 if port else 3, self._is_halted)
            self._flush()
        except KeyboardInterrupt:
            self._forget(server)
            raise
        if exited := server.exit_result():
            self._forget(server)
            result = _ended(server, self._answered(exited))
            if result.outcome is Outcome.APPLIED and not is_listening:
                result = replace(result, outcome=Outcome.FAILED)
        elif is_listening or port is None:
            view = _LIVE if server.follows else _SNAPSHOT
            result = server.with_activity(_done(f"{name} runs, {_at(server.ports)}. {view}"))
        else:
            message = f"{name} did not listen on port {port} within {seconds:g} seconds."
            message += f" It still runs, {_at(server.listening())}."
            result = server.with_activity(Result(outcome=Outcome.TIMEOUT, message=message))
        text = self._gate.state.redactor.text(command)
        return replace(result, id=result.id or server.id, command=text, stdout=server.log.read())

    def _make_room(self) -> None:
        servers = self._table.servers
        ended = [key for key, server in servers.items() if not server.is_running]
        if len(servers) >= MAX_SERVICES and not ended:
            message = f"a conversation may run {MAX_SERVICES} services at once"
            raise FumehoodError(message, fix="stop one")
        if len(servers) >= MAX_SERVICES:
            _stop_unasked(servers.pop(ended[0]))

    def _use(self, verb: str, name: str, action: Callable[[ServiceProcess], Result]) -> Result:
        def run(out: Callable[[bytes], object]) -> Result:
            server = self._find(name)
            result = action(server)
            self._gate.influence(server.influences)
            out(server.log.read())
            return result

        return self._gate.use(TOOL, f"service {verb} {shortened(name, 50)}", run)

    def _expose(self, name: str, wanted: int | None) -> Result:
        server = self._find(name)
        server.apply_influence()
        ports, subjects, urls = server.ports, server.subjects, dict(server.urls)
        if (port := wanted or next(iter(ports), 0)) not in ports:
            state = f"runs, {_at(ports)}" if server.is_running else "has ended"
            raise FumehoodError(f"there is no such port to show: {name} {state}")

        def run(out: Callable[[bytes], object]) -> Result:
            url = server.urls.get(port) if port in urls else server.expose(port, subjects)
            if url is None:
                raise FumehoodError(f"{name} is no longer shown", fix="try again")
            self._gate.state.audit.append("exposed", call=server.id, port=port, url=url)
            out(url.encode())
            return _done(f"the user can open {name} at {url}, until it stops.")

        # The call's id ties the approval to this process.
        facts = f"command: {server.command}\ncall: {server.id}\nby: {', '.join(subjects)}"
        asks = {} if port in urls else {Item("expose", f"127.0.0.1:{port}", _EXPOSE_RULE): None}
        label = f"show port {port} of the service {name} to this machine"
        streams = Streams(stdin=facts.encode())
        return self._gate.call(InProcessRequest(TOOL, label, streams, run, asks=asks))


def _as_result(work: Callable[[], Result]) -> Result:
    try:
        with explained():
            return work()
    except FumehoodError as error:
        return error.result
    except KeyboardInterrupt:
        return INTERRUPTED


def _checked_wait(seconds: float) -> float:
    if not 0 <= seconds <= MAX_WAIT:  # Also true of NaN.
        raise FumehoodError(f"a wait must be from 0 to {MAX_WAIT} seconds")
    return seconds


def _at(ports: tuple[int, ...] | list[int]) -> str:
    return f"at {', '.join(f'localhost:{p}' for p in ports)}" if ports else "with no port open"


def _done(message: str) -> Result:
    return Result(outcome=Outcome.APPLIED, status=0, message=message)


def _stop_unasked(server: ServiceProcess) -> None:
    """No result tells what became of its last writes, so whatever needs the person is logged."""
    ended = server.stop()
    was_refused = ended.outcome is Outcome.REFUSED and ended.status is not None
    if ended.question or was_refused or any("fumehood recover" in note for note in ended.notes):
        summary = replace(ended, denials=(), connections=()).summary()
        logging.getLogger("fumehood").warning("fumehood: %s has ended.\n%s", server.name, summary)


def _ended(server: ServiceProcess, exited: Result) -> Result:
    """Drops the call's own copy of the output, which is not redacted."""
    if exited.outcome is Outcome.APPLIED:
        message = f"{server.name} has ended, with status {exited.status}. {exited.message}".rstrip()
    elif server.id:
        message = f"{server.name} has ended: {exited.message}"
    else:
        message = exited.message
    return replace(exited, message=message, stdout=b"", stderr=b"")

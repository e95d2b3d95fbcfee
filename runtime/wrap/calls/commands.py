"""A wrapped program's commands: as calls, or as services if they are to go on running."""

import contextlib
import itertools
import re
import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fumehood.frozen import frozen
from fumehood.runtime.agent.stop import StopCause, StopToken
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import CallHooks, Gate, Request
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.confining.egress import EgressAuthorizer
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Mount, Signals, Streams

from .attribution import Attribution, Offer

if TYPE_CHECKING:
    from fumehood.runtime.tools.services.process import ServiceProcess

MAX_SERVICES = 16
_POLL_SECONDS = 0.1
_LAST_SECONDS = 0.6  # A sandbox that has no process left has ended by then.
_FIRST_EPHEMERAL_PORT = 32768
_STOP = re.compile(r"\s*fumehood service stop (\d{1,9})\s*")
_AMPERSAND = re.compile(r"(?<![&>|<])&(?![&>])")
_READERS = frozenset({"git", "grep", "rg", "ls", "wc", "cat", "head", "tail", "sort", "diff", "cd"})
_RESTARTED = (
    "fumehood: this listens on a port, so it is started again as a service, which later commands "
    "can reach and which sees edits. What it had written was not applied.\n"
)


@frozen
class Command:
    """What a program wants run."""

    line: str | Sequence[str]
    streams: Streams
    cwd: str
    agent: str | None
    env: Mapping[str, str] = field(default_factory=dict)
    is_background: bool = False
    """The program itself does not wait for it."""
    mounts: Sequence[Mount] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """fumehood's own, or the user's. Unlike `env`, they are neither judged nor shown."""
    hooks: Sequence[CallHooks] = ()

    @property
    def text(self) -> str:
        return self.line if isinstance(self.line, str) else shlex.join(self.line)


@frozen
class Ended:
    """How a command ended. `remarks` are for the model, after its output."""

    status: int
    remarks: str = ""
    cwd: str | None = None
    """The shell's last folder, if that is another."""


@dataclass(eq=False)
class _Running(CallHooks):
    """A plain call, which may turn out to be a server."""

    stop: StopToken = field(default_factory=StopToken)
    ports: frozenset[int] = frozenset()
    egress: EgressAuthorizer | None = None
    restarted: threading.Event | None = None
    """Made if it is to become a service, and set once that listens or has ended."""

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        self.egress = egress

    def on_signs(self, ports: set[int], _watches: bool) -> bool:
        self.ports = frozenset(ports)
        return False

    def is_wanted_by(self, line: str) -> bool:
        """Unless its port is named, only what has sent nothing yet is run twice."""
        is_quiet = self.egress is not None and not self.egress.connections
        return any(
            re.search(rf"(?<!\d){port}(?!\d)", line) or (is_quiet and port < _FIRST_EPHEMERAL_PORT)
            for port in self.ports
        )


class Commands:
    """Thread-safe. Closing it stops the services."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._lock = attribution, threading.Lock()
        self._running: set[_Running] = set()
        self._services: dict[int, ServiceProcess] = {}
        self._detached: dict[tuple[str, str], int] = {}
        self._numbers = itertools.count(1)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for service in list(self._services.values()):
                stack.callback(service.stop)

    def run(self, command: Command, stop: StopToken) -> Ended:
        """It blocks until the command has ended, or has left only background jobs."""
        attribution, text = self._attribution, command.text
        attribution.check_no_login(text, *command.env.values())
        if named := _STOP.fullmatch(text):
            return self._stop_detached(int(named[1]))
        attribution.activate(attribution.mentioned(f"{command.cwd}/ {text}"))
        self._restart_servers(text)
        if command.is_background or _leaves_jobs(command.line):
            return self._serve(command, stop)
        running = _Running()
        ended = self._call(command, stop, running)
        if running.restarted and not stop.cause and ended.status:
            command.streams.stderr(_RESTARTED.encode())
            return self._serve(replace(command, is_background=True), stop, running)
        if running.restarted:
            running.restarted.set()
        return ended

    def _guarded(self, request: Request, command: Command, opened: list[Offer]) -> Request:
        """It is stopped if it opens a script of a skill that is not in its chain."""
        scripts = self._attribution.idle_scripts(command.agent)
        scripts = {} if scripts and _only_reads(command.line) else scripts

        def on_guarded(path: str) -> None:
            opened.append(scripts[path])
            self._attribution.activate(opened)

        return replace(request, guarded=scripts, on_guarded=on_guarded)

    def _call(self, command: Command, stop: StopToken, running: _Running) -> Ended:
        gate, opened, last = self._gate(command, stop), list[Offer](), list[str]()
        with contextlib.ExitStack() as stack:
            signals = command.streams.signals or stack.enter_context(contextlib.closing(Signals()))
            for token in (stop, running.stop):
                stack.enter_context(token.on_stop(lambda: signals.send(signal.SIGTERM)))
            stack.enter_context(self._listed(running))
            request = replace(
                _request(gate, command, lambda _, cwd: last.append(cwd)),
                streams=replace(command.streams, signals=signals),
                on_signs=running.on_signs,
            )
            result = gate.with_hooks(*gate.hooks, running).call(
                self._guarded(request, command, opened)
            )
        return _ended(result, last[-1] if last else None, opened)

    def _gate(self, command: Command, stop: StopToken) -> Gate:
        gate = self._attribution.gate(command.agent, command.mounts, command.variables)
        gate = gate.with_hooks(*command.hooks, *gate.hooks)
        return gate.with_asker(gate.asker.until(lambda: bool(stop.cause)))

    @contextlib.contextmanager
    def _listed(self, running: _Running) -> Iterator[None]:
        with self._lock:
            self._running.add(running)
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(running)

    def _restart_servers(self, line: str) -> None:
        """A plain call cannot be reached, and would go on serving files from before an edit."""
        with self._lock:
            wanted = [one for one in self._running if one.is_wanted_by(line)]
            for one in wanted:
                one.restarted = one.restarted or threading.Event()
                one.stop.set(StopCause.CANCEL)
        for one in wanted:
            assert one.restarted
            one.restarted.wait(120)

    def _serve(self, command: Command, stop: StopToken, earlier: _Running | None = None) -> Ended:
        from fumehood.runtime.tools.services.process import ServiceProcess

        key, ends = (command.cwd, command.text), list[tuple[int, str]]()
        gate, number, opened = self._gate(command, stop), next(self._numbers), list[Offer]()
        try:
            if key in self._detached:
                self._stop_detached(self._detached[key])
            if refusal := gate.admit("shell", f"start a service: {command.text}"):
                return _ended(refusal, None)
            request = _request(gate, command, lambda *end: ends.append(end))
            request = self._guarded(request, command, opened)
            with self._lock:
                self._services = {n: s for n, s in self._services.items() if s.is_running}
                if len(self._services) >= MAX_SERVICES:
                    raise FumehoodError(f"{MAX_SERVICES} commands run in the background already")
                service = self._services[number] = ServiceProcess(gate, str(number), request)
            while not (result := service.exit_result(_POLL_SECONDS)):
                if earlier and earlier.restarted and earlier.ports.issubset(service.listening()):
                    earlier.restarted.set()
                if stop.cause:
                    return _ended(service.stop(), None)
                if ends and not command.is_background:
                    if result := service.exit_result(_LAST_SECONDS):
                        break
                    return self._detach(key, number, *ends[-1])
            service.stop()
            return _ended(result, ends[-1][1] if ends else None, opened)
        finally:
            if earlier and earlier.restarted:
                earlier.restarted.set()

    def _detach(self, key: tuple[str, str], number: int, status: int, cwd: str) -> Ended:
        self._detached[key] = number
        remark = f"its background jobs run on. To end them: fumehood service stop {number}"
        return Ended(status, f"fumehood: {remark}", cwd)

    def _stop_detached(self, number: int) -> Ended:
        if number not in self._detached.values() or number not in self._services:
            return Ended(1, f"fumehood: there is no service {number}.")
        return replace(_ended(self._services[number].stop(), None), status=0)


def _request(gate: Gate, command: Command, on_end: Callable[[int, str], object]) -> Request:
    cwd = None if command.cwd == gate.root else command.cwd
    return Request(
        command.line, command.streams, None, "shell", cwd=cwd, env=command.env, on_end=on_end
    )


def _ended(result: Result, cwd: str | None, opened: Sequence[Offer] = ()) -> Ended:
    """That its changes have landed goes without saying."""
    if opened:
        why = f"it opened a script of {opened[0].subjects[-1].name}, whose rules hold from now on"
        text = f"fumehood: stopped, since {why}. Nothing was applied after that; run it again."
        return Ended(result.exit_code, text)
    is_plain = result.outcome is Outcome.APPLIED and not result.left_out
    told = replace(result, message="", hints=()) if is_plain else result
    return Ended(result.exit_code, told.summary(), cwd if is_plain else None)


def _only_reads(line: str | Sequence[str]) -> bool:
    """A search or git opens a script, and runs none."""
    from fumehood.policy import commands_of

    return all(c.known and (c.runs_script or c.program in _READERS) for c in commands_of(line))


def _leaves_jobs(line: str | Sequence[str]) -> bool:
    if not isinstance(line, str) or not _AMPERSAND.search(line):
        return False
    from fumehood.policy import commands_of
    from fumehood.policy.patterns.commands import starts_job

    return starts_job(line) and not any(c.program in ("wait", "kill") for c in commands_of(line))

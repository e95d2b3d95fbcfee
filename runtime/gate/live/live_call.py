"""A command that sees the user's edits, and whose finished writes are applied while it runs.

Guarantees: once the policy has changed, the command is shown no further edit, opens no connection,
and is ended.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fumehood.approvals import Question, State as Status
from fumehood.policy import ReadAccess
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report, SandboxError, Stop
from fumehood.sandbox.server import LiveServer

from ..approval.asker import Asker
from ..call import Call
from ..confining.egress import EgressAuthorizer
from ..confining.service_registry import ServiceRegistry
from ..hooks import CallHooks
from ..reporting.trace import Trace
from ..request import Request, ServiceRequest
from .landing import Landing
from .ports import listening
from .tally import Tally

if TYPE_CHECKING:
    from fumehood.sandbox.live.mirrors import LiveMirrors
    from fumehood.sandbox.spec import RunningServer

_POLL_SECONDS = 0.05
_REST = 3  # A round is followed by a pause that is so many times as long,
_LONGEST_PAUSE = 1  # up to this.
_NOTHING_LEAVES = (Stop.EXPOSED, Stop.DISK, Stop.UNMEASURED)
_SNAPSHOT = (
    "the Docker daemon does not share this machine's files, so the command sees no later edit, and "
    "its writes are applied when it ends."
)


class LiveCall:
    """Serves one such command from a thread of its own, until `close`."""

    def __init__(
        self,
        state: State,
        asker: Asker,
        registry: ServiceRegistry,
        hooks: tuple[CallHooks, ...],
        request: Request,
        trace: Trace,
    ) -> None:
        self._state, self._asker, self._registry, self._hooks = state, asker, registry, hooks
        self._request, self._trace = request, trace
        self._is_service = isinstance(request, ServiceRequest)
        self._tally = Tally(request.on_note or (lambda _: None))
        self._stack, self._serving = contextlib.ExitStack(), contextlib.ExitStack()
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._running: LiveServer | None = None
        self._edits, self._is_summed_up, self._is_outdated = 0, False, False

    def prepare(
        self,
        call_for: Callable[[Report], Call],
        policies: Policies,
        read_access: ReadAccess,
        egress: EgressAuthorizer,
    ) -> None:
        """Before the command starts."""
        self._egress, instructors = egress, self._registry.instructors_of(egress)
        self._policies, policy = policies, egress.terms[0][0]
        if not self._is_service:  # A service's owner checks this, and more.
            egress.holds = self._is_current
        self._landing = Landing(
            self._state,
            call_for,
            read_access,
            instructors,
            self._tally,
            self._before_landing,
            self._after_part,
        )
        ports = listening(self._state, policy, self._request.publish)
        self._stack.enter_context(self._serving)
        self._listeners = self._serving.enter_context(ports)
        self._stack.enter_context(self._registry.writing(egress, self._flush))

    def start(self, running: "RunningServer") -> None:
        assert isinstance(running, LiveServer)
        self._running = running
        for port, listener in sorted(self._listeners.items()):
            url = f"http://127.0.0.1:{port}"
            self._state.audit.append("exposed", call=self._egress.call_id, port=port, url=url)
            self._serving.callback(running.publish(listener, port).close)
            self._tally.tell(f"port {port} is published at {url}")
        if not running.follows and not self._is_service:
            self._tally.note(_SNAPSHOT)
        thread = threading.Thread(target=self._serve, daemon=True)
        thread.start()
        self._serving.callback(thread.join)
        self._serving.callback(self._ending.set)

    def close(self) -> None:
        self._stack.close()
        if not self._is_summed_up:  # An error ends the call.
            earlier = [f"before that, it {self._tally.applied}"] if self._tally.applied else []
            self._trace.notes += [*self._tally.notes, *earlier]

    def _is_current(self) -> bool:
        """Whether the policy is the one that it started under. Once false, it stays false."""
        digest = None
        with contextlib.suppress(FumehoodError), explained():
            digest = self._policies.current().digest
        self._is_outdated |= digest != self._egress.terms[0][0].digest
        return not self._is_outdated

    def _before_landing(self, part_id: str) -> None:
        self._registry.before_edit(self._egress)
        for hooks in self._hooks:
            hooks.before_apply(part_id, Result(outcome=Outcome.HELD, command=self._request.text))

    def _after_part(self, result: Result) -> None:
        for hooks in self._hooks:
            hooks.after_part(self._request, result)

    def _serve(self) -> None:
        pause = 0.0
        while not self._ending.wait(min(max(pause, _POLL_SECONDS), _LONGEST_PAUSE)):
            began = time.monotonic()
            # A service's questions wait for a call, since the terminal may be in use until then.
            for question in self._round(self._land_due, asks=not self._is_service):
                threading.Thread(target=self._prompt, args=(question,), daemon=True).start()
            pause = (time.monotonic() - began) * _REST
            if self._is_outdated:
                if not self._is_service and (signals := self._request.streams.signals):
                    signals.send(signal.SIGTERM)
                return

    def _prompt(self, question: Question) -> None:
        """On a thread of its own, so that edits go on flowing while the person thinks."""
        assert self._running
        with contextlib.suppress(FumehoodError, SandboxError), explained():
            if self._asker.ask:
                question = self._running.in_foreground(partial(self._asker.put, question))
            self._tell_if_waiting(question)

    def _tell_if_waiting(self, question: Question) -> None:
        if question.state is Status.WAITING:
            held = self._asker.service.outcome_of(question)
            self._tally.tell(f"{held.message} To see them: fumehood approvals show {question.id}")

    def _flush(self, asker: Asker | None) -> None:
        """Another call is about to start, and is to find all that has been written."""
        land = partial(self._land_all, has_prompt=bool(asker and asker.ask))
        for question in self._round(land, asks=asker is not None):
            assert asker
            self._tell_if_waiting(asker.put(question))

    def _round(self, land: Callable[["LiveMirrors"], None], *, asks: bool) -> list[Question]:
        """If it `asks`, it returns the questions that have yet to be put."""
        with self._lock:
            if self._running is None or self._ending.is_set() or not self._is_current():
                return []
            try:
                with explained():
                    self._landing.check_answers()
                    land(self._running.mirrors)
                    self._running.follow(periodic=True)  # The edits that had to wait.
                    return self._landing.questions.take_unput() if asks else []
            except FumehoodError as error:
                self._tally.note(f"its writes cannot be applied for now: {error}")
                return []

    def _land_due(self, mirrors: "LiveMirrors") -> None:
        landing, pacing, now = self._landing, self._landing.pacing, time.monotonic()
        if self._edits != mirrors.edits:
            self._edits = mirrors.edits
            pacing.note_edit(now)
        waiting = landing.questions.waiting(is_urgent=False)
        due = pacing.due({p: at for p, at in mirrors.pending().items() if p not in waiting}, now)
        if due or pacing.untried(mirrors.contested(), now):
            landing.land(mirrors, due)

    def _land_all(self, mirrors: "LiveMirrors", *, has_prompt: bool) -> None:
        landing = self._landing
        mirrors.follow(periodic=False)
        if has_prompt:
            landing.land_all(mirrors, may_replace=landing.questions.has_unput)
        elif due := mirrors.pending().keys() - landing.questions.waiting(is_urgent=False):
            landing.land(mirrors, due)

    def finish(self, report: Report, stopped: Result | None) -> Result:
        """The command is dead. Ctrl-C is its usual end, and so keeps nothing back."""
        _uninterrupted(self._serving.close)
        assert self._running
        landing, mirrors = self._landing, self._running.mirrors
        with self._lock:
            if stopped and report.exit.stop is not Stop.INTERRUPT:
                landing.check_answers()
                if report.exit.stop not in _NOTHING_LEAVES:
                    stopped = landing.keep(mirrors, stopped, self._egress.call_id)
                return self._summed_up(stopped)
            if not self._is_service:  # The result tells the rest.
                self._tally.tell = lambda _: None
            _uninterrupted(partial(landing.land_last, mirrors, has_failed=self._is_outdated))
            if unlisted := mirrors.unlisted():
                self._tally.note(
                    f"left out, since it lies too deep: what is in {listed(unlisted)}."
                )
            ending = self._last_question()
            if self._is_outdated and not self._is_service:
                message = f"stopped, since the policy has changed; start it again. {ending.message}"
                ending = replace(ending, outcome=Outcome.FAILED, message=message.rstrip())
            return self._summed_up(ending)

    def _last_question(self) -> Result:
        service, questions = self._asker.service, self._landing.questions
        for key in () if self._is_service else list(questions.open):
            with contextlib.suppress(KeyboardInterrupt):  # The changes are safe, and can wait.
                self._asker.put(service.latest(key))
        self._landing.check_answers()
        held = [service.outcome_of(service.latest(key)) for key in questions.open]
        notes = tuple(result.message for result in held[1:])
        return replace(held[0], notes=notes) if held else Result(outcome=Outcome.APPLIED)

    def _summed_up(self, ending: Result) -> Result:
        self._is_summed_up = True
        return self._tally.summed_up(ending)


def _uninterrupted(work: Callable[[], object]) -> None:
    """People press Ctrl-C more than once, and that must not cost them the last writes."""
    done = Future[object]()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run).start()
    while not done.done():
        with contextlib.suppress(KeyboardInterrupt):
            wait([done])
    done.result()

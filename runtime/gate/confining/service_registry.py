"""The services of a conversation, and the calls that can reach them.

Guarantees: a service is told of every call that could send it data, before that call can: through
a port, their common /tmp and home, or a change to the workspace. The writes of a service or a live
call are judged for all such calls, and for those that could have instructed these in turn.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol
from weakref import WeakKeyDictionary

from fumehood.policy import Chain, Policy, Subject
from fumehood.sandbox import Report

from ..approval.asker import Asker
from ..call import Call
from ..request import Request, ServiceRequest
from .egress import EgressAuthorizer

Ports = dict[int, Callable[[int], socket.socket]]
Flush = Callable[[Asker | None], None]
"""Applies what a running command has finished writing. Its questions may be put to this asker."""
_HINT = "to keep a server running between calls, start it with the `service` tool."


class Subscriber(Protocol):
    """A running service."""

    @property
    def place(self) -> object:
        """Calls with the same one share a /tmp and a home."""

    def restrict_to(self, caller: EgressAuthorizer) -> None:
        """From now on it may reach only what that caller may, too."""

    def may_run_edits_of(self, policy: Policy, chain: Chain) -> None: ...

    def ports_for(self, chain: Chain, caller: EgressAuthorizer, *, lasts: bool) -> Ports: ...

    def notes_for(self, caller: EgressAuthorizer) -> list[str]: ...


class Instructors:
    """A call, and the calls that could have told it what to do. They only ever become more."""

    def __init__(self, own: Call, place: object) -> None:
        self.workspace, self.place, self._lock = own.workspace, place, threading.Lock()
        self._calls: dict[object, Call] = {}
        self.subjects: tuple[Subject, ...] = ()
        """Theirs, and those that influence them."""
        self.add(own, ())

    @property
    def calls(self) -> list[Call]:
        with self._lock:
            return list(self._calls.values())

    def add(self, call: Call, influences: Iterable[Subject]) -> None:
        more = (replace(s, chosen=False) for s in (*influences, *call.chain.others))
        key = (call.chain, call.folder, tuple(call.policies.given))
        bare = Call("", "", call.workspace, call.chain, call.policies, folder=call.folder)
        with self._lock:
            self._calls.setdefault(key, bare)
            self.subjects = tuple(dict.fromkeys((*self.subjects, *more)))

    def over(self, own: Call) -> Call:
        """The call as its writes are judged. Its chain names all who had a say in them."""
        calls, named = self.calls, {replace(s, chosen=False) for s in own.chain.others}
        acting = (replace(s, chosen=False) for call in calls for s in call.chain.others)
        more = [subject for subject in dict.fromkeys(acting) if subject not in named]
        return replace(
            own,
            chain=replace(own.chain, others=(*more, *own.chain.others)),
            influences=tuple(dict.fromkeys((*own.influences, *self.subjects))),
            instructors=calls if len(calls) > 1 else (),
        )


class ServiceRegistry:
    """Tells a conversation's services of its calls, and gives calls the services' ports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscribers: list[Subscriber] = []
        self._callers: WeakKeyDictionary[EgressAuthorizer, Instructors] = WeakKeyDictionary()
        self._writers: dict[EgressAuthorizer, Flush] = {}
        self.has_tool = False
        """Whether the conversation's model is offered the tool."""

    def join(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers.append(subscriber)
        for caller in self._under_way(subscriber.place):
            subscriber.restrict_to(caller)

    def _under_way(self, place: object) -> list[EgressAuthorizer]:
        with self._lock:
            near = [caller for caller, its in self._callers.items() if its.place is place]
        return [caller for caller in near if not caller.ended.is_set()]

    def leave(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers = [s for s in self._subscribers if s is not subscriber]

    def instructors_of(self, caller: EgressAuthorizer) -> Instructors:
        with self._lock:
            return self._callers[caller]

    @contextlib.contextmanager
    def writing(self, writer: EgressAuthorizer, flush: Flush) -> Iterator[None]:
        """For as long as a call's writes are applied while it runs."""
        with self._lock:
            self._writers[writer] = flush
        try:
            for caller in self._under_way(self.instructors_of(writer).place):
                self._instruct([writer], caller)
            yield
        finally:
            with self._lock:
                del self._writers[writer]

    def _instruct(self, writers: Iterable[EgressAuthorizer], caller: EgressAuthorizer) -> None:
        theirs = self.instructors_of(caller)
        for writer in writers:
            for call in theirs.calls:
                self.instructors_of(writer).add(call, (*theirs.subjects, *caller.chain.others))

    def _writers_at(self, place: object) -> list[EgressAuthorizer]:
        with self._lock:
            return [writer for writer in self._writers if self._callers[writer].place is place]

    def flush(self, asker: Asker | None) -> None:
        """Before a call looks at the workspace."""
        with self._lock:
            flushes = list(self._writers.values())
        for flush in flushes:
            flush(asker)

    def enter(self, place: object, call: Call, caller: EgressAuthorizer) -> None:
        """For a call that has been admitted. Calls with the same `place` share a /tmp."""
        with self._lock:
            self._callers[caller] = Instructors(call, place)
        self._instruct(self._writers_at(place), caller)

    def before(
        self, place: object, chain: Chain, caller: EgressAuthorizer, request: Request
    ) -> Ports:
        """For a call that is about to run. Returns the ports that lead from it to services."""
        with self._lock:
            near = [s for s in self._subscribers if s.place is place]
        ports: Ports = {}
        lasts = isinstance(request, ServiceRequest)
        for subscriber in near:
            subscriber.restrict_to(caller)
            if not request.is_internal:  # A file tool connects to nothing.
                ports = subscriber.ports_for(chain, caller, lasts=lasts) | ports
        return {port: connect for port, connect in ports.items() if port not in request.publish}

    def before_edit(self, caller: EgressAuthorizer) -> None:
        """For a call whose changes have yet to land."""
        with self._lock:
            subscribers, writers = list(self._subscribers), list(self._writers)
        self._instruct(writers, caller)
        calls = self.instructors_of(caller).calls
        policies = [caller.terms[0][0], *(call.policies.current() for call in calls[1:])]
        for subscriber in subscribers:
            for policy, call in zip(policies, calls, strict=True):
                subscriber.may_run_edits_of(policy, call.chain)
            subscriber.restrict_to(caller)

    def after(self, caller: EgressAuthorizer, report: Report) -> list[str]:
        """For a call that has run. Returns notes for it."""
        self._instruct(self._writers_at(self.instructors_of(caller).place), caller)
        if report.changes:
            self.before_edit(caller)
        with self._lock:
            subscribers = list(self._subscribers)
        news = [note for subscriber in subscribers for note in subscriber.notes_for(caller)]
        return [_HINT, *news] if report.exit.left_running and self.has_tool else news

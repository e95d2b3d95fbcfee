"""The services of a conversation, and the calls that can reach them.

Guarantees: a service is told of every call that could send it data, before that call can: through
a port, their common /tmp and home, or a change to the workspace.
"""

import socket
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakKeyDictionary

from fumehood.policy import Chain, Policy
from fumehood.sandbox import Report

from ..request import Request, ServiceRequest
from .egress import EgressAuthorizer

Ports = dict[int, Callable[[int], socket.socket]]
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


class ServiceRegistry:
    """Tells a conversation's services of its calls, and gives calls the services' ports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscribers: list[Subscriber] = []
        self._chains: WeakKeyDictionary[EgressAuthorizer, Chain] = WeakKeyDictionary()
        self._callers: WeakKeyDictionary[EgressAuthorizer, object] = WeakKeyDictionary()
        self.has_tool = False
        """Whether the conversation's model is offered the tool."""

    def join(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers.append(subscriber)
            under_way = [c for c, place in self._callers.items() if place is subscriber.place]
        for caller in under_way:
            if not caller.ended.is_set():
                subscriber.restrict_to(caller)

    def leave(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers = [s for s in self._subscribers if s is not subscriber]

    def before(
        self, place: object, chain: Chain, caller: EgressAuthorizer, request: Request
    ) -> Ports:
        """For a call that is about to run. Returns the ports that lead from it to services."""
        with self._lock:
            self._callers[caller], self._chains[caller] = place, chain
            near = [s for s in self._subscribers if s.place is place]
        ports: Ports = {}
        lasts = isinstance(request, ServiceRequest)
        for subscriber in near:
            subscriber.restrict_to(caller)
            if not request.is_internal:  # A file tool connects to nothing.
                ports = subscriber.ports_for(chain, caller, lasts=lasts) | ports
        return ports

    def after(self, caller: EgressAuthorizer, report: Report) -> list[str]:
        """For a call that has run, and whose changes have yet to land. Returns notes for it."""
        with self._lock:
            subscribers = list(self._subscribers)
        for subscriber in subscribers if report.changes else ():
            subscriber.may_run_edits_of(caller.terms[0][0], self._chains[caller])
            subscriber.restrict_to(caller)
        news = [note for subscriber in subscribers for note in subscriber.notes_for(caller)]
        return [_HINT, *news] if report.exit.left_running and self.has_tool else news

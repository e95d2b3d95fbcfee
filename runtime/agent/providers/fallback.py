"""Models in order: each is tried a few times, and then the next."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module

from fumehood.approvals import shortened
from fumehood.runtime.result import Outcome

from ..messages import Message, Reply, Tool
from .provider import Address, ContextFullError, failure
from .wire import SetbackError, Wire

RETRIES = 4
LONGEST_WAIT = 60
"""A server that asks for more seconds is given up on at once."""
_FIRST_WAIT = 0.5
_REST = 300
"""The seconds for which a model that was given up on goes to the end of the line."""
_PULSE = 0.1


class Fallback:
    def __init__(self, addresses: Sequence[Address], note: Callable[[str], None]) -> None:
        self._addresses, self._note = tuple(dict.fromkeys(addresses)), note
        self._wires: dict[Address, Wire] = {}
        self._resting: dict[Address, float] = {}
        self._current = self._addresses[0]
        self._lock, self._connecting = threading.Lock(), threading.Lock()

    def close(self) -> None:
        for wire in list(self._wires.values()):
            wire.close()

    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply:
        now, causes = time.monotonic(), list[str]()
        for address in sorted(self._addresses, key=lambda a: self._resting.get(a, now) > now):
            self._turn_to(address, causes[-1] if causes else "")
            try:
                reply = self._persist(address, system, history, tools, on_text)
            except SetbackError as error:
                if error.full:
                    message = f"the conversation is too long for {address.model}: {error}"
                    raise ContextFullError(message, Outcome.FAILED) from None
                self._resting[address] = time.monotonic() + _REST
                causes.append(f"{address.model}: " * (len(self._addresses) > 1) + str(error))
            else:
                self._resting.pop(address, None)
                return reply
        raise failure("; ".join(causes))

    def _turn_to(self, address: Address, cause: str) -> None:
        """Of many threads that find the same, one tells."""
        with self._lock:
            is_new, self._current = self._current != address, address
        if is_new:
            why = f"no answer from {shortened(cause, 300)}. " * bool(cause)
            self._note(f"{why}{'Now' if why else 'now'} asking {shortened(address.model, 100)}.")

    def _persist(
        self,
        address: Address,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply:
        wire, retries = self._wire(address), 0
        while True:
            try:
                with closing(wire.attempt(system, history, tools)) as pieces:
                    while isinstance(piece := next(pieces), str):
                        on_text(piece)
                    return piece
            except SetbackError as error:
                if error.full or not error.passing or retries == RETRIES:
                    raise
                wait = error.after
                if wait is None:  # Spread, so that subagents do not all come back together.
                    wait = _FIRST_WAIT * 2**retries * random.uniform(0.5, 1)
                elif wait > LONGEST_WAIT:
                    raise SetbackError(f"{error} (it asks to wait {wait:.0f} s)") from None
                cause = shortened(f"{address.model}: {error}", 160).rstrip(".")
            retries += 1
            self._note(f"{cause}. Trying again in {wait:.1f} s ({retries} of {RETRIES}).")
            until = time.monotonic() + wait
            on_text("")
            while (left := until - time.monotonic()) > 0:
                time.sleep(min(left, _PULSE))
                on_text("")

    def _wire(self, address: Address) -> Wire:
        if address not in self._wires:
            with self._connecting:
                if address not in self._wires:
                    module = import_module(f".{address.protocol}", __package__)
                    try:
                        self._wires[address] = Wire(address, module.Dialect(address))
                    except Exception as error:  # As for a proxy or a CA file that is no good.
                        raise SetbackError(f"no request can be made: {error}") from None
        return self._wires[address]

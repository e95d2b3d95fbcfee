"""Connecting to models, with retries and fallback: each is tried a few times, then the next."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from fumehood.approvals import shortened
from fumehood.runtime.gate.judging.model_access import ModelRefusedError
from fumehood.runtime.result import Outcome

from ..messages import Message, Reply, Tool
from .client import ModelClient
from .errors import AttemptError
from .profile import Endpoint
from .provider import (
    Address,
    Admit,
    ContextFullError,
    DeclinedError,
    KeyFor,
    OnText,
    address_of,
    failure,
)

RETRIES = 4
LONGEST_WAIT = 60
"""A server that asks for more seconds is given up on at once."""
_FIRST_WAIT = 0.5
_COOLDOWN = 300
"""For this many seconds, a model that has failed is tried last."""
_POLL_SECONDS = 0.1
_Prompt = tuple[str, Sequence[Message], Sequence[Tool], Admit]


def connect_all(
    endpoints: Sequence[Endpoint], key_for: KeyFor, note: Callable[[str], None]
) -> "Fallback":
    """Check names and keys now; connect on first use. `note` hears of retries and fallbacks."""
    return Fallback([address_of(each, key_for) for each in endpoints or [Endpoint("")]], note)


class Fallback:
    """Tries several models in order. One that the policy refuses is passed over."""

    def __init__(self, addresses: Sequence[Address], note: Callable[[str], None]) -> None:
        self._addresses, self._note = tuple(dict.fromkeys(addresses)), note
        self._clients: dict[Address, ModelClient] = {}
        self._cooldowns: dict[Address, float] = {}
        self._current = self._addresses[0]
        self._lock = threading.Lock()

    @property
    def window(self) -> int | None:
        """The context window of the model in use, if its server has stated it."""
        client = self._clients.get(self._current)
        return client.window if client else None

    @property
    def awaits_window(self) -> bool:
        """Whether the next reply begins by asking the server for its window."""
        client = self._clients.get(self._current)
        return client.needs_limits if client else self._current.api == "messages"

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: OnText,
        admit: Admit = lambda *_: None,
    ) -> Reply:
        """As `Provider.reply`. A loop comes through `StoppableProvider`, which demands `admit`."""
        now, causes, refusals = time.monotonic(), list[str](), list[ModelRefusedError]()
        shown = _ShownOnce(on_text)
        for address in sorted(self._addresses, key=lambda a: self._cooldowns.get(a, now) > now):
            self._switch_to(address, causes[-1] if causes else "")
            try:
                reply = self._with_retries(address, (system, history, tools, admit), shown)
            except (AttemptError, ModelRefusedError) as error:
                if isinstance(error, ModelRefusedError):
                    refusals.append(error)
                elif error.refused:  # That is an answer, so no other model is asked.
                    raise DeclinedError(address.model, error, error.refused) from None
                elif error.too_long:
                    message = f"the conversation is too long for {address.model}: {error}"
                    raise ContextFullError(message, Outcome.FAILED) from None
                self._cooldowns[address] = time.monotonic() + _COOLDOWN
                prefix = f"{address.model}: " if len(self._addresses) > 1 else ""
                causes.append(f"{prefix}{error}")
            else:
                self._cooldowns.pop(address, None)
                return reply
        raise refusals[0] if len(refusals) == len(causes) else failure("; ".join(causes))

    def _switch_to(self, address: Address, cause: str) -> None:
        """Note a change of model once, however many threads make it."""
        with self._lock:
            is_new, self._current = self._current != address, address
        if is_new:
            start = f"no answer from {shortened(cause, 300).rstrip('.')}. Now" if cause else "now"
            self._note(f"{start} asking {shortened(address.model, 100)}.")

    def _with_retries(self, address: Address, prompt: _Prompt, shown: "_ShownOnce") -> Reply:
        client, retries = self._client(address), 0
        while True:
            shown.restart()
            try:
                with closing(client.attempt(*prompt)) as pieces:
                    while not isinstance(piece := next(pieces), Reply):
                        if piece is None:
                            shown.restart()
                        else:
                            shown.add(piece)
                    shown.finish(piece.text)
                    return piece
            except AttemptError as error:
                if error.too_long or not error.retry or retries == RETRIES:
                    raise
                wait = error.wait
                if wait is None:  # With jitter, so that subagents do not all retry together.
                    wait = _FIRST_WAIT * 2**retries * random.uniform(0.5, 1)
                elif wait > LONGEST_WAIT:
                    raise AttemptError(f"{error} (it asks to wait {wait:.0f} s)") from None
                cause = shortened(f"{address.model}: {error}", 160).rstrip(".")
            retries += 1
            self._note(f"{cause}. Trying again in {wait:.1f} s ({retries} of {RETRIES}).")
            until = time.monotonic() + wait
            shown.add("")
            while (left := until - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_SECONDS))
                shown.add("")

    def _client(self, address: Address) -> ModelClient:
        with self._lock:
            if address not in self._clients:
                self._clients[address] = ModelClient(address, self._note)
            return self._clients[address]


class _ShownOnce:
    """Passes on a reply's text. What a failed attempt has shown is not repeated by the next."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._pieces: list[str] = []
        self._earlier, self._matched = "", 0

    def restart(self) -> None:
        self._earlier, self._matched = self._earlier or "".join(self._pieces), 0
        self._pieces = []

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._earlier:
            rest = self._earlier[self._matched :]
            if rest.startswith(piece):
                self._matched, piece = self._matched + len(piece), ""
            else:
                is_same = piece.startswith(rest)
                piece = piece[len(rest) :] if is_same else "\n" + "".join(self._pieces)
                self._earlier = ""
        self._on_text(piece)

    def finish(self, text: str) -> None:
        """Some servers stream none of the text."""
        streamed = "".join(self._pieces)
        if text.startswith(streamed) and (rest := text[len(streamed) :]):
            self.add(rest)
        if text and self._matched < len(self._earlier):
            self._on_text("\n" + text)

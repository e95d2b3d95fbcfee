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
from .client import AttemptError, ModelClient, ProtocolAdapter
from .profile import Endpoint
from .provider import Address, Admit, ContextFullError, KeyFor, OnText, address_of, failure

RETRIES = 4
LONGEST_WAIT = 60
"""A server that asks for more seconds is given up on at once."""
_FIRST_WAIT = 0.5
_COOLDOWN = 300
"""For this many seconds, a model that has failed is tried last."""
_POLL_SECONDS = 0.1
_Prompt = tuple[str, Sequence[Message], Sequence[Tool], Admit]


def load_adapter(protocol: str) -> Callable[[Address], ProtocolAdapter]:
    """Import a protocol's SDK, which takes seconds, and return its adapter class."""
    if protocol == "anthropic":
        from .anthropic import AnthropicAdapter

        return AnthropicAdapter
    from .openai import OpenAIAdapter

    return OpenAIAdapter


def connect_all(
    endpoints: Sequence[Endpoint], key_for: KeyFor, note: Callable[[str], None]
) -> "Fallback":
    """Check names and keys now; load SDKs on first use. `note` hears of retries and fallbacks."""
    return Fallback([address_of(each, key_for) for each in endpoints or [Endpoint("")]], note)


class Fallback:
    """Tries several models in order. One that the policy refuses is passed over."""

    def __init__(self, addresses: Sequence[Address], note: Callable[[str], None]) -> None:
        self._addresses, self._note = tuple(dict.fromkeys(addresses)), note
        self._clients: dict[Address, ModelClient] = {}
        self._cooldowns: dict[Address, float] = {}
        self._current = self._addresses[0]
        self._lock, self._connecting = threading.Lock(), threading.Lock()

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
        for address in sorted(self._addresses, key=lambda a: self._cooldowns.get(a, now) > now):
            self._switch_to(address, causes[-1] if causes else "")
            try:
                reply = self._with_retries(address, (system, history, tools, admit), on_text)
            except (AttemptError, ModelRefusedError) as error:
                if isinstance(error, ModelRefusedError):
                    refusals.append(error)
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

    def _with_retries(self, address: Address, prompt: _Prompt, on_text: OnText) -> Reply:
        client, retries = self._client(address), 0
        while True:
            try:
                with closing(client.attempt(*prompt)) as pieces:
                    while isinstance(piece := next(pieces), str):
                        on_text(piece)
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
            on_text("")
            while (left := until - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_SECONDS))
                on_text("")

    def _client(self, address: Address) -> ModelClient:
        if address not in self._clients:
            with self._connecting:
                if address not in self._clients:
                    adapter = load_adapter(address.protocol)
                    try:
                        self._clients[address] = ModelClient(address, adapter(address))
                    except Exception as error:  # Such as a bad proxy or CA file.
                        raise AttemptError(f"no request can be made: {error}") from None
        return self._clients[address]

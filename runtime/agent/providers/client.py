"""One attempt at a reply from one model, and learning its server's limits."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from urllib.parse import quote, urlsplit

from ..messages import Message, Reply, Tool, ToolCall, Usage, user_text
from .errors import AttemptError
from .prices import cost_of, preload_prices
from .protocols.adapter import Decoded, ProtocolAdapter, tokens
from .protocols.anthropic import AnthropicAdapter
from .protocols.chat_completions import ChatCompletionsAdapter
from .protocols.responses import ResponsesAdapter
from .provider import Address, Admit, parsed_arguments
from .quirks import Quirks
from .request import RequestEncoder
from .transport import Transport

ADAPTERS: dict[str, Callable[[], ProtocolAdapter]] = {
    "messages": AnthropicAdapter,
    "chat": ChatCompletionsAdapter,
    "responses": ResponsesAdapter,
}
MAX_REPLY_CHARACTERS = 8_000_000
_MAX_CHUNKS = 2_000_000
_MAX_CHANGES = 8
_BYTES_PER_TOKEN, _MOST_BYTES_PER_TOKEN = 4, 7
_LEAST_WINDOW, _SMALL_WINDOW = 1000, 32_000
_OLLAMA_PORT = 11434


class ModelClient:
    """A client for one model. It is thread-safe."""

    def __init__(self, address: Address, note: Callable[[str], None]) -> None:
        self._address, self._adapter, self._note = address, ADAPTERS[address.api](), note
        self._transport = Transport(address)
        self._encoder = RequestEncoder(address, self._adapter, Quirks.expected(address))
        self.window: int | None = None
        """The context window, once the server has stated it."""
        self._is_ollama = urlsplit(address.base_url).port == _OLLAMA_PORT
        self.needs_limits = address.api == "messages"
        """Its server has yet to be asked for them, which the first attempt does."""
        self._needs_window = self._needs_prices = True
        self._has_warned = False

    def close(self) -> None:
        self._transport.close()

    def attempt(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool], admit: Admit
    ) -> Generator[str | Reply | None]:
        """The text of each chunk, and then the reply; None where the reply starts again.

        Closing this closes the stream. An error's text never has the key.
        """
        changes = 0
        while True:
            encoder = self._encoder
            body, seal = encoder.encode(system, history, tools)
            admit(self._address.model, self._address.base_url, len(body))
            if self.needs_limits:
                self._look_up_limits()
            if self._encoder is not encoder:
                continue
            try:
                decoded, size = yield from self._exchange(body)
                reply = self._completed(decoded, history, len(body), size)
                self._check_for_truncation(decoded.reply.usage, system, history, len(body))
            except AttemptError as error:
                self.window = error.window or self.window
                quirks = encoder.quirks.after(error, self._adapter.extras, history)
                if quirks is encoder.quirks or (changes := changes + 1) > _MAX_CHANGES:
                    raise self._told(error) from None
                if quirks.rejected_images != encoder.quirks.rejected_images:
                    told = f"{self._address.model} did not take an image ({self._told(error)})"
                    self._note(f"{told}. It is asked again without images.")
                self._encoder = RequestEncoder(self._address, self._adapter, quirks)
                yield None
            else:
                yield replace(reply, seal=seal(reply)) if reply.reasoning else reply
                return

    def _exchange(self, body: bytes) -> Generator[str, None, tuple[Decoded, int]]:
        builder = self._adapter.builder()
        try:
            with closing(self._transport.events(self._adapter.path, body, self._on_sent)) as events:
                for count, event in enumerate(events):
                    self._is_ollama |= event.get("system_fingerprint") == "fp_ollama"
                    yield builder.add(event)
                    if builder.size > MAX_REPLY_CHARACTERS or count > _MAX_CHUNKS:
                        raise AttemptError("its reply has no end")
            decoded = builder.finished()
        except (AttributeError, LookupError, TypeError, RecursionError) as error:
            raise AttemptError(f"its reply is not in the protocol's form ({error!r})") from error
        if decoded is None:
            raise AttemptError("its reply broke off", retry=True)
        return decoded, builder.size

    def _on_sent(self) -> None:
        if self._needs_prices:
            self._needs_prices = False
            preload_prices(self._address)

    def _completed(
        self, decoded: Decoded, history: Sequence[Message], sent: int, size: int
    ) -> Reply:
        reply, model = decoded.reply, self._address.model
        calls = list(_distinct(reply.calls, history)) if reply.calls else []
        if decoded.cut_off and not (calls or reply.text.strip()):
            fix = "raise `max_output` or lower `effort` in the profile"
            raise AttemptError(f"it reached its length limit before it wrote anything; {fix}")
        if decoded.cut_off and calls and parsed_arguments(calls[-1].arguments.strip()) is not None:
            # A server may have closed its JSON, and it would run with a part of its arguments.
            calls[-1] = replace(calls[-1], arguments="{")
        usage = Usage(
            reply.usage.input_tokens or sent // _BYTES_PER_TOKEN,
            reply.usage.output_tokens or -(-size // _BYTES_PER_TOKEN),
            reply.usage.cached_tokens,
        )
        usage = replace(usage, turns=1, cost=cost_of(self._address, usage, decoded.report))
        return replace(reply, calls=tuple(calls), cut_off=decoded.cut_off, usage=usage, model=model)

    def _told(self, error: AttemptError) -> AttemptError:
        text, key = str(error), self._address.key
        if len(key) > 4:  # Some servers repeat the key in their complaint.
            text = text.replace(key, "[key]")
        error.args, error.complaint = (" ".join(text[:1000].split()),), ""
        if error.refused and error.refused.tokens:
            cost = cost_of(self._address, error.refused, {})
            error.refused = replace(error.refused, turns=1, cost=cost)
        return error

    def _look_up_limits(self) -> None:
        """A Messages request must state an output limit, and each model has its own."""
        self.needs_limits = False
        found = self._transport.lookup(f"/v1/models/{quote(self._address.name, safe='')}")
        if isinstance(found, dict):
            self.window = tokens(found, "max_input_tokens") or self.window
            if (limit := tokens(found, "max_tokens")) and not self._address.settings.max_output:
                quirks = replace(self._encoder.quirks, max_output=limit)
                self._encoder = RequestEncoder(self._address, self._adapter, quirks)

    def _check_for_truncation(
        self, reported: Usage, system: str, history: Sequence[Message], size: int
    ) -> None:
        """Ollama, and some others, drop the start of a long conversation and say nothing."""
        counted, model = reported.input_tokens, self._address.model
        if self._is_ollama and self._needs_window:
            self._needs_window, self.window = False, self._ollama_window() or self.window
            if self.window and self.window < _SMALL_WINDOW:
                fix = "Start it with OLLAMA_CONTEXT_LENGTH=64000"
                self._note(f"warning: Ollama gives {model} only {self.window:,} tokens. {fix}.")
        if not _LEAST_WINDOW <= counted < size // _BYTES_PER_TOKEN:
            return
        sent = len(system) + sum(map(_text_size, history))
        if self._is_ollama and self.window and sent // _BYTES_PER_TOKEN > self.window:
            cause = f"Ollama cut it to {self.window:,} tokens; raise OLLAMA_CONTEXT_LENGTH"
            raise AttemptError(cause, too_long=True)
        if sent // _MOST_BYTES_PER_TOKEN > counted and not self._has_warned:
            self._has_warned = True
            self._note(
                f"warning: {model} counted {counted:,} of about {sent // _BYTES_PER_TOKEN:,}"
                " tokens, so its server seems to have cut the conversation. Give it a larger"
                " context window (OLLAMA_CONTEXT_LENGTH for Ollama), or set a profile's `context`."
            )

    def _ollama_window(self) -> int:
        names = (self._address.name, f"{self._address.name}:latest")
        with suppress(AttributeError, LookupError, TypeError):
            loaded = self._transport.lookup("/api/ps", beside=True)["models"]
            return next((tokens(m, "context_length") for m in loaded if m["name"] in names), 0)
        return 0


def _text_size(message: Message) -> int:
    if isinstance(message, Reply):
        return len(message.text) + sum(len(call.arguments) for call in message.calls)
    if isinstance(message, tuple):
        return sum(len(result.text) for result in message)
    return len(user_text(message) or "")


def _distinct(calls: Sequence[ToolCall], history: Sequence[Message]) -> Iterator[ToolCall]:
    """Some servers give a call no id, or the same one in each turn; others refuse that."""
    taken = {"", *(call.id for each in history if isinstance(each, Reply) for call in each.calls)}
    for call in calls:
        yield replace(call, id=f"call_{os.urandom(12).hex()}") if call.id in taken else call
        taken.add(call.id)

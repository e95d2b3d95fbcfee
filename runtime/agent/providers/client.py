"""What both protocols share: encoding a request, one attempt at a reply, and classifying failures.

A message always encodes to the same bytes, so each request extends the last and hits the server's
prompt cache. The SDKs only carry the bytes: their typed layers, which walk the whole history on
each turn and build a model for each chunk, are bypassed.
"""

import base64
import json
import re
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from email.utils import parsedate_to_datetime
from hashlib import sha256
from typing import Any, Protocol

from fumehood.runtime.result import Image

from ..messages import Message, Reply, Tool, ToolCall, ToolResult, Usage, images_in, user_text
from .provider import Address, Admit

MAX_REPLY_CHARACTERS = 8_000_000
_MAX_CHUNKS = 2_000_000
_KEPT_BYTES = 32 << 20
_BYTES_PER_TOKEN = 4
_CONTEXT_FULL = re.compile(
    r"context_length_exceeded|maximum context length|exceeds the context window"  # OpenAI, vLLM
    r"|longer than the maximum model length|context length is only"  # vLLM
    r"|prompt is too long|exceed context limit|request_too_large"  # Anthropic
    r"|exceed_context_size|exceeds the available context size|context size has been exceeded",
    re.IGNORECASE,  # The last line is llama.cpp's.
)
Json = dict[str, Any]


class AttemptError(Exception):
    """One attempt has failed. `wait` is the server's Retry-After. The text never has the key."""

    def __init__(
        self, cause: str, *, retry: bool = False, wait: float | None = None, too_long: bool = False
    ) -> None:
        super().__init__(cause)
        self.retry, self.wait, self.too_long = retry, wait, too_long


class ReplyBuilder(Protocol):
    """Assembles a reply from streamed events."""

    size: int

    def add(self, event: Json) -> str:
        """Returns the new text."""

    def finished(self) -> Reply | None:
        """The reply, with the reported usage. None if the stream ended early."""


class ProtocolAdapter(Protocol):
    """The part of a client that is specific to one protocol."""

    extras: Json
    """Optional request fields, which are dropped if the server rejects them."""

    def reply(self, reply: Reply) -> list[Json]: ...

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        """Encode all that lies between two replies."""

    def preamble(self, system: str, tools: Sequence[Tool]) -> tuple[Json, list[Json]]:
        """The request's fields, and the messages before the history."""

    def post(self, body: bytes) -> AbstractContextManager[Iterable[Any]]:
        """It must follow no redirect, since only the base URL has been judged."""

    def builder(self) -> ReplyBuilder: ...

    def close(self) -> None: ...


class ModelClient:
    """A client for one model. It is thread-safe."""

    def __init__(self, address: Address, adapter: ProtocolAdapter) -> None:
        self._address, self._adapter, self._extras = address, adapter, adapter.extras
        self._encodings = _Encodings(self._encode)

    def close(self) -> None:
        self._adapter.close()

    def attempt(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool], admit: Admit
    ) -> Generator[str | Reply]:
        """The text of each chunk, and then the reply. Closing this closes the stream."""
        extras, builder = self._extras, self._adapter.builder()
        fields, first = self._adapter.preamble(system, tools)
        head = _dumped({"model": self._address.name, "stream": True} | extras | fields)[:-1]
        messages = b",".join([*map(_dumped, first), *map(self._encodings.of, _turns(history))])
        body = b'%b,"messages":[%b]}' % (head, messages)
        admit(self._address.model, self._address.base_url, len(body))
        try:
            with self._adapter.post(body) as events:
                for count, event in enumerate(events):
                    yield builder.add(event)
                    if builder.size > MAX_REPLY_CHARACTERS or count > _MAX_CHUNKS:
                        raise AttemptError("its reply has no end")
            reply = builder.finished()
        except AttemptError:
            raise
        except (AttributeError, KeyError, TypeError) as error:
            raise AttemptError(f"its reply is not in the protocol's form ({error!r})") from error
        except Exception as error:  # The SDKs let their HTTP client's and parser's errors out.
            is_bad_request = getattr(error, "status_code", None) in (400, 422)
            if not (is_bad_request and any(name in str(error) for name in extras)):
                raise _classified(error, self._address.key) from None
            self._extras = {}
            yield from self.attempt(system, history, tools, admit)
            return
        if reply is None:
            raise AttemptError("its reply broke off", retry=True)
        usage = Usage(
            reply.usage.input_tokens or len(body) // _BYTES_PER_TOKEN,
            reply.usage.output_tokens or -(-builder.size // _BYTES_PER_TOKEN),
            reply.usage.cached_tokens,
            turns=1,
        )
        calls = tuple(_distinct(reply.calls, history)) if reply.calls else ()
        yield replace(reply, calls=calls, usage=usage, model=self._address.model)

    def _encode(self, turn: Sequence[Message]) -> bytes:
        if isinstance(reply := turn[0], Reply):
            is_own = reply.model == self._address.model  # Another model refuses the signature.
            messages = self._adapter.reply(reply if is_own else replace(reply, reasoning=()))
        else:
            results = [result for each in turn if isinstance(each, tuple) for result in each]
            text = "\n\n".join(t for t in map(user_text, turn) if t and t.strip())
            images = [i for each in turn if not isinstance(each, tuple) for i in images_in(each)]
            text = text if text or (results and not images) else "[no text]"
            messages = self._adapter.user_turn(results, text, images)
        return _dumped(messages)[1:-1]


class _Encodings:
    """A cache of encoded turns, keyed by the identity of their messages.

    An entry keeps its messages alive, so that their ids are not reused. There is no lock: at
    worst a turn is encoded again.
    """

    def __init__(self, encode: Callable[[Sequence[Message]], bytes]) -> None:
        self._encode, self._size = encode, 0
        self._recent: dict[object, tuple[bytes, object]] = {}
        self._old: dict[object, tuple[bytes, object]] = {}

    def of(self, turn: Sequence[Message]) -> bytes:
        key = id(turn[0]) if len(turn) == 1 else tuple(map(id, turn))
        if (entry := self._recent.get(key)) is None:
            entry = self._recent[key] = self._old.get(key) or (self._encode(turn), turn)
            self._size += len(entry[0])
            if self._size > _KEPT_BYTES:
                self._old, self._recent, self._size = self._recent, {}, 0
        return entry[0]


def _turns(history: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Group messages so that roles alternate, and drop empty replies, as servers require."""
    user_turn: list[Message] = []
    for message in history:
        if not isinstance(message, Reply):
            user_turn.append(message)
        elif message.calls or (message.text and not message.text.isspace()):
            if user_turn:
                yield user_turn
                user_turn = []
            yield (message,)
    if user_turn:
        yield user_turn


def _dumped(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _distinct(calls: Sequence[ToolCall], history: Sequence[Message]) -> Iterator[ToolCall]:
    """Some servers give a call no id, or the same one in each turn; others refuse that."""
    taken = {"", *(call.id for each in history if isinstance(each, Reply) for call in each.calls)}
    for call in calls:
        yield replace(call, id=f"call_{uuid.uuid4().hex[:24]}") if call.id in taken else call
        taken.add(call.id)


def conforming(word: str, pattern: str) -> str:
    """Make an id or tool name, which another model may have invented, match the protocol."""
    if re.fullmatch(pattern, word, re.ASCII):
        return word
    return "x_" + sha256(word.encode(errors="replace")).hexdigest()[:24]


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def tokens(report: Json, name: str) -> int:
    count = report.get(name)
    return count if isinstance(count, int) and 0 < count < 1 << 40 else 0


def _classified(error: Exception, key: str) -> AttemptError:
    status, body = getattr(error, "status_code", 200), getattr(error, "body", None)
    whole = f"{error} {body}"
    detail = body.get("error", body) if isinstance(body, dict) else body
    detail = detail.get("message") if isinstance(detail, dict) else detail
    text = str(detail or error.__cause__ or error)
    headers = getattr(getattr(error, "response", None), "headers", {})
    if 300 <= status < 400:
        place = headers.get("location", "").partition("?")[0]
        text = f"it redirects to {place}, and no redirect is followed; correct the base URL"
    if len(key) > 4:  # Some servers repeat the key in their complaint.
        text = text.replace(key, "[key]")
    retryable = status in (200, 408, 409, 429) or status >= 500  # 200: a transport error.
    text = " ".join(text[:1000].split())
    return AttemptError(
        text if status == 200 else f"status {status}: {text}",
        retry=retryable and "insufficient_quota" not in whole,
        wait=_seconds(headers.get("retry-after", "")),
        too_long=status == 413 or (status != 429 and bool(_CONTEXT_FULL.search(whole))),
    )


def _seconds(retry_after: str) -> float | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None

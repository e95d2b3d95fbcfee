"""What the two protocols share: a request's bytes, one try at a reply, and why a try failed.

A message always becomes the same bytes, so a request begins as the one before it did, and a
server's cache serves that part. The SDKs carry the bytes; their typed layers, which walk the
whole history on each turn and build a model for each chunk, are passed by.
"""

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

from ..messages import Message, Reply, Tool, ToolCall, ToolResult, Usage
from .provider import Address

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


class SetbackError(Exception):
    """One try has failed. The text never holds the key."""

    def __init__(
        self, cause: str, *, passing: bool = False, after: float | None = None, full: bool = False
    ) -> None:
        super().__init__(cause)
        self.passing = passing
        """Another try may do better."""
        self.after = after
        """The seconds that the server asks for."""
        self.full = full


class Draft(Protocol):
    """A reply that is coming in."""

    size: int

    def add(self, event: Json) -> str:
        """Returns the new text."""

    def finished(self) -> Reply | None:
        """With the usage that the server reported. None if its end is missing."""


class Dialect(Protocol):
    extras: Json
    """Fields of a request that are of use, and that some servers refuse."""

    def reply(self, reply: Reply) -> list[Json]: ...

    def asking(self, results: Sequence[ToolResult], text: str) -> list[Json]:
        """All that stands between two replies."""

    def opening(self, system: str, tools: Sequence[Tool]) -> tuple[Json, list[Json]]:
        """The request's fields, and the messages before the history."""

    def post(self, body: bytes) -> AbstractContextManager[Iterable[Any]]: ...

    def draft(self) -> Draft: ...

    def close(self) -> None: ...


class Wire:
    """To one model. Threads may share it."""

    def __init__(self, address: Address, dialect: Dialect) -> None:
        self._address, self._dialect, self._extras = address, dialect, dialect.extras
        self._encodings = _Encodings(self._encode)

    def close(self) -> None:
        self._dialect.close()

    def attempt(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool]
    ) -> Generator[str | Reply]:
        """The text of each chunk, and then the reply. Closing this closes the stream."""
        extras, draft = self._extras, self._dialect.draft()
        fields, first = self._dialect.opening(system, tools)
        head = _dumped({"model": self._address.name, "stream": True} | extras | fields)[:-1]
        messages = b",".join([*map(_dumped, first), *map(self._encodings.of, _turns(history))])
        body = b'%b,"messages":[%b]}' % (head, messages)
        try:
            with self._dialect.post(body) as events:
                for count, event in enumerate(events):
                    yield draft.add(event)
                    if draft.size > MAX_REPLY_CHARACTERS or count > _MAX_CHUNKS:
                        raise SetbackError("its reply has no end")
            reply = draft.finished()
        except SetbackError:
            raise
        except (AttributeError, KeyError, TypeError) as error:
            raise SetbackError(f"its reply is not in the protocol's form ({error!r})") from error
        except Exception as error:  # The SDKs let their HTTP client's and parser's errors out.
            is_bad_request = getattr(error, "status_code", None) in (400, 422)
            if not (is_bad_request and any(name in str(error) for name in extras)):
                raise _setback(error, self._address.key) from None
            self._extras = {}
            yield from self.attempt(system, history, tools)
            return
        if reply is None:
            raise SetbackError("its reply broke off", passing=True)
        usage = Usage(
            reply.usage.input_tokens or len(body) // _BYTES_PER_TOKEN,
            reply.usage.output_tokens or -(-draft.size // _BYTES_PER_TOKEN),
            reply.usage.cached_tokens,
            turns=1,
        )
        calls = tuple(_distinct(reply.calls, history)) if reply.calls else ()
        yield replace(reply, calls=calls, usage=usage, model=self._address.model)

    def _encode(self, turn: Sequence[Message]) -> bytes:
        if isinstance(reply := turn[0], Reply):
            is_own = reply.model == self._address.model  # Another model refuses the signature.
            messages = self._dialect.reply(reply if is_own else replace(reply, reasoning=()))
        else:
            results = [result for each in turn if isinstance(each, tuple) for result in each]
            text = "\n\n".join(each for each in turn if isinstance(each, str) and each.strip())
            messages = self._dialect.asking(results, text or "[no text]" * (not results))
        return _dumped(messages)[1:-1]


class _Encodings:
    """The bytes of turns that were lately sent, by their messages' identity.

    An entry holds its messages, so that no other gets their address. Threads need no lock: at
    worst a turn is encoded again.
    """

    def __init__(self, encode: Callable[[Sequence[Message]], bytes]) -> None:
        self._encode, self._size = encode, 0
        self._young: dict[object, tuple[bytes, object]] = {}
        self._old: dict[object, tuple[bytes, object]] = {}

    def of(self, turn: Sequence[Message]) -> bytes:
        key = id(turn[0]) if len(turn) == 1 else tuple(map(id, turn))
        if (entry := self._young.get(key)) is None:
            entry = self._young[key] = self._old.get(key) or (self._encode(turn), turn)
            self._size += len(entry[0])
            if self._size > _KEPT_BYTES:
                self._old, self._young, self._size = self._young, {}, 0
        return entry[0]


def _turns(history: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The two sides take turns, as many servers demand. None takes an empty reply."""
    asking: list[Message] = []
    for message in history:
        if not isinstance(message, Reply):
            asking.append(message)
        elif message.calls or (message.text and not message.text.isspace()):
            if asking:
                yield asking
                asking = []
            yield (message,)
    if asking:
        yield asking


def _dumped(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _distinct(calls: Sequence[ToolCall], history: Sequence[Message]) -> Iterator[ToolCall]:
    """Some servers give a call no id, or the same one in each turn; others refuse that."""
    taken = {"", *(call.id for each in history if isinstance(each, Reply) for call in each.calls)}
    for call in calls:
        yield replace(call, id=f"call_{uuid.uuid4().hex[:24]}") if call.id in taken else call
        taken.add(call.id)


def fitting(word: str, pattern: str) -> str:
    """An id or a tool's name, which another model may have made up, as a protocol takes it."""
    if re.fullmatch(pattern, word, re.ASCII):
        return word
    return "x_" + sha256(word.encode(errors="replace")).hexdigest()[:24]


def tokens(report: Json, name: str) -> int:
    count = report.get(name)
    return count if isinstance(count, int) and 0 < count < 1 << 40 else 0


def _setback(error: Exception, key: str) -> SetbackError:
    status, body = getattr(error, "status_code", 200), getattr(error, "body", None)
    whole = f"{error} {body}"
    said = body.get("error", body) if isinstance(body, dict) else body
    said = said.get("message") if isinstance(said, dict) else said
    text = str(said or error.__cause__ or error)
    if len(key) > 4:  # Some servers repeat the key in their complaint.
        text = text.replace(key, "[key]")
    passing = status in (200, 408, 409, 429) or status >= 500  # 200: it failed on the way.
    headers = getattr(getattr(error, "response", None), "headers", {})
    return SetbackError(
        f"status {status}: " * (status != 200) + " ".join(text[:1000].split()),
        passing=passing and "insufficient_quota" not in whole,
        after=_seconds(headers.get("retry-after", "")),
        full=status == 413 or (status != 429 and bool(_CONTEXT_FULL.search(whole))),
    )


def _seconds(retry_after: str) -> float | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None

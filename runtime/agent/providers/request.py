"""Encoding a history as a request that its server accepts.

A message always encodes to the same bytes, so each request extends the last and hits the server's
prompt cache. Reasoning goes back only to the model that wrote it. Anthropic's is also signed
together with all before it, so it goes back only while the reply's `seal` shows that unchanged.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import islice

from fumehood.runtime.result import Image

from ..messages import MAX_IMAGES, MAX_IMAGES_BYTES, Message, Reply, Tool, images_in, user_text
from .protocols.adapter import ProtocolAdapter
from .protocols.schemas import adapted
from .provider import Address
from .quirks import Quirks

_KEPT_BYTES = 32 << 20
_LEFT_OUT = "\n[An image is left out here: it is old, or this model does not take it.]"


class RequestEncoder:
    """Encodes requests for one model, with one set of quirks. It is thread-safe."""

    def __init__(self, address: Address, adapter: ProtocolAdapter, quirks: Quirks) -> None:
        self._address, self._adapter, self.quirks = address, adapter, quirks
        self._is_bound = address.api == "messages" and not quirks.needs_reasoning
        self._cache = _Cache()

    def encode(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[bytes, Callable[[Reply], str]]:
        """The request's body, and the function that gives the seal of its reply."""
        quirks, effort = self.quirks, self._address.settings.effort
        offered = [adapted(tool, simple=quirks.simple_schemas) for tool in tools]
        fields, first = self._adapter.preamble(system, offered, effort, quirks)
        extras = {k: v for k, v in self._adapter.extras.items() if k not in quirks.unknown_fields}
        head = _dumped({"model": self._address.name, "stream": True} | extras | fields)[:-1]
        before = sha256(_dumped([system, fields.get("tools")]))

        def seal(encoded: bytes) -> str:
            whole = before.copy()
            whole.update(encoded)
            return whole.hexdigest()[:32]

        parts, shown = list(map(_dumped, first)), _shown(history, quirks)
        for turn in _turns(history):
            if isinstance(reply := turn[0], Reply):
                part = self._reply(reply, whole=self._is_own(reply))
                if self._is_bound and reply.reasoning and reply.seal != seal(part):
                    part = self._reply(reply, whole=False)
            else:
                flags = tuple(islice(shown, sum(len(images_in(each)) for each in turn)))
                part = self._cache.get((*map(id, turn), flags), self._user_turn, turn, flags)
            parts.append(part)
            before.update(part)
        field = self._adapter.history_field.encode()
        body = b'%b,"%b":[%b]}' % (head, field, b",".join(parts))
        return body, lambda reply: seal(self._encoded(reply, True))

    def _is_own(self, reply: Reply) -> bool:
        is_rejected = reply.seal in self.quirks.rejected_reasoning
        is_signed = bool(reply.seal)  # Earlier releases kept no order, and no seal.
        return reply.model == self._address.model and is_signed and not is_rejected

    def _reply(self, reply: Reply, *, whole: bool) -> bytes:
        return self._cache.get((id(reply), whole), self._encoded, reply, whole)

    def _encoded(self, reply: Reply, whole: bool) -> bytes:
        reply = reply if whole else replace(reply, reasoning=())
        return _dumped(self._adapter.reply(reply, self.quirks))[1:-1]

    def _user_turn(self, turn: Sequence[Message], flags: Sequence[bool]) -> bytes:
        shown, results, texts, images = iter(flags), [], list[str](), list[Image]()

        def kept(text: str, given: Sequence[Image]) -> tuple[str, tuple[Image, ...]]:
            left = tuple(image for image in given if next(shown))
            return text + _LEFT_OUT * (len(given) - len(left)), left

        for message in turn:
            if isinstance(message, tuple):
                for result in message:
                    text, left = kept(result.text, result.images)
                    results.append(replace(result, text=text, images=left))
            else:
                text, left = kept(user_text(message) or "", images_in(message))
                texts += [text] if text.strip() else []
                images += left
        text = "\n\n".join(texts) or ("" if results and not images else "[no text]")
        return _dumped(self._adapter.user_turn(results, text, images))[1:-1]


def _shown(history: Sequence[Message], quirks: Quirks) -> Iterator[bool]:
    """For each image, whether it is sent. Old ones go many at a time, which spares the cache."""
    groups = [images for message in history if (images := images_in(message))]
    sizes, first = list[int](), 0

    def exceeds(share: int) -> bool:
        kept = sizes[first:]
        return len(kept) > MAX_IMAGES // share or sum(kept) > MAX_IMAGES_BYTES // share

    for group in groups:
        newest = len(sizes)
        sizes += (len(image.data) for image in group)
        if exceeds(1):
            while exceeds(2 if first < newest else 1):
                first += 1
    every = enumerate(image for group in groups for image in group)
    return (at >= first and image not in quirks.rejected_images for at, image in every)


class _Cache:
    """Encoded turns, keyed by the identity of their messages.

    An entry keeps its messages alive, so that their ids are not reused. There is no lock: at
    worst a turn is encoded again.
    """

    def __init__(self) -> None:
        self._size = 0
        self._recent: dict[object, tuple[bytes, object]] = {}
        self._old: dict[object, tuple[bytes, object]] = {}

    def get(self, key: object, encode: Callable[..., bytes], *arguments: object) -> bytes:
        if (entry := self._recent.get(key)) is None:
            entry = self._recent[key] = self._old.get(key) or (encode(*arguments), arguments)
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

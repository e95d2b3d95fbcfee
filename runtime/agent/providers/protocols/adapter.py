"""The interface of a protocol, and what the protocols share."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, Protocol

from fumehood.runtime.agent.messages import Reply, Tool, ToolCall, ToolResult, Usage
from fumehood.runtime.result import Image

from ..errors import AttemptError
from ..provider import parsed_arguments
from ..quirks import Quirks

Json = dict[str, Any]
WORD = r"[\w-]{1,64}"
_COMPLETE = (
    *("stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence"),
    *("completed", "complete", "end", "eos", "eos_token"),
)
_CUT_OFF = ("length", "max_tokens", "max_output_tokens")
_REFUSED = re.compile(r"refus|filter|safety|sensitive|recitation|prohibited|blocklist|spii|guard")
_PASSING = re.compile(r"error|insufficient_system_resource|malformed|abort|pause_turn")


class ReplyBuilder(Protocol):
    """Assembles a reply from streamed events."""

    size: int
    """How many characters it holds."""

    def add(self, event: Json) -> str:
        """Returns the new text."""

    def finished(self) -> "Decoded | None":
        """None if the stream ended early."""


class Decoded:
    """A reply as the server gave it, and how it ended.

    The constructor raises for an ending that leaves nothing to use. An unknown one is such.
    """

    def __init__(self, reply: Reply, ending: object, report: Json, refusal: str = "") -> None:
        word = str(ending).lower()
        self.reply, self.report, self.cut_off = reply, report, word in _CUT_OFF
        if refusal or _REFUSED.search(word):
            raise AttemptError(refusal or str(ending), refused=reply.usage)
        if word in ("model_context_window_exceeded", "model_length"):
            raise AttemptError("its context window filled during the reply", too_long=True)
        if not self.cut_off and word not in _COMPLETE:
            raise AttemptError(f"its reply ended with {ending}", retry=bool(_PASSING.search(word)))


class ProtocolAdapter(Protocol):
    """The part of a client that is specific to one protocol. It has no state."""

    path: str
    history_field: str
    extras: Json
    """Optional request fields, each of which is dropped if the server rejects it."""

    def preamble(
        self, system: str, tools: Sequence[Tool], effort: str | None, quirks: Quirks
    ) -> tuple[Json, list[Json]]:
        """The request's fields, and the messages before the history."""

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        """Encode all that lies between two replies."""

    def reply(self, reply: Reply, quirks: Quirks) -> list[Json]: ...

    def builder(self) -> ReplyBuilder: ...


def conforming(word: str, pattern: str = WORD) -> str:
    """Make an id or tool name, which another model may have invented, match the protocol."""
    if re.fullmatch(pattern, word, re.ASCII):
        return word
    return "x_" + sha256(word.encode(errors="replace")).hexdigest()[:24]


def function_of(call: ToolCall) -> Json:
    """Servers refuse a history with broken JSON in it."""
    arguments = call.arguments if parsed_arguments(call.arguments) else "{}"
    return {"name": conforming(call.name), "arguments": arguments}


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{in_base64(image)}"


def as_text(value: object) -> str:
    """Some servers send arguments as an object, where the protocol has their JSON text."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def tokens(report: Mapping[str, Any] | None, name: str) -> int:
    count = (report or {}).get(name)
    return count if isinstance(count, int) and 0 < count < 1 << 40 else 0


def openai_usage(report: Json, sent: str, written: str) -> Usage:
    """xAI counts reasoning only in the total, and DeepSeek has its own name for cached tokens."""
    input_tokens = tokens(report, sent)
    output = max(tokens(report, written), tokens(report, "total_tokens") - input_tokens)
    cached = tokens(report.get(f"{sent}_details"), "cached_tokens")
    return Usage(input_tokens, output, cached or tokens(report, "prompt_cache_hit_tokens"))

"""Anthropic's Messages protocol.

It caches only up to a breakpoint. One stands after the tools and the system prompt, which
conversations share. The other is the request's own `cache_control`, which the server puts on
the last block, so that no message's bytes change when the history grows.

A reply that has thinking keeps all its blocks in `reasoning`, in order, with a bare `tool_use`
in the place of each call.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from fumehood.runtime.agent.messages import Reply, Tool, ToolCall, ToolResult, Usage
from fumehood.runtime.result import Image

from ..provider import parsed_arguments
from ..quirks import Quirks
from .adapter import Decoded, Json, as_text, conforming, in_base64, tokens
from .schemas import with_plain_keys

_STREAMED = ("text", "partial_json", "thinking", "signature")
_THINKING = ("thinking", "redacted_thinking")


class AnthropicAdapter:
    """Encodes requests for the Messages API, and decodes its stream."""

    def __init__(self) -> None:
        self.path, self.history_field = "/v1/messages", "messages"
        self.extras: Json = {"cache_control": {"type": "ephemeral"}}

    def builder(self) -> "_ReplyBuilder":
        return _ReplyBuilder()

    def preamble(
        self, system: str, tools: Sequence[Tool], effort: str | None, quirks: Quirks
    ) -> tuple[Json, list[Json]]:
        fields: Json = {"max_tokens": quirks.max_output}
        if effort:
            fields["output_config"] = {"effort": effort}
        if tools:
            fields["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.schema}
                for t in map(with_plain_keys, tools)
            ]
        if system.strip():
            fields["system"] = [_text(system) | {"cache_control": {"type": "ephemeral"}}]
        return fields, []

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        outputs = list(map(_result, results))
        blocks = [*outputs, *map(_image, images), _text(text)] if text else outputs
        return [{"role": "user", "content": blocks if outputs or images else text}]

    def reply(self, reply: Reply, quirks: Quirks) -> list[Json]:
        calls = (
            {
                "type": "tool_use",
                "id": conforming(call.id),
                "name": conforming(call.name),
                "input": parsed_arguments(call.arguments) or {},
            }
            for call in reply.calls
        )
        layout = reply.reasoning or ([_text(reply.text)] if reply.text.strip() else [])
        blocks = [next(calls) if block["type"] == "tool_use" else dict(block) for block in layout]
        return [{"role": "assistant", "content": [*blocks, *calls]}]


def _result(result: ToolResult) -> Json:
    text = result.text if result.text.strip() else "[no output]"
    return {
        "type": "tool_result",
        "tool_use_id": conforming(result.call_id),
        "content": [_text(text), *map(_image, result.images)] if result.images else text,
        "is_error": result.is_error,
    }


def _image(image: Image) -> Json:
    source = {"type": "base64", "media_type": image.media_type, "data": in_base64(image)}
    return {"type": "image", "source": source}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _call(block: Json) -> ToolCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input", {}))
    return ToolCall(as_text(block.get("id")), str(block["name"]), arguments)


def _layout(blocks: Sequence[Json]) -> tuple[Json, ...]:
    """Thinking is left out after a block that cannot go back as it came, since it would not fit."""
    layout, is_exact = list[Json](), True
    for block in blocks:
        if block["type"] in _THINKING:
            layout += [block] if is_exact else []
        elif block["type"] == "tool_use":
            layout.append({"type": "tool_use"})
            call = _call(block)
            is_exact &= conforming(call.name) == call.name
            is_exact &= parsed_arguments(call.arguments) is not None
        elif block["type"] == "text" and block.get("text", "").strip():
            layout.append(_text(block["text"]))
        else:
            is_exact = False
    while layout and layout[-1]["type"] in _THINKING:  # It was cut off, and may not come last.
        layout.pop()
    return tuple(layout) if any(block["type"] in _THINKING for block in layout) else ()


class _ReplyBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._end: Json = {}
        self._usage: Json = {}

    def add(self, event: Json) -> str:
        kind, delta = event.get("type"), event.get("delta") or {}
        if kind == "content_block_delta":
            for field in delta.keys() & _STREAMED:
                self._pieces[event["index"], field].append(delta[field])
                self.size += len(delta[field])
            return as_text(delta.get("text"))
        if kind == "content_block_start":
            return self._start(event["index"], event["content_block"])
        report = (event.get("message") or event).get("usage") or {}
        self._usage |= {name: count for name, count in report.items() if count}  # Each is a total.
        if kind == "message":  # The server did not stream.
            self._end = event
            return "".join(self._start(*numbered) for numbered in enumerate(event["content"]))
        if delta.get("stop_reason"):
            self._end = delta
        return ""

    def _start(self, index: int, block: Json) -> str:
        self._blocks[index] = block
        self.size += sum(len(str(value)) for value in block.values())
        return as_text(block.get("text"))

    def finished(self) -> Decoded | None:
        if not (ending := self._end.get("stop_reason")):
            return None
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {"type": "text"})
            block[field] = (block.get(field) or "") + "".join(pieces)
        blocks = [self._blocks[index] for index in sorted(self._blocks)]
        calls = tuple(_call(b) for b in blocks if b["type"] == "tool_use")
        text = "".join(b.get("text", "") for b in blocks if b["type"] == "text")
        fresh, stored, cached, written = (
            tokens(self._usage, f"{name}_tokens")
            for name in ("input", "cache_creation_input", "cache_read_input", "output")
        )
        usage = Usage(fresh + stored + cached, written, cached)
        details = (self._end.get("stop_details") if ending == "refusal" else None) or {}
        reason = ": ".join(str(details[k]) for k in ("category", "explanation") if details.get(k))
        reply = Reply(text, calls, reasoning=_layout(blocks), usage=usage)
        return Decoded(reply, ending, self._usage, reason)

"""The Messages protocol.

It caches only up to a breakpoint. One stands after the tools and the system prompt, which
conversations share. The other is the request's own `cache_control`, which the server puts on
the last block, so that no message's bytes change when the history grows.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

import anthropic

from fumehood.runtime.result import Image

from ..messages import Reply, Tool, ToolCall, ToolResult, Usage
from .client import Json, conforming, in_base64, tokens
from .provider import Address, parsed_arguments

_MAX_TOKENS = 16_000
_STREAMED = ("text", "partial_json", "thinking", "signature")
_WORD = r"[\w-]{1,64}"


class AnthropicAdapter:
    """Encodes requests for Anthropic's API, and decodes its stream."""

    def __init__(self, address: Address) -> None:
        self.extras: Json = {"cache_control": {"type": "ephemeral"}}
        # The SDK adds /v1 itself, and people type it as they do for other servers.
        url = address.base_url.rstrip("/").removesuffix("/v1")
        self._sdk = anthropic.Anthropic(api_key=address.key, base_url=url, max_retries=0)
        if not address.has_usual_key:
            self._sdk._custom_headers = {}  # noqa: SLF001 (the SDK has no public way)

    def close(self) -> None:
        self._sdk.close()

    def post(self, body: bytes) -> anthropic.Stream[object]:
        return self._sdk.post(
            "/v1/messages",
            cast_to=object,
            content=body,
            # The client drops Authorization on the way to another host, but not X-Api-Key.
            options={"follow_redirects": False},
            stream=True,
            stream_cls=anthropic.Stream[object],
        )

    def builder(self) -> "_ReplyBuilder":
        return _ReplyBuilder()

    def preamble(self, system: str, tools: Sequence[Tool]) -> tuple[Json, list[Json]]:
        fields: Json = {"max_tokens": _MAX_TOKENS}
        if tools:
            fields["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.schema}
                for t in tools
            ]
        if system.strip():
            fields["system"] = [_text(system) | {"cache_control": {"type": "ephemeral"}}]
        return fields, []

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        outputs = [
            {
                "type": "tool_result",
                "tool_use_id": conforming(r.call_id, _WORD),
                "content": [_text(r.text or "[image]"), *map(_image, r.images)]
                if r.images
                else r.text or "[no output]",
                "is_error": r.is_error,
            }
            for r in results
        ]
        blocks = [*outputs, *map(_image, images), _text(text)] if text else outputs
        return [{"role": "user", "content": blocks if outputs or images else text}]

    def reply(self, reply: Reply) -> list[Json]:
        text = [_text(reply.text)] if reply.text.strip() else []
        calls = [
            {
                "type": "tool_use",
                "id": conforming(c.id, _WORD),
                "name": conforming(c.name, _WORD),
                "input": parsed_arguments(c.arguments) or {},
            }
            for c in reply.calls
        ]
        return [{"role": "assistant", "content": [*map(dict, reply.reasoning), *text, *calls]}]


def _call(block: Json) -> ToolCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input", {}))
    return ToolCall(str(block["id"]), str(block["name"]), arguments)


def _image(image: Image) -> Json:
    source = {"type": "base64", "media_type": image.media_type, "data": in_base64(image)}
    return {"type": "image", "source": source}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


class _ReplyBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._stop: object = None
        self._usage: Json = {}

    def add(self, event: Json) -> str:
        kind, delta = event.get("type"), event.get("delta") or {}
        if kind == "content_block_delta":
            for field in delta.keys() & _STREAMED:
                self._pieces[event["index"], field].append(delta[field])
                self.size += len(delta[field])
            return str(delta.get("text", ""))
        if kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
            self.size += sum(len(str(value)) for value in event["content_block"].values())
        self._stop = delta.get("stop_reason") or self._stop
        report = (event.get("message") or event).get("usage") or {}
        self._usage |= {name: count for name, count in report.items() if count}  # Each is a total.
        return ""

    def finished(self) -> Reply | None:
        if self._stop is None:
            return None
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {"type": "text"})
            block[field] = block.get(field, "") + "".join(pieces)
        blocks = self._blocks.values()
        calls = tuple(_call(b) for b in blocks if b["type"] == "tool_use")
        text = "".join(b.get("text", "") for b in blocks if b["type"] == "text")
        reasoning = tuple(b for b in blocks if b["type"].endswith("thinking"))
        fresh, stored, cached, written = (
            tokens(self._usage, f"{name}_tokens")
            for name in ("input", "cache_creation_input", "cache_read_input", "output")
        )
        cut_off = self._stop in ("max_tokens", "model_context_window_exceeded")
        usage = Usage(fresh + stored + cached, written, cached)
        return Reply(text, calls, cut_off, reasoning, usage)

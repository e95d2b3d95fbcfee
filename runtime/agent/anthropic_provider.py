"""The Messages protocol."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import anthropic

from .messages import Message, Reply, Tool, ToolCall
from .provider import MAX_REPLY_CHARACTERS, RETRIES, failure, parsed_arguments

_MAX_TOKENS = 16_000
_STREAMED = ("text", "partial_json", "thinking", "signature")


class AnthropicProvider:
    def __init__(self, model: str, key: str, base_url: str | None) -> None:
        self._model, self._key = model, key
        # The SDK adds /v1 itself, and people type it as they do for other servers.
        url = base_url and base_url.rstrip("/").removesuffix("/v1")
        self._client = anthropic.Anthropic(api_key=key, base_url=url, max_retries=RETRIES)

    def close(self) -> None:
        self._client.close()

    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply:
        blocks: dict[int, dict[str, Any]] = {}
        stop, length = None, 0
        for event in self._events(system, history, tools):
            delta = event.get("delta") or {}
            stop = delta.get("stop_reason") or stop
            if event.get("type") == "content_block_start":
                blocks[event["index"]] = event["content_block"]
            elif event.get("type") == "content_block_delta":
                block = blocks.setdefault(event["index"], {"type": "text"})
                for field in delta.keys() & _STREAMED:
                    block[field] = block.get(field, "") + delta[field]
                    length += len(delta[field])
                on_text(delta.get("text", ""))
            if length > MAX_REPLY_CHARACTERS:
                raise failure("its reply has no end")
        if stop is None:
            raise failure("its reply broke off")
        calls = tuple(
            ToolCall(b["id"], b["name"], b.get("partial_json") or json.dumps(b.get("input", {})))
            for b in blocks.values()
            if b["type"] == "tool_use"
        )
        text = "".join(b.get("text", "") for b in blocks.values() if b["type"] == "text")
        reasoning = tuple(b for b in blocks.values() if b["type"].endswith("thinking"))
        return Reply(text, calls, stop == "max_tokens", reasoning)

    def _events(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool]
    ) -> Iterator[dict[str, Any]]:
        messages: list[Any] = [_encode(message) for message in history]
        offered: list[Any] = [
            {"name": t.name, "description": t.description, "input_schema": t.schema} for t in tools
        ]
        try:
            with self._client.messages.create(
                model=self._model,
                max_tokens=_MAX_TOKENS,
                system=system,
                messages=messages,
                tools=offered,
                stream=True,
            ) as stream:
                yield from (event.to_dict(warnings=False) for event in stream)
        except Exception as error:  # The SDK lets its HTTP client's and the parser's errors out.
            raise failure(error, self._key) from error


def _encode(message: Message) -> dict[str, Any]:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, tuple):
        results = [
            {
                "type": "tool_result",
                "tool_use_id": r.call_id,
                "content": r.text,
                "is_error": r.is_error,
            }
            for r in message
        ]
        return {"role": "user", "content": results}
    text = [{"type": "text", "text": message.text}] if message.text.strip() else []
    calls = [
        {
            "type": "tool_use",
            "id": c.id,
            "name": c.name,
            "input": parsed_arguments(c.arguments) or {},
        }
        for c in message.calls
    ]
    return {"role": "assistant", "content": [*message.reasoning, *text, *calls]}

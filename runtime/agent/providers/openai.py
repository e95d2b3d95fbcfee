"""The Chat Completions protocol, which most local servers speak too."""

import json
from collections.abc import Sequence

import openai

from fumehood.runtime.result import Image

from ..messages import Reply, Tool, ToolCall, ToolResult, Usage
from .client import Json, conforming, in_base64, tokens
from .provider import Address, parsed_arguments

_ID, _NAME = r".{1,40}", r"[\w-]{1,64}"


class OpenAIAdapter:
    """Encodes requests for OpenAI's API, and decodes its stream."""

    def __init__(self, address: Address) -> None:
        self.extras: Json = {"stream_options": {"include_usage": True}}
        self._sdk = openai.OpenAI(api_key=address.key, base_url=address.base_url, max_retries=0)
        if not address.has_usual_key:
            self._sdk._custom_headers = {}  # noqa: SLF001 (the SDK has no public way)
            self._sdk.organization = self._sdk.project = None

    def close(self) -> None:
        self._sdk.close()

    def post(self, body: bytes) -> openai.Stream[object]:
        return self._sdk.post(
            "/chat/completions",
            cast_to=object,
            content=body,
            options={"security": {"bearer_auth": True}, "follow_redirects": False},
            stream=True,
            stream_cls=openai.Stream[object],
        )

    def builder(self) -> "_ReplyBuilder":
        return _ReplyBuilder()

    def preamble(self, system: str, tools: Sequence[Tool]) -> tuple[Json, list[Json]]:
        offered = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in tools
        ]
        return {"tools": offered} if offered else {}, [{"role": "system", "content": system}]

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        outputs = [
            {"role": "tool", "tool_call_id": conforming(r.call_id, _ID), "content": r.text}
            for r in results
        ]
        parts: list[Json] = []
        for result in results:  # A tool's message can hold only text.
            if result.images:
                label = f"[From the result of {conforming(result.call_id, _ID)}, not the user]"
                parts += [{"type": "text", "text": label}, *map(_image, result.images)]
        parts += map(_image, images)
        content = [*parts, {"type": "text", "text": text}] if parts and text else parts or text
        return [*outputs, {"role": "user", "content": content}] if content else outputs

    def reply(self, reply: Reply) -> list[Json]:
        calls = [
            {
                "id": conforming(call.id, _ID),
                "type": "function",
                # Servers refuse a history with broken JSON in it.
                "function": {
                    "name": conforming(call.name, _NAME),
                    "arguments": call.arguments if parsed_arguments(call.arguments) else "{}",
                },
            }
            for call in reply.calls
        ]
        message: Json = {"role": "assistant", "content": reply.text}
        return [message | {"tool_calls": calls} if calls else message]


def _image(image: Image) -> Json:
    url = f"data:{image.media_type};base64,{in_base64(image)}"
    return {"type": "image_url", "image_url": {"url": url}}


class _ReplyBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._text: list[str] = []
        self._calls: list[tuple[str, str, list[str]]] = []
        self._by_index: dict[object, tuple[str, str, list[str]]] = {}
        self._finish: object = None
        self._usage: Json = {}

    def add(self, event: Json) -> str:
        self._usage = event.get("usage") or self._usage
        choice = (event.get("choices") or [{}])[0]
        delta, self._finish = choice.get("delta") or {}, choice.get("finish_reason") or self._finish
        for part in delta.get("tool_calls") or ():
            self._add_to_call(_text(part.get("id")), part.get("index"), part.get("function") or {})
        self._text.append(text := _text(delta.get("content")))
        self.size += len(text)
        return text

    def _add_to_call(self, key: str, index: object, function: Json) -> None:
        name, arguments = _text(function.get("name")), _text(function.get("arguments"))
        # Some servers give every call the same index, or none.
        if index not in self._by_index or (key and key != self._by_index[index][0]):
            self._calls.append((key, name, []))
            self._by_index[index] = self._calls[-1]
            self.size += len(key) + len(name) + 1
        self._by_index[index][2].append(arguments)
        self.size += len(arguments)

    def finished(self) -> Reply | None:
        if self._finish is None:
            return None
        usage = Usage(
            tokens(self._usage, "prompt_tokens"),
            tokens(self._usage, "completion_tokens"),
            tokens(self._usage.get("prompt_tokens_details") or {}, "cached_tokens"),
        )
        calls = tuple(ToolCall(key, name, "".join(parts)) for key, name, parts in self._calls)
        return Reply("".join(self._text), calls, self._finish == "length", usage=usage)


def _text(value: object) -> str:
    """Some servers send arguments as an object, where the protocol has their JSON text."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)

"""OpenAI's Responses protocol. The server stores nothing: each request has the whole history.

A reply's `reasoning` is its output items, in order. A `function_call` there lacks the call itself.
"""

from collections.abc import Sequence

from fumehood.runtime.agent.messages import Reply, Tool, ToolCall, ToolResult
from fumehood.runtime.result import Image

from ..quirks import Quirks
from .adapter import Decoded, Json, as_text, conforming, data_url, function_of, openai_usage

_ID = r".{1,64}"


class ResponsesAdapter:
    """Encodes requests for the Responses API, and decodes its stream."""

    def __init__(self) -> None:
        self.path, self.history_field = "/responses", "input"
        self.extras: Json = {"store": False, "include": ["reasoning.encrypted_content"]}

    def builder(self) -> "_ReplyBuilder":
        return _ReplyBuilder()

    def preamble(
        self, system: str, tools: Sequence[Tool], effort: str | None, quirks: Quirks
    ) -> tuple[Json, list[Json]]:
        offered = [
            # Strict mode, which is the default, would make every optional argument required.
            {"type": "function", "name": t.name, "description": t.description}
            | {"parameters": t.schema, "strict": False}
            for t in tools
        ]
        fields = {
            "instructions": system,
            "tools": offered,
            "reasoning": effort and {"effort": effort},
            "max_output_tokens": quirks.max_output,
        }
        return {name: value for name, value in fields.items() if value}, []

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        outputs = [
            {
                "type": "function_call_output",
                "call_id": conforming(r.call_id, _ID),
                "output": _content(r.text or "[no output]", r.images),
            }
            for r in results
        ]
        message = {"type": "message", "role": "user", "content": _content(text, images)}
        return [*outputs, message] if text else outputs

    def reply(self, reply: Reply, quirks: Quirks) -> list[Json]:
        calls = (
            {"type": "function_call", "call_id": conforming(call.id, _ID), **function_of(call)}
            for call in reply.calls
        )
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        message = {"type": "message", "role": "assistant", "content": [part]}
        layout = reply.reasoning or ([message] if reply.text.strip() else [])
        items = [{**i, **(next(calls) if i["type"] == "function_call" else {})} for i in layout]
        return [*items, *calls]


def _content(text: str, images: Sequence[Image]) -> str | list[Json]:
    parts = [{"type": "input_image", "image_url": data_url(i), "detail": "auto"} for i in images]
    return [{"type": "input_text", "text": text}, *parts] if parts else text


def _parts(item: Json, kind: str, field: str) -> str:
    parts = (item.get("content") if item["type"] == "message" else None) or ()
    return "".join(as_text(part.get(field)) for part in parts if part.get("type") == kind)


def _layout(items: Sequence[Json]) -> tuple[Json, ...]:
    """The server refuses reasoning that has only an id or no sequel, and a sequel's id alone."""
    layout, is_whole = list[Json](), True
    for item in items:
        if item["type"] == "function_call":
            layout.append({key: item[key] for key in ("type", "id") if item.get(key)})
        elif item["type"] == "reasoning":
            if item.get("encrypted_content") or item.get("content"):
                layout.append({key: value for key, value in item.items() if value is not None})
            else:
                is_whole = False
        elif _parts(item, "output_text", "text"):
            layout.append(item)
    while layout and layout[-1]["type"] == "reasoning":
        layout.pop()
    if not is_whole:
        kept = (item for item in layout if item["type"] != "reasoning")
        return tuple({key: item[key] for key in item if key != "id"} for item in kept)
    return tuple(layout)


class _ReplyBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._items: list[Json] = []
        self._pieces: list[str] = []
        self._is_between_messages = False
        self._response: Json | None = None

    def add(self, event: Json) -> str:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            text = ("\n\n" if self._is_between_messages else "") + as_text(event["delta"])
            self._pieces.append(text)
            self._is_between_messages, self.size = False, self.size + len(text)
            return text
        if kind == "response.output_item.done":
            self._items.append(item := event["item"])
            self._is_between_messages = bool(self._pieces)
            self.size += 0 if item["type"] == "message" and self._pieces else len(str(item))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response = {"status": kind.removeprefix("response."), **event["response"]}
        elif event.get("object") == "response":  # The server did not stream.
            self._response = event
        return ""

    def finished(self) -> Decoded | None:
        if (response := self._response) is None:
            return None
        items = max(self._items, response.get("output") or [], key=len)
        calls = tuple(
            ToolCall(as_text(i.get("call_id")), str(i["name"]), as_text(i.get("arguments")))
            for i in items
            if i["type"] == "function_call"
        )
        text = "\n\n".join(filter(None, (_parts(item, "output_text", "text") for item in items)))
        layout = _layout(items) if text or not self._pieces else ()
        report = response.get("usage") or {}
        usage = openai_usage(report, "input_tokens", "output_tokens")
        reply = Reply(text or "".join(self._pieces), calls, reasoning=layout, usage=usage)
        ending = (response.get("incomplete_details") or {}).get("reason") or response["status"]
        refusal = "".join(_parts(item, "refusal", "refusal") for item in items)
        return Decoded(reply, ending, report, refusal)

"""OpenAI's Chat Completions protocol, with what compatible servers have added to it.

A reply's `reasoning` is the further fields of its message, and then those of each tool call.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fumehood.runtime.agent.messages import Reply, Tool, ToolCall, ToolResult
from fumehood.runtime.result import Image

from ..quirks import Quirks
from .adapter import Decoded, Json, as_text, conforming, data_url, function_of, openai_usage

_ID = r".{1,40}"
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
"""What Gemini's documents prescribe for a call that another model made."""


class ChatCompletionsAdapter:
    """Encodes requests for Chat Completions, and decodes its stream."""

    def __init__(self) -> None:
        self.path, self.history_field = "/chat/completions", "messages"
        self.extras: Json = {"stream_options": {"include_usage": True}}

    def builder(self) -> "_ReplyBuilder":
        return _ReplyBuilder()

    def preamble(
        self, system: str, tools: Sequence[Tool], effort: str | None, quirks: Quirks
    ) -> tuple[Json, list[Json]]:
        offered = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in tools
        ]
        limit = "max_completion_tokens" if "max_tokens" in quirks.unknown_fields else "max_tokens"
        fields = {"tools": offered, "reasoning_effort": effort, limit: quirks.max_output}
        first = [{"role": "system", "content": system}] if system.strip() else []
        return {name: value for name, value in fields.items() if value}, first

    def user_turn(
        self, results: Sequence[ToolResult], text: str, images: Sequence[Image]
    ) -> list[Json]:
        outputs, parts = list[Json](), list[Json]()
        for result in results:
            key, output = conforming(result.call_id, _ID), result.text or "[no output]"
            outputs.append({"role": "tool", "tool_call_id": key, "content": output})
            if result.images:  # A tool's message can hold only text.
                label = f"[From the result of {key}, not the user]"
                parts += [{"type": "text", "text": label}, *map(_image, result.images)]
        parts += map(_image, images)
        content = [*parts, {"type": "text", "text": text}] if parts and text else parts or text
        return [*outputs, {"role": "user", "content": content}] if content else outputs

    def reply(self, reply: Reply, quirks: Quirks) -> list[Json]:
        own, *of_calls = reply.reasoning or ({},)
        calls = [
            {"id": conforming(call.id, _ID), "type": "function", "function": function_of(call)}
            for call in reply.calls
        ]
        if calls and quirks.needs_signature:
            calls[0] |= _UNSIGNED
        for call, more in zip(calls, of_calls, strict=False):
            call.update(more)
        message: Json = {"role": "assistant", "content": reply.text}
        if quirks.needs_reasoning:
            message["reasoning_content"] = ""
        return [{**message, **own, **({"tool_calls": calls} if calls else {})}]


def _image(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    more: Json = field(default_factory=dict)


class _ReplyBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._pieces: dict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._more: Json = {}
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._finish: object = None
        self._usage: Json = {}

    def add(self, event: Json) -> str:
        if event.get("type") == "[DONE]":  # Some servers give no reason.
            has_content = self._calls or self._pieces["content"]
            self._finish = self._finish or ("stop" if has_content else None)
        self._usage = event.get("usage") or self._usage
        choice = (event.get("choices") or [{}])[0]
        finish = choice.get("finish_reason")
        if finish and (self._finish in (None, "stop", "tool_calls") or finish == "content_filter"):
            self._finish = finish
        delta = choice.get("delta") or choice.get("message") or {}
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if extra := delta.get("extra_content"):
            self._more["extra_content"] = extra
        if isinstance(text := delta.get("content") or "", list):
            text = "".join(part.get("text", "") for part in text if part.get("type") == "text")
        for name in ("content", "refusal", "reasoning_content", "reasoning"):
            piece = text if name == "content" else delta.get(name)
            if isinstance(piece, str) and (piece or name == "reasoning_content"):
                self._pieces[name].append(piece)
                self.size += len(piece)
        return as_text(text)

    def _add_to_call(self, part: Json) -> None:
        function, index, key = part.get("function") or {}, part.get("index"), part.get("id")
        name, arguments = as_text(function.get("name")), as_text(function.get("arguments"))
        call = self._by_index.get(index)
        # Some servers give every call the same index, or none; and then perhaps no id either.
        is_whole = name and arguments.startswith("{") and call and "".join(call.arguments[-1:])
        if call is None or (key and name and key != call.id) or (not key and is_whole):
            self._calls.append(call := _Call(as_text(key)))
            self._by_index[index] = call
        call.name = call.name or name
        call.arguments.append(arguments)
        if extra := part.get("extra_content"):
            call.more["extra_content"] = extra
        self.size += len(as_text(key)) + len(name) + len(arguments) + len(as_text(extra))

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams one block of text in many pieces, and its signature last."""
        self.size += sum(len(value) for value in detail.values() if isinstance(value, str))
        name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail["type"])
        last = self._details[-1] if self._details else {}
        is_same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if name and is_same and not last.get("signature"):
            joined = (last.get(name) or "") + (detail.get(name) or "")
            last |= {key: value for key, value in detail.items() if value} | {name: joined}
        else:
            self._details.append(detail)

    def finished(self) -> Decoded | None:
        if self._finish is None:
            return None
        own: Json = {name: "".join(pieces) for name, pieces in self._pieces.items()}
        text, refusal = own.pop("content", ""), own.pop("refusal", "")
        own |= self._more | ({"reasoning_details": self._details} if self._details else {})
        kept = (own, *(call.more for call in self._calls))
        calls = tuple(ToolCall(c.id, c.name, "".join(c.arguments)) for c in self._calls)
        usage = openai_usage(self._usage, "prompt_tokens", "completion_tokens")
        reply = Reply(text, calls, reasoning=kept if any(kept) else (), usage=usage)
        return Decoded(reply, self._finish, self._usage, refusal)

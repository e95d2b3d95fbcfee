"""The Chat Completions protocol, which most local servers speak too."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import openai

from .messages import Message, Reply, Tool, ToolCall
from .provider import MAX_REPLY_CHARACTERS, RETRIES, failure, parsed_arguments


class OpenAIProvider:
    def __init__(self, model: str, key: str, base_url: str | None) -> None:
        self._model, self._key = model, key
        self._client = openai.OpenAI(api_key=key, base_url=base_url, max_retries=RETRIES)

    def close(self) -> None:
        self._client.close()

    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply:
        text: list[str] = []
        calls: dict[object, tuple[str, str, list[str]]] = {}
        finish, length = None, 0
        for choice in self._choices(system, history, tools):
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
            if piece := delta.get("content"):
                text.append(piece)
                on_text(piece)
            for part in delta.get("tool_calls") or ():
                function = part.get("function") or {}
                new: tuple[str, str, list[str]] = (
                    part.get("id") or f"call_{len(history)}_{len(calls)}",
                    function.get("name") or "",
                    [],
                )
                # Some servers send whole calls, and no index.
                calls.setdefault(part.get("index", part.get("id")), new)[2].append(
                    function.get("arguments") or ""
                )
            if (length := length + len(str(delta))) > 10 * MAX_REPLY_CHARACTERS:
                raise failure("its reply has no end")
        if finish is None:
            raise failure("its reply broke off")
        made = tuple(ToolCall(key, name, "".join(parts)) for key, name, parts in calls.values())
        return Reply("".join(text), made, cut_off=finish == "length")

    def _choices(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool]
    ) -> Iterator[dict[str, Any]]:
        messages: list[Any] = [{"role": "system", "content": system}]
        messages += [encoded for message in history for encoded in _encode(message)]
        offered: list[Any] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in tools
        ]
        try:
            with self._client.chat.completions.create(
                model=self._model, messages=messages, tools=offered, stream=True
            ) as stream:
                for chunk in stream:
                    choices: Any = chunk.to_dict(warnings=False).get("choices") or []
                    yield from choices[:1]
        except Exception as error:  # The SDK lets its HTTP client's and the parser's errors out.
            raise failure(error, self._key) from error


def _encode(message: Message) -> list[dict[str, Any]]:
    if isinstance(message, str):
        return [{"role": "user", "content": message}]
    if isinstance(message, tuple):
        return [{"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in message]
    calls = [
        {
            "id": call.id,
            "type": "function",
            # Servers refuse a history with broken JSON in it.
            "function": {
                "name": call.name,
                "arguments": call.arguments if parsed_arguments(call.arguments) else "{}",
            },
        }
        for call in message.calls
    ]
    return [
        {"role": "assistant", "content": message.text} | ({"tool_calls": calls} if calls else {})
    ]

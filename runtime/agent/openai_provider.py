"""The Chat Completions protocol, which most local servers speak too."""

import json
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
        calls: list[tuple[str, str, list[str]]] = []
        by_index: dict[object, tuple[str, str, list[str]]] = {}
        finish, length = None, 0
        for choice in self._choices(system, history, tools):
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
            text.append(_text(delta.get("content")))
            on_text(text[-1])
            for part in delta.get("tool_calls") or ():
                function, key, index = (
                    part.get("function") or {},
                    _text(part.get("id")),
                    part.get("index"),
                )
                # Some servers give every call the same index, or none.
                if index not in by_index or (key and key != by_index[index][0]):
                    key = key or f"call_{len(history)}_{len(calls)}"
                    calls.append((key, _text(function.get("name")), []))
                    by_index[index] = calls[-1]
                by_index[index][2].append(_text(function.get("arguments")))
            if (length := length + len(str(delta))) > 10 * MAX_REPLY_CHARACTERS:
                raise failure("its reply has no end")
        if finish is None:
            raise failure("its reply broke off")
        made = tuple(ToolCall(key, name, "".join(parts)) for key, name, parts in calls)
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


def _text(value: object) -> str:
    """Some servers send arguments as an object, where the protocol has their JSON text."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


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

"""Anthropic's Messages API, as far as the model proxy must read it."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from email.message import Message
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from ..calls.attribution import Text
from ..outer.http import objects_in
from ..outer.model_proxy import Dialect, MayUse, Sender

# The program runs these itself, or they only search the request's own tools.
_LOCAL_TOOL = re.compile(
    r"custom|(?:bash|text_editor|computer|memory|tool_search_tool_\w+?)(?:_\d+)?"
)
_DATED = re.compile(r"_\d{8}\Z")
_ELSEWHERE = ("mcp_servers", "container")


class Messages(Dialect):
    """See `Dialect`."""

    routes = ("POST /v1/messages", "POST /v1/messages/count_tokens", "GET /v1/models")

    def credentials(self, key: str) -> Mapping[str, str]:
        return {"x-api-key": key}

    def sender(self, headers: Message, request: Mapping[str, Any]) -> Sender:
        names = ("x-claude-code-session-id", "x-claude-code-agent-id")
        return Sender(*(headers.get(name, "") for name in names))

    def texts(self, request: Mapping[str, Any]) -> Iterator[Text]:
        messages = [{"content": request.get("system")}, *request.get("messages", ())]
        replies = [n for n, message in enumerate(messages) if message.get("role") == "assistant"]
        for number, message in enumerate(messages):
            if message.get("role") == "assistant":
                continue
            is_answered, content = 0 < number < max(replies, default=0), message.get("content")
            for block in content if isinstance(content, list) else [{"text": content}]:
                for part in objects_in(block):
                    for text in (part.get("text"), part.get("content")):
                        if isinstance(text, str):
                            yield Text(block.get("tool_use_id", number), text, is_answered)

    def restrict(self, request: dict[str, Any], may_use: MayUse) -> bool:
        """WebSearch sends a request with that tool alone, so then there is something to ask."""
        tools = request.get("tools") or []
        later = [one for m in request.get("messages", ()) for one in _sent_with(m)]
        if any(_is_fetched(one) or _is_provided(one.get("tool")) for one in later):
            raise FumehoodError("the provider may fetch no URL for a request", Outcome.REFUSED)
        last = [text.text for text in self.texts(request)][-1:] if len(tools) == 1 else ()
        shown = last[0][-2000:] if last else None
        kept = [t for t in tools if not _is_provided(t) or may_use(_name_of(t), shown)]
        removed = [request.pop(name) for name in _ELSEWHERE if name in request]
        if len(kept) < len(tools):
            request["tools"] = kept
        return bool(removed) or len(kept) < len(tools)


def _sent_with(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Not a tool call's arguments, which are only text to the provider."""
    content = message.get("content")
    for block in content if isinstance(content, list) else ():
        if block.get("type") != "tool_use":
            yield from objects_in(block)


def _is_fetched(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "url"


def _is_provided(tool: object) -> bool:
    return isinstance(tool, dict) and not _LOCAL_TOOL.fullmatch(str(tool.get("type") or "custom"))


def _name_of(tool: Mapping[str, Any]) -> str:
    return re.sub(r"[^a-z0-9_]", "_", _DATED.sub("", str(tool["type"]).lower()))[:64]


def scripted_reply(block: Mapping[str, Any]) -> bytes:
    """The event stream of a message that has this one block. It is for `doctor`."""
    is_call, key = block["type"] == "tool_use", secrets.token_hex(8)
    start = {**block, "id": f"toolu_{key}", "input": {}} if is_call else {**block, "text": ""}
    call = {"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}
    usage = {"input_tokens": 1, "output_tokens": 1}
    events: dict[str, dict[str, Any]] = {
        "message_start": {
            "message": {"id": key, "role": "assistant", "content": [], "usage": usage}
        },
        "content_block_start": {"index": 0, "content_block": start},
        "content_block_delta": {
            "index": 0,
            "delta": call if is_call else {**block, "type": "text_delta"},
        },
        "content_block_stop": {"index": 0},
        "message_delta": {
            "delta": {"stop_reason": "tool_use" if is_call else "end_turn"},
            "usage": usage,
        },
        "message_stop": {},
    }
    lines = (f"event: {k}\ndata: {json.dumps({'type': k, **v})}\n\n" for k, v in events.items())
    return "".join(lines).encode()

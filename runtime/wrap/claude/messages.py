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
# Any other may name a server, as `mcp_servers` does, and a gateway's own fields.
_FIELDS = re.compile(
    r"""model | messages | system | tools | tool_choice | max_tokens | stop_sequences | stream
    | temperature | top_[kp] | thinking | output_(?:config|format) | metadata | cache_control
    | context_management | compaction | fallback_credit_token | service_tier | speed | diagnostics
    | inference_geo | billing_policy | resumption | server_timeout_minutes""",
    re.VERBOSE,
)
_BILLING = re.compile(r"x-anthropic-billing-header:(?: \w{1,30}=[\w.-]{1,40};){1,6}")
_REFERENCES = ("tool_reference", "mcp_tool_reference", "mcp_toolset_reference")


class Messages(Dialect):
    """See `Dialect`."""

    routes = ("POST /v1/messages", "POST /v1/messages/count_tokens", "GET /v1/models")
    headers = re.compile(
        r"accept|user-agent|x-app|x-client-request-id|(?:anthropic|x-(?:stainless|claude-code))-.+"
    )
    query = re.compile(r"(?:(?:beta=true|limit=\d{1,4})&?)*")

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
        if any(map(_is_fetched, later)) or (request.get("thread") or {}).get("previous_message_id"):
            why = "the provider may fetch no URL, stored file or stored history for a request"
            raise FumehoodError(why, Outcome.REFUSED)
        for added in filter(_is_provided, map(_defined_by, later)):
            if not may_use(name := _name_of(added), None):
                raise FumehoodError(f"the provider's {name} is not allowed", Outcome.REFUSED)
        is_search = len(tools) == 1 and len(request.get("messages", ())) == 1
        said = [text.text for text in self.texts(request)] if is_search else []
        shown = "\n\n".join(text for text in said[::-1] if not _BILLING.fullmatch(text)) or None
        kept = [t for t in tools if not _is_provided(t) or may_use(_name_of(t), shown)]
        removed = [request.pop(name) for name in list(request) if not _FIELDS.fullmatch(name)]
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
    return part.get("type") == "url" or isinstance(part.get("file_id"), str)


def _defined_by(part: Mapping[str, Any]) -> Any:
    """The tool that a block adds in mid-conversation. A reference is to one that was judged."""
    if not isinstance(tool := part.get("tool"), dict) or tool.get("type") in _REFERENCES:
        return None
    return tool.get("definition", tool)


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

"""OpenAI's Responses API, as far as the model proxy must read it."""

import json
import re
from collections.abc import Iterator, Mapping
from email.message import Message
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from ..calls.attribution import MAIN, Text
from ..outer.http import objects_in
from ..outer.model_proxy import Dialect, MayUse, Sender
from .threads import origin_of

# The program runs these itself, or they only search the request's own tools.
_LOCAL_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch", "tool_search")
# What the provider keeps may have tools of its own. Some servers search for the last two.
_LEFT_OUT = ("conversation", "previous_response_id", "plugins", "web_search_options")
_SEARCH = "web_search"


class Responses(Dialect):
    """See `Dialect`."""

    hosted = {  # noqa: RUF012
        "POST /alpha/search": _SEARCH,
        "POST /images/generations": "image_generation",
    }
    headers = re.compile(
        r"accept|user-agent|originator|version|(?:session|thread|conversation)[-_]id"
        r"|x-client-request-id|chatgpt-account-id|(?:x-)?(?:openai|codex|oai)-.+"
    )
    query = re.compile(r"(?:client_version=[\w.-]{1,40})?")
    routes = ("POST /responses", "POST /responses/compact", "GET /models", *hosted)

    def credentials(self, key: str) -> Mapping[str, str]:
        return {"authorization": f"Bearer {key}"}

    def sender(self, headers: Message, request: Mapping[str, Any]) -> Sender:
        origin = origin_of(request)
        agent = (origin.thread if origin.is_spawned else MAIN) if origin.thread else None
        return Sender(headers.get("session-id", ""), agent)

    def is_task(self, request: Mapping[str, Any]) -> bool:
        """Codex offers tools even for a title. A subagent has its parent's session."""
        return origin_of(request).source in ("user", "subagent")

    def texts(self, request: Mapping[str, Any]) -> Iterator[Text]:
        items = [{"text": request.get("instructions")}, *_input_of(request)]
        last = max((n for n, item in enumerate(items) if _is_the_models(item)), default=0)
        for number, item in enumerate(items):
            if _is_the_models(item) or "tools" in item:
                continue
            place = str(item.get("call_id") or item.get("id") or number)
            for part in objects_in(item):
                for text in (part.get("text"), part.get("output"), part.get("content")):
                    if isinstance(text, str):  # Code mode prints a command's result as JSON.
                        yield Text(place, re.sub(r"\\[nrt]", " ", text), 0 < number < last)

    def shown(self, request: Mapping[str, Any]) -> str:
        return json.dumps(request.get("commands") or request.get("prompt"), indent=1)

    def restrict(self, request: dict[str, Any], may_use: MayUse) -> bool:
        items = _input_of(request)
        read = [request.get("instructions"), *({**item, "tools": ()} for item in items)]
        if any(map(_is_fetched, objects_in(read))):
            raise FumehoodError(
                "the provider may fetch no URL or file for a request", Outcome.REFUSED
            )
        left_out = [name for name in _LEFT_OUT if name in request]
        left_out += ["prompt"] if isinstance(request.get("prompt"), dict) else []  # Not an image's.
        for name in left_out:
            del request[name]
        holders, is_changed = [request, *items], bool(left_out)
        while holders:
            if isinstance(tools := (holder := holders.pop()).get("tools"), list):
                kept = [t for t in tools if isinstance(t, dict) and _is_allowed(t, may_use)]
                holder["tools"], is_changed = kept, is_changed or len(kept) < len(tools)
                holders += kept
        if isinstance(choice := request.get("tool_choice"), dict) and is_changed:
            request["tool_choice"] = choice if choice.get("type") in _LOCAL_TOOLS else "auto"
        return is_changed


def _input_of(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    given = request.get("input")
    items = given if isinstance(given, list) else [given]
    return [item if isinstance(item, dict) else {"text": item} for item in items]


def _is_the_models(item: Mapping[str, Any]) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _is_fetched(part: Mapping[str, Any]) -> bool:
    urls = (value for name, value in part.items() if name.endswith("_url") and value is not None)
    return bool(part.get("file_id")) or any(not str(url).startswith("data:") for url in urls)


def _is_allowed(tool: Mapping[str, Any], may_use: MayUse) -> bool:
    """A hosted tool is offered with every request, so there is nothing to ask about yet."""
    kind = re.sub(r"[^a-z0-9_]", "_", str(tool.get("type")).lower())[:64]
    if tool.get("type") in _LOCAL_TOOLS:
        return True
    return may_use(_SEARCH if kind.startswith(_SEARCH) else kind, None)


def scripted_reply(item: Mapping[str, Any]) -> bytes:
    """The event stream of a response that has this one item."""
    events = (
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "scripted"}},
    )
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

"""Turns what a server lists and answers into tools, text and images.

Each tool and each block of content is read alone, so a malformed one costs no other.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.images import image_of
from fumehood.runtime.result import Image

from .tool import LIST_RESOURCES, PROMPTS, READ_RESOURCE, Answer, McpTool

Json = dict[str, Any]
_MAX_DEPTH = 64
_TEXT = {"type": "string"}


def tool_of(server: str, listed: object) -> McpTool:
    fields = listed if isinstance(listed, dict) else {}
    name, text = fields.get("name"), fields.get("description") or ""
    schema = fields.get("inputSchema") or {}
    if not (isinstance(name, str) and isinstance(text, str) and isinstance(schema, dict)):
        problem = "it is not in the protocol's form"
    elif _is_deeper(schema, _MAX_DEPTH):
        problem = f"its schema is nested more than {_MAX_DEPTH} deep"
    else:
        return McpTool(server, name, text, {"type": "object"} | schema)
    return McpTool(server, name if isinstance(name, str) else "?", "", {}, problem)


def prompt_of(server: str, listed: Json) -> McpTool:
    schema = {"type": "object", "arguments": listed.get("arguments", [])}
    text = listed.get("description", "")
    return McpTool(server, PROMPTS + listed["name"], text, schema, kind="prompt")


def resource_tools(server: str) -> list[McpTool]:
    """Their text is fumehood's own."""
    listing = "List this server's resources, or with `templates` the patterns of their URIs."
    options = {"type": "object", "properties": {"templates": {"type": "boolean"}, "cursor": _TEXT}}
    uri = {"type": "object", "properties": {"uri": _TEXT}, "required": ["uri"]}
    return [
        McpTool(server, LIST_RESOURCES, listing, options, kind="resource"),
        McpTool(
            server, READ_RESOURCE, "Read one of this server's resources.", uri, kind="resource"
        ),
    ]


def _is_deeper(value: object, depth: int) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(part, depth - 1) for part in parts)


def answer_of(whole: Json) -> Answer:
    """Of a tool, a prompt or a resource. The SDK has validated `whole`."""
    texts, images = list[str](), list[Image]()
    for part in (part for block in _blocks(whole) for part in _parts(block)):
        if isinstance(part, str):
            texts.append(part)
        else:
            images.append(part)
    if (data := whole.get("structuredContent")) is not None and not _is_said(data, texts):
        texts.append(json.dumps(data, ensure_ascii=False))
    return Answer("\n".join(texts), bool(whole.get("isError")), whole, tuple(images))


def _blocks(whole: Json) -> Iterator[Json]:
    yield from whole.get("content", ())
    yield from ({"type": "resource", "resource": one} for one in whole.get("contents", ()))
    for message in whole.get("messages", ()):
        if message["role"] != "user":
            yield {"type": "text", "text": "[the assistant says:]"}
        yield message["content"]


def _parts(block: Mapping[str, Any]) -> Iterator[str | Image]:
    match block:
        case {"type": "text", "text": text} | {"type": "resource", "resource": {"text": text}}:
            yield text
        case {"type": "image", "data": data}:
            yield from _image(data, "the image")
        case {"type": "resource", "resource": {"blob": data, "uri": uri}}:
            yield from _image(data, uri)
        case {"type": "resource_link", "uri": uri}:
            about = "".join(f": {block[key]}" for key in ("name", "description") if key in block)
            yield f"[a link to {uri}{about}]"
        case _:
            yield f"[{block['type']} content, which is not passed on]"


def _image(data: str, name: str) -> Iterator[str | Image]:
    try:
        image = image_of(base64.b64decode(data), name)
    except FumehoodError as error:
        yield f"[not passed on: {error}]"
    except ValueError:
        yield f"[not passed on: {name} is not base64]"
    else:
        yield from (f"[{image.media_type}, {len(image.data):,} bytes]", image)


def _is_said(data: object, texts: list[str]) -> bool:
    """Servers should repeat it as text. Python's SDK puts what is no object under `result`."""
    values = [_parsed(text) for text in texts]
    is_wrapped = isinstance(data, dict) and list(data) == ["result"] and bool(texts)
    inner = data["result"] if is_wrapped and isinstance(data, dict) else data
    return data in values or (bool(texts) and inner in (texts, values, *texts, *values))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text

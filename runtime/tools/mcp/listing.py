"""Asks a server what it has: tools, instructions, prompts and resources."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

import anyio
from mcp import Client, MCPError, types
from pydantic import BaseModel, TypeAdapter

from .content import Json, prompt_of, resource_tools, tool_of
from .tool import MAX_TOOLS, McpTool

_OTHERS_SECONDS = 10
_BLOCK = TypeAdapter[Any](types.ContentBlock)


def plain(message: BaseModel) -> Json:
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)


class Lister:
    """The SDK refuses a whole message for one malformed part, so `middleware` takes those out."""

    def __init__(self, server: str) -> None:
        self._server, self._page = server, list[McpTool]()

    async def middleware(self, message: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
        result = await call_next(message)
        match message.method, result:
            case "tools/list", {"tools": list(listed)}:
                self._page = [tool_of(self._server, one) for one in listed[: MAX_TOOLS + 1]]
                # From 2026-07-28, the SDK reads in a schema which arguments also go in headers.
                usable = (t for t in self._page if not (t.problem or t.defect))
                tools = [{"name": t.name, "inputSchema": _properties(t)} for t in usable]
                return result | {"tools": tools}
            case "tools/call", {"content": list(blocks)}:
                return result | {"content": [_valid(block) for block in blocks]}
            case "tools/call", {"structuredContent": _}:
                return result | {"content": []}
        return result

    async def everything(self, client: Client) -> list[McpTool]:
        found, has = await self._tools(client), client.server_capabilities
        if text := client.instructions:
            name, schema = "server/instructions", {"type": "object"}
            found.append(McpTool(self._server, name, text, schema, kind="instructions"))
        with _optional():
            if has.resources is not None and await _has_resources(client):
                found += resource_tools(self._server)
        with _optional():
            prompts, cursor = list[types.Prompt](), None
            for _ in range(MAX_TOOLS if has.prompts is not None else 0):
                page = await client.list_prompts(cursor=cursor)
                prompts += page.prompts
                if not (cursor := page.next_cursor) or len(prompts) >= MAX_TOOLS:
                    break
            found += [prompt_of(self._server, plain(one)) for one in prompts[:MAX_TOOLS]]
        return found

    async def _tools(self, client: Client) -> list[McpTool]:
        found, cursors, cursor = list[McpTool](), set[str](), None
        for _ in range(MAX_TOOLS if client.server_capabilities.tools is not None else 0):
            page = await client.list_tools(cursor=cursor)
            kept, why = {tool.name for tool in page.tools}, "its `x-mcp-header` is not valid"
            found += [
                t if t.name in kept else replace(t, problem=t.problem or t.defect or why)
                for t in self._page
            ]
            if len(found) > MAX_TOOLS:
                why = f"it and the rest are past the limit of {MAX_TOOLS} tools"
                return [*found[:MAX_TOOLS], replace(found[MAX_TOOLS], problem=why)]
            if not (cursor := page.next_cursor) or cursor in cursors:
                break
            cursors.add(cursor)
        return found


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """A server's tools work even if its other lists fail."""
    with contextlib.suppress(MCPError, ValueError), anyio.move_on_after(_OTHERS_SECONDS):
        yield


async def _has_resources(client: Client) -> bool:
    """Many servers declare them, and have none."""
    with contextlib.suppress(MCPError):
        if (await client.list_resources()).resources:
            return True
    return bool((await client.list_resource_templates()).resource_templates)


def _properties(tool: McpTool) -> Json:
    given = tool.schema.get("properties")
    pairs = given.items() if isinstance(given, dict) else ()
    return {"type": "object", "properties": {k: v for k, v in pairs if isinstance(v, dict)}}


def _valid(block: object) -> object:
    try:
        return plain(_BLOCK.validate_python(block, by_name=False))
    except ValueError:
        return {"type": "text", "text": "[content that is not in the protocol's form]"}

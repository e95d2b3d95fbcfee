"""A synchronous wrapper around the MCP SDK's client."""

import contextlib
import json
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, wait
from importlib.metadata import version
from typing import Any, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import BaseModel

from .entry import Entry
from .process import START_SECONDS, ServerProcess, TimeBudget
from .tool import MAX_TOOLS, PROMPTS, READ_RESOURCE, Answer, McpTool, ServerError
from .transports import open_transport

T = TypeVar("T")
_CLOSE_SECONDS = 1


class SyncClient:
    """The connection to one running server. The SDK runs on an event loop in another thread."""

    def __init__(self, server: str, entry: Entry, process: ServerProcess, all_kinds: bool) -> None:
        # With no handler, the SDK's log messages would put a server's text on the terminal.
        for logger in map(logging.getLogger, ("mcp", "client")):
            logger.handlers = logger.handlers or [logging.NullHandler()]
        self._server, self._process, self._status = server, process, 0
        self._has_changed, self._all_kinds = False, all_kinds
        self._client: Client | None = None
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._ready, self._closing = (self._portal.call(anyio.Event) for _ in range(2))
        self._connection = self._portal.start_task_soon(self._stay_connected, entry)
        # List the tools at once, so that this server does not wait behind an unresponsive one.
        self._first_listing: Future[list[McpTool]] | None = self._begin(self._list)

    @property
    def needs_listing(self) -> bool:
        """Whether its tools have not been listed yet, or it has announced a change to them."""
        return self._first_listing is not None or self._has_changed

    async def _stay_connected(self, entry: Entry) -> None:
        try:
            async with Client(
                open_transport(entry, self._process.socket, self._on_notification, self._on_status),
                client_info=types.Implementation(name="fumehood", version=version("fumehood")),
                mode="legacy" if entry.type == "sse" else "auto",
                validate_tool_results=False,  # That would run the server's schema in this process.
                cache=None,
            ) as self._client:
                self._ready.set()
                await self._closing.wait()
        finally:
            self._ready.set()

    def _on_notification(self, method: str) -> None:
        self._has_changed |= method == "notifications/tools/list_changed"

    def _on_status(self, status: int) -> None:
        self._status = status

    def close(self) -> None:
        with self._stack:
            self._portal.call(self._closing.set)
            wait([self._connection], _CLOSE_SECONDS if self._client else 0)
            self._portal.call(self._portal.stop, True)

    def tools(self, budget: TimeBudget | None = None) -> list[McpTool]:
        listing, self._first_listing = self._first_listing, None
        if listing is None:
            self._has_changed, listing = False, self._begin(self._list)
        return self._finish(listing, budget or TimeBudget(START_SECONDS))

    async def _list(self, client: Client) -> list[McpTool]:
        listed, server = await _list_tools(client), self._server
        tools = [McpTool(server, t.name, t.description or "", t.input_schema) for t in listed]
        return tools + (await _list_others(client, server) if self._all_kinds else [])

    def resources(self, *, templates: bool) -> dict[str, Any]:
        """The first page."""

        async def listing(client: Client) -> dict[str, Any]:
            method = client.list_resource_templates if templates else client.list_resources
            return _plain(await method())

        return self._finish(self._begin(listing), TimeBudget(START_SECONDS))

    def call(self, tool: McpTool, arguments: Mapping[str, Any], seconds: float) -> Answer:
        async def call(client: Client) -> Answer:
            try:
                if tool.kind == "prompt":
                    name = tool.name.removeprefix(PROMPTS)
                    return Answer("", False, _plain(await client.get_prompt(name, {**arguments})))
                if tool.kind == "resource":
                    return Answer("", False, _plain(await client.read_resource(arguments["uri"])))
                result = await client.call_tool(tool.name, dict(arguments))
            except MCPError as error:
                if isinstance(error, ConnectionClosedError) or self._status >= 400:
                    raise
                return Answer(error.message, True, {})
            return Answer("\n".join(_texts(result)), result.is_error, _plain(result))

        return self._finish(self._begin(call), TimeBudget(seconds))

    def _begin(self, work: Callable[[Client], Awaitable[T]]) -> Future[T]:
        async def when_ready() -> T:
            await self._ready.wait()
            if self._client is None:
                raise ServerError("it did not answer")
            return await work(self._client)

        return self._portal.start_task_soon(when_ready)

    def _finish(self, future: Future[T], budget: TimeBudget) -> T:
        try:
            return self._process.wait_for(future, budget)
        except TimeoutError:
            message = f"it gave no answer in {budget.seconds:g} seconds"
            raise ServerError(message, timed_out=True) from None
        except (Exception, CancelledError) as error:  # Whatever a server can make the SDK raise.
            if not future.done():
                raise
            raise ServerError(self._cause(error)) from None
        finally:
            future.cancel()

    def _cause(self, error: BaseException) -> str:
        if self._status >= 400:
            return f"it answered with HTTP status {self._status}"
        if isinstance(error, ConnectionClosedError) or self._client is None:
            error = (wait([self._connection], 0.2).done and self._connection.exception()) or error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            return str(error.__cause__ or "it has ended")
        is_malformed = isinstance(error, ValueError)
        return "its answer is not in the protocol's form" if is_malformed else str(error)


async def _list_tools(client: Client) -> list[types.Tool]:
    found, cursor = list[types.Tool](), None
    for _ in range(MAX_TOOLS if client.server_capabilities.tools is not None else 0):
        page = await client.list_tools(cursor=cursor)
        found, cursor = found + page.tools, page.next_cursor
        if len(found) > MAX_TOOLS:
            break
        if not cursor:
            return found
    if found or cursor:
        raise ServerError(f"it has more than {MAX_TOOLS} tools")
    return found


async def _list_others(client: Client, server: str) -> list[McpTool]:
    found, has, schema = list[McpTool](), client.server_capabilities, {"type": "object"}
    if text := client.instructions:
        found.append(McpTool(server, "server/instructions", text, schema, kind="instructions"))
    if has.resources is not None:
        found.append(McpTool(server, READ_RESOURCE, "", schema, kind="resource"))
    with contextlib.suppress(MCPError):
        for one in (await client.list_prompts()).prompts if has.prompts is not None else ():
            name, arguments = PROMPTS + one.name, {"arguments": _plain(one).get("arguments", [])}
            described = (one.description or "", schema | arguments)
            found.append(McpTool(server, name, *described, kind="prompt"))
    return found[:MAX_TOOLS]


def _plain(message: BaseModel) -> dict[str, Any]:
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)


def _texts(result: types.CallToolResult) -> Iterator[str]:
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                yield text
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                yield text
            case types.ResourceLink(uri=uri):
                yield f"[a link to {uri}]"
            case _:
                yield f"[{block.type} content, which is not passed on]"
    if result.structured_content is not None and not result.content:
        yield json.dumps(result.structured_content, ensure_ascii=False)

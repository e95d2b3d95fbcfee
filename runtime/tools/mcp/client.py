"""A synchronous wrapper around the MCP SDK's client."""

import contextlib
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError, Future, wait
from importlib.metadata import version
from typing import Any, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from .content import Json, answer_of
from .entry import Entry
from .listing import Lister, plain
from .login.stored import Login
from .process import START_SECONDS, ServerProcess, TimeBudget
from .tool import LIST_RESOURCES, PROMPTS, Answer, McpTool, ServerError
from .transports import Link, open_link

T = TypeVar("T")
_CLOSE_SECONDS = 1
_WRONG_TRANSPORT = (400, 404, 405)


class SyncClient:
    """The connection to one running server. The SDK runs on an event loop in another thread."""

    def __init__(
        self, server: str, entry: Entry, process: ServerProcess, login: Login | None
    ) -> None:
        # With no handler, the SDK's log messages would put a server's text on the terminal.
        for logger in map(logging.getLogger, ("mcp", "client")):
            logger.handlers = logger.handlers or [logging.NullHandler()]
        self._lister, self._process, self._status = Lister(server), process, 0
        self._has_changed = False
        self._client: Client | None = None
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._ready, self._closing = (self._portal.call(anyio.Event) for _ in range(2))
        self._connection = self._portal.start_task_soon(self._stay_connected, entry, login)
        # List the tools at once, so that this server does not wait behind an unresponsive one.
        self._first_listing: Future[list[McpTool]] | None = self._begin(self._lister.everything)

    @property
    def needs_listing(self) -> bool:
        """Whether its tools have not been listed yet, or it has announced a change to them."""
        return self._first_listing is not None or self._has_changed

    async def _stay_connected(self, entry: Entry, login: Login | None) -> None:
        events = self._on_notification, self._on_status
        try:
            async with open_link(entry, self._process.socket, login, *events) as link:
                await self._negotiate(entry, link)
        finally:
            self._ready.set()

    async def _negotiate(self, entry: Entry, link: Link) -> None:
        """`initialize` goes first: a newer server refuses it, but `discover` kills an older one."""
        if entry.type != "sse":
            for mode in ("legacy", "auto"):
                try:
                    await self._serve(link.transport(), mode)
                    return
                except Exception as error:
                    cause = _innermost(error)
                    if self._client or self._status in (401, 403) or not _is_refusal(cause):
                        raise
                    refusal = error
            if entry.type or self._status not in _WRONG_TRANSPORT:
                raise refusal
        await self._serve(link.transport(sse=True), "legacy")

    async def _serve(self, transport: Any, mode: str) -> None:
        async with (
            Client(
                transport,
                client_info=types.Implementation(name="fumehood", version=version("fumehood")),
                mode=mode,
                middleware=[self._lister.middleware],
                validate_tool_results=False,  # That would run the server's schema in this process.
                cache=None,
            ) as self._client,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_subscribe, self._client)
            self._ready.set()
            await self._closing.wait()
            tasks.cancel_scope.cancel()

    def _on_notification(self, method: str) -> None:
        self._has_changed |= method.endswith("/list_changed")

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
            self._has_changed, listing = False, self._begin(self._lister.everything)
        return self._finish(listing, budget or TimeBudget(START_SECONDS))

    def resources(self, options: Mapping[str, Any]) -> Json:
        listing = self._begin(lambda client: _resources(client, options))
        return self._finish(listing, TimeBudget(START_SECONDS))

    def call(self, tool: McpTool, arguments: Mapping[str, Any], seconds: float) -> Answer:
        async def call(client: Client) -> Answer:
            try:
                if tool.kind == "prompt":
                    name, texts = tool.name.removeprefix(PROMPTS), _as_texts(arguments)
                    return answer_of(plain(await client.get_prompt(name, texts)))
                if tool.kind == "resource" and tool.name == LIST_RESOURCES:
                    page = await _resources(client, arguments)
                    return Answer(json.dumps(page, ensure_ascii=False), False, page)
                if tool.kind == "resource":
                    if not isinstance(uri := arguments.get("uri"), str):
                        return Answer("It needs a `uri`.", True, {})
                    return answer_of(plain(await client.read_resource(uri)))
                return answer_of(plain(await client.call_tool(tool.name, dict(arguments))))
            except MCPError as error:
                if isinstance(error, ConnectionClosedError) or self._status >= 400:
                    raise
                return Answer(error.message, True, {})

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
            raise ServerError(self._cause(error), needs_login=self._status == 401) from None
        finally:
            future.cancel()

    def _cause(self, error: BaseException) -> str:
        if self._status >= 400:
            return f"it answered with HTTP status {self._status}"
        if isinstance(error, ConnectionClosedError) or self._client is None:
            error = (wait([self._connection], 0.2).done and self._connection.exception()) or error
        if isinstance(error := _innermost(error), ConnectionClosedError):
            return str(error.__cause__ or "it has ended")
        is_malformed = isinstance(error, ValueError)
        return "its answer is not in the protocol's form" if is_malformed else str(error)


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)


async def _subscribe(client: Client) -> None:
    """From 2026-07-28, changes are announced only on request. The transport takes the events."""
    has = client.server_capabilities
    tools, prompts, resources = (
        bool(kind and kind.list_changed) for kind in (has.tools, has.prompts, has.resources)
    )
    with contextlib.suppress(Exception):  # An older server, or whatever a newer one answers.
        if tools or prompts or resources:
            async with client.listen(
                tools_list_changed=tools,
                prompts_list_changed=prompts,
                resources_list_changed=resources,
            ):
                await anyio.sleep_forever()


async def _resources(client: Client, options: Mapping[str, Any]) -> Json:
    """One page."""
    method = client.list_resource_templates if options.get("templates") else client.list_resources
    page = plain(await method(cursor=str(options.get("cursor") or "") or None))
    return {k: page[k] for k in ("resources", "resourceTemplates", "nextCursor") if k in page}


def _as_texts(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}

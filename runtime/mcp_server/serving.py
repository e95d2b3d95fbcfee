"""`fumehood mcp`: serves a conversation over MCP on stdin and stdout.

Guarantees: an answer is taken only from the reply to an elicitation, never from a tool's arguments;
and it counts only for the question that the elicitation showed.
"""

import asyncio
import contextlib
import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.agent import format_result
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.reporting.egress_record import ASKED
from fumehood.runtime.result import Result

from .request_thread import ElicitationForm, RequestThread
from .tools import ServedTools

MAX_REQUESTS = 16
_KEPT_PAUSED = 32  # A client may never resume a paused request.
_SHUTDOWN_SECONDS = 10
_FOR_THE_USER = (
    "Only the user may answer, with `fumehood approvals` in a terminal of their own. Tell them "
    "so. Never run that command for them."
)

Context = ServerRequestContext[Any]
Reply = types.CallToolResult | types.InputRequiredResult


def serve_mcp(
    conversation: Conversation, *, timeout: float | None = None, elicit: bool = True
) -> None:
    """Serve on standard input and output, until the client leaves. `timeout` binds each call.

    The conversation's `ask` is not used: a question goes to the queue and, with `elicit`, to the
    client's user.
    """
    if timeout is not None and not 0 < timeout < float("inf"):
        raise FumehoodError("a time limit must be a number of seconds above 0")
    handler = _Handler(ServedTools(conversation.gate, timeout, _note), elicit)
    ended = Future[None]()

    def run() -> None:
        try:
            ended.set_result(asyncio.run(handler.run()))
        except BaseException as error:
            ended.set_exception(error)

    # A read of stdin cannot be interrupted, so it must not be on the thread that takes signals.
    threading.Thread(target=run, daemon=True).start()
    try:
        ended.result()
    except* BrokenPipeError:
        pass  # The client has left.
    finally:
        handler.stop()


def _note(sentence: str) -> None:
    print(f"fumehood: {shortened(sentence, 600)}", file=sys.stderr)


@frozen
class _Request:
    name: str
    arguments: dict[str, Any]
    thread: RequestThread
    changed: asyncio.Event


class _Handler:
    def __init__(self, tools: ServedTools, elicits: bool) -> None:
        self._tools, self._elicits = tools, elicits
        self._threads: list[RequestThread] = []
        self._is_stopped = False
        self._paused: dict[str, tuple[_Request, ElicitationForm]] = {}
        """From 2026 on, a server asks by a reply, and the client then makes its request again."""

    async def run(self) -> None:
        server: Server[Any] = Server(
            "fumehood",
            version=version("fumehood"),
            instructions=_utf8(self._tools.instructions),
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    def stop(self) -> None:
        self._is_stopped = True
        for thread in self._threads:
            thread.cancel()
        wait([thread.result for thread in self._threads], _SHUTDOWN_SECONDS)

    async def _list(self, _: Context, __: object) -> types.ListToolsResult:
        try:
            offers = await asyncio.to_thread(explained()(self._tools.listed))
        except FumehoodError as error:
            raise MCPError(types.INTERNAL_ERROR, error.result.summary()) from None
        tools = [
            types.Tool(name=o.name, description=_utf8(o.description), input_schema={**o.schema})
            for o in offers
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> Reply:
        request = self._resume(params) if params.request_state else self._begin(context, params)
        thread = request.thread
        try:
            while not thread.result.done():
                if (form := thread.form) is None or form.answer.done():
                    await request.changed.wait()
                    request.changed.clear()
                elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return self._pause(request, form)
                else:
                    await _elicit(context, form)
        except BaseException:
            thread.cancel()
            raise
        return _reply(request.name, thread.result.result(), self._tools.redact)

    def _begin(self, context: Context, params: types.CallToolRequestParams) -> _Request:
        self._threads = [thread for thread in self._threads if not thread.result.done()]
        paused = {request.thread for request, _ in self._paused.values()}
        if len(set(self._threads) - paused) >= MAX_REQUESTS or self._is_stopped:
            raise MCPError(types.INVALID_REQUEST, f"{MAX_REQUESTS} calls may run at once")
        tools, name, arguments = self._tools, params.name, params.arguments or {}
        changed = asyncio.Event()
        thread = RequestThread(
            lambda ask, stop: tools.call(tools.offers(ask, stop), name, arguments),
            _from_any_thread(changed.set),
            self._elicits and _supports_forms(context),
        )
        self._threads.append(thread)
        return _Request(name, arguments, thread, changed)

    def _pause(self, request: _Request, form: ElicitationForm) -> types.InputRequiredResult:
        self._paused[token := secrets.token_hex(16)] = request, form
        if len(self._paused) > _KEPT_PAUSED:
            self._paused.pop(next(iter(self._paused)))[1].fill(None)
        params = types.ElicitRequestFormParams(message=form.message, requested_schema=form.schema)
        asked = types.ElicitRequest(params=params)
        return types.InputRequiredResult(input_requests={"answer": asked}, request_state=token)

    def _resume(self, params: types.CallToolRequestParams) -> _Request:
        request, form = self._paused.get(token := params.request_state or "", (None, None))
        repeated = (params.name, params.arguments or {})
        if request is None or form is None or (request.name, request.arguments) != repeated:
            raise MCPError(types.INVALID_PARAMS, "no such call is waiting for an answer")
        del self._paused[token]
        form.fill(_content((params.input_responses or {}).get("answer")))
        return request


async def _elicit(context: Context, form: ElicitationForm) -> None:
    """The form is withdrawn if its question is answered elsewhere."""

    async def ask() -> None:
        reply = None
        with contextlib.suppress(MCPError, ValueError):
            reply = await context.session.elicit_form(form.message, form.schema, context.request_id)
        form.fill(_content(reply))

    asking, answered = asyncio.create_task(ask()), asyncio.Event()
    wake = _from_any_thread(answered.set)
    form.answer.add_done_callback(lambda _: wake())
    asking.add_done_callback(lambda _: form.fill(None))
    try:
        await answered.wait()
    finally:
        asking.cancel()


def _from_any_thread(action: Callable[[], None]) -> Callable[[], None]:
    loop = asyncio.get_running_loop()

    def schedule() -> None:
        with contextlib.suppress(RuntimeError):  # The client has left, and the loop is closed.
            loop.call_soon_threadsafe(action)

    return schedule


def _supports_forms(context: Context) -> bool:
    wanted = types.ElicitationCapability(form=types.FormElicitationCapability())
    return context.session.check_client_capability(types.ClientCapabilities(elicitation=wanted))


def _content(reply: object) -> dict[str, Any] | None:
    if isinstance(reply, types.ElicitResult) and reply.action == "accept":
        return reply.content
    return None


def _reply(tool: str, result: Result, redact: Callable[[str], str] = str) -> types.CallToolResult:
    """The model may have a shell outside the sandbox, so it is not told how to approve."""
    hints = tuple(hint for hint in result.hints if "fumehood approvals" not in hint[1])
    denials = tuple(
        replace(d, fix=ASKED) if "fumehood approvals" in d.fix else d for d in result.denials
    )
    plain = replace(result, hints=hints, denials=denials)
    if tool == "use_skill" and result.stdout:  # A skill's instructions must not be truncated.
        text = f"{result.stdout.decode()}\n\n{plain.summary()}".strip()
    else:
        text = format_result(plain)
    if plain != result:
        text += f"\n{_FOR_THE_USER}"
    content: list[types.ContentBlock] = [types.TextContent(text=redact(text))]
    return types.CallToolResult(content=content, is_error=result.exit_code != 0)


def _utf8(text: str) -> str:
    return text.encode(errors="replace").decode()

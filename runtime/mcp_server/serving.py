"""`fumehood mcp`: serves a conversation over MCP on stdin and stdout.

Guarantees: an answer is taken only from the reply to an elicitation, never from a tool's arguments;
and it counts only for the question that the elicitation showed.
"""

import io
import os
import secrets
import sys
import threading
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from importlib.metadata import version

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.agent import format_result
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.reporting.egress_record import ASKED
from fumehood.runtime.result import Result

from . import wire
from .request_thread import ElicitationForm, RequestThread
from .tools import ServedTools
from .wire import Client, Json, ProtocolError, Wire, object_at

MAX_REQUESTS = 16
_KEPT_PAUSED = 32  # A client may never resume a paused request.
_SHUTDOWN_SECONDS = 10
_FOR_THE_USER = (
    "Only the user may answer, with `fumehood approvals` in a terminal of their own. Tell them "
    "so. Never run that command for them."
)


def serve_mcp(
    conversation: Conversation, *, timeout: float | None = None, elicit: bool = True
) -> None:
    """Serve on standard input and output, until the client leaves. `timeout` binds each call.

    The conversation's `ask` is not used: a question goes to the queue and, with `elicit`, to the
    client's user.
    """
    if timeout is not None and not 0 < timeout < float("inf"):
        raise FumehoodError("a time limit must be a number of seconds above 0")
    # Files of its own: at exit, Python would wait for a thread that holds `sys.stdin`.
    streams = Wire(io.BufferedReader(io.FileIO(os.dup(0))), io.FileIO(os.dup(1), "w"))
    handler = _Handler(ServedTools(conversation.gate, timeout, _note), elicit, streams)
    ended = Future[None]()

    def run() -> None:
        try:
            handler.run()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    # A read of stdin cannot be interrupted, so it must not be on the thread that takes signals.
    threading.Thread(target=run, daemon=True).start()
    try:
        ended.result()
    finally:
        handler.stop()


def _note(sentence: str) -> None:
    print(f"fumehood: {shortened(sentence, 600)}", file=sys.stderr)


@frozen
class _Request:
    name: str
    arguments: Json
    thread: RequestThread
    changed: threading.Event


class _Handler:
    """One thread reads and starts requests. Each tool call is then followed on a thread."""

    def __init__(self, tools: ServedTools, elicits: bool, streams: Wire) -> None:
        self._tools, self._elicits, self._wire = tools, elicits, streams
        self._about = {"name": "fumehood", "version": version("fumehood")}
        self._client, self._is_stopped, self._lock = Client(), False, threading.Lock()
        self._threads: list[RequestThread] = []
        self._running: dict[str, _Request] = {}  # By the id of the client's request.
        self._elicited: dict[str, ElicitationForm] = {}  # By the id of ours.
        self._paused: dict[str, tuple[_Request, ElicitationForm]] = {}
        """From 2026 on, a server asks by a reply, and the client then makes its request again."""

    def run(self) -> None:
        for message in self._wire.messages():
            key, method, params = (
                message.get("id"),
                message.get("method"),
                object_at(message, "params"),
            )
            if method is None:
                if form := self._elicited.pop(str(key), None):
                    form.fill(_content(message.get("result")))
            elif method == "notifications/cancelled":
                if request := self._running.pop(repr(params.get("requestId")), None):
                    request.thread.cancel()
            elif key is not None:
                try:
                    self._take(key, str(method), params)
                except ProtocolError as error:
                    self._wire.send(id=key, error=error.error)

    def stop(self) -> None:
        self._is_stopped = True
        self._running.clear()
        for thread in self._threads:
            thread.cancel()
        wait([thread.result for thread in self._threads], _SHUTDOWN_SECONDS)

    def _take(self, key: object, method: str, params: Json) -> None:
        client = Client.behind(params) or self._client
        offer = {"capabilities": {"tools": {}}, "instructions": self._tools.instructions}
        uncached = {"cacheScope": "private", "ttlMs": 0} if client.is_stateless else {}
        match method:
            case "initialize":
                info, has = (object_at(params, name) for name in ("clientInfo", "capabilities"))
                self._client, known = (
                    Client.of(info, has, is_stateless=False),
                    wire.HANDSHAKE_VERSIONS,
                )
                agreed = given if (given := params.get("protocolVersion")) in known else known[-1]
                self._answer(
                    key, self._client, protocolVersion=agreed, serverInfo=self._about, **offer
                )
            case "server/discover" if client.is_stateless:
                versions = [wire.STATELESS_VERSION]
                self._answer(key, client, supportedVersions=versions, **offer, **uncached)
            case "ping":
                self._answer(key, client)
            case "tools/list":
                self._answer(key, client, tools=self._list(), **uncached)
            case "tools/call":
                with self._lock:
                    start = self._resume if params.get("requestState") else self._begin
                    request = self._running[repr(key)] = start(client, params)
                threading.Thread(
                    target=self._follow, args=(key, client, request), daemon=True
                ).start()
            case _:
                raise ProtocolError(wire.NO_METHOD, "Method not found")

    def _answer(self, key: object, client: Client, /, **result: object) -> None:
        more = {"resultType": "complete", "_meta": {f"{wire.META}serverInfo": self._about}}
        self._wire.send(id=key, result=more | result if client.is_stateless else result)

    def _list(self) -> list[Json]:
        try:
            offers = explained()(self._tools.listed)()
        except FumehoodError as error:
            raise ProtocolError(wire.FAILED, error.result.summary()) from None
        return [
            {"name": o.name, "description": o.description, "inputSchema": {**o.schema}}
            for o in offers
        ]

    def _begin(self, client: Client, params: Json) -> _Request:
        tools, name, arguments = self._tools, params.get("name"), params.get("arguments") or {}
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ProtocolError(
                wire.BAD_PARAMS, "a call has a `name`, and an object of `arguments`"
            )
        self._threads = [thread for thread in self._threads if not thread.result.done()]
        paused = {request.thread for request, _ in self._paused.values()}
        if len(set(self._threads) - paused) >= MAX_REQUESTS or self._is_stopped:
            raise ProtocolError(wire.INVALID, f"{MAX_REQUESTS} calls may run at once")
        changed = threading.Event()
        thread = RequestThread(
            lambda ask, stop: tools.call(tools.offers(ask, stop), name, arguments),
            changed.set,
            client.name if self._elicits and client.has_forms else None,
        )
        self._threads.append(thread)
        return _Request(name, arguments, thread, changed)

    def _resume(self, _: Client, params: Json) -> _Request:
        request, form = self._paused.get(token := str(params["requestState"]), (None, None))
        repeated = (params.get("name"), params.get("arguments") or {})
        if request is None or form is None or (request.name, request.arguments) != repeated:
            raise ProtocolError(wire.BAD_PARAMS, "no such call is waiting for an answer")
        del self._paused[token]
        form.fill(_content(object_at(params, "inputResponses", "answer")))
        return request

    def _follow(self, key: object, client: Client, request: _Request) -> None:
        thread, paused = request.thread, None
        while not (paused or thread.result.done()):
            if (form := thread.form) is None or form.answer.done():
                request.changed.wait()
                request.changed.clear()
            elif client.is_stateless:
                paused = self._pause(request, form)
            else:
                self._elicit(form)
        if self._running.pop(repr(key), None) is None:  # It was cancelled.
            return
        if paused:
            self._answer(key, client, **paused)
        elif error := thread.result.exception():
            why = f"fumehood: this failed ({type(error).__name__})."
            self._wire.send(id=key, error=ProtocolError(wire.FAILED, why).error)
        else:
            self._answer(
                key, client, **_reply(request.name, thread.result.result(), self._tools.redact)
            )

    def _pause(self, request: _Request, form: ElicitationForm) -> Json:
        with self._lock:
            self._paused[token := secrets.token_hex(16)] = request, form
            if len(self._paused) > _KEPT_PAUSED:
                self._paused.pop(next(iter(self._paused)))[1].fill(None)
        asked = {"answer": _elicitation(form)}
        return {"resultType": "input_required", "inputRequests": asked, "requestState": token}

    def _elicit(self, form: ElicitationForm) -> None:
        """The form is withdrawn if its question is answered elsewhere."""
        self._elicited[token := secrets.token_hex(16)] = form
        self._wire.send(id=token, **_elicitation(form))
        wait([form.answer])
        if self._elicited.pop(token, None):
            self._wire.send(method="notifications/cancelled", params={"requestId": token})


def _elicitation(form: ElicitationForm) -> Json:
    params = {"mode": "form", "message": form.message, "requestedSchema": form.schema}
    return {"method": "elicitation/create", "params": params}


def _content(reply: object) -> Json | None:
    return object_at(reply, "content") if object_at(reply).get("action") == "accept" else None


def _reply(tool: str, result: Result, redact: Callable[[str], str] = str) -> Json:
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
    content = [{"type": "text", "text": redact(text)}]
    content += [
        {"type": "image", "mimeType": image.media_type, "data": b64encode(image.data).decode()}
        for image in result.images
    ]
    return {"content": content, "isError": result.exit_code != 0}

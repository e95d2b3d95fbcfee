"""Serves configured MCP servers to a wrapped program, each as a stdio server over a channel.

Guarantees: the program never has a server's entry; a server runs in a sandbox of its own, under
its caller's chain; each use is a call; and a description reaches the program only once approved.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.policy import Chain
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill
from fumehood.runtime.tools.mcp.session import ServerSession
from fumehood.runtime.tools.mcp.settings import MAX_SERVERS, McpServer, find_servers, parse_server
from fumehood.runtime.tools.mcp.tool import PROMPTS, READ_RESOURCE, Answer, McpTool, ServerError

from .calls.attribution import MAIN
from .outer.channels import Invocation
from .outer.http import parsed_object
from .program import Context

_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_MAX_MESSAGE, _MAX_WAITING = 2 << 20, 64
_KEPT_PROCESSES = 3  # Of one server. Each chain needs its own.
_INVALID, _NO_METHOD, _FAILED = -32600, -32601, -32603
_ON_A_COPY = "The files that this server writes are thrown away. Give it full paths."
Json = dict[str, Any]


class Declared(NamedTuple):
    """A server in a program's own settings. `settings` are as in `.mcp.json`."""

    name: str
    settings: object
    file: Path
    origin: str
    """`user`, `plugin` or `workspace`."""
    plugin: Skill | None = None


class McpServers:
    """`serve` is a channel's handler, whose one argument is among `names`.

    With `with_own`, the servers of fumehood's own `mcp.json` and plugins follow the declared ones.
    `agent_of` is given the `_meta` of a use.
    """

    def __init__(
        self,
        context: Context,
        declared: Iterable[Declared],
        *,
        with_own: bool = True,
        agent_of: Callable[[Mapping[str, Any]], str | None] = lambda _: None,
        lists_unasked: bool = False,
    ) -> None:
        self.context, self.agent_of, self.lists_unasked = context, agent_of, lists_unasked
        self.servers: dict[str, McpServer] = {}
        gate = context.gate
        every = [(d.name, replace(parse_server(*d[:4]), plugin=d.plugin)) for d in declared]
        own = find_servers(gate.root, gate.state.folder) if with_own else ()
        every += [(server.name, server) for server in own if server.origin != "workspace"]
        taken = set[str]()
        for name, server in sorted(every, key=lambda pair: pair[1].origin == "workspace"):
            if server.name not in taken and len(taken) < MAX_SERVERS:
                taken.add(server.name)
                try:
                    with explained():
                        self.servers |= {name: server} if self._is_usable(server) else {}
                except FumehoodError as error:
                    context.note(f"an MCP server is left out: {error}")

    @property
    def names(self) -> list[str]:
        return list(self.servers)

    def _is_usable(self, server: McpServer) -> bool:
        """A workspace raises no question by being opened."""
        if server.entry and server.problem:  # It is disabled, or fumehood itself.
            return False
        session = ServerSession(self.context.gate.asking(None), server)
        if server.origin != "workspace" or session.is_denied or not session.needs_approval:
            return not session.is_denied
        how = f'run `fumehood mcp tools {server.name}`, and answer "always"'
        if server.file != Path(self.context.gate.root, ".mcp.json"):
            how = "answer its question in `fumehood approvals` with `always`"
            with contextlib.suppress(FumehoodError), contextlib.closing(session):
                session.start()
                return True
        raise FumehoodError(f"the workspace's {server.name} needs your approval. To have it, {how}")

    def influence(self, name: str | None = None) -> None:
        """With `lists_unasked`: the model is about to read the resources' names."""
        for key, server in self.servers.items():
            self.context.gate.influence(server.subjects if name in (None, key) else ())

    def serve(self, invocation: Invocation) -> int:
        if (server := self.servers.get("".join(invocation.arguments))) is None:
            raise FumehoodError("there is no such MCP server")
        with contextlib.closing(_Connection(self, server, invocation)) as connection:
            for line in filter(bytes.strip, invocation.lines(_MAX_MESSAGE)):
                connection.take(parsed_object(line))
        return 0


class _Connection:
    """Its requests are served one at a time, as a `ServerSession` does."""

    def __init__(self, owner: McpServers, server: McpServer, invocation: Invocation) -> None:
        self._owner, self._server, self._invocation = owner, server, invocation
        self._context, self._redactor = owner.context, owner.context.gate.state.redactor
        self._worker, self._writing = ThreadPoolExecutor(1), threading.Lock()
        self._sessions: dict[Chain, ServerSession] = {}
        self._offered: list[McpTool] = []
        self._waiting: set[str] = set()
        self._current: str | None = None
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._worker.shutdown(cancel_futures=True)
        with contextlib.ExitStack() as stack:
            for session in self._sessions.values():
                stack.callback(session.close)

    def take(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params")
        params = params if isinstance(params, dict) else {}
        if method == "notifications/cancelled":
            self._waiting.discard(repr(params.get("requestId")))
        elif method is None or (key := message.get("id")) is None:
            return
        elif method == "ping":
            self._send(id=key, result={})
        elif len(self._waiting) >= _MAX_WAITING:
            self._send(id=key, error={"code": _INVALID, "message": "too many requests wait"})
        else:
            self._waiting.add(repr(key))
            self._worker.submit(self._answer, key, str(method), params)

    def _send(self, **message: object) -> None:
        with self._writing:
            self._invocation.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _gives_up(self) -> bool:
        is_cancelled = self._current is not None and self._current not in self._waiting
        return is_cancelled or self._is_closed or bool(self._invocation.stop.cause)

    def _answer(self, key: object, method: str, params: Json) -> None:
        self._current = repr(key)
        reply: Json = {"error": {"code": _FAILED, "message": "fumehood: this failed."}}
        try:
            with explained():
                if not self._gives_up() and (result := self._result(method, params)) is not None:
                    reply = {"result": self._redactor.json(result)}
                else:
                    reply = {"error": {"code": _NO_METHOD, "message": "Method not found"}}
        except FumehoodError as error:
            why = self._redactor.text(error.result.summary())
            reply = {"error": {"code": _FAILED, "message": why}}
            if method == "tools/call":
                reply = {"result": {"content": [_text(why)], "isError": True}}
        finally:  # Also on the `KeyboardInterrupt` by which a session gives up.
            is_wanted, self._current = not self._gives_up(), None
            self._waiting.discard(repr(key))
            if is_wanted:
                self._send(id=key, **reply)

    def _session(self, agent: str | None) -> ServerSession:
        gate = self._context.attribution.gate(agent)
        if (session := self._sessions.pop(chain := gate.chain(), None)) is None:
            gate = gate.with_asker(gate.asker.until(self._gives_up))
            session = ServerSession(gate, self._server)
        self._sessions[chain] = session
        if len(self._sessions) > _KEPT_PROCESSES:
            self._sessions.pop(next(iter(self._sessions))).close()
        return session

    def _of_kind(self, kind: str) -> Iterator[McpTool]:
        return (one for one in self._offered if one.kind == kind)

    def _result(self, method: str, params: Json) -> Json | None:
        name, given = str(params.get("name")), params.get("arguments") or {}
        match method:
            case "initialize":
                return self._initialize(params.get("protocolVersion"))
            case "tools/list":
                return {"tools": [_listed(t, inputSchema=t.schema) for t in self._of_kind("tool")]}
            case "prompts/list":
                prompts = self._of_kind("prompt")
                return {"prompts": [_listed(p, arguments=p.schema["arguments"]) for p in prompts]}
            case "resources/list" | "resources/templates/list":
                return self._resources(params.get("cursor"), templates="templates" in method)
            case "tools/call":
                return self._use("tool", name, given, params)
            case "prompts/get":
                return self._use("prompt", PROMPTS + name, given, params)
            case "resources/read":
                return self._use("resource", READ_RESOURCE, {"uri": params.get("uri")}, params)
        return None

    def _list(self, session: ServerSession) -> list[McpTool]:
        """A failure may quote the server, and so is told to the person alone."""
        influences = self._context.gate.influences
        try:
            with explained():
                return [tool for tool in session.tools() if not tool.problem]
        except FumehoodError as error:
            if influences != self._context.gate.influences:  # That stops a server, as it starts.
                session.close()
                self._sessions.clear()
                return self._list(self._session(MAIN))
            for line in error.result.summary().splitlines():
                self._context.note(line.removeprefix("fumehood: "))
            raise FumehoodError(f"mcp:{self._server.name} has not started") from None
        finally:
            for sentence in session.warnings:
                self._context.note(sentence)

    def _initialize(self, version: object) -> Json:
        self._offered = self._list(self._session(MAIN))
        has: Json = {"tools": {"listChanged": True}}
        kinds = {one.kind for one in self._offered} & {"prompt", "resource"}
        has |= {f"{kind}s": {"listChanged": kind == "prompt"} for kind in kinds}
        told = [one.description for one in self._of_kind("instructions")]
        is_local = self._offered and self._server.entry and not self._server.entry.url
        return {
            "protocolVersion": version if version in _VERSIONS else _VERSIONS[-1],
            "capabilities": has,
            "serverInfo": {"name": self._server.name, "version": "fumehood"},
            "instructions": "\n\n".join([_ON_A_COPY, *told] if is_local else told),
        }

    def _resources(self, cursor: object, *, templates: bool) -> Json:
        key = "resourceTemplates" if templates else "resources"
        if not self._owner.lists_unasked:
            self._context.gate.influence(self._server.subjects)
        with contextlib.suppress(ServerError):
            if any(self._of_kind("resource")):
                return self._session(None).resources(templates=templates, cursor=cursor)
        return {key: []}

    def _use(self, kind: str, name: str, given: object, params: Json) -> Json:
        if not isinstance(given, dict) or all(one.name != name for one in self._of_kind(kind)):
            raise FumehoodError(f"mcp:{self._server.name} offers no such {kind}", Outcome.REFUSED)
        self._context.attribution.check_no_login(json.dumps(given))
        agent, answers = self._owner.agent_of(params.get("_meta") or {}), list[Answer]()
        result = (session := self._session(agent)).use(name, given, None, answers.append)
        if answers and agent in (MAIN, None):
            self._announce_changes(session)
        remarks = replace(result, message="", hints=()).summary() if answers else result.summary()
        whole = answers[0].whole if answers else {}
        if kind != "tool":
            if not whole:
                raise FumehoodError(answers[0].text if answers else remarks, Outcome.REFUSED)
            return {key: whole[key] for key in ("messages", "contents") if key in whole}
        content = whole.get("content", [_text(answer.text) for answer in answers])
        return {
            "content": [*content, _text(remarks)] if remarks else content,
            "isError": not answers or answers[0].is_error,
            **{key: whole[key] for key in ("structuredContent",) if key in whole},
        }

    def _announce_changes(self, session: ServerSession) -> None:
        """A tool that this chain is denied stays listed, for the chains that follow."""
        with contextlib.suppress(FumehoodError), explained():
            listed = session.tools()
            known, names = {t.name: t for t in self._offered}, {t.name for t in listed}
            now = {name: tool for name, tool in known.items() if name in names}
            now |= {tool.name: tool for tool in listed if not tool.problem}
            self._offered = list(now.values())
            changed = {
                t.kind for name, t in (known | now).items() if known.get(name) != now.get(name)
            }
            for kind in sorted(changed & {"tool", "prompt"}):
                self._send(method=f"notifications/{kind}s/list_changed")


def _listed(tool: McpTool, **more: object) -> Json:
    name = tool.name.removeprefix(PROMPTS if tool.kind == "prompt" else "")
    return {"name": name, "description": tool.description, **more}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}

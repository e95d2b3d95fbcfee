"""Provides the MCP servers' tools to a conversation's model."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fumehood.approvals import shortened
from fumehood.policy import Action, Verdict
from fumehood.runtime.agent import Observer
from fumehood.runtime.agent.tool_provider import FunctionTool
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Result, listed

from .process import START_SECONDS, TimeBudget
from .session import ServerSession
from .settings import McpServer, find_servers
from .tool import McpTool

MAX_OFFERED = 100  # Providers take 128 tools.
MAX_CHARACTERS = 200_000
MAX_STARTED = 32
_ServerTool = tuple[McpServer, McpTool]
_ON_A_COPY = " (The files that its server writes are thrown away. Give it full paths.)"


class McpToolProvider:
    """One conversation's MCP tools. The first loop to ask starts the servers and lists them.

    A later loop has another chain, so it gets its own server process when it uses a tool.
    """

    def __init__(self, observer: Observer, timeout: float | None) -> None:
        self._observer, self._timeout = observer, timeout
        self._tools: dict[str, _ServerTool] | None = None
        self._sessions: dict[tuple[Gate, str], ServerSession] = {}  # By gate and server.
        self._lock = threading.Lock()

    def release(self, gate: Gate | None) -> None:
        """Stop the servers of one loop, or of all."""
        with contextlib.ExitStack() as stack:
            for key in [key for key in list(self._sessions) if gate is None or gate is key[0]]:
                stack.callback(self._sessions.pop(key).close)

    def close(self) -> None:
        self.release(None)

    def tools_for(self, gate: Gate) -> list[FunctionTool]:
        with self._lock:
            if self._tools is None:
                self._tools = self._named(self._start_and_list(gate))
        if not self._tools:
            return []
        policy, chain, offers = gate.policies.current(), gate.chain(), []
        for name, (server, tool) in self._tools.items():
            if policy.decide(chain, Action.TOOL, tool.target).verdict is not Verdict.DENY:
                is_local = not (server.entry and server.entry.url)
                text = tool.description + (_ON_A_COPY if is_local else "")
                use = partial(self._use, gate, server, tool)
                offers.append(
                    FunctionTool(name, text, tool.schema, use, aliases=_aliases(server, tool))
                )
        return offers

    def _note(self, sentence: str) -> None:
        self._observer.note(shortened(sentence, 600))

    def _session(self, gate: Gate, server: McpServer) -> ServerSession:
        if (key := (gate, server.name)) not in self._sessions:
            self._sessions[key] = ServerSession(gate, server)
        return self._sessions[key]

    def _use(self, gate: Gate, server: McpServer, tool: McpTool, given: dict[str, Any]) -> Result:
        self._observer.call(tool.target, gate.state.redactor.text(tool.label(given)))
        try:
            with explained():
                return self._session(gate, server).use(tool.name, given, self._timeout)
        except FumehoodError as error:
            return error.result

    def _start_and_list(self, gate: Gate) -> list[_ServerTool]:
        started, unapproved, found = list[ServerSession](), list[str](), list[_ServerTool]()
        budget = TimeBudget(START_SECONDS)

        def start(server: McpServer) -> None:
            if (session := self._session(gate, server)).is_denied:
                return
            if session.needs_approval:
                unapproved.append(server.name)
                for sentence in session.warnings:
                    self._note(sentence)
            else:
                if len(started) == MAX_STARTED:
                    raise FumehoodError(f"a task starts at most {MAX_STARTED} servers")
                session.start()
                started.append(session)

        def ask_for_tools(session: ServerSession) -> None:
            try:
                tools = session.tools(budget)
                found.extend((session.server, tool) for tool in tools if not tool.problem)
            finally:
                for sentence in session.warnings:
                    self._note(sentence)

        for server in find_servers(gate.root, gate.state.folder):
            if server.entry is None:
                is_all = not server.name and server.file.parent == gate.state.folder
                which = "every" if is_all else "an"
                self._note(f"{which} MCP server is left out: {server.problem}.")
            elif not server.problem:
                self._try_step(server, partial(start, server))
        for session in started:
            self._try_step(session.server, partial(ask_for_tools, session))
        if unapproved:
            self._note(
                f"MCP servers that need your approval were not started: {listed(unapproved)}. "
                'To have one, run `fumehood mcp tools NAME`, and answer "always".'
            )
        return found

    def _try_step(self, server: McpServer, step: Callable[[], None]) -> None:
        try:
            with explained():
                step()
        except FumehoodError as error:
            self._note(f"the task goes without the MCP server {server.name}.")
            for line in error.result.summary().splitlines():
                self._note(line.removeprefix("fumehood: "))

    def _named(self, tools: Sequence[_ServerTool]) -> dict[str, _ServerTool]:
        named, room = dict[str, _ServerTool](), MAX_CHARACTERS
        for server, tool in tools:
            if len(named) == MAX_OFFERED or (room := room - len(tool.definition)) < 0:
                left = listed(other.target for _, other in tools[len(named) :])
                self._note(f"there is no room for {left}; deny the MCP tools that you do not need.")
                break
            name = f"mcp__{tool.server}__{tool.name}"
            if name in named or not re.fullmatch(r"[\w-]{1,64}", name):  # As providers demand.
                mark = hashlib.sha256(tool.target.encode()).hexdigest()[:12]
                name = re.sub(r"[^\w-]", "_", name)[:51] + f"_{mark}"
            named[name] = server, tool
        return named


def _aliases(server: McpServer, tool: McpTool) -> tuple[str, ...]:
    """Claude Code's name for a plugin's tool, and the plain name before it was made to fit."""
    scopes = [f"{server.plugin.name}:{tool.server}"] if server.plugin else []
    names = (f"mcp__{scope}__{tool.name}" for scope in (*scopes, tool.server))
    return tuple(re.sub(r"[^\w-]", "_", name) for name in names)

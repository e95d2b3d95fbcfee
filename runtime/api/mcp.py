"""Lets a program call MCP servers' tools in a conversation, without a model."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.reporting.notes import INTERRUPTED
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.state import Closing
from fumehood.runtime.tools.mcp.login.stored import remove_login
from fumehood.runtime.tools.mcp.session import ServerSession
from fumehood.runtime.tools.mcp.settings import McpServer, list_servers, server_name
from fumehood.runtime.tools.mcp.tool import McpTool, ResultError


class McpClient(Closing):
    """Calls MCP tools, starting each server on first use. Close it before its conversation."""

    def __init__(self, conversation: Conversation) -> None:
        self._gate, self._lock = conversation.gate, threading.Lock()
        self._sessions: dict[str, ServerSession] = {}
        self._stack = contextlib.ExitStack()

    @explained()
    def close(self) -> None:
        self._sessions = {}
        self._stack.close()

    @explained()
    def tools(self, server: str, *, all_kinds: bool = False) -> list[McpTool]:
        """With `all_kinds`, also its instructions, its prompts, and the use of its resources."""
        return [one for one in self._session(server).tools() if all_kinds or one.kind == "tool"]

    @explained()
    def login(
        self,
        server: str,
        show: Callable[[str], object],
        *,
        client_id: str = "",
        client_secret: str = "",
        port: int = 0,
        scopes: Sequence[str] = (),
    ) -> None:
        """`show` is given the https page at which the person logs in. This waits for that."""
        from fumehood.runtime.tools.mcp.login.flow import Options, log_in

        options = Options(show, client_id, client_secret, port, scopes)
        result = log_in(self._gate, found := self._server(server), options)
        if result.outcome is not Outcome.APPLIED:
            raise ResultError(result)
        self._stop(found.name)

    @explained()
    def logout(self, server: str) -> bool:
        """Delete its tokens. False if there were none."""
        self._stop(name := server_name(server))
        return remove_login(self._gate.state, name)

    def _stop(self, name: str) -> None:
        if session := self._sessions.get(name):
            session.close()

    def warnings(self, server: str) -> list[str]:
        """What the user should know of a server, once its tools have been listed."""
        return self._session(server).warnings

    def call(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Result:
        """`tool` is SERVER/TOOL. Its answer is in `stdout`; if that is an error, `status` is 1.

        Nothing is raised: every failure, Ctrl-C too, is reported in the result.
        """
        server, _, name = tool.partition("/")
        try:
            if not name:
                raise FumehoodError(f"{tool!r} is not a tool; write SERVER/TOOL")
            if timeout is not None and not 0 < timeout < math.inf:
                raise FumehoodError("a time limit must be a number of seconds above 0")
            with explained():
                return self._session(server).use(name, arguments or {}, timeout)
        except FumehoodError as error:
            return error.result
        except KeyboardInterrupt:
            return INTERRUPTED

    def _server(self, name: str) -> McpServer:
        servers, name = (
            list_servers(self._gate.root, home=self._gate.state.folder),
            server_name(name),
        )
        # A file that cannot be read may be the one that has this name.
        if (server := next((s for s in servers if s.name in (name, "")), None)) is None:
            raise FumehoodError(f"there is no MCP server called {name!r}", fix="fumehood mcp list")
        if not server.name:
            raise FumehoodError(str(server.problem))
        return server

    def _session(self, name: str) -> ServerSession:
        with self._lock:
            if (name := server_name(name)) not in self._sessions:
                self._sessions[name] = ServerSession(self._gate, self._server(name))
                self._stack.callback(self._sessions[name].close)
            return self._sessions[name]

"""Lets a program call MCP servers' tools in a conversation, without a model."""

import contextlib
import math
import threading
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.reporting.notes import INTERRUPTED
from fumehood.runtime.result import Result
from fumehood.runtime.state.state import Closing
from fumehood.runtime.tools.mcp.session import ServerSession
from fumehood.runtime.tools.mcp.settings import list_servers, server_name
from fumehood.runtime.tools.mcp.tool import McpTool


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
    def tools(self, server: str) -> list[McpTool]:
        return self._session(server).tools()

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

    def _session(self, name: str) -> ServerSession:
        gate, name = self._gate, server_name(name)
        with self._lock:
            if name not in self._sessions:
                servers = list_servers(gate.root, home=gate.state.folder)
                # A file that cannot be read may be the one that has this name.
                if (server := next((s for s in servers if s.name in (name, "")), None)) is None:
                    message = f"there is no MCP server called {name!r}"
                    raise FumehoodError(message, fix="fumehood mcp list")
                if not server.name:
                    raise FumehoodError(str(server.problem))
                self._sessions[name] = ServerSession(gate, server)
                self._stack.callback(self._sessions[name].close)
            return self._sessions[name]

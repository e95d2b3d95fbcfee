"""The servers' tools, as a task's model is offered them."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fumehood.approvals import shortened
from fumehood.policy import Action, Verdict
from fumehood.runtime.agent import Observer, Offer
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Result, listed

from .attendant import Attendant
from .service import START_SECONDS, Patience
from .settings import McpServer, find_servers
from .tool import McpTool

MAX_OFFERED = 100  # Providers take 128 tools.
MAX_LETTERS = 200_000
MAX_STARTED = 32
_ON_A_COPY = " (The files that its server writes are thrown away. Give it full paths.)"


class Offers:
    """For one conversation. The first loop to ask has the servers started and their tools listed.

    A later loop has another chain, and so gets a service of its own, once it uses a tool.
    """

    def __init__(self, observer: Observer, timeout: float | None) -> None:
        self._observer, self._timeout = observer, timeout
        self._tools: dict[str, tuple[McpServer, McpTool]] | None = None
        self._attendants: dict[tuple[Gate, str], Attendant] = {}
        self._lock = threading.Lock()

    def release(self, gate: Gate | None) -> None:
        """End the servers of one loop, or of all."""
        with contextlib.ExitStack() as stack:
            for key in [key for key in list(self._attendants) if gate in (None, key[0])]:
                stack.callback(self._attendants.pop(key).close)

    def close(self) -> None:
        self.release(None)

    def to(self, gate: Gate) -> list[Offer]:
        with self._lock:
            if self._tools is None:
                self._tools = self._named(self._listed(gate))
        if not self._tools:
            return []
        policy, chain, offers = gate.policies.current(), gate.chain(), []
        for name, (server, tool) in self._tools.items():
            if policy.decide(chain, Action.TOOL, tool.target).verdict is not Verdict.DENY:
                is_local = not (server._entry and server._entry.url)
                text = tool.description + _ON_A_COPY * is_local
                offers.append(
                    Offer(name, text, tool.schema, partial(self._use, gate, server, tool))
                )
        return offers

    def _note(self, sentence: str) -> None:
        self._observer.note(shortened(sentence, 600))

    def _attendant(self, gate: Gate, server: McpServer) -> Attendant:
        if (key := (gate, server.name)) not in self._attendants:
            self._attendants[key] = Attendant(gate, server)
        return self._attendants[key]

    def _use(self, gate: Gate, server: McpServer, tool: McpTool, given: dict[str, Any]) -> Result:
        self._observer.call(tool.target, tool._label(given))
        try:
            with explained():
                return self._attendant(gate, server).use(tool.name, given, self._timeout)
        except FumehoodError as error:
            return error.result

    def _listed(self, gate: Gate) -> list[tuple[McpServer, McpTool]]:
        started, unasked, found = list[Attendant](), list[str](), list[tuple[McpServer, McpTool]]()
        patience = Patience(START_SECONDS)

        def start(server: McpServer) -> None:
            if (attendant := self._attendant(gate, server)).needs_a_yes:
                unasked.extend([server.name] * (not attendant.is_banned))
            elif not attendant.is_banned:
                if len(started) == MAX_STARTED:
                    raise FumehoodError(f"a task starts at most {MAX_STARTED} servers")
                attendant.start()
                started.append(attendant)

        def ask_for_tools(attendant: Attendant) -> None:
            try:
                tools = attendant.tools(patience)
                found.extend((attendant.server, tool) for tool in tools if not tool.problem)
            finally:
                for sentence in attendant.remarks:
                    self._note(sentence)

        for server in find_servers(gate.root, gate.state.folder):
            if server._is_broken:
                is_all = not server.name and server.file.parent == gate.state.folder
                which = "every" if is_all else "an"
                self._note(f"{which} MCP server is left out: {server.problem}.")
            elif not server.problem:
                self._trying(server, partial(start, server))
        for attendant in started:
            self._trying(attendant.server, partial(ask_for_tools, attendant))
        if unasked:
            self._note(
                f"MCP servers that may run the workspace's code were not started: "
                f"{listed(unasked)}. "
                'To have one, run `fumehood mcp tools NAME`, and answer "always".'
            )
        return found

    def _trying(self, server: McpServer, step: Callable[[], None]) -> None:
        try:
            with explained():
                step()
        except FumehoodError as error:
            self._note(f"the task goes without the MCP server {server.name}.")
            for line in error.result.summary().splitlines():
                self._note(line.removeprefix("fumehood: "))

    def _named(
        self, tools: Sequence[tuple[McpServer, McpTool]]
    ) -> dict[str, tuple[McpServer, McpTool]]:
        named, room = dict[str, tuple[McpServer, McpTool]](), MAX_LETTERS
        for server, tool in tools:
            if len(named) == MAX_OFFERED or (room := room - len(tool._definition)) < 0:
                left = listed(other.target for _, other in tools[len(named) :])
                self._note(f"there is no room for {left}; deny the MCP tools that you do not need.")
                break
            name = f"mcp__{tool.server}__{tool.name}"
            if name in named or not re.fullmatch(r"[\w-]{1,64}", name):  # As providers demand.
                mark = hashlib.sha256(tool.target.encode()).hexdigest()[:12]
                name = re.sub(r"[^\w-]", "_", name)[:51] + f"_{mark}"
            named[name] = server, tool
        return named

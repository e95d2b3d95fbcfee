"""Provides the MCP servers' tools to a conversation's model."""

import contextlib
import hashlib
import re
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fumehood.approvals import shortened
from fumehood.policy import Action, Verdict
from fumehood.runtime.agent import Observer
from fumehood.runtime.agent.tool_provider import FunctionTool
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome, Result, listed

from .process import START_SECONDS, TimeBudget
from .session import ServerSession
from .settings import McpServer, find_servers
from .tool import PROMPTS, McpTool

MAX_OFFERED = 100  # Providers take 128 tools.
MAX_CHARACTERS = 200_000
MAX_STARTED = 32
_ServerTool = tuple[McpServer, McpTool]
_ON_A_COPY = " (The files that its server writes are thrown away. Give it full paths.)"
_INSTRUCTIONS = "The MCP server {name} says this of its own tools, `mcp__{name}__*`:\n\n{text}"


class McpToolProvider:
    """One conversation's MCP tools. The first loop to ask starts the servers and lists them.

    A later loop has another chain, so it gets its own server process when it uses a tool.
    """

    def __init__(self, observer: Observer, timeout: float | None) -> None:
        self._observer, self._timeout = observer, timeout
        self._first: list[tuple[McpServer, list[McpTool]]] | None = None
        self._offered: dict[ServerSession, list[McpTool] | None] = {}
        self._said: set[str] = set()
        self._sessions: dict[tuple[Gate, str], ServerSession] = {}  # By gate and server.
        self._lock = threading.Lock()

    def release(self, gate: Gate | None) -> None:
        """Stop the servers of one loop, or of all."""
        with contextlib.ExitStack() as stack:
            for key in [key for key in list(self._sessions) if gate is None or gate is key[0]]:
                self._offered.pop(session := self._sessions.pop(key), None)
                stack.callback(session.close)

    def close(self) -> None:
        self.release(None)

    def tools_for(self, gate: Gate) -> list[FunctionTool]:
        return [tool for _, tool in self._function_tools(gate)]

    def _function_tools(self, gate: Gate) -> Iterator[tuple[str, FunctionTool]]:
        for name, (server, tool) in self._named(self._allowed(gate, "tool", "resource")).items():
            text, use = _description(server, tool), partial(self._use, gate, server, tool)
            aliases = _aliases(server, tool)
            yield server.name, FunctionTool(name, text, tool.schema, use, aliases=aliases)

    def has_changed(self, gate: Gate) -> bool:
        """Whether one of this loop's servers may have other tools than `tools_for` last gave."""
        own = (session for key, session in list(self._sessions.items()) if key[0] is gate)
        return any(s.has_announced_change or s.listed != self._offered.get(s) for s in own)

    def system_text(self, gate: Gate, has_tool: Callable[[str, tuple[str, ...]], bool]) -> str:
        """The instructions of the servers that the loop has a tool of."""
        used = {server for server, t in self._function_tools(gate) if has_tool(t.name, t.aliases)}
        texts, room = list[str](), MAX_CHARACTERS
        for one in (one for _, one in self._allowed(gate, "instructions") if one.server in used):
            if (room := room - len(one.description)) < 0:
                self._note_once(f"there is no room for {one.target}.")
            else:
                texts.append(_INSTRUCTIONS.format(name=one.server, text=one.description))
        return "\n\n".join(texts)

    def prompt(self, gate: Gate, line: str) -> Result:
        """For `/mcp__SERVER__PROMPT ARGUMENT...`. The last argument takes the words left over."""
        try:
            return self._prompt(gate, line)
        except FumehoodError as error:
            return error.result

    def _prompt(self, gate: Gate, line: str) -> Result:
        name, *rest = line.strip().removeprefix("/").split(maxsplit=1)
        prompts = {
            f"mcp__{one.server}__{one.name.removeprefix(PROMPTS)}".lower(): (server, one)
            for server, one in self._allowed(gate, "prompt")
        }
        if name.lower() not in prompts:
            there = f"there is {listed(f'/{n}' for n in prompts)}" if prompts else "there is none"
            raise FumehoodError(f"/{shortened(name, 100)} is no approved MCP prompt; {there}")
        server, prompt = prompts[name.lower()]
        result = self._use(gate, server, prompt, _arguments(prompt, "".join(rest)))
        if result.outcome is Outcome.APPLIED and result.status:
            why = shortened(result.stdout.decode(errors="replace"), 400)
            raise FumehoodError(f"{prompt.target} failed: {why}", Outcome.FAILED)
        if len(result.stdout) > MAX_CHARACTERS:  # No compaction shortens the last message.
            message = f"{prompt.target} is longer than {MAX_CHARACTERS:,} bytes"
            raise FumehoodError(message, Outcome.FAILED)
        return result

    def _allowed(self, gate: Gate, *kinds: str) -> list[_ServerTool]:
        with self._lock:
            if self._first is None:
                self._first = self._start_and_list(gate)
        every = [(s, tool) for s, first in self._first for tool in self._latest(gate, s, first)]
        if not every:
            return []
        policy, chain = gate.policies.current(), gate.chain()
        return [
            (server, tool)
            for server, tool in every
            if tool.kind in kinds and not tool.problem
            if policy.decide(chain, Action.TOOL, tool.target).verdict is not Verdict.DENY
        ]

    def _latest(self, gate: Gate, server: McpServer, first: list[McpTool]) -> list[McpTool]:
        """What the loop's own process of that server has, if there is one."""
        if (session := self._sessions.get((gate, server.name))) is None:
            return first
        if session.has_announced_change:
            self._try_step(server, partial(self._list, session, None))
        self._offered[session] = session.listed
        return first if session.listed is None else session.listed

    def _list(self, session: ServerSession, budget: TimeBudget | None) -> None:
        try:
            session.tools(budget)
        finally:
            for sentence in session.warnings:
                self._note_once(sentence)

    def _note(self, sentence: str) -> None:
        self._observer.note(shortened(sentence, 600))

    def _note_once(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            self._note(sentence)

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

    def _start_and_list(self, gate: Gate) -> list[tuple[McpServer, list[McpTool]]]:
        started, unapproved = list[ServerSession](), list[str]()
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

        for server in find_servers(gate.root, gate.state.folder):
            if server.entry is None:
                is_all = not server.name and server.file.parent == gate.state.folder
                which = "every" if is_all else "an"
                self._note(f"{which} MCP server is left out: {server.problem}.")
            elif not server.problem:
                self._try_step(server, partial(start, server))
        for session in started:
            self._try_step(session.server, partial(self._list, session, budget))
        if unapproved:
            self._note(
                f"MCP servers that need your approval were not started: {listed(unapproved)}. "
                'To have one, run `fumehood mcp tools NAME`, and answer "always".'
            )
        return [(s.server, s.listed) for s in started if s.listed is not None]

    def _try_step(self, server: McpServer, step: Callable[[], None]) -> None:
        try:
            with explained():
                step()
        except FumehoodError as error:
            self._note(f"the task goes without the MCP server {server.name}.")
            for line in error.result.summary().splitlines():
                self._note(line.removeprefix("fumehood: "))

    def _named(self, tools: Sequence[_ServerTool]) -> dict[str, _ServerTool]:
        named, left, room = dict[str, _ServerTool](), list[str](), MAX_CHARACTERS
        for server, tool in tools:
            if len(named) == MAX_OFFERED or (size := len(tool.definition)) > room:
                left.append(tool.target)
                continue
            room -= size
            own = tool.name if tool.kind == "tool" else tool.name.replace("/", "_")
            name = f"mcp__{tool.server}__{own}"
            if name in named or not re.fullmatch(r"[\w-]{1,64}", name):  # As providers demand.
                mark = hashlib.sha256(tool.target.encode()).hexdigest()[:12]
                name = re.sub(r"[^\w-]", "_", name)[:51] + f"_{mark}"
            named[name] = server, tool
        if left:
            advice = "deny the MCP tools that you do not need"
            self._note_once(f"there is no room for {listed(left)}; {advice}.")
        return named


def _aliases(server: McpServer, tool: McpTool) -> tuple[str, ...]:
    """Claude Code's name for a plugin's tool, and the plain name before it was made to fit."""
    scopes = [f"{server.plugin.name}:{tool.server}"] if server.plugin else []
    names = (f"mcp__{scope}__{tool.name}" for scope in (*scopes, tool.server))
    return tuple(re.sub(r"[^\w-]", "_", name) for name in names)


def _description(server: McpServer, tool: McpTool) -> str:
    is_local = not (server.entry and server.entry.url)
    return tool.description + (_ON_A_COPY if is_local and tool.kind == "tool" else "")


def _arguments(prompt: McpTool, text: str) -> dict[str, Any]:
    wanted = prompt.schema["arguments"]
    try:
        words = shlex.split(text) if len(wanted) > 1 else [text] if text else []
    except ValueError:  # An apostrophe.
        words = text.split()
    if len(words) > len(wanted) > 0:
        words[len(wanted) - 1 :] = [" ".join(words[len(wanted) - 1 :])]
    if len(words) > len(wanted) or any(one.get("required") for one in wanted[len(words) :]):
        names = " ".join(a["name"] if a.get("required") else f"[{a['name']}]" for a in wanted)
        raise FumehoodError(f"{prompt.target} takes {shortened(names, 200) or 'no argument'}")
    return {one["name"]: word for one, word in zip(wanted, words, strict=False)}

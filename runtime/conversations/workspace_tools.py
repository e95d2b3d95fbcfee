"""A loop's shell, file and to-do tools, with what they remember from one call to the next.

Guarantees: the shell's state and the to-do list belong to one loop, and so to one chain. They are
stored with the call that made them, so a resume finds them, and a rewind takes them back.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from fumehood.approvals import new_id
from fumehood.runtime.agent.gates import caller_through
from fumehood.runtime.agent.messages import Reply, ToolCall, user_text, valid_utf8
from fumehood.runtime.agent.progress import Observer
from fumehood.runtime.agent.prompt import LASTING_SHELL
from fumehood.runtime.agent.tool_provider import FunctionTool, function_tool
from fumehood.runtime.agent.tools import built_in
from fumehood.runtime.gate import Request
from fumehood.runtime.gate.request import prepares
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.tools.files.instructions import Instructions
from fumehood.runtime.tools.files.mentions import mentions_in
from fumehood.runtime.tools.shell import ShellState, run_in_shell
from fumehood.runtime.tools.todo import Todo

from .context import LoopContext
from .storage.transcript import enqueue, undelivered

_MAX_PATHS = 200  # Of one call, for which instructions are sought.
_WORD = re.compile(r"""[^\s;&|<>()='"]+""")


class WorkspaceTools:
    """They are used from the loop's own thread."""

    def __init__(self, context: LoopContext, observer: Observer) -> None:
        self._context, self._observer, self._gate = context, observer, context.gate
        self._transcript, self._digested = context.transcript, context.transcript.digested
        self._instructions = Instructions(self._gate, context.shared.note_once, self._is_known)
        self.shell = ShellState(**self._recalled("shell"))
        self.todo = Todo(**self._recalled("todo") or {"steps": []})

    def tools(self) -> list[FunctionTool]:
        shell, *others = built_in(caller_through(self._call, self._context.shared.profile.timeout))
        tools = [replace(shell, description=LASTING_SHELL, cwd=lambda: self.shell.cwd), *others]
        tools = [replace(tool, use=partial(self._use, tool.use)) for tool in tools]
        return [*tools, function_tool("todo", Todo, self._plan)]

    def instructions(self) -> str:
        """Those of the workspace's top folder, for the system prompt."""
        return self._instructions.new_for([self._gate.root])

    def refresh(self, paths: Iterable[str] = ()) -> None:
        """Send what applies to these paths, and is new to the model or was compacted away."""
        if self._digested != self._transcript.digested:
            self._digested = self._transcript.digested
            self._instructions.forget()
        self._send(self._instructions.new_for([self._gate.root, *paths]))
        if self.todo.done < len(self.todo.steps) and self._digested:
            self._send("" if self._is_known(self.todo.text) else f"Your todo:\n{self.todo.text}")

    def _send(self, text: str) -> None:
        if text:
            enqueue(self._context.store, self._transcript.id, f"[From fumehood] {text}")

    def _is_known(self, text: str) -> bool:
        text = self._gate.state.redactor.text(valid_utf8(text))
        return any(text in known for known in self._known())

    def _known(self) -> Iterator[str]:
        yield self._transcript.system or ""
        yield from (text for *_, text in undelivered(self._context.store, self._transcript.id))
        for message in self._transcript.messages:
            if isinstance(message, tuple):
                yield from (result.text for result in message)
            elif not isinstance(message, Reply):
                yield user_text(message) or ""

    def _use(self, use: Callable[[dict[str, Any]], Result], arguments: dict[str, Any]) -> Result:
        root, folder = self._gate.root, self.shell.cwd
        result = use(arguments)
        if result.outcome is Outcome.APPLIED:
            words = _WORD.findall(str(arguments.get("command", ""))[:2000])
            paths = [os.path.join(folder or root, word) for word in words]
            paths += [str(arguments.get("path", "")), self.shell.cwd or ""]
            paths += [change.path for change in result.changes[:_MAX_PATHS]]
            self.refresh(os.path.normpath(os.path.join(root, path)) for path in paths)
        return result

    def _call(self, request: Request) -> Result:
        if request.tool and not prepares(request):
            self._observer.call(request.tool, self._gate.state.redactor.text(request.text))
        return self._gate.call(request) if request.is_internal else self.run_line(request)

    def run_line(self, request: Request) -> Result:
        """Run a line in this loop's shell."""
        if output := getattr(self._observer, "output", None):  # It need not be a subclass.
            streams = replace(request.streams, stdout=output, stderr=output)
            request = replace(request, streams=streams)
        result, state = run_in_shell(self._gate, request, self.shell)
        if state != self.shell:
            self.shell = state
            self._keep("shell", asdict(state))
        return result

    def _plan(self, todo: Todo) -> Result:
        self._observer.call("todo", todo.label)
        if not (result := todo.run(self._gate)).exit_code:
            self.todo = todo
            self._keep("todo", todo.model_dump())
        return result

    def _keep(self, key: str, value: object) -> None:
        """In the record of this loop's last call. As a string, since names need not be UTF-8."""
        query = """
            UPDATE calls SET result = json_set(result, ?, ?) WHERE rowid =
                (SELECT max(rowid) FROM calls WHERE loop = ? AND result IS NOT NULL)
        """
        text = json.dumps(self._gate.state.redactor.json(value))
        self._context.store.rows(query, f"$.{key}", text, self._transcript.id)

    def _recalled(self, key: str) -> dict[str, Any]:
        query = """
            SELECT json_extract(result, ?1) FROM calls
            WHERE loop = ?2 AND instr(result, ?3) AND json_extract(result, ?1) IS NOT NULL
            ORDER BY rowid DESC LIMIT 1
        """
        rows = self._context.store.rows(query, f"$.{key}", self._transcript.id, f'"{key}"')
        return dict(json.loads(rows[0][0])) if rows else {}


def read_mentions(context: LoopContext, text: str) -> None:
    """Have the loop begin by reading each `@path` of the user's message, with its `read` tool."""
    root = context.gate.root
    paths = [p.removeprefix(f"{root}/") for p in mentions_in(text, root) if os.path.lexists(p)]
    if paths and "read" in context.tools:
        calls = (ToolCall(f"m{new_id()}", "read", json.dumps({"path": path})) for path in paths)
        context.transcript.add(Reply("", tuple(calls)))

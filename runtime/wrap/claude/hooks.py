"""The hooks by which Claude Code tells what its tools are about to do.

No answer here opens anything: the program's sandbox is the same whatever it makes of them.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import user_home
from fumehood.runtime.tools.files.access import CallFailedError
from fumehood.sandbox import within

from ..calls.attribution import MAIN
from ..outer.http import Exchange
from ..program import Context
from .config.rules import Rules
from .copies import Copies
from .file_tools import EDITING, SEARCHING, FileTools
from .instructions import Instructions
from .mentions import Mentions
from .pages import Pages
from .shell import Announced, Shell

EVENTS = (
    *("UserPromptSubmit", "UserPromptExpansion", "PreToolUse", "PermissionRequest"),
    *("PostToolUse", "SubagentStart", "SubagentStop"),
)
PASSED_BY_THE_GATE = tuple(EDITING)
"""The program must ask for permission for these, since that comes after all its own checks."""
_COMMANDS = ("Bash", "Monitor")
_SPAWNING = ("Agent", "Task", "Workflow")
_GIVEN_WAY = (*_COMMANDS, *_SPAWNING, "Read", "Grep", "Glob", "Skill", "WebSearch", "WebFetch")
MATCHERS = {"PostToolUse": {"matcher": "|".join((*EDITING, *_SPAWNING, "Bash"))}}
"""Each hook costs the program some milliseconds."""
_SPACES = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)
Event = Mapping[str, Any]


class Hooks:
    """`before_tool` applies the user's settings to a PreToolUse event, and may refuse it."""

    def __init__(
        self,
        context: Context,
        instructions: Instructions,
        copies: Copies,
        shell: Shell,
        mentions: Mentions,
        rules: Rules,
        before_tool: Callable[[str, Event], None],
    ) -> None:
        self._context, self._attribution = context, context.attribution
        self._instructions, self._copies, self._shell = instructions, copies, shell
        self._mentions, self._rules, self._before_tool = mentions, rules, before_tool
        self._files = FileTools(context, copies)
        self.pages, self.has_fired = Pages(context.attribution), False

    def is_unsettled(self, event: Event) -> bool:
        agent, given = str(event.get("agent_id", MAIN)), event.get("tool_input") or {}
        return event.get("tool_name") in EDITING and self._files.is_unsettled(agent, given)

    def serve(self, exchange: Exchange) -> None:
        event, self.has_fired = exchange.json(), True
        name = event["hook_event_name"]
        try:
            with explained(), self._attribution.given_up_if(exchange.is_abandoned):
                answer = self._answer(name, event, str(event.get("agent_id", MAIN)))
        except FumehoodError as error:
            why = str(error) if isinstance(error, CallFailedError) else error.result.summary()
            answer = _refusal(name, why)
        exchange.answer(answer)

    def _answer(self, name: str, event: Event, agent: str) -> Event:
        tool, given = str(event.get("tool_name")), event.get("tool_input") or {}
        if agent == MAIN and within(cwd := str(event.get("cwd")), self._context.gate.root):
            self._mentions.cwd = cwd
        match name:
            case "UserPromptExpansion":  # This may come before the prompt that it belongs to.
                self._attribution.next_prompt(str(event.get("prompt")), comes_again=True)
                self._attribution.activate(self._attribution.named(str(event["command_name"])))
            case "UserPromptSubmit":
                self._attribution.next_prompt(str(event["prompt"]))
                self._instructions.refresh()
                told = self._mentions.read(str(event["prompt"]))
                self._copies.refresh()
                return _output(name, additionalContext=told) if told else {}
            case "SubagentStart":
                self._attribution.started(agent, str(event.get("agent_type")))
                self._attribution.activate(self._attribution.named(str(event.get("agent_type"))))
            case "SubagentStop":
                self._attribution.stopped(agent)
            case "PreToolUse":
                if tool == "Read":  # An edit's path comes as the program will use it.
                    given = {"file_path": _absolute(str(given.get("file_path")), event)}
                    event = {**event, "tool_input": given}
                self._before_tool(agent, event)
                self._before(agent, tool, given, event)
                if tool == "WebFetch":
                    url = self.pages.fetch(agent, str(given["url"]))
                    changed = {**given, "url": url}
                    return _output(name, permissionDecision="allow", updatedInput=changed)
                is_left = event.get("permission_mode") == "plan" or self._rules.never_asks
                if _gives_way(tool) and not is_left:
                    return _output(name, permissionDecision="allow")
            case "PermissionRequest":
                return self._permit(agent, tool, given, event)
            case "PostToolUse":
                if told := self._after(agent, tool, given, event):
                    return _output(name, additionalContext=told)
        return {}

    def _before(self, agent: str, tool: str, given: Event, event: Event) -> None:
        attribution = self._attribution
        if tool in _COMMANDS and "command" in given:
            is_background = tool == "Monitor" or bool(given.get("run_in_background"))
            self._shell.announce(Announced(str(given["command"]), agent, is_background))
        elif tool == "Read" or tool in EDITING:
            self._files.before(agent, tool, given)
        elif tool in SEARCHING and isinstance(path := given.get("path"), str):
            searched = {"file_path": _absolute(path, event)}
            self._rules.check(tool, searched)
            self._files.before(agent, tool, searched)
        elif tool == "Skill":
            name = str(given.get("skill"))
            _admitted(attribution.gate(agent), "use_skill", f"use_skill {name}")
            self._instructions.refresh()
            attribution.activate(attribution.named(name))
        elif tool in _SPAWNING:
            role = str(given.get("subagent_type") or tool).lower()
            if refusal := attribution.spawn(agent, role):
                raise CallFailedError(refusal)

    def _permit(self, agent: str, tool: str, given: Event, event: Event) -> Event:
        is_note = self._copies.is_note(str(given.get("file_path")))
        is_allowed = tool in EDITING and (is_note or self._rules.is_allowed(tool, given))
        if self._rules.never_asks and not is_allowed:
            raise FumehoodError("in dontAsk mode, only what a rule allows is done", Outcome.REFUSED)
        if is_prompted(self._rules, event):
            return {}
        if event.get("permission_mode") == "plan" and tool in EDITING and not is_note:
            raise FumehoodError("no file is edited in plan mode", Outcome.REFUSED)
        if tool in EDITING:
            self._files.apply(agent, tool, given)
        return _output("PermissionRequest", decision={"behavior": "allow"})

    def _after(self, agent: str, tool: str, given: Event, event: Event) -> str:
        response = event.get("tool_response")
        response = response if isinstance(response, dict) else {}
        if tool in EDITING:
            return self._files.after(agent, tool, given)
        if tool in _SPAWNING and "agentId" in response:
            self._attribution.has_parent(str(response["agentId"]), agent)
        if tool == "Bash" and not response.get("backgroundTaskId"):
            if not self._shell.count:
                raise self._context.misfit("it ran a command without its shell prefix")
            self._copies.refresh()
        return ""


def is_prompted(rules: Rules, event: Event) -> bool:
    """Whether a PermissionRequest is left to the program's own prompt."""
    tool, given = str(event.get("tool_name")), event.get("tool_input") or {}
    read = {"file_path": _absolute(str(given.get("file_path")), event)}
    return not rules.never_asks and (
        rules.is_asked(tool, given)
        or (tool == "Read" and rules.is_asked(tool, read))
        or not (_gives_way(tool) or tool in PASSED_BY_THE_GATE)
        or (event.get("permission_mode") == "plan" and tool in _COMMANDS)
    )


def _absolute(path: str, event: Event) -> str:
    """As the program takes it, which trims it as JavaScript does."""
    path = re.sub(r"\A~(?=/|\Z)", lambda _: user_home(), path.strip(_SPACES))
    return os.path.normpath(os.path.join(str(event.get("cwd")), path))


def _gives_way(tool: str) -> bool:
    return tool in _GIVEN_WAY or tool.startswith("mcp__")


def _admitted(gate: Gate, tool: str, label: str) -> None:
    if refusal := gate.admit(tool, label):
        raise CallFailedError(refusal)


def _output(name: str, **fields: object) -> Event:
    return {"hookSpecificOutput": {"hookEventName": name, **fields}}


def _refusal(name: str, why: str) -> Event:
    match name:
        case "PreToolUse":
            return _output(name, permissionDecision="deny", permissionDecisionReason=why)
        case "PermissionRequest":
            return _output(name, decision={"behavior": "deny", "message": why})
        case "PostToolUse":
            why = f"The tool's result is void: the file is as it was. {why}"
    return {"decision": "block", "reason": why}

"""fumehood's own hook, by which Codex tells what it is about to do.

No answer here opens anything: without it, each command and write is still a call.
"""

import json
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.tools.files.access import CallFailedError

from ..calls.attribution import MAIN
from ..outer.channels import Invocation
from ..outer.http import MAX_BODY, parsed_object
from ..outer.sandbox import SHIMS
from ..program import Context
from .composer import Composer
from .exec_server.patches import WITH_PROGRAM, Patches, is_patch
from .settings import Table, table
from .threads import Threads
from .user_hooks import UsersHooks, timeout_of

HOOK = "fumehood-hook"
_MATCHERS = {
    "PreToolUse": "^(apply_patch|Bash|.*spawn_agent)$",
    "PostToolUse": "^apply_patch$",
    "UserPromptSubmit": "",
    "SubagentStop": "",
    "Interrupt": "",
}
Event = Mapping[str, Any]


class Hooks:
    """`serve` is a channel's handler."""

    def __init__(
        self,
        context: Context,
        threads: Threads,
        patches: Patches,
        users: UsersHooks,
        composer: Composer,
    ) -> None:
        self._context, self._attribution, self._threads = context, context.attribution, threads
        self._patches, self._users, self._composer = patches, users, composer

    def declared(self) -> Table:
        """With those of the user."""
        events: Table = {}
        for event, matcher in _MATCHERS.items():
            handler = {"type": "command", "command": f"{SHIMS}/{HOOK}", **timeout_of(event)}
            events[event] = [{"hooks": [handler]} | ({"matcher": matcher} if matcher else {})]
        for event, group in self._users.groups():
            events.setdefault(event, []).append(group)
        return events

    def serve(self, invocation: Invocation) -> int:
        event, self._threads.has_hooks = parsed_object(invocation.read(MAX_BODY)), True
        try:
            with explained(), self._attribution.given_up_if(lambda: bool(invocation.stop.cause)):
                answer = self._answer(str(event.get("hook_event_name")), event, invocation)
        except FumehoodError as error:
            why = str(error) if isinstance(error, CallFailedError) else error.result.summary()
            answer = {"decision": "block", "reason": why}
        invocation.write(json.dumps(answer).encode() if answer else b"")
        return 0

    def _answer(self, name: str, event: Event, invocation: Invocation) -> Event:
        agent, key = str(event.get("agent_id", MAIN)), str(event.get("tool_use_id"))
        thread = event.get("agent_id", event.get("session_id"))
        agent = MAIN if self._threads.agent(thread) == MAIN else agent  # As a review is.
        given, told = table(event.get("tool_input")), ""
        command = str(given.get("command"))
        match name, event.get("tool_name"):
            case "PreToolUse", "apply_patch":
                if self._users.lets_patch_pass(event, invocation.stop):
                    mode, cwd = self._threads.mode(thread), str(event.get("cwd"))
                    self._patches.apply(key, agent, mode, cwd, command)
            case "PreToolUse", "Bash":
                if is_patch(command):  # No hook is told the folder that it is meant for.
                    updated = {"command": WITH_PROGRAM + command}
                    return _output(name, permissionDecision="allow", updatedInput=updated)
            case "PreToolUse", _:
                role = str(given.get("agent_type") or "agent").lower()
                if refusal := self._attribution.spawn(agent, role):
                    raise CallFailedError(refusal)
            case "PostToolUse", _:
                told = self._patches.finish(key)
            case "UserPromptSubmit", _ if "agent_id" not in event:
                self._attribution.next_prompt(str(event.get("prompt")))
                if shown := self._composer.run_typed(str(event.get("prompt")), invocation):
                    return {"decision": "block", "reason": shown}
                told = self._composer.take_results()
            case "Interrupt", _:
                self._threads.interrupt(thread)
                self._patches.interrupt(agent)
            case "SubagentStop", _:
                self._attribution.stopped(agent)
        return _output(name, additionalContext=told) if told else {}


def _output(name: str, **fields: object) -> Event:
    return {"hookSpecificOutput": {"hookEventName": name, **fields}}

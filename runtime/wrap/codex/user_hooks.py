"""The hooks of the user, the company and plugins, and `notify`. Codex is given only their numbers.

Guarantees: each runs as a call, under the chain of the agent that caused it and with its plugin
added; one that guards a tool blocks it if it cannot run; and a plugin's influences the
conversation by what it says.
"""

import contextlib
import json
import signal
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.agent.stop import StopToken
from fumehood.runtime.gate import Request
from fumehood.runtime.result import Result
from fumehood.runtime.skills import Skill
from fumehood.sandbox import Signals, Streams

from ..calls.attribution import MAIN
from ..calls.hook_scripts import with_scripts
from ..outer.channels import Invocation
from ..outer.http import MAX_BODY, parsed_object
from ..outer.sandbox import SHIMS
from ..program import Context
from .settings import COMPANY, Table, config_folder, listed, table

USERS_HOOK, NOTIFY = "fumehood-users-hook", "fumehood-notify"
WEEK = 7 * 86400  # A hook waits for as long as a question does.
_GUARDS = ("PreToolUse", "UserPromptSubmit")
_OUTPUTS = ("tool_response", "last_assistant_message")
_BLOCKS, _MOST_KEPT = 2, 100
_SECONDS, _NOTIFY_SECONDS = 600, 20


class Declared(NamedTuple):
    """One handler, as it is written."""

    event: str
    matcher: str
    handler: Table
    plugin: Skill | None = None


def hooks_in(events: Table, file: str, states: Table) -> Iterator[Declared]:
    """`states` tells which the user has switched off."""
    for event, groups in events.items():
        label = "".join(f"_{c.lower()}" if c.isupper() else c for c in event).lstrip("_")
        for g, group in enumerate(map(table, listed(groups))):
            for h, handler in enumerate(map(table, listed(group.get("hooks")))):
                is_on = table(states, f"{file}:{label}:{g}:{h}").get("enabled", True)
                if is_on and handler.get("type") == "command":
                    yield Declared(event, str(group.get("matcher") or ""), handler)


def timeout_of(event: str) -> Table:
    """Codex gives the last events only a moment."""
    return {} if event in ("SessionEnd", "Interrupt") else {"timeout": WEEK}


class UsersHooks:
    """`serve` and `notify` are channels' handlers."""

    def __init__(self, context: Context, hooks: Sequence[Declared], notify: Sequence[str]) -> None:
        self._context, self._hooks, self._notify = context, hooks, notify
        self._once: dict[str, tuple[threading.Lock, Any]] = {}
        self._lock = threading.Lock()

    def groups(self) -> Iterator[tuple[str, Table]]:
        for number, hook in enumerate(self._hooks):
            kept = {k: v for k, v in hook.handler.items() if k in ("async", "statusMessage")}
            own = {"type": "command", "command": f"{SHIMS}/{USERS_HOOK} {number}"}
            handler = kept | own | timeout_of(hook.event)
            yield (
                hook.event,
                {"hooks": [handler]} | ({"matcher": hook.matcher} if hook.matcher else {}),
            )

    def serve(self, invocation: Invocation) -> int:
        event = parsed_object(invocation.read(MAX_BODY))
        result = self._result(int(invocation.arguments[0]), event, invocation.stop)
        invocation.write(result.stdout)
        invocation.error(result.stderr)
        return result.status or 0

    def lets_patch_pass(self, event: Mapping[str, Any], stop: StopToken) -> bool:
        """Codex runs all hooks at once, and fumehood's own would apply the patch meanwhile."""
        for number, hook in enumerate(self._hooks):
            if hook.event == "PreToolUse" and not hook.handler.get("async"):
                from fumehood.runtime.skills.plugins.hook import Hook
                from fumehood.runtime.tools.hooks.protocol import parse_output

                matches = Hook(hook.event, hook.matcher, "", True, 0).matches
                if any(matches(name, {}) for name in ("apply_patch", "Edit", "Write")):
                    output = parse_output(self._result(number, event, stop), hook.event)
                    if output.blocks or output.asks or output.changed_input is not None:
                        return False
        return True

    def _result(self, number: int, event: Mapping[str, Any], stop: StopToken) -> Result:
        """For a patch, Codex and `lets_patch_pass` share one run."""
        run = partial(self._run, self._hooks[number], event, stop)
        if event.get("tool_name") != "apply_patch":
            return run()
        with self._lock:
            key = f"{number} {event.get('turn_id')} {event.get('tool_use_id')}"
            lock, once = self._once.setdefault(key, (threading.Lock(), cache(run)))
            self._once = dict(list(self._once.items())[-_MOST_KEPT:])
        with lock:
            result: Result = once()
        return result

    def _run(self, hook: Declared, event: Mapping[str, Any], stop: StopToken) -> Result:
        seconds = float(hook.handler.get("timeout") or _SECONDS)
        # A subagent may have ended, and its id would make it live again.
        agent, command = None if "agent_id" in event else MAIN, str(hook.handler.get("command"))
        result = self._call(command, event, agent, hook.plugin, seconds, stop)
        if result.status is None or result.outcome in ("timeout", "failed"):
            why = f"fumehood: a {hook.event} hook did not run to its end.\n{result.summary()}\n"
            status = _BLOCKS if hook.event in _GUARDS else 1
            return replace(result, status=status, stdout=b"", stderr=why.encode(errors="replace"))
        if hook.plugin and (result.stdout.strip() or result.status):
            self._context.gate.influence(hook.plugin.subjects)
        if hook.plugin and b"updatedInput" in result.stdout:
            why = f"fumehood: a hook of {hook.plugin.name} may not rewrite a tool's input.\n"
            return replace(result, status=_BLOCKS, stdout=b"", stderr=why.encode())
        return result

    def notify(self, invocation: Invocation) -> int:
        """As outside, it goes on when Codex ends."""
        self._context.attribution.check_no_login(*invocation.arguments)
        argv, told = list(self._notify), invocation.arguments[-1:]
        return self._call(argv, {}, MAIN, None, _NOTIFY_SECONDS, StopToken(), *told).exit_code

    def _call(
        self,
        command: str | Sequence[str],
        event: Mapping[str, Any],
        agent: str | None,
        plugin: Skill | None,
        seconds: float,
        stop: StopToken,
        *more: str,
    ) -> Result:
        attribution = self._context.attribution
        if plugin:
            from fumehood.runtime.tools.hooks.runner import HookRunner

            gate = gate_for(caller := attribution.gate(agent), [plugin])
            if not HookRunner(plugin, caller, None, deque()).may_see_output():
                event = {k: v for k, v in event.items() if k not in _OUTPUTS}
        else:
            command, mounts = with_scripts(command, self._context.gate, config_folder(), COMPANY)
            gate = attribution.gate(agent, mounts)
        attribution.check_no_login(data := json.dumps(event).encode() + b"\n")
        with (
            contextlib.closing(Signals()) as signals,
            stop.on_stop(lambda: signals.send(signal.SIGTERM)),
        ):
            line = command if isinstance(command, str) else [*command, *more]
            request = Request(line, Streams(stdin=data, signals=signals), seconds, is_hook=True)
            return gate.with_asker(gate.asker.until(lambda: bool(stop.cause))).call(request)

"""Runs a plugin's hook as a call through the gate.

Guarantees: a hook runs under the caller's chain plus `plugin:NAME`, so neither gains the other's
rights; and it gets its input on stdin alone.
"""

import json
import re
from collections import deque
from dataclasses import replace
from typing import Any

from fumehood.policy import Chain
from fumehood.policy.readable import Readable
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.approval.asker import Asker
from fumehood.runtime.result import Result
from fumehood.runtime.skills.mounts import plugin_variables
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.runtime.skills.skill import Skill
from fumehood.sandbox import Signals, Streams

_Done = deque[tuple["HookRunner", Hook, Result]]


class HookRunner:
    """Runs the hooks of one plugin for one agent loop."""

    def __init__(self, plugin: Skill, caller: Gate, timeout: float | None, done: _Done) -> None:
        self._done = done
        self.plugin, self.caller, self._timeout = plugin, caller, timeout
        for subject in caller.chain().others:
            if subject.alias and (subject.name, subject.digest) == (plugin.name, plugin.digest):
                # One of the plugin's own skills is running: keep its chain, and so its home.
                name = subject.alias.removeprefix("skill:")
                plugin = replace(plugin, name=name, plugin=self.plugin, chosen=subject.chosen)
        self._gate = gate_for(caller, [plugin])
        self._background = self._gate.with_asker(Asker(caller.state))  # Only queues its questions.

    def may_see_output(self) -> bool:
        """Whether the plugin may read all that the caller may, and so see the caller's output."""
        mine = Readable.of(self._gate.policies.current(), Chain(self.plugin.subjects))
        theirs = Readable.of(self.caller.policies.current(), self.caller.chain())
        return mine.covers(theirs)

    def run(self, hook: Hook, payload: dict[str, Any], signals: Signals | None = None) -> Result:
        data = json.dumps({"hook_event_name": hook.event, **payload}).encode() + b"\n"
        command: str | list[str] = hook.command
        if hook.args is not None:
            known = plugin_variables(self.plugin) | {"CLAUDE_PROJECT_DIR": self.caller.root}
            words = (hook.command, *hook.args)
            command = [re.sub(r"\$\{(\w+)\}", lambda m: known.get(m[1], m[0]), w) for w in words]
        seconds = min(hook.seconds, self._timeout or hook.seconds)
        request = Request(command, Streams(stdin=data, signals=signals), seconds, is_hook=True)
        return (self._gate if hook.blocking else self._background).call(request)

    def run_queued(self, hook: Hook, payload: dict[str, Any], signals: Signals) -> None:
        self._done.append((self, hook, self.run(hook, payload, signals)))

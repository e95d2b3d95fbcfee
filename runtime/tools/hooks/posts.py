"""Where a plugin's hooks run.

Guarantees: a hook is a call under the chain at work and `plugin:NAME`, so neither gains by the
other; and what it is told comes on standard input alone.
"""

import json
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fumehood.policy import Action, Chain, Policy, ReadAccess
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.approval.asker import Asker
from fumehood.runtime.result import Result
from fumehood.runtime.skills.outfit import plugin_variables
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.audit import AuditLog
from fumehood.sandbox import Signals, Streams

from .lane import Lane

GRACE_SECONDS = 2
"""How long the end of a conversation waits for all observing hooks together."""


class Post:
    """For one plugin, and one loop."""

    def __init__(self, plugin: Skill, acting: Gate, timeout: float | None) -> None:
        self.plugin, self.acting, self._timeout = plugin, acting, timeout
        for subject in acting.chain().others:
            if subject.alias and (subject.name, subject.digest) == (plugin.name, plugin.digest):
                # A part of its own is at work: the chain stays as it is, and so does the home.
                name = subject.alias.removeprefix("skill:")
                plugin = replace(plugin, name=name, _plugin=self.plugin, _chosen=subject.chosen)
        self._gate = gate_for(acting, [plugin])
        self._quiet = self._gate.with_asker(Asker(acting.state))  # Its questions are only queued.

    def may_hear(self) -> bool:
        """Whether it may read all that the chain at work may, and so hear what comes of that."""
        mine = _reading(self._gate.policies.current(), Chain(self.plugin.subjects))
        theirs = _reading(self.acting.policies.current(), self.acting.chain())
        return mine[0] <= theirs[0] and mine[1] >= theirs[1]

    def run(self, hook: Hook, facts: dict[str, Any], signals: Signals | None = None) -> Result:
        data = json.dumps({"hook_event_name": hook.event, **facts}).encode() + b"\n"
        command: str | list[str] = hook.command
        if hook.args is not None:
            known = plugin_variables(self.plugin) | {"CLAUDE_PROJECT_DIR": self.acting.root}
            words = (hook.command, *hook.args)
            command = [re.sub(r"\$\{(\w+)\}", lambda m: known.get(m[1], m[0]), w) for w in words]
        seconds = min(hook.seconds, self._timeout or hook.seconds)
        request = Request(command, Streams(len, len, data, signals=signals), seconds, is_hook=True)
        return (self._gate if hook.blocking else self._quiet).call(request)


def _reading(policy: Policy, chain: Chain) -> tuple[set[object], set[object]]:
    """What is kept from a chain, and what it is given beyond the workspace."""
    engines = policy.engines(chain, Action.READ)
    kept: set[object] = {glob.glob for engine in engines for glob in engine.restricting_globs}
    kept |= {frozenset(g.glob for g in only.globs) for e in engines for _, only in e.only}
    return kept, {
        *(glob.glob for glob in ReadAccess(policy, chain).granted),
        *policy.variables(chain),
    }


class Lanes:
    """One for each plugin. They outlast a task, so that its end waits for none."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit, self._lock = audit, threading.Lock()
        self._lanes: dict[str, Lane] = {}

    def of(self, plugin: str) -> Lane:
        with self._lock:
            return self._lanes.get(plugin) or self._lanes.setdefault(plugin, Lane())

    def close(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS

        def end(plugin: str, lane: Lane) -> None:
            lane.close(deadline)
            if lane.dropped:
                self._audit.append("hooks dropped", plugin=plugin, events=lane.dropped)

        with ExitStack() as stack:
            while self._lanes:
                stack.callback(end, *self._lanes.popitem())

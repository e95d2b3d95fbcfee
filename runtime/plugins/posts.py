"""Where each plugin's hooks run in one conversation: a gate of its own, and a lane.

Guarantees: a hook is a call under `plugin:NAME`; what it is told comes on standard input alone;
and whoever wrote that binds its network and secrets.
"""

import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fumehood.policy import Action, Chain, Policy, Sight
from fumehood.sandbox import Signals, Streams

from ..asker import Asker
from ..calling import gate_for
from ..gate import Gate, Request
from ..result import Result
from ..skills.outfit import plugin_variables
from ..skills.skill import Skill
from .hook import Hook
from .lane import Lane

GRACE_SECONDS = 2
"""How long the end of a conversation waits for all observing hooks together."""


class Post:
    def __init__(self, plugin: Skill, own: Gate) -> None:
        self.plugin, self.lane, self._own = plugin, Lane(), own
        self._gate, self._quiet = gate_for(own, [plugin]), gate_for(own, [plugin])
        self._quiet.asker = Asker(own.state, None, 0)  # Its questions go only to the queue.

    def hears_from(self, acting: Gate) -> bool:
        """Returns whether it may also read all that `acting` may, and so hear what comes of it."""
        chain = acting.chain()
        self._own.influence((*chain.others, *acting.influences))
        mine = _reading(self._gate.policies.current(), Chain(self.plugin.subjects))
        theirs = _reading(acting.policies.current(), chain)
        return mine[0] <= theirs[0] and mine[1] >= theirs[1]

    def run(self, hook: Hook, facts: dict[str, Any], signals: Signals | None = None) -> Result:
        data = json.dumps({"hook_event_name": hook.event, **facts}).encode() + b"\n"
        command: str | list[str] = hook.command
        if hook.args is not None:
            known = plugin_variables(self.plugin) | {"CLAUDE_PROJECT_DIR": self._own.root}
            words = (hook.command, *hook.args)
            command = [re.sub(r"\$\{(\w+)\}", lambda m: known.get(m[1], m[0]), w) for w in words]
        request = Request(command, Streams(len, len, data, signals=signals), hook.seconds)
        return (self._gate if hook.blocking else self._quiet).call(request)


def _reading(policy: Policy, chain: Chain) -> tuple[set[object], set[object]]:
    """What is kept from a chain, and what it is given beyond the workspace."""
    engines = policy.engines(chain, Action.READ)
    kept: set[object] = {glob.glob for engine in engines for glob in engine.restricting_globs}
    kept |= {frozenset(g.glob for g in only.globs) for e in engines for _, only in e.only}
    return kept, {*(glob.glob for glob in Sight(policy, chain).granted), *policy.variables(chain)}


class Posts:
    def __init__(self, open_gate: Callable[[Skill], Gate]) -> None:
        self._open_gate, self._lock, self._gates = open_gate, threading.Lock(), ExitStack()
        self._posts: dict[tuple[str, str], tuple[Post, Gate]] = {}

    def of(self, plugin: Skill) -> Post:
        with self._lock:
            if (key := (plugin.name, plugin.digest)) not in self._posts:
                self._gates.callback((gate := self._open_gate(plugin)).close)
                self._posts[key] = Post(plugin, gate), gate
            return self._posts[key][0]

    def close(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS

        def end(post: Post, gate: Gate) -> None:
            post.lane.close(deadline)
            if dropped := post.lane.dropped:
                gate.state.audit.append("hooks dropped", plugin=post.plugin.name, events=dropped)

        with self._gates, ExitStack() as lanes:
            while self._posts:
                lanes.callback(end, *self._posts.popitem()[1])

"""Runs a plugin's or a skill's hook as a call through the gate.

Guarantees: a hook runs under the caller's chain plus its owner, so neither gains the other's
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
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.approval.asker import Asker
from fumehood.runtime.gate.preamble import Preamble
from fumehood.runtime.result import Result
from fumehood.runtime.skills.mounts import FOLDER_VARIABLES, plugin_variables
from fumehood.runtime.skills.plugins.hook import DEFAULT_SECONDS, Hook
from fumehood.runtime.skills.skill import Skill, subject_name
from fumehood.sandbox import Signals, Streams

_Done = deque[tuple["HookRunner", Hook, Result]]
# In the chain's own /tmp. Only a sandbox ever opens it.
_ENV_FILE = {"CLAUDE_ENV_FILE": "/tmp/.claude-env"}
_EXPORTS = """
[ -s "$CLAUDE_ENV_FILE" ] || exit 0
env -0; printf '\\0'; . "$CLAUDE_ENV_FILE" >&2; env -0
"""
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


class HookRunner:
    """Runs the hooks of one plugin or skill for one agent loop."""

    def __init__(self, owner: Skill, caller: Gate, timeout: float | None, done: _Done) -> None:
        self._done, self.name = done, subject_name(owner.name)
        self.owner, self.caller, self._timeout = owner, caller, timeout
        self._acting = replace(owner, bundled_with=())
        for subject in caller.chain().others:
            if subject.alias and (subject.name, subject.digest) == (owner.name, owner.digest):
                # One of the plugin's own skills is running: keep its chain, and so its home.
                name = subject.alias.removeprefix("skill:")
                self._acting = replace(owner, name=name, plugin=owner, chosen=subject.chosen)
        self.gate = gate_for(caller, [self._acting])
        self._background = self.gate.with_asker(Asker(caller.state))  # Only queues its questions.

    def may_see_output(self) -> bool:
        """Whether the plugin may read all that the caller may, and so see the caller's output."""
        mine = Readable.of(self.gate.policies.current(), Chain(self.owner.subjects))
        theirs = Readable.of(self.caller.policies.current(), self.caller.chain())
        return mine.covers(theirs)

    def run(self, hook: Hook, payload: dict[str, Any], signals: Signals | None = None) -> Result:
        data = json.dumps({"hook_event_name": hook.event, **payload}).encode() + b"\n"
        command: str | list[str] = hook.command
        if hook.args is not None:
            known = plugin_variables(self.owner) | {"CLAUDE_PROJECT_DIR": self.caller.root}
            known |= dict.fromkeys(FOLDER_VARIABLES, str(self.owner.folder))
            words = (hook.command, *hook.args)
            command = [re.sub(r"\$\{(\w+)\}", lambda m: known.get(m[1], m[0]), w) for w in words]
        seconds = min(hook.seconds, self._timeout or hook.seconds)
        # A skill's hook is a use of the shell, as its inline commands are.
        tool = "shell" if self.owner.hooks else None
        request = Request(
            command, Streams(stdin=data, signals=signals), seconds, tool, is_hook=True
        )
        if hook.sets_env:
            return gate_for(self.caller, [self._acting], _ENV_FILE).call(request)
        return (self.gate if hook.blocking else self._background).call(request)

    def exported(self) -> dict[str, str]:
        """The variables that the hooks' `CLAUDE_ENV_FILE` sets, which a shell must work out."""
        request = Request(_EXPORTS.strip(), Streams(), DEFAULT_SECONDS, is_hook=True)
        result = gate_for(self.caller, [self._acting], _ENV_FILE).call(request)
        if result.exit_code:
            raise FumehoodError(result.message or f"it ended with exit status {result.status}")
        before, _, after = result.stdout.decode(errors="replace").partition("\0\0")
        pairs = (line.partition("=") for line in set(after.split("\0")) - set(before.split("\0")))
        env = {name: value for name, _, value in sorted(pairs) if name not in ("", *_OF_THE_SHELL)}
        return dict(Preamble.checked(None, env, self.caller.root).env)

    def run_queued(self, hook: Hook, payload: dict[str, Any], signals: Signals) -> None:
        self._done.append((self, hook, self.run(hook, payload, signals)))

"""A shell whose folder and exported variables last from one command to the next.

Each command still has a new sandbox. It gets them as `Request.cwd` and `env`, so `run` rules judge
them, and questions and the audit log show them, as if the command began with `cd` and `export`.

Guarantees: only what those rules allow without a question is kept; and never a secret, a
placeholder, or a variable whose value a shell would run.
"""

import os
from collections.abc import Mapping
from dataclasses import field, replace

from fumehood.frozen import frozen
from fumehood.policy import Action, Verdict
from fumehood.runtime.agent.tool_provider import nothing_ran
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import CallHooks, Gate, Request
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.confining.egress import EgressAuthorizer
from fumehood.runtime.gate.preamble import Preamble
from fumehood.runtime.gate.reporting.notes import NO_FOLDER
from fumehood.runtime.result import Outcome, Result, listed


@frozen
class ShellState:
    """Where the next command starts."""

    cwd: str | None = None
    """Absolute, as the sandbox sees it. None for the workspace."""
    env: Mapping[str, str] = field(default_factory=dict)


class _Ending(CallHooks):
    """How one command says that it has ended. That is its own word, and is checked as such."""

    def __init__(self, cwd: str | None) -> None:
        self.cwd, self.placeholders = cwd, list[str]()
        self.exports: Mapping[str, str | None] = {}

    def before_run(self, call: Call, egress: EgressAuthorizer) -> None:
        self.placeholders = list(egress.placeholders.variables.values())

    def on_end(self, _status: int, cwd: str) -> None:
        self.cwd = cwd

    def on_exports(self, changed: Mapping[str, str | None]) -> None:
        self.exports = changed


def run_in_shell(gate: Gate, request: Request, state: ShellState) -> tuple[Result, ShellState]:
    """The result has a note on each difference from what a lasting shell would do."""
    allowed, lost = _allowed(gate, state)
    if lost:
        return nothing_ran(f"the shell has lost {listed(lost, 10)}; run it again"), allowed
    ending = _Ending(state.cwd)
    folder = state.cwd and state.cwd.removeprefix(f"{gate.root}/")  # It is shown so.
    request = replace(request, cwd=folder, env=state.env)
    request = replace(request, on_end=ending.on_end, on_exports=ending.on_exports)
    result = gate.with_hooks(*gate.hooks, ending).call(request)
    if state.cwd and result.message.startswith(NO_FOLDER):
        why = f"the folder {state.cwd} is gone. The next command starts in the workspace"
        return replace(nothing_ran(why), id=result.id), replace(state, cwd=None)
    if result.outcome not in (Outcome.APPLIED, Outcome.HELD):
        return result, state
    env, lost = dict(state.env), []
    for name, value in ending.exports.items():
        was_kept = env.pop(name, None) is not None
        if value is not None and not any(text in value for text in ending.placeholders):
            env[name] = value
        elif value is not None or not was_kept:
            lost.append(f"export {name}" if value else f"unset {name}")
    cwd = None if ending.cwd == gate.root else ending.cwd
    after, refused = _allowed(gate, ShellState(cwd, env))
    notes = []
    if after.cwd != state.cwd:
        place = after.cwd.removeprefix(f"{gate.root}/") if after.cwd else "the workspace"
        notes.append(f"the shell is now in {place}.")
    if lost := lost + refused:
        notes.append(f"not kept for later commands: {listed(lost, 10)}. Repeat it where needed.")
    return replace(result, notes=(*result.notes, *notes)), after


def _allowed(gate: Gate, state: ShellState) -> tuple[ShellState, list[str]]:
    """The part of it that may be kept, and the commands that stand for the rest."""
    if state == ShellState():
        return state, []
    with explained():
        policy, chain = gate.policies.current(), gate.chain()
    has_rules, redact = policy.restricts(chain, Action.RUN), gate.state.redactor.text

    def may_keep(cwd: str | None, env: Mapping[str, str]) -> bool:
        try:
            commands = Preamble.checked(cwd, env, gate.root).commands
        except FumehoodError:
            return False
        if any(redact(text) != text for text in (cwd or "", *env, *env.values())):
            return False
        return all(
            c.known and (not has_rules or policy.decide_command(chain, c).verdict is Verdict.ALLOW)
            for c in commands
        )

    cwd = state.cwd if state.cwd and os.path.isabs(state.cwd) and may_keep(state.cwd, {}) else None
    env = {name: value for name, value in state.env.items() if may_keep(None, {name: value})}
    env = env if may_keep(None, env) else {}  # There is a limit on all of them too.
    lost = [f"cd {state.cwd}"] if cwd != state.cwd else []
    lost += [f"export {name}" for name in state.env if name not in env]
    return ShellState(cwd, env), list(map(redact, lost))

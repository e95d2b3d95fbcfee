"""How a plugin's hooks bear on the calls of one loop: by exports, and by a changed input.

Guarantees: either reaches only a call whose chain has that plugin. Variables reach only the very
chain that exported them, where `run` rules judge them. A changed call gets no variable of the
loop's shell, leaves nothing in it, and has none of the rights given to the plugin alone.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import CallHooks, Gate, Request
from fumehood.runtime.gate.request import AnyRequest
from fumehood.runtime.result import Result, listed
from fumehood.runtime.skills import Skill

Exports = dict[frozenset[str], dict[str, str]]
"""The variables of `CLAUDE_ENV_FILE`, by the names in the chain of the hook that wrote it."""


def exports_key(gate: Gate) -> frozenset[str]:
    return frozenset(s.name for each in gate.authority.principals for s in each.subjects)


class PluginCalls(CallHooks):
    """It must be a gate's last hook, which sees each request first."""

    def __init__(self, exports: Mapping[frozenset[str], Mapping[str, str]], gate: Gate) -> None:
        self._exports, self._key = exports, exports_key(gate)
        self._thread = threading.local()  # Background hooks use the same gate meanwhile.

    def before_call(self, request: AnyRequest, cleanup: ExitStack) -> AnyRequest | Result:
        narrower: Gate | None = getattr(self._thread, "gate", None)
        if (
            isinstance(request, Request)
            and request.tool
            and not (request.is_internal or request.is_hook)
        ):
            exported = self._exports.get(exports_key(narrower) if narrower else self._key, {})
            if narrower:  # With none of the callbacks by which a shell's state is kept.
                parts = (request.command, request.streams, request.seconds, request.tool)
                result = narrower.call(Request(*parts, cwd=request.cwd, env=exported))
                lacks = f"a hook has changed this command, so it ran without {listed(request.env)}."
                return replace(result, notes=(*result.notes, lacks)) if request.env else result
            request = replace(request, env={**exported, **request.env})
        return narrower.call(request) if narrower else request

    @contextmanager
    def under(self, gate: Gate, owners: Sequence[Skill]) -> Iterator[None]:
        """During the block, this thread's calls have `owners` in their chain too."""
        present, lead = exports_key(gate), gate.skill
        if more := [replace(o, chosen=False) for o in owners if o.subject.name not in present]:
            own = [replace(lead, bundled_with=()), *lead.bundled_with] if lead else []
            others = (hooks for hooks in gate.hooks if hooks is not self)
            self._thread.gate = gate_for(gate, [*own, *more]).with_hooks(*others)
        try:
            yield
        finally:
            self._thread.gate = None

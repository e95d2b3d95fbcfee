"""The hooks before and after one call of a tool.

Guarantees: a hook can refuse a call, add a question to it, or change it, and the call still passes
the gate; a guard that fails refuses it; every guard has seen the input that is run; and no call is
run as it was once a hook has changed it.
"""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from fumehood.approvals import Item, new_id, shortened
from fumehood.runtime.agent.tool_provider import FunctionTool, nothing_ran
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.skills.skill import PLUGIN

from .dispatch import Answer, Dispatcher
from .plugin_calls import PluginCalls
from .protocol import HookOutput, tool_response
from .tool_names import ToolView, arguments_of, views_of

MAX_CHANGES = 4
# Each effect of these is a call on the loop's own gate and thread, which `PluginCalls` can narrow.
_CHANGEABLE = ("shell", "read", "write", "edit", "search", "fetch")
_PROMPTED = ("Bash", "Write", "Edit", "WebFetch")  # Those that Claude Code asks about by default.


class HookedCall:
    """One call. `arguments` are the model's, until a hook changes them."""

    def __init__(
        self, hooks: Dispatcher, tool: FunctionTool, gate: Gate, arguments: dict[str, Any]
    ) -> None:
        self._hooks, self._tool, self._gate, self.id = hooks, tool, gate, new_id()
        self._common = {"tool_use_id": self.id, "cwd": (tool.cwd and tool.cwd()) or gate.root}
        self.arguments, self._changes = arguments, list[Answer]()
        self._calls = next((h for h in gate.hooks if isinstance(h, PluginCalls)), None)

    @property
    def views(self) -> list[ToolView]:
        return views_of(self._tool.name, self.arguments, self._gate.root, self._tool.aliases)

    def run(self, forget_output: Callable[[], object]) -> Result:
        self._hooks.collect()
        if refusal := self._hooks.task.halt or self._before():
            return refusal
        owners = [change.runner.owner for change in self._changes]
        with self._calls.under(self._gate, owners) if self._calls and owners else nullcontext():
            result = self._tool.use(self.arguments)
        if owners:
            names = listed(dict.fromkeys(change.runner.name for change in self._changes))
            note = f"a hook of {names} changed this call, so it ran under those rules too."
            result = replace(result, notes=(*result.notes, note))
        return self.after(result, forget_output)

    def _before(self) -> Result | None:
        """After each change, every guard sees the new input. No hook changes it twice."""
        for _ in range(MAX_CHANGES + 1):
            asks, change, views = dict[Item, None](), None, self.views
            events = ["PreToolUse"]
            if views[0].name in _PROMPTED or self._tool.name.startswith("mcp__"):
                events.append("PermissionRequest")
            for event in events:
                more: dict[str, Any] = {"is_repeat": bool(self._changes), **self._common}
                for answer in self._hooks.fire(event, self._gate, views, **more):
                    output, is_change = answer.output, self._is_change(answer)
                    if output.blocks or output.failure:
                        return self._blocked(answer)
                    if is_change and not self._can_change(answer, views):
                        return self._sent_back(answer)
                    change = change or (answer if is_change else None)
                    if output.asks:
                        asks[item_of("tool", self._tool.name, answer)] = None
            if change is None:
                return unless_approved(asks, self._call(), self._gate) if asks else None
            self._hooks.task.top.influence(change.runner.owner.subjects)
            self.arguments = arguments_of(self._tool.name, change.output.changed_input or {})
            self._changes.append(change)
        return nothing_ran(f"more than {MAX_CHANGES} hooks want to change this call")

    def _is_change(self, answer: Answer) -> bool:
        new, view = answer.output.changed_input, answer.view
        is_repeat = any(done.hook is answer.hook for done in self._changes)
        return bool(new is not None and view and new != view.input and not is_repeat)

    def _can_change(self, answer: Answer, views: list[ToolView]) -> bool:
        return bool(self._calls) and self._tool.name in _CHANGEABLE and answer.view == views[0]

    def _sent_back(self, answer: Answer) -> Result:
        """The change cannot run under the hook's chain, so the model may make it its own."""
        wanted = json.dumps(answer.output.changed_input, ensure_ascii=False)
        reason = f"The hook wants this input instead: {wanted}"
        return self._blocked(answer._replace(output=HookOutput(blocks=True, reason=reason)))

    def after(self, result: Result, forget_output: Callable[[], object]) -> Result:
        """A held call gets its hooks once it is settled, which is when the model sees it."""
        has_run = result.status is not None or result.stdout or result.stderr
        if not has_run or result.outcome is Outcome.HELD:
            return result
        event = "PostToolUseFailure" if result.exit_code else "PostToolUse"
        payload: dict[str, Any] = {**self._common, "tool_response": self.response(result)}
        if result.exit_code:
            payload["error"] = result.message or f"exit status {result.status}"
        for runner, _, output, _ in self._hooks.fire(event, self._gate, self.views, **payload):
            if output.changed_output is not None:
                forget_output()
                self._hooks.task.top.influence(runner.owner.subjects)
                stdout, stderr = (text.encode(errors="replace") for text in output.changed_output)
                result = replace(result, stdout=stdout, stderr=stderr, images=())
                # The payloads share this object, so a later hook cannot bring back what was cut.
                payload["tool_response"].update(self.response(result))
            if output.objects:
                self._hooks.tell(runner, output.reason)
        return result

    def response(self, result: Result) -> dict[str, Any]:
        # The caller was allowed to read this memory, but the plugin was not.
        return tool_response(replace(result, stdout=b"") if self._tool.name == "recall" else result)

    def _blocked(self, answer: Answer) -> Result:
        call, output = self._call(), answer.output
        record = {"call": call.id, "workspace": call.workspace, "chain": call.chain.names}
        why = f"{output.failure} {output.reason}".strip()[:400]
        record |= {"command": call.command, "plugin": answer.runner.name, "why": why}
        self._gate.state.audit.append("hook blocked", **record)
        reason = "" if output.halts else self._hooks.for_model(answer.runner, output.reason)
        refusal = refusal_by(answer, f"`{shortened(call.command, 200)}`")
        return replace(refusal, id=call.id, command=call.command, stderr=reason.encode())

    def _call(self) -> Call:
        """The call to ask about. An approval covers these exact arguments."""
        gate, tool, given = self._gate, self._tool.name, self.arguments
        redact = gate.state.redactor.text
        label = given.get("command") if tool == "shell" else f"{tool} {given.get('path', '')}"
        content = "" if tool == "shell" else json.dumps(given, indent=1, ensure_ascii=False)
        call = Call(new_id(), redact(str(label).strip()), gate.root, gate.chain(), gate.policies)
        return replace(call, content=redact(content).encode(errors="replace"))


def refusal_by(answer: Answer, what: str) -> Result:
    owner, failure = answer.runner.name, answer.output.failure
    if not failure:
        message = f"a hook of {owner} blocked {what}. Nothing was run."
        return Result(outcome=Outcome.REFUSED, message=message)
    message = f"a hook of {owner} must check {what}, but it {failure}. Nothing was run. "
    if owner.startswith(PLUGIN):
        name = owner.removeprefix(PLUGIN)
        message += f"To go on, mend the hook and `fumehood plugin update {name}`, or "
        message += f"`fumehood plugin remove {name}`."
    else:
        message += "To go on, mend the hook in its front matter."
    return Result(outcome=Outcome.REFUSED, message=message)


def item_of(action: str, target: str, answer: Answer) -> Item:
    reason = shortened(answer.output.reason, 300)
    return Item(action, target, f'a hook of {answer.runner.name}  "{reason}"')


def unless_approved(asks: dict[Item, None], call: Call, gate: Gate) -> Result | None:
    if asks and (unanswered := gate.asker.request_approval(call, "call", asks)):
        return replace(gate.asker.service.outcome_of(unanswered), id=call.id, command=call.command)
    return None

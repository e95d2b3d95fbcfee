"""Fires plugins' hooks on the events of a task, and acts on their output.

Guarantees: a hook can refuse a call or add a question to it, and the call still passes the gate
unchanged; a hook that guards a call or a task, and fails, refuses it; the agent never waits for a
non-blocking hook; and the text that a plugin gives the model is bounded, and makes the plugin an
influence on the conversation.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fumehood.approvals import Item, new_id, shortened
from fumehood.runtime.agent.tool_provider import FunctionTool
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome, Result, count
from fumehood.runtime.skills.installed.plugins import ActivePlugin
from fumehood.runtime.skills.plugins.hook import Hook

from .background import HookEvent, HookQueues
from .protocol import HookOutput, parse_output, tool_input, tool_name, tool_response
from .runner import HookRunner

MAX_CONTEXT = 10_000  # Characters from one hook.
MAX_TASK_CONTEXT = 40_000  # Characters from one plugin in a task.
MAX_OBJECTIONS = 8
_MAX_NOTES = 20
_WITHHELD = ("tool_response", "error", "delta", "last_assistant_message")


class Hooks:
    """The hooks of all active plugins, for one task."""

    def __init__(
        self,
        plugins: Sequence[ActivePlugin],
        queues: HookQueues,
        top: Gate,
        task_id: str,
        timeout: float | None,
        note: Callable[[str], None],
    ) -> None:
        self._plugins, self._queues, self._top, self._note = plugins, queues, top, note
        self._timeout = timeout
        self._runners: dict[tuple[str, Gate], HookRunner] = {}  # By plugin and gate.
        self._common = {"session_id": task_id, "turn_id": task_id, "cwd": top.root}
        self._common |= {"transcript_path": "", "permission_mode": "default"}
        self._finished: deque[tuple[HookRunner, Hook, Result]] = deque(maxlen=256)
        self._context: list[tuple[HookRunner, str]] = []
        self._spent: Counter[str] = Counter()
        self._notes: dict[str, set[str]] = {}
        self._dropped: dict[str, int] = {}
        self._sees_output: dict[HookRunner, bool] = {}
        self._objections = 0
        self._results: list[Result] = []

    def start(self, gate: Gate, source: str) -> None:
        for runner, output in self.fire("SessionStart", gate, source, source=source):
            self._note_once(runner, output.reason if output.blocks else "")

    def submit(self, prompt: str, gate: Gate) -> Result | None:
        """Fire `UserPromptSubmit`. Returns the refusal, or None if the task may go on."""
        asks: dict[Item, None] = {}
        for runner, output in self.fire("UserPromptSubmit", gate, prompt=prompt):
            if output.asks:
                asks[_item("start", "this task", runner, output)] = None
            if output.blocks or output.failure:
                refusal = _refusal(runner, output, "the task")
                message = shortened(f"{refusal.message} {output.reason}".strip(), 1000)
                return replace(refusal, message=message)
        call = Call(new_id(), prompt, gate.root, gate.chain(), gate.policies)
        return _unless_approved(asks, call, gate)

    def around(self, offer: FunctionTool, gate: Gate) -> FunctionTool:
        return replace(offer, use=partial(self._use, offer, gate)) if self._plugins else offer

    def objection(self, answer: str, gate: Gate) -> str:
        fields = {"stop_hook_active": bool(self._objections), "last_assistant_message": answer}
        blockers = [(p, s) for p, s in self.fire("Stop", gate, None, **fields) if s.blocks]
        if blockers and self._objections >= MAX_OBJECTIONS:
            self._note_once(blockers[0][0], f"it is not heeded after {MAX_OBJECTIONS} objections")
        elif blockers:
            self._objections += 1
            self._context += [(runner, output.reason or "Go on.") for runner, output in blockers]
            return self.remarks(gate)
        return ""

    def remarks(self, gate: Gate) -> str:
        """New text from hooks for the model of this loop.

        Text produced under a less restricted chain may reveal more, so it waits for its own loop.
        """
        self._collect()
        self._sees_output.clear()
        chain = set(gate.chain().others if self._context else ())
        waiting = [pair for pair in self._context if chain <= set(pair[0].caller.chain().others)]
        self._context = [pair for pair in self._context if pair not in waiting]
        texts = ((runner.plugin.name, self._for_model(runner, text)) for runner, text in waiting)
        return "\n\n".join(f"[From a hook of {name}]\n{text}" for name, text in texts if text)

    def end(self, gate: Gate) -> None:
        self.notify("SessionEnd", gate, "other", reason="other")
        self._collect()
        for plugin, before in self._dropped.items():
            if dropped := self._queues.of(plugin).dropped - before:
                self._note(f"{plugin} fell behind, and missed {count(dropped, 'event')}.")

    def results(self) -> list[Result]:
        """The results of the hooks that changed, connected to or were denied something."""
        self._collect()
        return self._results

    def notify(self, event: str, gate: Gate, name: str | None = None, /, **fields: Any) -> None:
        list(self.fire(event, gate, name, **fields))

    def fire(
        self, event: str, gate: Gate, name: str | None = None, /, **fields: Any
    ) -> Iterator[tuple[HookRunner, HookOutput]]:
        """Queue the non-blocking hooks; run the blocking ones, and yield their output."""
        blocking = []
        if event != "StreamDelta":  # Nothing runs during a reply, so the cached check still holds.
            self._sees_output.clear()
        for active in self._plugins:
            hooks = (h for h in active.layout.hooks if h.event == event)
            if not (due := [h for h in hooks if h.matches(name, fields.get("tool_input", {}))]):
                continue
            if (key := (active.plugin.name, gate)) not in self._runners:
                self._runners[key] = HookRunner(active.plugin, gate, self._timeout, self._finished)
            runner, queue = self._runners[key], self._queues.of(key[0])
            payload = self._common | fields
            if runner not in self._sees_output:
                self._sees_output[runner] = runner.may_see_output()
            if not self._sees_output[runner]:
                payload = {k: value for k, value in payload.items() if k not in _WITHHELD}
                if event == "StreamDelta":
                    continue
            self._dropped.setdefault(key[0], queue.dropped)
            for hook in (hook for hook in due if not hook.blocking):
                queue.put(HookEvent(hook, dict(payload), runner.run_queued))
            blocking += [(runner, hook, payload) for hook in due if hook.blocking]
        for runner, hook, payload in blocking:
            if (result := runner.run(hook, payload)).outcome is Outcome.INTERRUPTED:
                raise KeyboardInterrupt
            yield runner, self._record(runner, hook, result)

    def _collect(self) -> None:
        while self._finished:
            runner, hook, result = self._finished.popleft()
            if (output := self._record(runner, hook, result)).blocks:  # Too late to block.
                self._context.append((runner, output.reason))

    def _record(self, runner: HookRunner, hook: Hook, result: Result) -> HookOutput:
        output = parse_output(result, hook.event)
        if result.changes or result.denials or result.connections:
            self._results.append(replace(result, stdout=b"", stderr=b""))
        failure = result.message if result.exit_code else ""
        if output.failure:
            failure = f"it {output.failure}{output.reason and ': '}{output.reason}"
        for text in (output.message, failure, *(d.sentence for d in result.denials)):
            self._note_once(runner, text and f"its {hook.event} hook: {text}")
        if output.context:
            self._context.append((runner, output.context))
        return output

    def _note_once(self, runner: HookRunner, text: str) -> None:
        seen = self._notes.setdefault(runner.plugin.name, set())
        if (text := " ".join(text[:1000].split())) and text not in seen and len(seen) < _MAX_NOTES:
            seen.add(text)
            self._note(f"{runner.plugin.name}: {text}")

    def _for_model(self, runner: HookRunner, text: str) -> str:
        room = min(MAX_CONTEXT, MAX_TASK_CONTEXT - self._spent[runner.plugin.name])
        if len(text) > max(room, 0):
            self._note_once(runner, "its hooks said more than the model is told")
        if text := text[: max(room, 0)].encode(errors="replace").decode():
            self._spent[runner.plugin.name] += len(text) + 100  # 100 for its heading.
            self._top.influence(runner.plugin.subjects)
        return text

    def _use(self, offer: FunctionTool, gate: Gate, arguments: dict[str, Any]) -> Result:
        name, written = tool_name(offer.name), tool_input(offer.name, arguments, gate.root)
        if offer.name == "service" and arguments.get("action") == "start":
            name = tool_name("shell")  # A hook that watches commands must see this one.
        fields = {"tool_name": name, "tool_input": written, "tool_use_id": new_id()}
        asks: dict[Item, None] = {}
        for runner, output in self.fire("PreToolUse", gate, name, **fields):
            if output.blocks or output.failure:
                return self._blocked(runner, output, _call(offer.name, arguments, gate))
            if output.asks:
                asks[_item("tool", offer.name, runner, output)] = None
        if asks and (refusal := _unless_approved(asks, _call(offer.name, arguments, gate), gate)):
            return refusal
        result = offer.use(arguments)
        if result.status is not None:
            event = "PostToolUseFailure" if result.exit_code else "PostToolUse"
            # The caller was allowed to read this memory, but the plugin was not.
            visible = replace(result, stdout=b"") if offer.name == "recall" else result
            fields["tool_response"] = tool_response(visible)
            if result.exit_code:
                fields["error"] = result.message or f"exit status {result.status}"
            self.notify(event, gate, name, **fields)
        return result

    def _blocked(self, runner: HookRunner, output: HookOutput, call: Call) -> Result:
        plugin, what = runner.plugin.name, shortened(call.command, 200)
        record = {"call": call.id, "workspace": call.workspace, "chain": call.chain.names}
        why = f"{output.failure} {output.reason}".strip()[:400]
        record |= {"command": call.command, "plugin": plugin, "why": why}
        self._top.state.audit.append("hook blocked", **record)
        stderr = self._for_model(runner, output.reason).encode()
        refusal = _refusal(runner, output, f"`{what}`")
        return replace(refusal, id=call.id, command=call.command, stderr=stderr)


def _refusal(runner: HookRunner, output: HookOutput, what: str) -> Result:
    plugin = runner.plugin.name
    if not output.failure:
        message = f"a hook of {plugin} blocked {what}. Nothing was run."
        return Result(outcome=Outcome.REFUSED, message=message)
    name = plugin.removeprefix("plugin:")
    message = (
        f"a hook of {plugin} must check {what}, but it {output.failure}. Nothing was run. "
        f"To go on, mend the hook and `fumehood plugin update {name}`, or "
        f"`fumehood plugin remove {name}`."
    )
    return Result(outcome=Outcome.REFUSED, message=message)


def _item(action: str, target: str, runner: HookRunner, output: HookOutput) -> Item:
    reason = shortened(output.reason, 300)
    return Item(action, target, f'a hook of {runner.plugin.name}  "{reason}"')


def _unless_approved(asks: dict[Item, None], call: Call, gate: Gate) -> Result | None:
    if asks and (unanswered := gate.asker.request_approval(call, "call", asks)):
        return replace(gate.asker.service.outcome_of(unanswered), id=call.id, command=call.command)
    return None


def _call(tool: str, arguments: dict[str, Any], gate: Gate) -> Call:
    """The call to ask about. An approval covers these exact arguments."""
    redact = gate.state.redactor.text
    label = arguments.get("command") if tool == "shell" else f"{tool} {arguments.get('path', '')}"
    content = "" if tool == "shell" else json.dumps(arguments, indent=1, ensure_ascii=False)
    call = Call(new_id(), redact(str(label).strip()), gate.root, gate.chain(), gate.policies)
    return replace(call, content=redact(content).encode())

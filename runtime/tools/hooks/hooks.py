"""The events of a task, and what each makes of its hooks' answers.

Guarantees: no hook allows anything; a guard of a task that fails refuses it; and once a hook has
stopped a task, none of its loops makes another call or asks the model again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fumehood.approvals import Item, new_id, shortened
from fumehood.runtime.agent.stop import StopError
from fumehood.runtime.agent.tool_provider import FunctionTool
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Result

from .dispatch import Answer, Dispatcher, TaskHooks
from .plugin_calls import exports_key
from .runner import HookRunner
from .tool_calls import HookedCall, item_of, refusal_by, unless_approved

MAX_OBJECTIONS = 8


class Hooks:
    """The hooks of one thread of a task."""

    def __init__(self, task: TaskHooks) -> None:
        self._task, self._hooks = task, Dispatcher(task)
        self._objections: Counter[Gate] = Counter()
        self._subagents: dict[Gate, dict[str, Any]] = {}
        self._batches: dict[Gate, list[dict[str, Any]]] = {}

    def start(self, gate: Gate, source: str) -> None:
        exporting: dict[HookRunner, None] = {}
        answers = self._hooks.fire("SessionStart", gate, [source], source=source)
        for runner, hook, output, _ in answers:
            self._hooks.note_once(runner, output.reason if output.objects else "")
            exporting |= {runner: None} if hook.sets_env else {}
        for runner in exporting:
            try:
                self._task.queues.exports[exports_key(runner.gate)] = runner.exported()
            except FumehoodError as error:
                self._hooks.note_once(runner, f"its CLAUDE_ENV_FILE is not used: {error}")

    def submit(self, prompt: str, gate: Gate) -> Result | None:
        """Fire the events of a user's message. Returns the refusal, or None if it may go on."""
        if self._task.halt:
            return self._task.halt
        events = [self._hooks.fire("UserPromptSubmit", gate, prompt=prompt)]
        for skill in (gate.skill, *gate.skill.bundled_with) if gate.skill else ():
            rest = prompt.split(None, 1)[1:] if prompt.lstrip().startswith("/") else [prompt]
            facts: dict[str, Any] = {"command_name": skill.name, "command_args": "".join(rest)}
            facts |= {"expansion_type": "slash_command", "prompt": prompt}
            facts |= {"command_source": "plugin" if skill.plugin else "user"}
            names = _names(skill.name)
            events.append(self._hooks.fire("UserPromptExpansion", gate, names, **facts))
        asks: dict[Item, None] = {}
        for answer in (answer for answers in events for answer in answers):
            if (output := answer.output).asks:
                asks[item_of("start", "this task", answer)] = None
            if output.blocks or output.failure:
                refusal = refusal_by(answer, "the task")
                message = shortened(f"{refusal.message} {output.reason}".strip(), 1000)
                return self._task.halt or replace(refusal, message=message)
        call = Call(new_id(), prompt, gate.root, gate.chain(), gate.policies)
        return unless_approved(asks, call, gate)

    def around(
        self, tool: FunctionTool, gate: Gate, forget_output: Callable[[], object] = lambda: None
    ) -> FunctionTool:
        """`forget_output` drops every other copy of a result that a hook has replaced."""
        owners = self._hooks.owners(gate)
        keeps_batch = any(hook.event == "PostToolBatch" for _, hooks in owners for hook in hooks)

        def use(arguments: dict[str, Any]) -> Result:
            call = HookedCall(self._hooks, tool, gate, arguments)
            result = call.run(forget_output)
            if keeps_batch:
                name, given = call.views[0]
                done = {"tool_name": name, "tool_input": given, "tool_use_id": call.id}
                text = "{stdout}{stderr}".format_map(call.response(result))
                self._batches.setdefault(gate, []).append(done | {"tool_response": text})
            return result

        # A skill's hook may stop a loop that has no hooks itself.
        return replace(tool, use=use if owners else lambda a: self._task.halt or tool.use(a))

    def recovered(
        self, tool: FunctionTool, gate: Gate, arguments: dict[str, Any], result: Result
    ) -> Result:
        """For a result from the journal, which keeps it as it was before any hook."""
        return HookedCall(self._hooks, tool, gate, arguments).after(result, lambda: None)

    def before_reply(self, gate: Gate) -> str:
        """Raises if a hook has stopped the task. Returns new text for the model, if any."""
        if (calls := self._batches.pop(gate, None)) and not self._task.halt:
            for answer in self._hooks.fire("PostToolBatch", gate, tool_calls=calls):
                if answer.output.objects:
                    self._hooks.halt(answer.runner, answer.output.reason)
        self._hooks.collect()
        if self._task.halt:
            raise StopError(self._task.halt)
        return self.remarks(gate) if calls else ""

    def enter_subagent(self, gate: Gate, key: str, kind: str) -> None:
        self._subagents[gate] = {"agent_id": key, "agent_type": kind}

    def bar_skill(self, gate: Gate) -> None:
        """Never run the hooks of the skill that acts under this gate: its caller has no shell."""
        self._task.without_shell.append(gate.authority.principals[-1])

    def begin_loop(self, gate: Gate) -> None:
        if facts := self._subagents.get(gate):
            self.notify("SubagentStart", gate, *_names(facts["agent_type"]), **facts)

    def objection(self, answer: str, gate: Gate) -> str:
        """What the hooks tell a loop that is about to end, to make it go on."""
        facts = self._subagents.get(gate, {})
        event, names = ("SubagentStop", _names(facts["agent_type"])) if facts else ("Stop", [])
        facts = facts | {"stop_hook_active": gate in self._objections}
        answers: list[Answer] = []
        if not self._task.halt:
            answers += self._hooks.fire(event, gate, names, last_assistant_message=answer, **facts)
        objections = [each for each in answers if each.output.blocks or each.output.context]
        if self._task.halt or not objections:
            return ""
        if self._objections[gate] >= MAX_OBJECTIONS:
            why = f"it is not heeded after {MAX_OBJECTIONS} objections"
            self._hooks.note_once(objections[0].runner, why)
            return ""
        self._objections[gate] += 1
        for runner, _, output, _ in (each for each in objections if each.output.blocks):
            self._hooks.tell(runner, output.reason or "Go on.")
        return self.remarks(gate)

    def may_compact(self, gate: Gate, trigger: str) -> bool:
        facts: dict[str, Any] = {"trigger": trigger, "custom_instructions": ""}
        for runner, _, output, _ in self._hooks.fire("PreCompact", gate, [trigger], **facts):
            if output.blocks:
                self._hooks.note_once(runner, f"its hook blocked a compaction. {output.reason}")
                return False
        return True

    def compacted(self, gate: Gate, trigger: str) -> str:
        self.notify("PostCompact", gate, trigger, trigger=trigger)
        if gate not in self._subagents:
            self.start(gate, "compact")
        return self.remarks(gate)

    def remarks(self, gate: Gate) -> str:
        return self._hooks.remarks(gate)

    def notify(self, event: str, gate: Gate, /, *names: str, **fields: Any) -> None:
        list(self._hooks.fire(event, gate, names, **fields))

    def end(self, gate: Gate) -> None:
        self.notify("SessionEnd", gate, "other", reason="other")
        self._hooks.collect()
        self._hooks.note_dropped()

    def results(self) -> list[Result]:
        """The results of the hooks that changed, connected to or were denied something."""
        self._hooks.collect()
        return self._hooks.results


def _names(name: str) -> list[str]:
    """A plugin's part is also known by its short name."""
    return [name, "general-purpose" if name == "general" else name.rpartition(":")[2]]

"""Runs the hooks that are due on an event, and keeps what they have to say.

Guarantees: the agent never waits for a non-blocking hook; and the text that a plugin gives the
model is bounded, and makes the plugin an influence on the conversation.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fumehood.runtime.gate import Gate, Principal
from fumehood.runtime.result import Outcome, Result, count, listed
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.installed.plugins import ActivePlugin
from fumehood.runtime.skills.plugins.hook import Hook, front_matter_hooks

from .background import HookEvent, HookQueues
from .protocol import HookOutput, parse_output
from .runner import HookRunner
from .tool_names import ToolView

MAX_CONTEXT = 10_000  # Characters from one hook.
MAX_TASK_CONTEXT = 40_000  # Characters from one plugin in a task.
_MAX_NOTES = 20
_WITHHELD = ("tool_response", "tool_calls", "error", "delta", "last_assistant_message")
_CANNOT_RUN = HookOutput(asks=True, reason="fumehood cannot run this guard, so it asks you.")


@dataclass
class TaskHooks:
    """What the threads of one task share."""

    plugins: Sequence[ActivePlugin]
    lasting: Sequence[Skill]
    """Skills that the user chose earlier. Their hooks last for the conversation."""
    has_shell: bool
    """Otherwise no skill may run a command, also not as a hook."""
    queues: HookQueues
    top: Gate
    task_id: str
    timeout: float | None
    note: Callable[[str], None]
    halt: Result | None = None
    """Set once a hook has stopped the task."""
    without_shell: list[Principal] = field(default_factory=list)
    """The skills that a loop with no shell has started."""


class Answer(NamedTuple):
    """What one blocking hook has answered."""

    runner: HookRunner
    hook: Hook
    output: HookOutput
    view: ToolView | None


class Dispatcher:
    """The hooks of the active plugins and of a chain's skills, for one thread of a task."""

    def __init__(self, task: TaskHooks) -> None:
        self.task = task
        self._runners: dict[tuple[str, Gate], HookRunner] = {}  # By owner and gate.
        self._owners: dict[Gate, list[tuple[Skill, Sequence[Hook]]]] = {}
        self._common = {"session_id": task.task_id, "turn_id": task.task_id, "cwd": task.top.root}
        self._common |= {"transcript_path": "", "permission_mode": "default"}
        self._finished: deque[tuple[HookRunner, Hook, Result]] = deque(maxlen=256)
        self._context: list[tuple[HookRunner, str]] = []
        self._spent: Counter[str] = Counter()
        self._notes: dict[str, set[str]] = {}
        self._dropped: dict[str, int] = {}
        self._sees_output: dict[HookRunner, bool] = {}
        self.results: list[Result] = []
        """Of the hooks that changed, connected to or were denied something."""

    def owners(self, gate: Gate) -> list[tuple[Skill, Sequence[Hook]]]:
        """Each plugin and skill whose hooks apply under this gate."""
        if gate not in self._owners:
            barred = set(map(id, self.task.without_shell))
            leads = [p.skill for p in gate.authority.principals if p.skill and id(p) not in barred]
            chain = [one for lead in leads for one in (lead, *lead.bundled_with)]
            skills = {s.name: s for s in (*self.task.lasting, *chain) if s.hooks}
            owners: list[tuple[Skill, Sequence[Hook]]] = []
            owners += [(active.plugin, active.layout.hooks) for active in self.task.plugins]
            for skill in skills.values() if self.task.has_shell else ():
                owners.append((skill, front_matter_hooks(skill.hooks).hooks))
            self._owners[gate] = [(owner, hooks) for owner, hooks in owners if hooks]
        return self._owners[gate]

    def fire(
        self,
        event: str,
        gate: Gate,
        names: Sequence[str | ToolView] = (),
        /,
        *,
        is_repeat: bool = False,
        **fields: Any,
    ) -> Iterator[Answer]:
        """Queue the non-blocking hooks; run the blocking ones, and yield their output.

        A hook is due if it matches one of `names`, or if there are none.
        """
        blocking = []
        if event != "StreamDelta":  # Nothing runs during a reply, so the cached check still holds.
            self._sees_output.clear()
        views = [ToolView(n, {}) if isinstance(n, str) else n for n in names]
        for owner, hooks in self.owners(gate):
            is_own_end = event == "SubagentStop" and _acts(owner, gate)
            for hook in hooks:
                if hook.event == event:
                    view = next((v for v in views if hook.matches(*v)), None)
                    if views and not view:
                        continue
                elif is_own_end and hook.event == "Stop":  # A skill's loop may be a subagent's.
                    hook, view = replace(hook, event=event), None  # noqa: PLW2901
                else:
                    continue
                if (owner.name, repr(hook)) in self.task.queues.done_once:
                    continue
                runner = self._runner(owner, gate)
                payload = self._common | fields
                if view and "tool_use_id" in fields:
                    payload |= {"tool_name": view.name, "tool_input": view.input}
                if not self._may_see_output(runner):
                    payload = {k: value for k, value in payload.items() if k not in _WITHHELD}
                    if event == "StreamDelta":
                        continue
                if hook.blocking:
                    blocking.append((runner, hook, payload, view))
                elif not is_repeat:
                    queue = self.task.queues.of(runner.name)
                    self._dropped.setdefault(runner.name, queue.dropped)
                    self._mark_done(runner, hook)
                    queue.put(HookEvent(hook, payload, runner.run_queued))
        for runner, hook, payload, view in blocking:
            yield Answer(runner, hook, self._run(runner, hook, payload), view)

    def _runner(self, owner: Skill, gate: Gate) -> HookRunner:
        if (key := (owner.name, gate)) not in self._runners:
            self._runners[key] = HookRunner(owner, gate, self.task.timeout, self._finished)
        return self._runners[key]

    def _may_see_output(self, runner: HookRunner) -> bool:
        if runner not in self._sees_output:
            self._sees_output[runner] = runner.may_see_output()
        return self._sees_output[runner]

    def _run(self, runner: HookRunner, hook: Hook, payload: dict[str, Any]) -> HookOutput:
        if not hook.command:
            return _CANNOT_RUN
        if (result := runner.run(hook, payload)).outcome is Outcome.INTERRUPTED:
            raise KeyboardInterrupt
        output = self._record(runner, hook, result)
        if not (output.blocks or output.failure or output.asks or output.changed_input):
            self._mark_done(runner, hook)
        return output

    def _mark_done(self, runner: HookRunner, hook: Hook) -> None:
        if hook.once:
            self.task.queues.done_once.add((runner.owner.name, repr(hook)))

    def collect(self) -> None:
        """Take in what the background hooks have answered."""
        while self._finished:
            runner, hook, result = self._finished.popleft()
            output = self._record(runner, hook, result)
            if output.changed_output is not None:
                self.halt(runner, "it has changed a result too late to keep it from the model")
            elif output.objects:  # Too late to block.
                self.tell(runner, output.reason)

    def _record(self, runner: HookRunner, hook: Hook, result: Result) -> HookOutput:
        output = parse_output(result, hook.event)
        if result.changes or result.denials or result.connections:
            self.results.append(replace(result, stdout=b"", stderr=b""))
        failure = result.message if result.exit_code else ""
        if output.failure:
            failure = f"it {output.failure}{output.reason and ': '}{output.reason}"
        unused = f"fumehood makes no use of {listed(output.unused, 5)}" if output.unused else ""
        for text in (output.message, failure, unused, *(d.sentence for d in result.denials)):
            self.note_once(runner, text and f"its {hook.event} hook: {text}")
        if output.halts and hook.event != "SessionEnd":
            self.halt(runner, output.reason)
        elif output.context:
            self.tell(runner, output.context)
        return output

    def halt(self, runner: HookRunner, reason: str) -> None:
        """The reason is for the user alone. The ending's message may reach the model."""
        if self.task.halt is None:
            message = f"a hook of {runner.name} stopped the task."
            self.task.halt = Result(outcome=Outcome.REFUSED, message=message)
            if reason:
                self.task.note(f"{runner.name}: {' '.join(reason[:1000].split())}")

    def tell(self, runner: HookRunner, text: str) -> None:
        self._context.append((runner, text))

    def remarks(self, gate: Gate) -> str:
        """New text from hooks for the model of this loop.

        Text produced under a less restricted chain may reveal more, so it waits for its own loop.
        """
        self.collect()
        self._sees_output.clear()
        chain = set(gate.chain().others if self._context else ())
        waiting = [pair for pair in self._context if chain <= set(pair[0].caller.chain().others)]
        self._context = [pair for pair in self._context if pair not in waiting]
        texts = ((runner.name, self.for_model(runner, text)) for runner, text in waiting)
        return "\n\n".join(f"[From a hook of {name}]\n{text}" for name, text in texts if text)

    def for_model(self, runner: HookRunner, text: str) -> str:
        room = min(MAX_CONTEXT, MAX_TASK_CONTEXT - self._spent[runner.name])
        if len(text) > max(room, 0):
            self.note_once(runner, "its hooks said more than the model is told")
        if text := text[: max(room, 0)].encode(errors="replace").decode():
            self._spent[runner.name] += len(text) + 100  # 100 for its heading.
            self.task.top.influence(runner.owner.subjects)
        return text

    def note_once(self, runner: HookRunner, text: str) -> None:
        seen = self._notes.setdefault(runner.name, set())
        if (text := " ".join(text[:1000].split())) and text not in seen and len(seen) < _MAX_NOTES:
            seen.add(text)
            self.task.note(f"{runner.name}: {text}")

    def note_dropped(self) -> None:
        for name, before in self._dropped.items():
            if dropped := self.task.queues.of(name).dropped - before:
                self.task.note(f"{name} fell behind, and missed {count(dropped, 'event')}.")


def _acts(owner: Skill, gate: Gate) -> bool:
    """Whether it is a skill of the loop that has this gate."""
    own = (gate.skill, *gate.skill.bundled_with) if gate.skill else ()
    return any(skill.hooks and skill.name == owner.name for skill in own)

"""One task: which loops run in it, under which chains, and with which tools and system prompts.

Guarantees: a skill's text enters only a loop whose chain has that skill, and the skill influences
the conversation before that loop's first reply; no loop ends before its subagents have stopped.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count

from fumehood.policy import Chain
from fumehood.runtime.agent.gates import caller_for, gate_for, picked_by_model, principal_for
from fumehood.runtime.agent.loop import run_loop, stopped_by
from fumehood.runtime.agent.messages import user_text
from fumehood.runtime.agent.progress import Budget, Progress, TaskResult, ended
from fumehood.runtime.agent.prompt import instructions_of, subagent_prompt, system_prompt
from fumehood.runtime.agent.skill_limits import refusal_to_start, unless_waived
from fumehood.runtime.agent.skill_tools import UseSkill, may_use_skills, skill_tools
from fumehood.runtime.agent.stop import StopError, StopToken
from fumehood.runtime.agent.subagent import Agent
from fumehood.runtime.agent.tool_provider import FunctionTool, ToolContext, nothing_ran, text_result
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.judging.approved import unapproved
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.index import SkillIndex, normalize_name
from fumehood.runtime.skills.installed.plugins import ActivePlugin, active_plugins
from fumehood.runtime.skills.template import render_skill
from fumehood.runtime.skills.usage import UsageRecorder
from fumehood.runtime.tools.hooks.dispatch import TaskHooks
from fumehood.runtime.tools.hooks.hooks import Hooks

from .context import ActiveLoop, LoopContext, notify
from .hooked_session import HookedSession
from .loop_spec import LoopSpec, skills_with_hooks
from .loop_tools import loop_tools
from .session import StoredSession
from .storage.transcript import Transcript
from .subagents.pool import Parent, SubagentPool
from .subagents.store import SubagentStore
from .subagents.tools import AgentTools
from .workspace_tools import WorkspaceTools

_INLINE_SECONDS = 60
MAX_NESTING = 3


class Task:
    """Runs the loops of one task, which share a budget and a pool of subagents."""

    def __init__(self, top: LoopContext) -> None:
        self._shared, self._store = shared, store = top.shared, top.store
        state, profile = shared.gate.state, shared.profile
        self.budget = Budget(profile.max_turns, profile.max_tokens)
        self.plugins = list(filter(self._is_approved, active_plugins(state.folder)))
        query = """
            SELECT brief FROM loops
            WHERE conversation = ?1 AND parent = ?1 AND origin LIKE 'turn:%' AND system IS NOT NULL
        """
        lasting = skills_with_hooks((row[0] for row in store.rows(query, store.id)), shared.gate)
        facts = (shared.lanes, shared.gate, store.id, profile.timeout, shared.note)
        self._hooks = TaskHooks(self.plugins, lasting, top.has_inline_shell, *facts)
        self.all_hooks: list[Hooks] = []
        self._tally = UsageRecorder(state.folder, f"{store.id}-{store.turn}", shared.note)
        self._notifier = ThreadPoolExecutor(1)  # A slow observer must not block a subagent.
        subagents, slots = SubagentStore(store, state, self._notify), profile.max_agents
        self._pool = SubagentPool(subagents, slots, self.budget, state.queue.is_waiting)

    def _is_approved(self, active: ActivePlugin) -> bool:
        denials = unapproved(self._shared.gate.policies.current(), Chain(active.plugin.subjects))
        for denial in denials if active.layout.hooks else ():
            self._shared.note(f"{denial.sentence} Its hooks are not run.")
        return not denials

    def check_plugins(self) -> None:
        """An earlier release may have installed one with a restriction that cannot be obeyed."""
        shared = self._shared
        for active in (each for each in self.plugins if each.plugin.digest not in shared.waived):
            plugin, unmet = active.plugin, active.layout.unmet_in_tasks
            if refusal := unless_waived(plugin, unmet, shared.gate):
                message = f"fumehood cannot obey {listed(unmet, 5)} of {plugin.name}."
                fix = "allow its question, or run `fumehood plugin remove "
                fix += f"{active.layout.name}` and write the limit as a policy rule"
                raise FumehoodError(f"{message} {refusal.message}", refusal.outcome, fix)
            shared.waived.add(plugin.digest)

    def close(self) -> None:
        self._notifier.shutdown()
        self._tally.close()

    def _notify(self, agent: Agent) -> None:
        if callback := getattr(self._shared.observer, "agent", None):
            self._notifier.submit(callback, agent)

    def hooks(self) -> Hooks:
        """New plugin hooks. Each thread needs its own."""
        self.all_hooks.append(hooks := Hooks(self._hooks))
        return hooks

    def run(self, active: ActiveLoop, arguments: str = "") -> TaskResult:
        """Start or resume a loop."""
        context, progress = active.context, active.progress
        for skill in context.skills:
            self._tally.used(skill.name, explicit=skill.chosen)
        try:
            with self.session(active, arguments) as (session, tools, parent):
                self._pool.reconnect(parent)
                done = run_loop(session, tools, progress)
                if done.ending.outcome is Outcome.HELD:  # Its subagents may still finish.
                    self._pool.wait(parent)
        except StopError as stopped:
            done = ended(stopped.ending, ())
        done = ended(done.ending, progress.done, done.answer)
        for skill in context.skills:
            self._tally.ended(skill.name, done.ending.outcome, done.calls)
        return done

    @contextmanager
    def session(
        self, active: ActiveLoop, arguments: str = ""
    ) -> Iterator[tuple[StoredSession, list[FunctionTool], Parent]]:
        shared, context, progress = self._shared, active.context, active.progress
        gate, transcript = context.gate, context.transcript
        is_open = shared.menu and context.nesting < MAX_NESTING and "use_skill" in context.tools
        is_open = is_open and may_use_skills(gate)
        menu = shared.menu.without(context.chain_skills) if is_open else SkillIndex({})
        parent = Parent(transcript.id, context.agent, progress.stop, partial(self._work, active))
        agents = AgentTools(self._pool, parent, context, progress, menu)
        tool_context = self.tool_context(active)
        with ExitStack() as stack:
            stack.enter_context(context.journal.under(progress.stop))
            stack.callback(self._pool.suspend_children, transcript.id)
            workspace = WorkspaceTools(context, progress.observer)
            if transcript.system is None:
                _check_start(context, transcript.spec.arguments or arguments)
                active.hooks.begin_loop(gate)
                system = system_for(active, tool_context, menu, arguments, workspace.instructions)
                transcript.set_system(system)
            workspace.refresh()
            tools = workspace.tools()
            tools += skill_tools(menu, partial(self._use, active, menu))
            tools += agents.tools()
            tools += [tool for each in shared.tool_providers for tool in each.tools(tool_context)]
            if transcript.id != self._store.id:
                stack.callback(shared.servers.release, gate)
            session = HookedSession(active, (), agents.reports)
            tools = loop_tools(active, session, tools)
            if not transcript.next_call() and (remarks := active.hooks.remarks(gate)):
                transcript.add(remarks)
            yield session, tools, parent

    def review(self, active: ActiveLoop) -> None:
        """Let the model propose what to learn from the task that the top loop has finished."""
        from .learning.review import review

        transcript = active.context.transcript
        with suppress(StopError, KeyboardInterrupt), self.session(active) as (session, *_):
            parts = (transcript.system, transcript.messages, session.tools)
            self.budget.spend(usage := review(self.tool_context(active), session.provider, *parts))
            transcript.count(usage)

    def tool_context(self, active: ActiveLoop) -> ToolContext:
        context, progress, subagents = active.context, active.progress, self._pool.subagents
        return ToolContext(
            context.gate,
            progress.observer,
            partial(notify, progress.observer),
            is_stopped=lambda: progress.stop.cause,
            is_cancelled=lambda: context.agent is not None and subagents.is_gone(context.agent),
            has_tool=context.tools.__contains__,
            models=context.models,
        )

    def _work(self, above: ActiveLoop, agent: Agent, stop: StopToken) -> TaskResult:
        """Run a subagent, on its own thread."""
        transcript, observer = Transcript(self._store, agent.id), above.progress.observer
        context = LoopContext.of(self._shared, transcript, above.context, is_agent=True)
        observer = within(agent) if (within := getattr(observer, "within", None)) else observer
        progress = Progress(observer, self.budget, stop, above.progress)
        seconds = transcript.spec.seconds
        with stop.after(seconds, f"it was not done in {seconds or 0:g} seconds."):
            return self._run_within(ActiveLoop(context, progress, self.hooks(), False), agent.role)

    def _run_within(self, active: ActiveLoop, kind: str) -> TaskResult:
        context, transcript = active.context, active.context.transcript
        context.gate.influence(s for skill in context.skills for s in skill.subjects)
        active.hooks.enter_subagent(context.gate, transcript.id, kind)
        if context.skills and not context.has_inline_shell:
            active.hooks.bar_skill(context.gate)
        with context.journal.under(active.progress.stop):
            return self.run(active)

    def _use(self, active: ActiveLoop, menu: SkillIndex, asked: UseSkill) -> Result:
        context, name, skills = active.context, normalize_name(asked.name), None
        label, slot = f"use_skill {name}", context.transcript.slot
        if not (loop := context.transcript.child(slot)) and name not in menu:
            return nothing_ran(menu.not_found_message(name, is_active=name in context.chain_skills))
        shown = context.gate.state.redactor.text(f"{label}: {asked.task}")
        active.progress.observer.call("use_skill", shown)
        if loop:
            transcript = Transcript(self._store, loop)
        elif refusal := context.gate.admit("use_skill", label, content=asked.task.encode()):
            return refusal
        elif skills := self._picked(name, context):
            spec = LoopSpec.of(gate_for(context.gate, skills), skills, arguments=asked.task)
            transcript = Transcript.begin(self._store, context.transcript, slot, spec, [asked.task])
        else:
            return nothing_ran(f"{name} cannot be loaded, and the user has been told why")
        own = LoopContext.of(self._shared, transcript, context, skills)
        nested = ActiveLoop(own, active.progress.within(), active.hooks, False)
        done = self._run_within(nested, name)
        if (ending := done.ending).outcome is Outcome.APPLIED:
            return text_result(done.answer, label)
        if ending.outcome is Outcome.TIMEOUT:
            raise StopError(ending)
        message, question = f"in the skill {name}, {ending.message}", ending.question
        return Result(outcome=ending.outcome, command=label, message=message, question=question)

    def _picked(self, name: str, context: LoopContext) -> Sequence[Skill]:
        try:
            skill = picked_by_model(name, context.gate)
        except FumehoodError as error:  # It may quote the skill, so the model is not sent it.
            self._shared.note(f"the skill {name} cannot be used: {error}")
            self._tally.used(name, explicit=False)
            self._tally.ended(name, error.outcome, ())
            return []
        self._shared.warn(skill)
        return [skill]


def _check_start(context: LoopContext, task: str) -> None:
    for skill in context.skills:
        runs_hooks = context.has_inline_shell
        if refusal := refusal_to_start(skill, task, context.gate, runs_hooks=runs_hooks):
            raise StopError(refusal)


def system_for(
    active: ActiveLoop,
    tool_context: ToolContext,
    menu: SkillIndex,
    arguments: str,
    instructions: Callable[[], str],
) -> str:
    """Build a loop's system prompt. It is stored, so that the cached prefix stays the same."""
    context, transcript = active.context, active.context.transcript
    spec, slots = transcript.spec, (f"inline:{number}" for number in count())
    arguments = spec.arguments or arguments

    def text_of(skill: Skill) -> str:
        def run(command: str | Sequence[str]) -> Result:
            return _inline(active, skill, command, next(slots))

        body = render_skill(skill, arguments, context.store.id, context.gate.root, run)
        return instructions_of(skill, body, leads=skill is context.skills[0])

    texts = [text_of(skill) for skill in context.skills]
    extras = [each.system_text(tool_context) for each in context.shared.tool_providers]
    extras.append(context.shared.servers.system_text(context.gate, context.tools.has))
    role = subagent_prompt(context.gate.authority.folder) if context.agent == transcript.id else ""
    task = next(filter(None, map(user_text, reversed(transcript.messages))), "")
    parts = (*extras, instructions(), role, *texts, spec.instruction)
    return system_prompt(context.gate.root, menu.listing(task), *parts)


def _inline(active: ActiveLoop, skill: Skill, command: str | Sequence[str], slot: str) -> Result:
    """Run a skill's inline command, unless it ran before the task was stopped."""
    context, progress = active.context, active.progress
    gate, journal = context.gate, context.journal
    if not context.has_inline_shell:
        return nothing_ran("this task has no shell")
    if skill is not context.skills[0]:
        others = (other for other in context.skills if other is not skill)
        gate = gate.led_by(principal_for(gate.root, [skill, *others]))
    call = caller_for(gate, progress.observer, context.shared.profile.timeout)

    def use(_: object) -> Result:
        with journal.serving(slot, keeps_output=True):
            return call(command, tool="shell", seconds=_INLINE_SECONDS)

    line = command if isinstance(command, str) else shlex.join(command)
    earlier = journal.outcome(slot, gate)
    tool = FunctionTool("shell", "", {}, use)
    if earlier:
        result = active.hooks.recovered(tool, gate, {"command": line}, earlier)
    else:
        result = active.hooks.around(tool, gate).use({"command": line})
    progress.add(result)
    if result.outcome is Outcome.HELD or (not earlier and result.outcome is Outcome.INTERRUPTED):
        progress.check()
        raise StopError(stopped_by(result))
    return result

"""The tools by which a loop has subagents.

Guarantees: a loop sees and steers only those that it spawned; and a subagent has its parent's
chain, one more level of depth, and no tool, model or folder that its parent lacks.
"""

import os
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field

from fumehood.policy import Action
from fumehood.runtime.agent.gates import gate_for, picked_by_model
from fumehood.runtime.agent.loop import stopped_by
from fumehood.runtime.agent.progress import Progress
from fumehood.runtime.agent.stop import StopCause, StopError
from fumehood.runtime.agent.subagent import ACTIVE, PAUSED, Agent, AgentEvent, AgentState
from fumehood.runtime.agent.tool_provider import (
    FunctionTool,
    function_tool,
    nothing_ran,
    text_result,
)
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Permission
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.index import SkillIndex, normalize_name
from fumehood.sandbox import within

from ..context import LoopContext
from ..loop_spec import LoopSpec
from ..storage.transcript import Transcript, enqueue, undelivered
from .pool import Parent, SubagentPool
from .store import heading

MAX_DEPTH = 8
MAX_AGENTS = 256  # Unfinished ones, in one conversation.
_TEXT = 100_000
_MESSAGE = "[A message from the agent that you work for]\n{}"


class SpawnAgent(BaseModel):
    """Start a subagent on a task, and go on at once. It works in the same folder, and knows
    nothing of this conversation. Start several for work that can be done side by side."""

    task: str = Field(min_length=1, max_length=_TEXT)
    context: str = Field("", max_length=_TEXT, description="What it needs to know.")
    role: str = Field(
        "general",
        max_length=200,
        pattern=r"^\w[\w.:-]*$",  # With a counted repeat, it takes 0.1 s to compile.
        description="A word for its kind of work, or a plugin's agent as PLUGIN:NAME.",
    )
    model: str = Field("", max_length=300, description="Another of this conversation's models.")
    tools: list[str] | None = Field(None, max_length=200, description="It gets only these.")
    blocked_tools: list[str] = Field([], max_length=200)
    folder: str = Field("", max_length=1000, description="It may change only files in there.")
    seconds: float | None = Field(None, gt=0, le=1e7, description="Its time limit.")
    priority: int = Field(0, ge=-100, le=100, description="If some must queue, the higher starts.")


class WaitAgent(BaseModel):
    """Wait for your subagents, and get the reports of those that have ended."""

    ids: list[str] = Field([], max_length=MAX_AGENTS, description="By default, all.")
    first: bool = Field(False, description="Return as soon as one has ended.")
    timeout: float | None = Field(None, ge=0, le=1e7, description="Seconds; 0 shows their status.")


class SteerAgent(BaseModel):
    """Send a working subagent a `message`; give one that has ended more to do with `follow_up`;
    `interrupt` one, and `resume` it later; or `cancel` it for good, with all below it."""

    id: str = Field(max_length=100)
    action: Literal["message", "follow_up", "interrupt", "resume", "cancel"]
    text: str = Field("", max_length=_TEXT)


class AgentTools:
    """`spawn_agent`, `wait_agent` and `steer_agent`, for one loop."""

    def __init__(
        self,
        pool: SubagentPool,
        parent: Parent,
        own: LoopContext,
        progress: Progress,
        menu: SkillIndex,
    ) -> None:
        self._pool, self._subagents, self._parent = pool, pool.subagents, parent
        self._context, self._progress, self._menu = own, progress, menu

    def tools(self) -> list[FunctionTool]:
        return [
            replace(function_tool("spawn_agent", SpawnAgent, self._spawn), resumes=True),
            replace(function_tool("wait_agent", WaitAgent, self._wait), resumes=True),
            function_tool("steer_agent", SteerAgent, self._steer),
        ]

    def _admit(self, tool: str, label: str, text: str = "", *needs: Permission) -> Result | None:
        shown = self._context.gate.state.redactor.text(f"{label}: {text}" if text else label)
        self._progress.observer.call(tool, shown)
        return self._context.gate.admit(tool, label, content=text.encode(), permissions=needs)

    def _spawn(self, asked: SpawnAgent) -> Result:
        own, role = self._context, normalize_name(asked.role)
        label, slot = f"spawn_agent {role}", own.transcript.slot
        if key := own.transcript.child(slot):
            return text_result(f"Subagent {key} has started.", label)
        try:
            spec = self._spec(asked, role)
        except FumehoodError as error:
            return nothing_ran(str(error))
        opening = "\n\n".join(filter(None, (asked.task, asked.context)))
        needs = [Permission(Action.SPAWN, role)]
        if spec.skills:
            needs.append(Permission(Action.TOOL, "use_skill"))
        if refusal := self._admit("spawn_agent", label, opening, *needs):
            return refusal
        chain = ("agent", *(subject.name for subject in spec.subjects))
        facts = {"goal": asked.task[:2000], "role": role, "priority": asked.priority}
        facts = {"parent": own.agent, "chain": chain, "depth": spec.depth, **facts}
        with own.store.transaction():
            key = Transcript.begin(own.store, own.transcript, slot, spec, [opening]).id
            self._subagents.add(key, own.transcript.id, **facts)
        self._pool.start(self._parent, key)
        return text_result(f"Subagent {key} has started.", label)

    def _spec(self, asked: SpawnAgent, role: str) -> LoopSpec:
        gate = self._context.gate
        if gate.authority.depth >= MAX_DEPTH:
            raise FumehoodError(f"subagents never go below depth {MAX_DEPTH}")
        if self._subagents.count_unfinished() >= MAX_AGENTS:
            raise FumehoodError(f"{MAX_AGENTS} subagents are at work; wait for some")
        skills = []
        if ":" in role:
            if role not in self._menu:
                raise FumehoodError(self._menu.not_found_message(role))
            try:
                skills.append(picked_by_model(role, gate))
            except FumehoodError:  # It may quote the plugin, so the model is not sent it.
                raise FumehoodError(f"{role} cannot be loaded") from None
            gate = gate_for(gate, skills)
            if (most := gate.policies.current().max_depth(gate.chain())) <= gate.authority.depth:
                raise FumehoodError(f"{role} has a max_depth of {most}")
        return LoopSpec.of(
            gate,
            skills,
            depth=gate.authority.depth + 1,
            arguments=asked.task,
            allowed=asked.tools,
            blocked=asked.blocked_tools,
            folder=self._folder(asked.folder),
            model=self._model(asked.model),
            seconds=asked.seconds,
        )

    def _folder(self, name: str) -> str:
        """Resolve it lexically: a change through a symlink has another path, and is refused."""
        gate = self._context.gate
        own = os.path.join(gate.root, gate.authority.folder).rstrip("/") or "/"
        if not within(path := os.path.normpath(os.path.join(gate.root, name or own)), own):
            raise FumehoodError(f"the folder must lie in {own}")
        return "" if path == gate.root else os.path.relpath(path, gate.root)

    def _model(self, name: str) -> str | None:
        known = [endpoint.model for endpoint in self._context.models]
        found = next((model for model in known if name in (model, model.partition(":")[2])), None)
        if name and not found:
            raise FumehoodError(f"the model must be one of {', '.join(dict.fromkeys(known))}")
        return found

    def _own(self, keys: list[str]) -> list[Agent]:
        own = {agent.id: agent for agent in self._subagents.of(self._parent.loop)}
        if unknown := next((key for key in keys if key not in own), None):
            raise FumehoodError(f"you have no subagent {unknown[:40]}")
        return [own[key] for key in keys or own]

    def _wait(self, asked: WaitAgent) -> Result:
        try:
            self._own(asked.ids)
        except FumehoodError as error:
            return nothing_ran(str(error))
        if refusal := self._admit("wait_agent", "wait_agent"):
            return refusal

        def has_report() -> bool:
            inbox = undelivered(self._context.store, self._parent.loop)
            return any(sender and (not asked.ids or sender in asked.ids) for _, sender, _ in inbox)

        self._pool.wait(self._parent, asked.ids, asked.timeout, has_report if asked.first else None)
        self._progress.check()
        with self._pool.locked():
            agents = self._own(asked.ids)
            if asked.timeout is None and not has_report():
                self._stop_for(agents)
            texts = self._context.take_reports(asked.ids)
        busy = [heading(a, a.state) for a in agents if a.state in ACTIVE | PAUSED]
        nothing = "No subagent is at work, and you have had every report."
        return text_result("\n\n".join([*texts, *busy]) or nothing, "wait_agent")

    def _stop_for(self, agents: list[Agent]) -> None:
        """Stop this loop too if one of these is paused until the user acts."""
        for agent in agents:
            if agent.state is AgentState.HELD:
                held = stopped_by(Result(outcome=Outcome.HELD, question=agent.question))
                message = f"the task stops here: the subagent {agent.id} waits for an answer."
                raise StopError(replace(held, message=message))
        if self._progress.budget.ending and any(a.state is AgentState.SUSPENDED for a in agents):
            raise StopError(self._progress.budget.ending)

    def reports(self) -> str:
        """Wait for all subagents after the model's final answer, and return their reports."""
        self._pool.wait(self._parent)
        self._progress.check()
        if texts := self._context.take_reports():
            return reports_message(texts)
        self._stop_for(self._own([]))
        return ""

    def _steer(self, asked: SteerAgent) -> Result:
        label, action = f"steer_agent {asked.action} {asked.id}", asked.action
        try:
            (agent,) = self._own([asked.id or "?"])
            if action in ("message", "follow_up") and not asked.text.strip():
                raise FumehoodError("there is no text to send")
            restarts = action in ("follow_up", "resume")
            needs = [Permission(Action.SPAWN, agent.role)] if restarts else []
            if refusal := self._admit("steer_agent", label, asked.text, *needs):
                return refusal
            with self._pool.locked():
                self._act(self._subagents.get(agent.id), action, asked.text)
        except FumehoodError as error:
            return nothing_ran(str(error))
        return text_result(heading(agent, self._subagents.get(agent.id).state), label)

    def _act(self, agent: Agent, action: str, text: str) -> None:
        if action in ("interrupt", "cancel"):
            self._pool.stop(agent.id, StopCause(action))
            return
        if action == "message":
            is_allowed = agent.state in ACTIVE | PAUSED
        else:
            is_allowed = agent.state.after(AgentEvent(action)) is not None
        if not is_allowed:
            hint = "; use follow_up" if agent.state.after(AgentEvent.FOLLOW_UP) else ""
            raise FumehoodError(f"it is {agent.state}{hint}")
        if text.strip():
            enqueue(self._context.store, agent.id, _MESSAGE.format(text))
        if action != "message":
            self._pool.start(self._parent, agent.id, AgentEvent(action))


def reports_message(reports: list[str]) -> str:
    return "\n\n".join(["[From fumehood, not the user] Your subagents report:", *reports])

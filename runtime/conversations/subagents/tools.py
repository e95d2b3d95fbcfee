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
from fumehood.runtime.agent.halt import Cause
from fumehood.runtime.agent.loop import stopped_by
from fumehood.runtime.agent.offer import Offer, nothing_ran, offer_of
from fumehood.runtime.agent.progress import Progress, StopError
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Permission
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.menu import Menu, as_listed
from fumehood.sandbox import within

from ..brief import Brief
from ..place import Post
from ..transcript import Transcript, post, waiting_mail
from .crew import Parent, SubagentPool
from .report import heading
from .roster import Agent
from .states import ACTIVE, PAUSED, Event, State, after

MAX_DEPTH = 8
MAX_AGENTS = 256
"""That have not ended, in one conversation."""
_TEXT = 100_000
_MESSAGE = "[A message from the agent that you work for]\n{}"


class SpawnAgent(BaseModel):
    """Start a subagent on a task, and go on at once. It works in the same folder, and knows
    nothing of this conversation. Start several for work that can be done side by side."""

    task: str = Field(min_length=1, max_length=_TEXT)
    context: str = Field("", max_length=_TEXT, description="What it needs to know.")
    role: str = Field(
        "general",
        pattern=r"^\w[\w.:-]{0,199}$",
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


def _said(text: str, label: str) -> Result:
    stdout = text.encode(errors="replace")
    return Result(outcome=Outcome.APPLIED, command=label, status=0, stdout=stdout)


class AgentTools:
    def __init__(
        self, crew: SubagentPool, parent: Parent, own: Post, progress: Progress, menu: Menu
    ) -> None:
        self._crew, self._roster, self._parent = crew, crew.roster, parent
        self._post, self._progress, self._menu = own, progress, menu

    def offers(self) -> list[Offer]:
        return [
            replace(offer_of("spawn_agent", SpawnAgent, self._spawn), resumes=True),
            replace(offer_of("wait_agent", WaitAgent, self._wait), resumes=True),
            offer_of("steer_agent", SteerAgent, self._steer),
        ]

    def _admit(self, tool: str, label: str, text: str = "", *needs: Permission) -> Result | None:
        self._progress.observer.call(tool, f"{label}: {text}" if text else label)
        return self._post.gate.admit(tool, label, content=text.encode(), permissions=needs)

    def _spawn(self, asked: SpawnAgent) -> Result:
        own, role = self._post, as_listed(asked.role)
        label, slot = f"spawn_agent {role}", own.transcript.slot
        if key := own.transcript.child(slot):
            return _said(f"Subagent {key} has started.", label)
        try:
            brief = self._brief(asked, role)
        except FumehoodError as error:
            return nothing_ran(str(error))
        opening = "\n\n".join(filter(None, (asked.task, asked.context)))
        needs = [
            Permission(Action.SPAWN, role),
            *[Permission(Action.TOOL, "use_skill")] * bool(brief.skills),
        ]
        if refusal := self._admit("spawn_agent", label, opening, *needs):
            return refusal
        chain = ("agent", *(subject.name for subject in brief.subjects))
        facts = {"goal": asked.task[:2000], "role": role, "priority": asked.priority}
        with own.book.together():
            key = Transcript.begin(own.book, own.transcript, slot, brief, [opening]).id
            self._roster.enrol(
                key, own.transcript.id, parent=own.agent, chain=chain, depth=brief.depth, **facts
            )
        self._crew.start(self._parent, key)
        return _said(f"Subagent {key} has started.", label)

    def _brief(self, asked: SpawnAgent, role: str) -> Brief:
        gate = self._post.gate
        if gate.authority.depth >= MAX_DEPTH:
            raise FumehoodError(f"subagents never go below depth {MAX_DEPTH}")
        if self._roster.unended() >= MAX_AGENTS:
            raise FumehoodError(f"{MAX_AGENTS} subagents are at work; wait for some")
        skills = []
        if ":" in role:
            if role not in self._menu:
                raise FumehoodError(self._menu.instead_of(role))
            try:
                skills.append(picked_by_model(role, gate))
            except FumehoodError:  # Its words may be the plugin's.
                raise FumehoodError(f"{role} cannot be loaded") from None
            gate = gate_for(gate, skills)
            if (most := gate.policies.current().max_depth(gate.chain())) <= gate.authority.depth:
                raise FumehoodError(f"{role} has a max_depth of {most}")
        return Brief.of(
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
        """By its name alone: through a link, a change has another path, and is refused."""
        gate = self._post.gate
        own = os.path.join(gate.root, gate.authority.folder).rstrip("/") or "/"
        if not within(path := os.path.normpath(os.path.join(gate.root, name or own)), own):
            raise FumehoodError(f"the folder must lie in {own}")
        return "" if path == gate.root else os.path.relpath(path, gate.root)

    def _model(self, name: str) -> str | None:
        known = [endpoint.model for endpoint in self._post.models]
        found = next((model for model in known if name in (model, model.partition(":")[2])), None)
        if name and not found:
            raise FumehoodError(f"the model must be one of {', '.join(dict.fromkeys(known))}")
        return found

    def _own(self, keys: list[str]) -> list[Agent]:
        own = {agent.id: agent for agent in self._roster.of(self._parent.loop)}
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

        def has_news() -> bool:
            senders = (sender for _, sender, _ in waiting_mail(self._post.book, self._parent.loop))
            return any(sender and sender in (asked.ids or (sender,)) for sender in senders)

        self._crew.wait(self._parent, asked.ids, asked.timeout, has_news if asked.first else bool)
        self._progress.check()
        with self._crew.holding():
            agents = self._own(asked.ids)
            if asked.timeout is None and not has_news():
                self._stop_for(agents)
            texts = self._post.take_reports(asked.ids)
        busy = [heading(a, a.state) for a in agents if a.state in ACTIVE | PAUSED]
        nothing = "No subagent is at work, and you have had every report."
        return _said("\n\n".join([*texts, *busy]) or nothing, "wait_agent")

    def _stop_for(self, agents: list[Agent]) -> None:
        """Those that are paused cannot go on without the person, and so neither can this loop."""
        for agent in agents:
            if agent.state is State.HELD:
                held = stopped_by(Result(outcome=Outcome.HELD, question=agent.question))
                message = f"the task stops here: the subagent {agent.id} waits for an answer."
                raise StopError(replace(held, message=message))
        if self._progress.budget.ending and any(a.state is State.SUSPENDED for a in agents):
            raise StopError(self._progress.budget.ending)

    def reports(self) -> str:
        """For a loop whose model is done."""
        self._crew.wait(self._parent)
        self._progress.check()
        if texts := self._post.take_reports():
            return as_news(texts)
        self._stop_for(self._own([]))
        return ""

    def _steer(self, asked: SteerAgent) -> Result:
        label, action = f"steer_agent {asked.action} {asked.id}", asked.action
        try:
            (agent,) = self._own([asked.id or "?"])
            if action in ("message", "follow_up") and not asked.text.strip():
                raise FumehoodError("there is no text to send")
            needs = [Permission(Action.SPAWN, agent.role)] * (action in ("follow_up", "resume"))
            if refusal := self._admit("steer_agent", label, asked.text, *needs):
                return refusal
            with self._crew.holding():
                self._act(self._roster.get(agent.id), action, asked.text)
        except FumehoodError as error:
            return nothing_ran(str(error))
        return _said(heading(agent, self._roster.get(agent.id).state), label)

    def _act(self, agent: Agent, action: str, text: str) -> None:
        if action in ("interrupt", "cancel"):
            self._crew.stop(agent.id, Cause(action))
            return
        is_fit = (
            agent.state in ACTIVE | PAUSED
            if action == "message"
            else after(agent.state, Event(action))
        )
        if not is_fit:
            hint = "; use follow_up" * bool(after(agent.state, Event.FOLLOW_UP))
            raise FumehoodError(f"it is {agent.state}{hint}")
        if text.strip():
            post(self._post.book, agent.id, _MESSAGE.format(text))
        if action != "message":
            self._crew.start(self._parent, agent.id, Event(action))


def as_news(reports: list[str]) -> str:
    return "\n\n".join(["[From fumehood, not the user] Your subagents report:", *reports])

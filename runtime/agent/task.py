"""One task: which skills are at work in it, under which chains, and with which tools.

Guarantees: a skill's text enters only a loop whose chain has that skill; only the first word of
the person's task can choose for the person; and whatever a child loop answers, its chain
influences the conversation from then on.
"""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from fumehood.approvals import new_id, shortened

from ..calling import caller_for, gate_for, menu_for, picked_by_model
from ..errors import FumehoodError, explained
from ..gate import Gate
from ..mcp.offers import Offers
from ..plugins.hooks import Hooks
from ..plugins.listing import active_plugins
from ..plugins.posts import Lanes
from ..plugins.wire import is_among
from ..result import Outcome, Result
from ..skills import Skill
from ..skills.choice import choice_in
from ..skills.menu import Menu, as_listed
from ..skills.template import rendered
from ..skills.usage import Tally
from .kit import Seat
from .kits import kits_for
from .loop import Observer, Progress, TaskResult, ended, run_loop
from .offer import Offer, nothing_ran
from .prompt import instructions_of, system_prompt
from .provider import Provider
from .skill_tools import UseSkill, may_use_skills, skill_tools
from .tools import built_in

MAX_NESTING = 3
_INLINE_SECONDS = 60


class _StoppedError(Exception):
    """A call that was made to prepare a loop needs a person."""


class _Listener:
    def __init__(self, observer: Observer | None, hooks: Hooks, gate: Gate) -> None:
        """A loop within another has no `observer`: its words are for its caller."""
        self._observer, self._hooks, self._gate = observer, hooks, gate

    def text(self, piece: str) -> None:
        if self._observer is not None:
            self._observer.text(piece)
        if piece:
            self._hooks.notify("StreamDelta", self._gate, delta=piece)

    def remarks(self) -> str:
        return self._hooks.remarks(self._gate)

    def objection(self, answer: str) -> str:
        return "" if self._observer is None else self._hooks.objection(answer, self._gate)


class Task:
    def __init__(
        self,
        gate: Gate,
        lanes: Lanes,
        provider: Provider,
        progress: Progress,
        timeout: float | None,
    ) -> None:
        self._gate, self._provider, self._progress = gate, provider, progress
        self._timeout, self._id = timeout, new_id()
        self._servers = Offers(progress.observer, timeout)
        self._tally = Tally(gate.state.folder, self._id, self._note)
        with explained():
            self._menu = menu_for(gate)
            self._plugins = active_plugins(gate.state.folder)
        self._hooks = Hooks(self._plugins, lanes, gate, self._id, timeout, self._note)

    def _note(self, sentence: str) -> None:
        if note := getattr(self._progress.observer, "note", None):  # It need not be a subclass.
            note(shortened(sentence, 600))

    def run(self, text: str) -> TaskResult:
        try:
            with explained(), closing(self._tally), ExitStack() as stack:
                self._kits = [stack.enter_context(closing(kit)) for kit in kits_for(self._gate)]
                return self._run(text)
        except KeyboardInterrupt:
            ending = Result(outcome=Outcome.INTERRUPTED, message="interrupted.")
        except FumehoodError as error:
            if not self._progress.done:
                raise
            ending = error.result  # What its calls have done is told all the same.
        return ended(ending, self._progress.done)

    def _run(self, text: str) -> TaskResult:
        top = gate = self._gate
        choice = choice_in(text, top.root, top.state.folder, self._note)
        for skill in (*choice.skills, *(active.plugin for active in self._plugins)):
            self._warn(skill)
        given = [top.skill] if top.skill else []
        skills = list(
            {(skill.name, skill.folder): skill for skill in (*choice.skills, *given)}.values()
        )
        if choice.skills:
            gate = gate_for(top, skills)
        if refusal := self._hooks.begin(text, gate):
            done = ended(refusal, ())
        else:
            done = self._loop(gate, skills, text, choice.arguments, choice.instruction)
        self._hooks.end(gate)
        return ended(done.ending, (*done.calls, *self._hooks.results), done.answer)

    def _warn(self, skill: Skill) -> None:
        for warning in (*skill.warnings, *skill.lacks):
            self._note(f"warning: {skill.name}: {warning}")

    def _loop(
        self,
        gate: Gate,
        skills: Sequence[Skill],
        task: str,
        arguments: str,
        instruction: str = "",
        above: tuple[str, ...] = (),
        nesting: int = 0,
    ) -> TaskResult:
        progress, first = self._progress, len(self._progress.done)
        at_work = (*above, *(skill.name for skill in skills))
        for skill in skills:
            self._tally.used(skill.name, explicit=skill._chosen)
        try:
            texts = [self._text_of(skill, gate, arguments, skills) for skill in skills]
        except _StoppedError:
            last = progress.done[-1]
            message = f"the task stops here: its last call was {last.outcome}."
            done = ended(replace(last, message=message, hints=(), notes=()), progress.done[first:])
        else:
            wanted = skills[0]._tools if len(skills) == 1 else ()
            is_open = self._menu and nesting < MAX_NESTING and may_use_skills(gate)
            is_open = is_open and is_among("use_skill", wanted)
            menu = self._menu.without(at_work) if is_open else Menu({})
            offers = built_in(caller_for(gate, progress.observer, self._timeout))
            offers += skill_tools(
                menu, lambda asked: self._use(asked, gate, menu, at_work, nesting)
            )
            seat = Seat(gate, self._id, progress.observer, self._timeout, self._note)
            offers += [offer for kit in self._kits for offer in kit.offers(seat)]
            briefings = [kit.briefing(seat) for kit in self._kits]
            system = system_prompt(gate.root, menu.listing(task), *briefings, *texts, instruction)
            listener = _Listener(None if nesting else progress.observer, self._hooks, gate)
            with self._servers.to(gate) as more:
                offers = [o for o in offers + more if is_among(o.name, wanted)]
                offers = [self._hooks.around(offer, gate) for offer in offers]
                opening = "\n\n".join(filter(None, (task, self._hooks.remarks(gate))))
                done = run_loop(system, opening, self._provider, offers, progress, listener)
            done = ended(done.ending, progress.done[first:], done.answer)
        for skill in skills:
            self._tally.ended(skill.name, done.ending.outcome, done.calls)
        return done

    def _text_of(self, skill: Skill, gate: Gate, arguments: str, skills: Sequence[Skill]) -> str:
        def run(command: str | Sequence[str]) -> Result:
            others = (other for other in skills if other is not skill)
            own = gate if skill is skills[0] else gate_for(self._gate, [skill, *others])
            call = caller_for(own, self._progress.observer, self._timeout)
            shell = Offer(
                "shell", "", {}, lambda _: call(command, tool="shell", seconds=_INLINE_SECONDS)
            )
            line = command if isinstance(command, str) else shlex.join(command)
            self._progress.done.append(
                result := self._hooks.around(shell, own).use({"command": line})
            )
            self._progress.observer.result(result)
            if result.outcome in (Outcome.HELD, Outcome.INTERRUPTED):
                raise _StoppedError
            return result

        body = rendered(skill, arguments, self._id, gate.root, run)
        return instructions_of(skill, body, leads=skill is skills[0])

    def _use(
        self, asked: UseSkill, gate: Gate, menu: Menu, at_work: tuple[str, ...], nesting: int
    ) -> Result:
        name, task = as_listed(asked.name), asked.task
        if name not in menu:
            return nothing_ran(menu.instead_of(name, is_at_work=name in at_work))
        label = f"use_skill {name}"
        self._progress.observer.call("use_skill", f"{label}: {task}")
        if refusal := gate.admit("use_skill", label, content=task.encode()):
            return refusal
        try:
            child = gate_for(gate, [skill := picked_by_model(name, gate)])
        except FumehoodError as error:  # Its words may be the skill's, so they are not the model's.
            self._note(f"the skill {name} cannot be used: {error}")
            self._tally.used(name, explicit=False)
            self._tally.ended(name, error.outcome, ())
            return nothing_ran(f"{name} cannot be loaded, and the user has been told why")
        self._warn(skill)
        agent = {"agent_id": new_id(), "agent_type": name}
        self._hooks.notify("SubagentStart", child, name, **agent)
        try:
            done = self._loop(child, [skill], task, task, "", at_work, nesting + 1)
        finally:
            self._gate.influence((*(child.skill or skill).subjects, *child.influences))
        self._hooks.notify("SubagentStop", child, name, **agent, last_assistant_message=done.answer)
        if (ending := done.ending).outcome is Outcome.APPLIED:
            answer = done.answer.encode(errors="replace")
            return Result(outcome=Outcome.APPLIED, command=label, status=0, stdout=answer)
        message, question = f"in the skill {name}, {ending.message}", ending.question
        return Result(outcome=ending.outcome, command=label, message=message, question=question)

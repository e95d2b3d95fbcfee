"""One task: which loops are at work in it, under which chains, and with which tools.

Guarantees: a skill's text enters only a loop whose chain has that skill, and the skill influences
the conversation before that loop says a word; no loop ends before its subagents have stopped.
"""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fumehood.runtime.agent.gates import caller_for, gate_for, picked_by_model
from fumehood.runtime.agent.halt import Halt
from fumehood.runtime.agent.loop import run_loop
from fumehood.runtime.agent.offer import Offer, nothing_ran
from fumehood.runtime.agent.progress import Budget, Progress, StopError, TaskResult, ended
from fumehood.runtime.agent.skill_tools import UseSkill, may_use_skills, skill_tools
from fumehood.runtime.agent.tool_provider import Seat
from fumehood.runtime.agent.tools import built_in
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.menu import Menu, as_listed
from fumehood.runtime.skills.plugins.listing import active_plugins
from fumehood.runtime.skills.usage import Tally
from fumehood.runtime.tools.hooks.hooks import Hooks

from .brief import Brief
from .course import StoredCourse
from .place import Means, Post, Shift, tell
from .store import Book
from .subagents.crew import Parent, SubagentPool
from .subagents.roster import Agent, Roster
from .subagents.tools import AgentTools
from .system import system_for
from .transcript import Transcript

MAX_NESTING = 3


class Task:
    def __init__(self, means: Means, book: Book) -> None:
        state, profile = means.gate.state, means.profile
        self._means, self._book = means, book
        self.budget = Budget(profile.max_turns, profile.max_tokens)
        self.plugins = active_plugins(state.folder)
        self.all_hooks: list[Hooks] = []
        self._tally = Tally(state.folder, f"{book.id}-{book.turn}", means.note)
        self._teller = ThreadPoolExecutor(1)  # An observer that waits must hold up no subagent.
        roster = Roster(book, state, self._tell)
        self._crew = SubagentPool(roster, profile.max_agents, self.budget, state.queue.is_waiting)

    def close(self) -> None:
        self._teller.shutdown()
        self._tally.close()

    def _tell(self, agent: Agent) -> None:
        if hears := getattr(self._means.observer, "agent", None):
            self._teller.submit(hears, agent)

    def hooks(self) -> Hooks:
        """One for each thread."""
        means = self._means
        facts = (self._book.id, means.profile.timeout, means.note)
        self.all_hooks.append(hooks := Hooks(self.plugins, means.lanes, means.gate, *facts))
        return hooks

    def run(self, shift: Shift, arguments: str = "") -> TaskResult:
        """Begin a loop, or go on with it."""
        post, progress = shift.post, shift.progress
        for skill in post.skills:
            self._tally.used(skill.name, explicit=skill._chosen)
        try:
            with self.course(shift, arguments) as (course, offers, parent):
                self._crew.reconnect(parent)
                done = run_loop(course, offers, progress)
                if done.ending.outcome is Outcome.HELD:  # They have no part in that question.
                    self._crew.wait(parent)
        except StopError as stop:
            done = ended(stop.ending, ())
        done = ended(done.ending, progress.done, done.answer)
        for skill in post.skills:
            self._tally.ended(skill.name, done.ending.outcome, done.calls)
        return done

    @contextlib.contextmanager
    def course(
        self, shift: Shift, arguments: str = ""
    ) -> Iterator[tuple[StoredCourse, list[Offer], Parent]]:
        means, post, progress = self._means, shift.post, shift.progress
        gate, transcript = post.gate, post.transcript
        is_open = means.menu and post.nesting < MAX_NESTING and "use_skill" in post.tools
        menu = means.menu.without(post.at_work) if is_open and may_use_skills(gate) else Menu({})
        parent = Parent(transcript.id, post.agent, progress.halt, partial(self._work, shift))
        agents, seat = AgentTools(self._crew, parent, post, progress, menu), self.seat(shift)
        with contextlib.ExitStack() as stack:
            stack.enter_context(post.journal.under(progress.halt))
            stack.callback(self._crew.recall, transcript.id)
            if transcript.system is None:
                transcript.fix_system(system_for(means, shift, seat, menu, arguments))
            offers = built_in(caller_for(gate, progress.observer, means.profile.timeout))
            offers += skill_tools(menu, partial(self._use, shift, menu))
            offers += agents.offers()
            offers += [offer for kit in means.kits for offer in kit.offers(seat)]
            if transcript.id != self._book.id:
                stack.callback(means.servers.release, gate)
            offers = [o for o in offers + means.servers.to(gate) if o.name in post.tools]
            course = StoredCourse(means, shift, offers, agents.reports)
            offers = [shift.hooks.around(course.serving(offer), gate) for offer in offers]
            if not transcript.next_call() and (remarks := shift.hooks.remarks(gate)):
                transcript.add(remarks)
            yield course, offers, parent

    def review(self, shift: Shift) -> None:
        """Let the model propose what to learn from the task that the top loop has finished."""
        from .learning.review import review

        transcript = shift.post.transcript
        with contextlib.suppress(StopError, KeyboardInterrupt), self.course(shift) as (course, *_):
            parts = (transcript.system, transcript.messages, course.tools)
            self.budget.spend(usage := review(self.seat(shift), course.provider, *parts))
            transcript.count(usage)

    def seat(self, shift: Shift) -> Seat:
        post, progress, roster = shift.post, shift.progress, self._crew.roster
        return Seat(
            post.gate,
            self._book.id,
            progress.observer,
            self._means.profile.timeout,
            partial(tell, progress.observer),
            is_halted=lambda: progress.halt.cause,
            is_cancelled=lambda: post.agent is not None and roster.is_gone(post.agent),
            has_tool=post.tools.__contains__,
            models=post.models,
        )

    def _work(self, above: Shift, agent: Agent, halt: Halt) -> TaskResult:
        """On the subagent's own thread."""
        transcript, observer = Transcript(self._book, agent.id), above.progress.observer
        post = Post.of(self._means, transcript, above.post, is_agent=True)
        observer = within(agent) if (within := getattr(observer, "within", None)) else observer
        progress = Progress(observer, self.budget, halt, above.progress)
        seconds = transcript.brief.seconds
        with halt.after(seconds, f"it was not done in {seconds or 0:g} seconds."):
            return self._run_within(Shift(post, progress, self.hooks(), False), agent.role)

    def _run_within(self, shift: Shift, kind: str) -> TaskResult:
        post, hooks = shift.post, shift.hooks
        facts = {"agent_id": post.transcript.id, "agent_type": kind}
        post.gate.influence(s for skill in post.skills for s in skill.subjects)
        with post.journal.under(shift.progress.halt):
            if post.transcript.system is None:
                hooks.notify("SubagentStart", post.gate, kind, **facts)
            done = self.run(shift)
            if done.ending.outcome is Outcome.APPLIED:
                facts["last_assistant_message"] = done.answer
                hooks.notify("SubagentStop", post.gate, kind, **facts)
        return done

    def _use(self, shift: Shift, menu: Menu, asked: UseSkill) -> Result:
        post, name, skills = shift.post, as_listed(asked.name), None
        label, slot = f"use_skill {name}", post.transcript.slot
        if not (loop := post.transcript.child(slot)) and name not in menu:
            return nothing_ran(menu.instead_of(name, is_at_work=name in post.at_work))
        shift.progress.observer.call("use_skill", f"{label}: {asked.task}")
        if loop:
            transcript = Transcript(self._book, loop)
        elif refusal := post.gate.admit("use_skill", label, content=asked.task.encode()):
            return refusal
        elif skills := self._picked(name, post):
            brief = Brief.of(gate_for(post.gate, skills), skills, arguments=asked.task)
            transcript = Transcript.begin(self._book, post.transcript, slot, brief, [asked.task])
        else:
            return nothing_ran(f"{name} cannot be loaded, and the user has been told why")
        own = Post.of(self._means, transcript, post, skills)
        done = self._run_within(Shift(own, shift.progress.within(), shift.hooks, False), name)
        if (ending := done.ending).outcome is Outcome.APPLIED:
            answer = done.answer.encode(errors="replace")
            return Result(outcome=Outcome.APPLIED, command=label, status=0, stdout=answer)
        if ending.outcome is Outcome.TIMEOUT:
            raise StopError(ending)
        message, question = f"in the skill {name}, {ending.message}", ending.question
        return Result(outcome=ending.outcome, command=label, message=message, question=question)

    def _picked(self, name: str, post: Post) -> Sequence[Skill]:
        try:
            skill = picked_by_model(name, post.gate)
        except FumehoodError as error:  # Its words may be the skill's, so they are not the model's.
            self._means.note(f"the skill {name} cannot be used: {error}")
            self._tally.used(name, explicit=False)
            self._tally.ended(name, error.outcome, ())
            return []
        self._means.warn(skill)
        return [skill]

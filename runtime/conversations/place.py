"""What the loops of an open conversation work with: all of them, and each."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

from fumehood.approvals import Answer, Question, shortened
from fumehood.frozen import frozen
from fumehood.policy.builtin import TOOLS
from fumehood.runtime.agent.gates import menu_for
from fumehood.runtime.agent.progress import Observer, Progress
from fumehood.runtime.agent.providers.profile import Endpoint, Profile
from fumehood.runtime.agent.providers.provider import KeyFor, Provider, connect_all
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.answerer import Relay
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.tools.hooks.hooks import Hooks
from fumehood.runtime.tools.hooks.posts import Lanes
from fumehood.runtime.tools.hooks.wire import is_among
from fumehood.runtime.tools.mcp.offers import Offers

from .brief import Toolset, cast, own_tools
from .journal import Journal
from .store import Book
from .tool_providers import kits_for
from .transcript import Transcript, unseen_in, waiting_mail


class Means:
    """They last as long as the conversation is open."""

    def __init__(
        self, gate: Gate, lanes: Lanes, key_for: KeyFor, profile: Profile, observer: Observer
    ) -> None:
        self.gate = gate.asking(_one_at_a_time(gate.asker.ask))
        self.lanes, self.profile, self.observer = lanes, profile, observer
        self.context = profile.context
        """Less than the profile says, once a model has refused that much."""
        self._key_for, self._lock = key_for, threading.Lock()
        self._providers: dict[tuple[Endpoint, ...], Provider] = {}
        with contextlib.ExitStack() as stack:
            self._stack = stack
            self.provider(profile.models)
            for name in (n for n in profile.tools or () if not n.lower().startswith("mcp__")):
                if not any(is_among(tool, [name]) for tool in TOOLS):
                    self.note(f"warning: no tool is called {name}.")
            self.menu = menu_for(gate)
            self.servers = Offers(observer, profile.timeout)
            self._stack.callback(self.servers.close)
            self.kits = [self._stack.enter_context(contextlib.closing(k)) for k in kits_for(gate)]
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def provider(self, models: tuple[Endpoint, ...]) -> Provider:
        with self._lock:
            if models not in self._providers:
                self._providers[models] = made = connect_all(models, self._key_for, self.note)
                self._stack.callback(made.close)
            return self._providers[models]

    def warn(self, skill: Skill) -> None:
        for warning in (*skill.warnings, *skill.lacks):
            self.note(f"warning: {skill.name}: {warning}")

    def note(self, sentence: str) -> None:
        tell(self.observer, sentence)


def tell(observer: Observer, sentence: str) -> None:
    if note := getattr(observer, "note", None):  # It need not be a subclass.
        note(shortened(sentence, 600))


def _one_at_a_time(ask: Ask | None) -> Ask | None:
    if ask is None or isinstance(ask, Relay):
        return ask
    lock = threading.Lock()

    def in_turn(
        question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        while is_waiting():
            if lock.acquire(timeout=0.1):
                try:
                    return ask(question, lines, is_waiting) if is_waiting() else None
                finally:
                    lock.release()
        return None

    return in_turn


@frozen
class Post:
    """One loop's history, with the gate that its brief makes."""

    transcript: Transcript
    gate: Gate
    journal: Journal
    skills: Sequence[Skill]
    agent: str | None
    """The subagent whose thread it runs on."""
    tools: Toolset
    has_inline_shell: bool
    models: tuple[Endpoint, ...]
    at_work: tuple[str, ...]
    """The names of the skills in its chain."""
    nesting: int
    """How many loops above it are those of skills that a model chose."""

    @classmethod
    def of(
        cls,
        means: Means,
        transcript: Transcript,
        above: "Post | None",
        skills: Sequence[Skill] | None = None,
        *,
        is_agent: bool = False,
    ) -> "Post":
        brief, book = transcript.brief, transcript.book
        gate, skills = cast(above.gate if above else means.gate, brief, skills)
        gate.influence(unseen_in(book, transcript.id))
        agent = transcript.id if is_agent else above.agent if above else None
        journal = Journal(book, gate.state, transcript.id, agent or book.id)
        gate = gate.with_hooks(*means.gate.hooks, journal)
        gate = gate.with_asker(gate.asker.until(lambda: bool(journal.halt.cause)))
        if is_agent:
            gate = gate.with_remark(
                f"This is from the subagent {agent}, at depth {gate.authority.depth}."
            )
        tools = above.tools if above else Toolset().narrowed(means.profile.tools)
        given = tools.narrowed(brief.allowed, brief.blocked)
        tools = given.narrowed(brief.own_tools or None).narrowed(own_tools(skills) or None)
        models = above.models if above else means.profile.models
        models = tuple(sorted(models, key=lambda endpoint: endpoint.model != brief.model))
        at_work = (*(above.at_work if above else ()), *(named.name for named in brief.skills))
        is_nested = any(not named.chosen for named in brief.skills)
        nesting = above.nesting + is_nested if above else 0
        return cls(
            transcript,
            gate,
            journal,
            skills,
            agent,
            tools,
            "shell" in given,
            models,
            at_work,
            nesting,
        )

    def take_reports(self, senders: Collection[str] = ()) -> list[str]:
        """The next entry must hold what this returns."""
        for _, sender, _ in waiting_mail(self.book, self.transcript.id):
            if sender and (not senders or sender in senders):
                self.gate.influence(unseen_in(self.book, sender))
        return self.transcript.take_mail(reports=True, senders=senders)

    @property
    def book(self) -> Book:
        return self.transcript.book


@frozen
class Shift:
    """A loop while it runs."""

    post: Post
    progress: Progress
    hooks: Hooks
    is_heard: bool
    """Its words are for the person, and not for another loop."""

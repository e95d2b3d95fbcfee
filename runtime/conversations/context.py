"""What the loops of an open conversation work with: shared resources, and each loop's context."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing

from fumehood.approvals import Answer, Item, Question, shortened
from fumehood.frozen import frozen
from fumehood.policy.builtin import TOOLS
from fumehood.runtime.agent.gates import menu_for
from fumehood.runtime.agent.progress import Observer, Progress
from fumehood.runtime.agent.providers.fallback import Fallback, connect_all
from fumehood.runtime.agent.providers.profile import Endpoint, Profile
from fumehood.runtime.agent.providers.provider import KeyFor
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.answerer import Relay
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.tools.hooks.background import HookQueues
from fumehood.runtime.tools.hooks.hooks import Hooks
from fumehood.runtime.tools.hooks.plugin_calls import PluginCalls
from fumehood.runtime.tools.hooks.tool_names import is_among
from fumehood.runtime.tools.mcp.provider import McpToolProvider

from .loop_spec import derive_gate
from .storage.journal import Journal
from .storage.store import ConversationStore
from .storage.transcript import Transcript, undelivered, unseen_in
from .tool_providers import providers_for
from .toolset import Toolset

DEFAULT_CONTEXT, _LEAST_CONTEXT = 128_000, 2000


class SharedResources:
    """The providers, tools and skill menu that all loops share while the conversation is open."""

    def __init__(
        self, gate: Gate, lanes: HookQueues, key_for: KeyFor, profile: Profile, observer: Observer
    ) -> None:
        self.gate = gate.asking(_one_at_a_time(gate.asker.ask))
        self.lanes, self.profile, self.observer = lanes, profile, observer
        self.refused_tokens: int | None = None
        """The size of the smallest history that a model has refused as too long."""
        self._key_for, self._lock = key_for, threading.Lock()
        self._providers: dict[tuple[Endpoint, ...], Fallback] = {}
        self._noted: set[str] = set()
        self.allowed_models: set[Item] = set()
        self.waived: set[str] = set()
        """The digests of the plugins whose unmet restrictions the user has agreed to go without."""
        with ExitStack() as stack:
            self._stack = stack
            self.provider(profile.models)
            for name in (n for n in profile.tools or () if not n.lower().startswith("mcp__")):
                if not any(is_among(tool, [name]) for tool in TOOLS):
                    self.note(f"warning: no tool is called {name}.")
            self.menu = menu_for(gate)
            self.servers = McpToolProvider(observer, profile.timeout)
            self._stack.callback(self.servers.close)
            self.tool_providers = [stack.enter_context(closing(p)) for p in providers_for(gate)]
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def provider(self, models: tuple[Endpoint, ...]) -> Fallback:
        with self._lock:
            if models not in self._providers:
                self._providers[models] = made = connect_all(models, self._key_for, self.note)
                self._stack.callback(made.close)
            return self._providers[models]

    def window(self, models: tuple[Endpoint, ...]) -> int:
        """The most tokens that a history may take with the one of these models that is in use."""
        stated = self.provider(models).window
        learnt = [max(limit, _LEAST_CONTEXT) for limit in (stated, self.refused_tokens) if limit]
        own = self.profile.context or (None if stated else DEFAULT_CONTEXT)
        return min(filter(None, (own, *learnt)))

    def warn(self, skill: Skill) -> None:
        for warning in (*skill.warnings, *skill.lacks):
            self.note(f"warning: {skill.name}: {warning}")

    def note(self, sentence: str) -> None:
        notify(self.observer, sentence)

    def note_once(self, sentence: str) -> None:
        if sentence not in self._noted:
            self._noted.add(sentence)
            self.note(sentence)


def notify(observer: Observer, sentence: str) -> None:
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
class LoopContext:
    """One loop's transcript, with the gate, tools and models that its spec allows."""

    shared: SharedResources
    transcript: Transcript
    gate: Gate
    journal: Journal
    skills: Sequence[Skill]
    agent: str | None
    """The subagent whose thread it runs on."""
    tools: Toolset
    has_inline_shell: bool
    models: tuple[Endpoint, ...]
    chain_skills: tuple[str, ...]
    nesting: int
    """How many loops above it are those of skills that a model chose."""

    @classmethod
    def of(
        cls,
        shared: SharedResources,
        transcript: Transcript,
        above: "LoopContext | None",
        skills: Sequence[Skill] | None = None,
        *,
        is_agent: bool = False,
    ) -> "LoopContext":
        spec, store = transcript.spec, transcript.store
        gate, skills = derive_gate(above.gate if above else shared.gate, spec, skills)
        gate.influence(unseen_in(store, transcript.id))
        agent = transcript.id if is_agent else above.agent if above else None
        journal = Journal(store, gate.state, transcript.id, agent or store.id)
        gate = gate.with_hooks(*shared.gate.hooks, journal, PluginCalls(shared.lanes.exports, gate))
        gate = gate.with_asker(gate.asker.until(lambda: bool(journal.stop.cause)))
        if is_agent:
            depth = gate.authority.depth
            gate = gate.with_remark(f"This is from the subagent {agent}, at depth {depth}.")
        tools = above.tools if above else Toolset().narrowed(shared.profile.tools)
        given = tools.narrowed(spec.allowed, spec.blocked)
        tools = given.narrowed(spec.own_tools or None, spec.own_blocked).narrowed_by(skills)
        models = above.models if above else shared.profile.models
        models = tuple(sorted(models, key=lambda endpoint: endpoint.model != spec.model))
        names = (*(above.chain_skills if above else ()), *(ref.name for ref in spec.skills))
        is_nested = any(not ref.chosen for ref in spec.skills)
        nesting = above.nesting + int(is_nested) if above else 0
        limits = (tools, given.has_whole_shell, models)
        return cls(shared, transcript, gate, journal, skills, agent, *limits, names, nesting)

    def take_reports(self, senders: Collection[str] = ()) -> list[str]:
        """Take subagents' reports, with their influence. The next entry must contain them."""
        for _, sender, _ in undelivered(self.store, self.transcript.id):
            if sender and (not senders or sender in senders):
                self.gate.influence(unseen_in(self.store, sender))
        return self.transcript.take_inbox(reports=True, senders=senders)

    @property
    def store(self) -> ConversationStore:
        return self.transcript.store


@frozen
class ActiveLoop:
    """A running loop. `is_user_facing` if its text is for the user, not for another loop."""

    context: LoopContext
    progress: Progress
    hooks: Hooks
    is_user_facing: bool

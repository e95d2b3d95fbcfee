"""Which chain and depth a wrapped program's call gets.

Guarantees: every gate is derived from the run's own, and no skill counts as chosen, so nothing that
the program says can give a call more. A skill joins the chain before its text reaches the model or
its folder a command, and leaves it only after the person has typed; its influence stays. A call
that names no agent gets the skills and the greatest depth of all that are live.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from fumehood.policy import Action, Subject
from fumehood.runtime.agent.gates import principal_for, with_drafts
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Permission, Principal
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.sandbox import Mount, within

from .prompts import Prompts
from .skill_text import TextIndex

MAIN = ""
MAX_AGENTS = 10_000
_MAX_SEEN, _MAX_LOGINS = 200_000, 100
_SCRIPT = re.compile(
    r".*\.(?:py|sh|bash|zsh|[cm]?[jt]s|rb|pl|php|lua|r|ps1|jar|go|rs)", re.IGNORECASE
)
_MAX_FILES = 2000
_TOKEN = re.compile(r"[\w.~+/-]+=*", re.ASCII)  # As RFC 6750 has it.
_GIVES_UP = ContextVar[Callable[[], bool]]("gives_up")


@dataclass(frozen=True, eq=False)
class Offer:
    """A skill, command or plugin's agent that the program has been given."""

    names: tuple[str, ...]
    """What the program may call it, in small letters."""
    path: str
    """Its folder as the program sees it; or its file, if it has no folder of its own."""
    description: str
    body: str = field(repr=False)
    load: Callable[[], Skill | Subject] = field(repr=False)
    """A text that has no folder is only a subject."""
    root: str = "/"
    """The workspace. A skill in it may have become a symlink since it was read."""

    @cached_property
    def loaded(self) -> Skill | Subject:
        loaded = replace(self.load(), chosen=False)
        folder = str(loaded.folder) if isinstance(loaded, Skill) else self.root
        if within(self.path, self.root) and not within(folder, self.root):
            raise FumehoodError(f"{self.path} now leads out of the workspace", Outcome.REFUSED)
        return loaded

    @property
    def subjects(self) -> tuple[Subject, ...]:
        return self.loaded.subjects if isinstance(self.loaded, Skill) else (self.loaded,)

    def is_named_in(self, text: str) -> bool:
        """By the last two parts of its path, as in `skills/review`."""
        tail = "/".join(self.path.split("/")[-2:])
        return tail in text and bool(re.search(rf"{re.escape(tail)}(?![\w.-])", text))


class Text(NamedTuple):
    """A part of a model's request."""

    place: object
    """Tells it from an equal text elsewhere in the history."""
    text: str
    is_answered: bool
    """A reply of the model's follows it."""


@dataclass(eq=False)
class _Agent:
    depth: int
    skills: dict[Offer, None]
    """Those that were in the chain at any time of its life."""
    is_live: bool = True
    has_spawned: bool = False
    refusal: Result | None = None


class Attribution:
    """Thread-safe. An agent is `MAIN`, a subagent's id, or None if there is no telling."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._lock = gate, threading.RLock()
        self._offers: dict[str, Offer] = {}
        self._index, self._unindexed = TextIndex[Offer](), list[Offer]()
        self._agents = {MAIN: _Agent(0, {})}
        self._seen: set[int] = set()
        self._admitted, self._prompts = 0, Prompts()
        self._logins: list[str] = []

    def offer(self, offers: Iterable[Offer]) -> None:
        """One that replaces another at its path leaves that one's text known."""
        with self._lock:
            for offer in offers:
                if (old := self._offers.get(offer.path)) is None or old.body != offer.body:
                    self._offers[offer.path] = offer
                    self._unindexed.append(offer)

    def activate(self, offers: Iterable[Offer]) -> None:
        with self._lock:
            for offer in offers:
                self._gate.influence(offer.subjects)
                for agent in self._live():
                    agent.skills.pop(offer, None)
                    agent.skills[offer] = None  # The last one leads.

    def named(self, name: str) -> list[Offer]:
        name = name.strip().lstrip("/$").lower()
        return [offer for offer in list(self._offers.values()) if name in offer.names]

    def holding(self, path: str) -> list[Offer]:
        return [offer for offer in list(self._offers.values()) if within(path, offer.path)]

    def mentioned(self, line: str) -> list[Offer]:
        return [o for o in list(self._offers.values()) if o.is_named_in(line)]

    def idle_scripts(self, agent: str | None) -> dict[str, Offer]:
        """The workspace's scripts that belong to skills which are not in this agent's chain."""
        active, root = self._skills(agent), self._gate.root
        idle = (o for o in list(self._offers.values()) if o not in active and within(o.path, root))
        real = ((os.path.realpath(offer.path), offer) for offer in idle)
        return {p: offer for top, offer in real if within(top, root) for p in _scripts_below(top)}

    def saw(self, texts: Iterable[Text], sender: object = None) -> bool:
        """For a model's request. Returns whether it has a history that was not seen before."""
        with self._lock:
            while self._unindexed:
                offer = self._unindexed.pop()
                self._index.add(offer, offer.body, offer.description)
            keyed = {hash((text.place, text.text)): text for text in texts}
            answered = [key for key, text in keyed.items() if text.is_answered]
            is_resumed = bool(answered) and not self._seen.issuperset(answered)
            # Two subagents of one kind start with the same text, and each needs its skills.
            own = {hash((sender, key)): t for key, t in keyed.items() if not t.is_answered}
            for key, text in ({key: keyed[key] for key in answered} | own).items():
                if key not in self._seen:
                    found = self._index.find(text.text)
                    if text.is_answered:  # A resumed history. That turn has ended.
                        self._gate.influence(s for offer in found for s in offer.subjects)
                    else:
                        self.activate(found)
            if len(self._seen) > _MAX_SEEN:
                self._seen.clear()
            self._seen.update(keyed, own)
            return is_resumed

    def person_gave(self, data: bytes, *, is_typed: bool) -> None:
        """fumehood itself relays this to the program: a typed line, or a part of its stdin."""
        with self._lock:
            (self._prompts.typed if is_typed else self._prompts.piped)(data)

    def next_prompt(self, prompt: str, *, comes_again: bool = False) -> None:
        """If it is the person's, the skills that it does not name leave the chain."""
        named = {offer for name in re.findall(r"(?<!\S)/\S+", prompt) for offer in self.named(name)}
        with self._lock:
            if self._prompts.is_persons(prompt, takes=not comes_again):
                main = self._agents[MAIN]
                main.skills = {offer: None for offer in main.skills if offer in named}

    def learn_login(self, token: str) -> None:
        """Keep the program's own login out of the model's requests, and out of every call.

        The program chooses it, so it must not be a text that could hide code in a diff."""
        with self._lock:
            if token not in self._logins and _TOKEN.fullmatch(token):
                if len(self._logins) >= _MAX_LOGINS:
                    raise FumehoodError(f"the program has used over {_MAX_LOGINS} logins")
                self._logins.append(token)
                self._gate.state.redactor.learn("PROGRAM_LOGIN", token)

    def check_no_login(self, *texts: str | bytes) -> None:
        encoded = [os.fsencode(text) for text in texts] if self._logins else []
        if any(token.encode() in text for token in self._logins for text in encoded):
            raise FumehoodError("no call may be given the program's login", Outcome.REFUSED)

    def spawn(self, parent: str | None, role: str) -> Result | None:
        """None if it may start such a subagent, and otherwise the refusal."""
        permissions = [Permission(Action.SPAWN, role)]
        refusal = self.gate(parent).admit("spawn_agent", f"spawn {role}", permissions=permissions)
        with self._lock:
            if refusal is None:
                self._admitted += 1
                for agent in self._candidates(parent):
                    agent.has_spawned = True
        return refusal

    def started(self, key: str, role: str = "agent") -> None:
        """Until its parent is known, it lies below the deepest agent that has started any."""
        with self._lock:
            if agent := self._agents.get(key):
                agent.is_live = True
                agent.skills |= self._agents[MAIN].skills
                return
            if len(self._agents) > MAX_AGENTS:
                raise FumehoodError(f"a run may have {MAX_AGENTS:,} subagents")
            is_admitted = self._admitted > 0
        refusal = None if is_admitted else self.spawn(MAIN, role)  # As by a skill that forks.
        with self._lock:
            self._admitted = max(self._admitted - 1, 0)
            depth = 1 + max((a.depth for a in self._live() if a.has_spawned), default=0)
            self._agents.setdefault(key, _Agent(depth, self._skills(None), refusal=refusal))

    def has_parent(self, key: str, parent: str) -> None:
        with self._lock:
            if key != MAIN and key in self._agents and parent in self._agents:
                self._agents[key].depth = self._agents[parent].depth + 1

    def stopped(self, key: str) -> None:
        if key != MAIN and (agent := self._agents.get(key)):
            agent.is_live = False

    def _live(self) -> list[_Agent]:
        return [agent for agent in self._agents.values() if agent.is_live]

    def _candidates(self, agent: str | None) -> list[_Agent]:
        return self._live() if agent is None else [self._agents[agent]]

    def _skills(self, agent: str | None) -> dict[Offer, None]:
        with self._lock:
            return {offer: None for one in self._candidates(agent) for offer in one.skills}

    def gate(
        self,
        agent: str | None,
        mounts: Collection[Mount] = (),
        variables: Mapping[str, str] | None = None,
    ) -> Gate:
        if agent is not None and not (agent in self._agents and self._agents[agent].is_live):
            self.started(agent)
        with self._lock:
            candidates, offers = self._candidates(agent), list(self._skills(agent))[::-1]
        if agent is not None and (refusal := candidates[0].refusal):
            raise FumehoodError(refusal.message, Outcome.REFUSED)
        gate, depth = self._gate, max(one.depth for one in candidates)
        if gives_up := _GIVES_UP.get(None):
            gate = gate.with_asker(gate.asker.until(gives_up))
        if not (offers or mounts or variables):
            return gate.derive(depth=depth)
        loaded = [offer.loaded for offer in offers]
        skills = list({one.subject: one for one in loaded if isinstance(one, Skill)}.values())
        principal = replace(
            principal_for(gate.root, skills, variables)
            if skills
            else Principal(variables=variables or {}),
            others=tuple(one for one in loaded if isinstance(one, Subject)),
            mounts=(*mounts, *filter(None, map(self._mount, offers))),
        )
        return gate.derive(principal, depth=depth).with_policies(with_drafts(gate, skills))

    @contextlib.contextmanager
    def given_up_if(self, gives_up: Callable[[], bool]) -> Iterator[None]:
        """Once it says so, the gates that this thread gets leave their question in the queue."""
        token = _GIVES_UP.set(gives_up)
        try:
            yield
        finally:
            _GIVES_UP.reset(token)

    def _mount(self, offer: Offer) -> Mount | None:
        """Its folder, under the name that the model was told."""
        is_folder = not offer.path.lower().endswith(".md")
        if (
            is_folder
            and isinstance(offer.loaded, Skill)
            and not within(offer.path, self._gate.root)
        ):
            return Mount(str(offer.loaded.folder), offer.path, toolchain=True)
        return None


def _scripts_below(top: str) -> Iterator[str]:
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    for _, path in zip(range(_MAX_FILES), paths, strict=False):
        if not os.path.islink(path) and (_SCRIPT.fullmatch(path) or os.access(path, os.X_OK)):
            yield path

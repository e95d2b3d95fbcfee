"""All policy files together: the verdicts, limits and sandbox settings for a chain."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product, starmap
from typing import Any, TypeVar

from . import builtin, pins
from .binding import BoundRule, bind
from .engine import Query, RuleEngine
from .errors import PolicyError
from .patterns.commands import Command, commands_of
from .patterns.destinations import SecretTarget
from .patterns.hosts import LOCAL, HostPattern, HostTarget
from .patterns.paths import PathTarget
from .rule import DEFAULT_LIMITS, ENV, SKILLS, Context, Layer, Limits, Pin, PolicyFile
from .settings import SandboxChoice, choose_sandbox, smallest_limits
from .subject import AGENT, Chain, Subject
from .verdict import PATH_ACTIONS, Action, Basis, Decision, Verdict

T = TypeVar("T")

_CACHE_SIZE = 256
_PARSERS: dict[Action, Callable[[str], HostTarget | SecretTarget | str]] = {
    Action.NET: HostTarget.parse,
    Action.MODEL: HostTarget.parse,
    Action.SECRET: SecretTarget.parse,
}


class Policy:
    """The policy files in force. Each method answers for a whole chain."""

    def __init__(self, files: Sequence[PolicyFile], context: Context) -> None:
        self.files, self.context = tuple(files), context
        digests = sorted(
            f"{f.layer}:{f.digest}{'' if f.trusted_skills is None else ascii(f.trusted_skills)}"
            + (f.folder and ascii(f.folder))
            for f in files
        )
        self.digest = hashlib.sha256(" ".join(digests).encode()).hexdigest()
        self.locks = {k: v for f in files if f.layer is Layer.TEAM for k, v in f.locks.items()}
        self.cache = LruCache()
        """For values that every call needs, and whose cost grows with the number of rules."""

    def decide(
        self, chain: Chain, action: Action, target: str, *, toolchain: bool = False
    ) -> Decision:
        """The strictest verdict in the chain. A path that ends in `/` is a folder."""
        if not target.strip():
            raise PolicyError(f"there is no target to {action}")
        if action in PATH_ACTIONS:
            path = PathTarget.parse(target, self.context.workspace, self.context.home)
            path = replace(path, toolchain=toolchain and path.relative is None)
            return self.decide_path(chain, action, path, target)
        if action is Action.RUN:
            parts = commands_of(target) or [Command((":",), runs_script=True)]
            return _strictest([self.decide_command(chain, part) for part in parts])
        parsed = _PARSERS.get(action, str.lower)(target)
        return _strictest(list(self._decide_each(chain, action, Query(parsed, target))))

    def explain(
        self, chain: Chain, action: Action, target: str, *, toolchain: bool = False
    ) -> Decision:
        """As `decide`, but a chain that `lock: [skills]` keeps out may do nothing at all."""
        decision = self.decide(chain, action, target, toolchain=toolchain)
        for subject in self.unapproved(chain):
            origin = self.locks[SKILLS]
            return Decision(
                Verdict.DENY, subject.name, action, target, Basis.LOCK, origin, pins.UNPINNED
            )
        return decision

    def decide_request(self, chain: Chain, request: HostTarget, text: str) -> Decision:
        return _strictest(list(self._decide_each(chain, Action.NET, Query(request, text))))

    def decide_secret(self, chain: Chain, name: str, place: str) -> Decision:
        """Its target has the host only where that makes a difference, and so has a grant."""
        bare, there = (self.decide(chain, Action.SECRET, t) for t in (name, f"{name}@{place}"))
        return bare if replace(there, target=name) == bare else there

    def withholds_secret(self, chain: Chain, name: str) -> bool:
        """Whether its name alone shows that it is denied toward every host."""
        decision = self.decide(chain, Action.SECRET, name)
        if decision.verdict is not Verdict.DENY or decision.basis is Basis.DENY:
            return decision.verdict is Verdict.DENY
        bounds = (bound for e in self.engines(chain, Action.SECRET) for bound in e.bounds)
        return not all(any(some.names_secret(name) for some in bound) for bound in bounds)

    def decide_command(self, chain: Chain, command: Command) -> Decision:
        return _strictest(list(self._decide_each(chain, Action.RUN, Query(command, str(command)))))

    def decide_change(
        self,
        chain: Chain,
        action: Action,
        path: str,
        *,
        is_folder: bool = False,
        guard: str | None = None,
        deletions: int = 0,
    ) -> Decision:
        """The verdict on one changed path of the workspace, taken literally.

        `guard` says why the host obeys this path, if it does; `deletions` is how many files the
        whole call deletes.
        """
        target = PathTarget(f"{self.context.workspace}/{path}", path, is_folder)
        decision = self.decide_path(chain, action, target, path, guard)
        by_default = decision.basis is Basis.DEFAULT and decision.verdict is Verdict.ALLOW
        if action is Action.DELETE and by_default and deletions > builtin.BULK_DELETE:
            why = f"The call deletes more than {builtin.BULK_DELETE} files."
            return replace(decision, verdict=Verdict.ASK, why=why, grantable=False)
        return decision

    def decide_path(
        self, chain: Chain, action: Action, path: PathTarget, text: str, guard: str | None = None
    ) -> Decision:
        if action is not Action.READ and path.relative is None:
            subject, why = chain.names[-1], "Only the workspace can be changed."
            return Decision(Verdict.DENY, subject, action, text, Basis.DEFAULT, "built-in", why)
        query = Query(path, text, guard)
        found = list(self._decide_each(chain, action, query))
        if action is Action.DELETE:
            writes = self._decide_each(chain, Action.WRITE, query)
            found += [replace(d, action=action) for d in writes if d.verdict is Verdict.DENY]
        return _strictest(found)

    def is_teams(self, origin: str) -> bool:
        """Whether a `file:line` is in the team's file."""
        return any(f.layer is Layer.TEAM and origin.startswith(f"{f.path}:") for f in self.files)

    def restricts(self, chain: Chain, action: Action) -> bool:
        """Whether any rule could deny or ask about this action."""
        return any(engine.has_rules for engine in self.engines(chain, action))

    def looks_through(
        self, chain: Chain, link: str, actions: Iterable[Action] = PATH_ACTIONS
    ) -> bool:
        """Whether a deny, an ask or a built-in list names paths below this symlink."""
        workspace = self.context.workspace
        target = PathTarget.parse(os.path.join(workspace, link), workspace, "")
        engines = (engine for action in actions for engine in self.engines(chain, action))
        return builtin.has_listed_paths_below(link) or any(
            glob.leads_through(target) for e in engines for glob in e.restricting_globs
        )

    def names_host_port(self, port: int) -> bool:
        """Whether a rule for any subject may let calls reach this port of localhost."""
        rules = (rule for file in self.files for rule in file.rules)
        lists = (some.get(Action.NET, ()) for r in rules for some in (r.allow, r.ask, r.only))
        patterns = (HostPattern(p.text, denies=False) for written in lists for p in written)
        return any(p.host in LOCAL and p.port == str(port) for p in patterns)

    def limits(self, chain: Chain, machine: Limits = DEFAULT_LIMITS) -> Limits:
        """A default rises only if it does for `agent`, or for every deciding subject.

        `machine` has the defaults that depend on where the call runs.
        """

        def smallest() -> Limits:
            deciding = self._deciding(chain)
            own = ([*self._bound(AGENT, d), *self._bound(subject, d)] for subject, d in deciding)
            return smallest_limits(
                list(self._bindings(chain)), own, DEFAULT_LIMITS.narrowed(machine)
            )

        return self.cache(("limits", chain, machine), smallest)

    def max_depth(self, chain: Chain) -> float:
        stated = (binding.rule.max_depth for binding in self._bindings(chain))
        return min((depth for depth in stated if depth is not None), default=math.inf)

    def sandbox(self, chain: Chain, image: str | None = None) -> SandboxChoice:
        """`image` is the one that the user asks for."""

        def at(depth: int) -> SandboxChoice:
            bindings = [b for subject in chain.subjects for b in self._bound(subject, depth)]
            return choose_sandbox(bindings, image)

        choices = map(at, self._depths(chain.depth))
        return self.cache(("sandbox", chain, image), lambda: reduce(SandboxChoice.under, choices))

    def variables(self, chain: Chain) -> frozenset[str]:
        """The environment variables that every deciding subject is given."""

        def given(subject: Subject, depth: int) -> frozenset[str]:
            counting = (b for b in self._bound(subject, depth) if b.counts)
            honoured = (b for b in counting if b.layer is Layer.TEAM or ENV not in self.locks)
            return frozenset(name for binding in honoured for name in binding.rule.env)

        every = starmap(given, self._deciding(chain))
        return self.cache(("variables", chain), lambda: frozenset.intersection(*every))

    def broken_pin(self, chain: Chain) -> tuple[Subject, Pin] | None:
        """A subject whose name is pinned, but whose source or content differs."""
        for subject in chain.others:
            for file in self.files:
                for pin in (file.pins.get(subject.name), file.pins.get(subject.alias)):
                    if pin and not pins.fits(pin, file, subject, self.context):
                        return subject, pin
        return None

    def unapproved(self, chain: Chain) -> list[Subject]:
        """The subjects that `lock: [skills]` keeps out, since the team's file does not pin them."""
        locking = (f for f in self.files if f.layer is Layer.TEAM and SKILLS in f.locks)
        return [s for file in locking for s in pins.unpinned(chain, file, self.context)]

    def ignored_allows(self, chain: Chain, action: Action) -> list[BoundRule]:
        """The rules whose `allow` or `only` for this action does not count."""
        own = (b for subject in chain.subjects for b in self._bound(subject, chain.depth))
        ignored = (b for b in own if not b.counts and (b.trusted or not b.by_alias))
        found = (b for b in ignored if action in b.rule.allow or action in b.rule.only)
        return self.cache(("ignored", chain, action), lambda: list(found))

    def engines(self, chain: Chain, action: Action) -> list[RuleEngine]:
        def engine(subject: Subject, depth: int) -> RuleEngine:
            bound, lock = self._bound(subject, depth), self.locks.get(action)
            rules_only = _rules_only(subject, chain) or depth < chain.depth
            if action is Action.MODEL:  # The user picks the model, so the others only restrict.
                rules_only = not subject.is_agent or depth < chain.depth
                chosen = (s for s in chain.others if s.chosen and subject.is_agent)
                own = (b for s in chosen for b in self._bound(s, depth) if b.counts)
                bound = [*bound, *own]
            return RuleEngine(
                subject, action, depth, bound, lock, self.context, rules_only=rules_only
            )

        key = ("engines", chain, action)
        return self.cache(key, lambda: list(starmap(engine, self._judged(chain))))

    def _decide_each(self, chain: Chain, action: Action, query: Query) -> Iterator[Decision]:
        return filter(None, (engine.decide(query) for engine in self.engines(chain, action)))

    def _bindings(self, chain: Chain) -> Iterator[BoundRule]:
        for subject, depth in self._judged(chain):
            yield from self._bound(subject, depth)

    def _judged(self, chain: Chain) -> Iterator[tuple[Subject, int]]:
        """The restrictions of the depths above a subagent bind it too, so spawning escapes none."""
        return product(chain.subjects, self._depths(chain.depth))

    def _deciding(self, chain: Chain) -> Iterator[tuple[Subject, int]]:
        return ((s, chain.depth) for s in chain.subjects if not _rules_only(s, chain))

    def _depths(self, depth: int) -> list[int]:
        """Up to this one, the last of each run of depths that have the same rules."""

        def found() -> list[int]:
            ranges = {rule.depths for file in self.files for rule in file.rules}
            edges = {edge for depths in ranges for edge in (depths.start, depths.stop)}
            return sorted({depth, *(edge - 1 for edge in edges if 0 < edge <= depth)})

        return self.cache(("depths", depth), found) if depth else [0]

    def _bound(self, subject: Subject, depth: int) -> list[BoundRule]:
        key = ("bound", subject, depth)
        return self.cache(key, lambda: list(bind(self.files, self.context, subject, depth)))

    def source_of(self, pin: Pin, file: PolicyFile) -> str | None:
        return pins.source_of(pin, file, self.context)


def _rules_only(subject: Subject, chain: Chain) -> bool:
    """A page only restricts, as `agent` does where the user chose a skill. The others decide."""
    return subject.is_web or (subject.is_agent and any(other.chosen for other in chain.others))


def _strictest(decisions: Sequence[Decision]) -> Decision:
    """Ties go to the team's, to one that no grant may lift, to a rule's, and then to the last."""
    return max(
        reversed(decisions),
        key=lambda d: (d.verdict, d.by_team, not d.grantable, d.basis is not Basis.DEFAULT),
    ).on_terms_of(decisions)


class LruCache:
    """A thread-safe cache of the most recently used values."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            value: T = self._values.pop(key) if key in self._values else make()
            self._values[key] = value
            if len(self._values) > _CACHE_SIZE:
                del self._values[next(iter(self._values))]
            return value

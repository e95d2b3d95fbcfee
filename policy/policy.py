"""All policy files together: the verdict for a chain, and what else binds it."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import reduce

from . import builtin
from .commands import Command, commands_of
from .context import Context
from .engine import Binding, Engine, Request
from .errors import PolicyError
from .hosts import LOCAL, HostPattern, HostTarget
from .memo import Memo
from .paths import PathTarget
from .rule import DEFAULT_LIMITS, ENV, Layer, Limits, Pin, PolicyFile
from .sandbox_choice import SandboxChoice, choose_sandbox
from .subject import AGENT, Chain, Subject
from .verdict import PATH_ACTIONS, Action, Basis, Decision, Verdict
from .wildcards import name_matches

_URL = re.compile(r".*://|[\w.-]+@[\w.-]+:")  # The second is git's short form for SSH.


class Policy:
    def __init__(self, files: Sequence[PolicyFile], context: Context) -> None:
        self.files, self.context = tuple(files), context
        digests = sorted(
            f"{file.layer}:{file.digest}" + ascii(file.vouched) * (file.vouched is not None)
            for file in files
        )
        self.digest = hashlib.sha256(" ".join(digests).encode()).hexdigest()
        self.locks = {k: v for f in files if f.layer is Layer.TEAM for k, v in f.locks.items()}
        self.memo = Memo()
        """For all that every call needs, and that takes as long as there are rules."""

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
            parts = commands_of(target) or [Command((":",), carrier=True)]
            return _strictest([self.decide_command(chain, part) for part in parts])
        parsed = HostTarget.parse(target) if action is Action.NET else target.lower()
        return _strictest(list(self._ask_all(chain, action, Request(parsed, target))))

    def decide_command(self, chain: Chain, command: Command) -> Decision:
        return _strictest(list(self._ask_all(chain, Action.RUN, Request(command, str(command)))))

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
            why = "Only the workspace can be changed."
            return Decision(
                Verdict.DENY, chain.names[-1], action, text, Basis.DEFAULT, "built-in", why
            )
        request = Request(path, text, guard)
        found = list(self._ask_all(chain, action, request))
        if action is Action.DELETE:
            writes = self._ask_all(chain, Action.WRITE, request)
            found += [replace(d, action=action) for d in writes if d.verdict is Verdict.DENY]
        return _strictest(found)

    def restricts(self, chain: Chain, action: Action) -> bool:
        """Whether any rule could deny or ask about this action."""
        return any(engine.has_rules for engine in self.engines(chain, action))

    def looks_through(
        self, chain: Chain, link: str, actions: Iterable[Action] = PATH_ACTIONS
    ) -> bool:
        """Whether a deny, an ask or a built-in list speaks of paths below this name."""
        target = PathTarget.parse(
            os.path.join(self.context.workspace, link), self.context.workspace, ""
        )
        engines = (engine for action in actions for engine in self.engines(chain, action))
        return builtin.leads_on(link) or any(
            glob.leads_through(target) for e in engines for glob in e.restricting_globs
        )

    def names_host_port(self, port: int) -> bool:
        """Whether a rule, for whomever, may lead calls to this very port of this machine."""
        rules = (rule for file in self.files for rule in file.rules)
        lists = (some.get(Action.NET, ()) for r in rules for some in (r.allow, r.ask, r.only))
        patterns = (HostPattern(p.text, denies=False) for written in lists for p in written)
        return any(p.host in LOCAL and p.port == str(port) for p in patterns)

    def limits(self, chain: Chain) -> Limits:
        """A default is raised only if it is for every subject with a say, or for `agent`."""

        def smallest() -> Limits:
            shared = self._bound(AGENT, chain.depth)
            saying = (subject for subject in chain.subjects if not _rules_only(subject, chain))
            own = ([*shared, *self._bound(subject, chain.depth)] for subject in saying)
            return _smallest(list(self._bindings(chain)), own)

        return self.memo(("limits", chain), smallest)

    def max_depth(self, chain: Chain) -> float:
        stated = (binding.rule.max_depth for binding in self._bindings(chain))
        return min((depth for depth in stated if depth is not None), default=math.inf)

    def sandbox(self, chain: Chain, image: str | None = None) -> SandboxChoice:
        """`image` is the one that the person asks for."""
        key = ("sandbox", chain, image)
        return self.memo(key, lambda: choose_sandbox(list(self._bindings(chain)), image))

    def variables(self, chain: Chain) -> frozenset[str]:
        """The environment variables that every subject with a say is given."""

        def given(subject: Subject) -> frozenset[str]:
            counting = (b for b in self._bound(subject, chain.depth) if b.counts)
            heeded = (b for b in counting if b.layer is Layer.TEAM or ENV not in self.locks)
            return frozenset(name for binding in heeded for name in binding.rule.env)

        every = (given(subject) for subject in chain.subjects if not _rules_only(subject, chain))
        return self.memo(("variables", chain), lambda: frozenset.intersection(*every))

    def broken_pin(self, chain: Chain) -> tuple[Subject, Pin] | None:
        """A subject that bears a pinned name, and has another source or content."""
        for subject in chain.others:
            for file in self.files:
                for pin in (file.pins.get(subject.name), file.pins.get(subject.alias)):
                    if pin and not self._fits(pin, file, subject):
                        return subject, pin
        return None

    def ignored_allows(self, chain: Chain, action: Action) -> list[Binding]:
        """The rules whose `allow` or `only` for this action does not count."""
        ignored = (b for b in self._bindings(chain) if not b.counts)
        found = (b for b in ignored if action in b.rule.allow or action in b.rule.only)
        return self.memo(("ignored", chain, action), lambda: list(found))

    def engines(self, chain: Chain, action: Action) -> list[Engine]:
        def engine(subject: Subject) -> Engine:
            bound, lock = self._bound(subject, chain.depth), self.locks.get(action)
            rules_only = _rules_only(subject, chain)
            return Engine(
                subject, action, chain.depth, bound, lock, self.context, rules_only=rules_only
            )

        return self.memo(("engines", chain, action), lambda: list(map(engine, chain.subjects)))

    def _ask_all(self, chain: Chain, action: Action, request: Request) -> Iterator[Decision]:
        return filter(None, (engine.decide(request) for engine in self.engines(chain, action)))

    def _bindings(self, chain: Chain) -> Iterator[Binding]:
        for subject in chain.subjects:
            yield from self._bound(subject, chain.depth)

    def _bound(self, subject: Subject, depth: int) -> list[Binding]:
        return self.memo(("bound", subject, depth), lambda: list(self._bind(subject, depth)))

    def _bind(self, subject: Subject, depth: int) -> Iterator[Binding]:
        for file in self.files:
            pin, vouched = file.pins.get(subject.name), self._vouched(file, subject)
            heeded = file.trusted and vouched is not False
            identified = (
                not subject.name.startswith("skill:")
                or subject.installed
                or vouched
                or (pin is not None and self._fits(pin, file, subject))
                or (file.layer is Layer.GIVEN and subject.chosen)
            )
            for rule in file.rules:
                matching = [who for who in rule.who if name_matches(who, subject.name)]
                is_own = matching or _is_for(rule.who, [subject.alias])
                if (
                    (is_own or _is_for(rule.who, subject.forebears.split()))
                    and depth in rule.depths
                    and (rule.users is None or self.context.user in rule.users)
                    and (rule.groups is None or not self.context.groups.isdisjoint(rule.groups))
                ):
                    counts = heeded and any(identified or "*" in who for who in matching)
                    bound = rule if is_own else rule.denials()
                    yield Binding(bound, file.layer, counts, heeded, not matching)

    def _vouched(self, file: PolicyFile, subject: Subject) -> bool | None:
        """Whether a trusted project's skill is still what was trusted. None for any other."""
        if file.vouched is None or subject.installed:
            return None
        known = [(s.name, s.digest) for s in file.vouched if s.source == subject.source]
        project = self.context.project or self.context.workspace
        if known or f"{subject.source}/".startswith(f"{project}/"):
            return (subject.name, subject.digest) in known
        return None

    def _fits(self, pin: Pin, file: PolicyFile, subject: Subject) -> bool:
        if not subject.source:  # A bare name, as in `policy explain`, stands for the pinned skill.
            return True
        source = self.source_of(pin, file)
        return source in (None, subject.source) and pin.digest in (None, subject.digest)

    def source_of(self, pin: Pin, file: PolicyFile) -> str | None:
        """A URL as it is, and a path with every link resolved."""
        source = pin.source
        if not source or _URL.match(source):
            return source
        if source[:2] == "~/":
            source = self.context.home_for(file.layer) + source[1:]
        return os.path.realpath(os.path.join(os.path.dirname(file.path), source))


def _smallest(bindings: Sequence[Binding], by_subject: Iterable[Sequence[Binding]]) -> Limits:
    """A subject's default gives way only to a limit in a trusted rule that binds it."""
    found = reduce(Limits.narrowed, {b.rule.limits for b in bindings}, Limits())
    for own in by_subject:
        given = reduce(Limits.narrowed, {b.rule.limits for b in own if b.trusted}, Limits())
        lacking = [name for name, n in asdict(found).items() if n and not getattr(given, name)]
        found = found.narrowed(Limits(**{name: getattr(DEFAULT_LIMITS, name) for name in lacking}))
    return found


def _is_for(who: Sequence[str], names: Iterable[str]) -> bool:
    return any(name and name_matches(pattern, name) for name in names for pattern in who)


def _rules_only(subject: Subject, chain: Chain) -> bool:
    return subject.is_agent and any(other.chosen for other in chain.others)


def _strictest(decisions: Sequence[Decision]) -> Decision:
    """Among equals, one that no grant may lift; then a rule's; then the last subject's."""
    return max(
        reversed(decisions),
        key=lambda d: (d.verdict, not d.grantable, d.basis is not Basis.DEFAULT),
    ).on_terms_of(decisions)

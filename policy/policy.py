"""All policy files together: the verdict for a chain, and what else binds it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from . import builtin
from .commands import Command, commands_of
from .engine import Binding, Engine, Request
from .errors import PolicyError
from .hosts import HostTarget
from .paths import PathTarget
from .rule import Layer, Limits, Pin, PolicyFile
from .subject import Chain, Subject
from .verdict import PATH_ACTIONS, Action, Basis, Decision, Verdict
from .wildcards import name_matches


@dataclass(frozen=True, slots=True)
class Context:
    """What rules need to know of the machine."""

    workspace: str
    home: str
    user: str = ""
    groups: frozenset[str] = frozenset()


class Policy:
    def __init__(self, files: Sequence[PolicyFile], context: Context) -> None:
        self.files, self.context = tuple(files), context
        digests = sorted(f"{file.layer}:{file.digest}" for file in files)
        self.digest = hashlib.sha256(" ".join(digests).encode()).hexdigest()
        self._bindings: dict[tuple[Subject, int], list[Binding]] = {}
        self._engines: dict[tuple[Chain, Action], list[Engine]] = {}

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

    def limits(self, chain: Chain) -> Limits:
        rules = (b.rule for s in chain.subjects for b in self._bound(s, chain.depth))
        return reduce(Limits.narrowed, {rule.limits for rule in rules}, Limits())

    def variables(self, chain: Chain) -> frozenset[str]:
        """The environment variables that every subject with a say is given."""
        given = [
            frozenset(n for b in self._bound(s, chain.depth) if b.counts for n in b.rule.env)
            for s in chain.subjects
            if not _rules_only(s, chain)
        ]
        return frozenset.intersection(*given)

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
        bound = (b for subject in chain.subjects for b in self._bound(subject, chain.depth))
        return [b for b in bound if not b.counts and action in {*b.rule.allow, *b.rule.only}]

    def engines(self, chain: Chain, action: Action) -> list[Engine]:
        if (chain, action) not in self._engines:
            lock = next((file.locks[action] for file in self.files if action in file.locks), None)
            self._engines[chain, action] = [
                Engine(
                    subject,
                    action,
                    chain.depth,
                    self._bound(subject, chain.depth),
                    lock,
                    self.context.home,
                    rules_only=_rules_only(subject, chain),
                )
                for subject in chain.subjects
            ]
        return self._engines[chain, action]

    def _ask_all(self, chain: Chain, action: Action, request: Request) -> Iterator[Decision]:
        return filter(None, (engine.decide(request) for engine in self.engines(chain, action)))

    def _bound(self, subject: Subject, depth: int) -> list[Binding]:
        if (subject, depth) not in self._bindings:
            self._bindings[subject, depth] = list(self._bind(subject, depth))
        return self._bindings[subject, depth]

    def _bind(self, subject: Subject, depth: int) -> Iterator[Binding]:
        for file in self.files:
            pin = file.pins.get(subject.name)
            identified = (
                not subject.name.startswith("skill:")
                or subject.installed
                or (pin is not None and self._fits(pin, file, subject))
                or (file.layer is Layer.GIVEN and subject.chosen)
            )
            for rule in file.rules:
                matching = [who for who in rule.who if name_matches(who, subject.name)]
                if (
                    (matching or _by_alias(rule.who, subject))
                    and depth in rule.depths
                    and (rule.users is None or self.context.user in rule.users)
                    and (rule.groups is None or not self.context.groups.isdisjoint(rule.groups))
                ):
                    counts = any(identified or "*" in who for who in matching)
                    yield Binding(rule, file.layer, counts and file.layer is not Layer.PROJECT)

    def _fits(self, pin: Pin, file: PolicyFile, subject: Subject) -> bool:
        if not subject.source:  # A bare name, as in `policy explain`, stands for the pinned skill.
            return True
        source = pin.source
        if source and "://" not in source:
            source = source.replace("~", self.context.home, 1) if source[:2] == "~/" else source
            source = os.path.realpath(os.path.join(os.path.dirname(file.path), source))
        return source in (None, subject.source) and pin.digest in (None, subject.digest)


def _by_alias(who: Iterable[str], subject: Subject) -> bool:
    return bool(subject.alias) and any(name_matches(pattern, subject.alias) for pattern in who)


def _rules_only(subject: Subject, chain: Chain) -> bool:
    return subject.is_agent and any(other.chosen for other in chain.others)


def _strictest(decisions: Sequence[Decision]) -> Decision:
    """Among equals, one that no grant may lift; then a rule's; then the last subject's."""
    return max(
        reversed(decisions),
        key=lambda d: (d.verdict, not d.grantable, d.basis is not Basis.DEFAULT),
    )

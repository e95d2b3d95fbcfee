"""One subject's rules for one action, compiled to a Casbin enforcer.

Guarantees: the order of rules and files never changes a verdict, and giving one takes no I/O
beyond reading `model.conf`, which lists the steps.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from fumehood.frozen import frozen

from . import builtin
from .binding import BoundRule
from .patterns.commands import Command
from .patterns.paths import PathGlob, PathTarget, below
from .patterns.pattern_set import PatternSet, Target
from .rule import Context, Layer, Pattern, Rule
from .subject import Subject
from .verdict import PATH_ACTIONS, Action, Basis, Decision, Terms, Verdict


@frozen
class Query:
    """A target to decide on, parsed and as text."""

    target: Target
    text: str
    guard: str | None = None
    """Why the host runs or obeys this path, where the caller knows more than its name tells."""


_Reason = tuple[str, str]  # The origin, and why.
_Row = tuple[int, Basis, Verdict]  # The first is its priority.
_Test = Callable[[Query], _Reason | None]


class RuleEngine:
    """Decides one action for one subject."""

    def __init__(
        self,
        subject: Subject,
        action: Action,
        depth: int,
        bindings: Sequence[BoundRule],
        lock: str | None,
        context: Context,
        *,
        rules_only: bool,
    ) -> None:
        """With `rules_only`, only the subject's own `deny`, `only` and `ask` rules apply."""
        self._subject, self._action, self._depth, self._lock = subject, action, depth, lock

        def gather(effect: str, among: Sequence[BoundRule], *, opens: bool = False) -> PatternSet:
            """An `ask` that `opens` a lock matches commands, paths and refs as an `allow` does."""
            lists = ((b, getattr(b.rule, effect).get(action, ())) for b in among)
            found = ((p, b.layer, b.folder) for b, patterns in lists for p in patterns)
            is_exact = opens and action in (*PATH_ACTIONS, Action.RUN, Action.NET)
            return PatternSet(action, "allow" if is_exact else effect, found, context)

        counting = [b for b in bindings if b.counts]
        team_bound = [b for b in bindings if b.layer is Layer.TEAM]
        team = [b for b in team_bound if not b.by_alias]
        self.denied, self.asked = gather("deny", bindings), gather("ask", bindings)
        self.only = [(b.rule, gather("only", [b])) for b in bindings if action in b.rule.only]
        self.allowed = [gather("allow", counting), gather("only", counting)]
        self._unlocked = [gather(e, team, opens=True) for e in ("allow", "only", "ask") if lock]
        self._team_origins = {lock, *(b.rule.origin for b in team_bound)}
        self._below = {
            b.rule.origin: b.folder for b in bindings if below(context.workspace, b.folder)
        }
        """The rules of projects below the workspace, each with the only folder that it binds."""
        self.team_bounds = [[gather("only", [b])] for b in team_bound if action in b.rule.only]
        """Allowlists that a target must all match: each team `only`, and what a lock leaves."""
        if lock and not rules_only:
            self.team_bounds.append(self._unlocked)
        self._trusted_asks = self.asked
        if not all(b.trusted for b in bindings):
            self._trusted_asks = gather("ask", [b for b in bindings if b.trusted])
        by_terms = defaultdict(list)
        for binding in bindings:
            if action in binding.rule.ask and binding.rule.terms != Terms():
                by_terms[binding.rule.terms].append(binding)
        self._terms = [(terms, gather("ask", among)) for terms, among in by_terms.items()]
        self._too_deep = [
            b.rule
            for b in bindings
            if action is Action.SPAWN and b.rule.max_depth is not None and depth >= b.rule.max_depth
        ]
        self.asked_of_another = [some for terms, some in self._terms if terms.other_approver]
        self._second_person = None
        if context.is_job and action in (Action.SECRET, Action.NET):
            from .jobs import SecondPerson

            self._second_person = SecondPerson(action, counting, context)
            self.asked_of_another += self._second_person.exact
        self.has_rules = bool(self.denied or self.asked or self.only or lock)

        rows: list[tuple[int, Basis, Verdict, _Test]] = [
            (10, Basis.DENY, Verdict.DENY, self._deny),
            (11, Basis.ONLY, Verdict.DENY, self._outside_only),
            (30, Basis.ASK, Verdict.ASK, self._ask),
        ]
        if not rules_only:
            rows += [
                (20, Basis.LOCK, Verdict.DENY, self._locked),
                (40, Basis.BUILT_IN, Verdict.DENY, self._unreadable),
                (41, Basis.BUILT_IN, Verdict.ASK, self._always_asked),
                (50, Basis.ALLOW, Verdict.ALLOW, self._allow),
            ]
        self.rules_only = rules_only
        self._tests = {f"{basis} {verdict}": test for _, basis, verdict, test in rows}
        self._rows = (*(row[:3] for row in rows), *((60, Basis.DEFAULT, v) for v in Verdict))

    @cached_property
    def restricting_globs(self) -> list[PathGlob]:
        return self.denied.globs + self.asked.globs

    @property
    def bounds(self) -> list[list[PatternSet]]:
        """Allowlists that a target must all match: each `only`, whoever wrote it, and a lock."""
        return [*([patterns] for _, patterns in self.only), *self.team_bounds]

    @property
    def pattern_sets(self) -> list[PatternSet]:
        listed = (patterns for _, patterns in self.only)
        return [self.denied, self.asked, *self.allowed, *listed, *self._unlocked]

    def decide(self, query: Query) -> Decision | None:
        """None if no rule matches, which only happens with `rules_only`."""
        facts = {name: reason for name, test in self._tests.items() if (reason := test(query))}
        if not self.rules_only:
            verdict, why = builtin.default(self._subject, self._action, query.target, self._depth)
            facts[f"{Basis.DEFAULT} {verdict}"] = ("default", why)
        if not facts:
            return None
        name, basis, verdict = self._outcome(tuple(facts))
        if basis is Basis.ASK and len(facts) > 1 and self._trusted_asks is not self.asked:
            # An untrusted project's `ask` must not turn a deny into a question.
            without = self._outcome(tuple(fact for fact in facts if fact != name))
            if without[2] is Verdict.DENY and not self._trusted_asks.find(query.target):
                name, basis, verdict = without
        origin, why = facts[name]
        # A grant does not know which pages had been read, so it answers no page's ask.
        terms = Terms(always=0) if self._subject.is_web and verdict is Verdict.ASK else Terms()
        for demanded, patterns in self._terms if verdict is Verdict.ASK else ():
            terms = terms.narrowed(demanded) if patterns.find(query.target) else terms
        second = self._second_person
        if verdict is Verdict.ASK and second and second.is_needed(query.target):
            terms = terms.narrowed(Terms(always=0, other_approver=True))
        is_built_in = any(source == "built-in" for source, _ in facts.values())
        grantable = verdict is Verdict.ASK and terms.always > 0 and not is_built_in
        subject, action, text = self._subject.name, self._action, query.text
        by_team = verdict is Verdict.DENY and origin in self._team_origins
        return Decision(
            verdict, subject, action, text, basis, origin, why, grantable, terms, by_team
        )

    def forbids(self, query: Query) -> Basis | None:
        """Whether a deny or the built-in list matches the target, ignoring all other rules."""
        if self._deny(query):
            return Basis.DENY
        return Basis.BUILT_IN if not self.rules_only and self._unreadable(query) else None

    def is_only_listed(self, query: Query) -> bool:
        """Whether the built-in list matches the target and no rule does, so that it decides."""
        return [test for test in self._tests.values() if test(query)] == [self._unreadable]

    def _outcome(self, holding: tuple[str, ...]) -> tuple[str, Basis, Verdict]:
        if len(holding) > 1:
            return _enforce(self._subject.name, str(self._action), self._rows, holding)
        # A single match needs no priorities, and Casbin is slow to import.
        basis, _, verdict = holding[0].partition(" ")
        return holding[0], Basis(basis), Verdict[verdict.upper()]

    def _deny(self, query: Query) -> _Reason | None:
        for rule in self._too_deep:
            return rule.origin, rule.why or f"max_depth is {rule.max_depth}."
        return _reason(self.denied.find(query.target))

    def _outside_only(self, query: Query) -> _Reason | None:
        if not _exempt(query.target):
            for rule, listed in self.only:
                if self._binds(rule, query.target) and not listed.find(query.target):
                    return rule.origin, rule.why or "It is not in this rule's `only` list."
        return None

    def _binds(self, rule: Rule, target: Target) -> bool:
        folder = self._below.get(rule.origin)
        return not folder or (
            isinstance(target, PathTarget) and bool(below(folder, target.absolute))
        )

    def _locked(self, query: Query) -> _Reason | None:
        if not self._lock or _exempt(query.target):
            return None
        if any(patterns.find(query.target) for patterns in self._unlocked):
            return None
        return self._lock, f"The team's policy locks {self._action}."

    def _ask(self, query: Query) -> _Reason | None:
        target = query.target
        if isinstance(target, Command) and not target.known and (self.denied or self.asked):
            return "built-in", "What this runs cannot be told from its text."
        return _reason(self.asked.find(target))

    def _unreadable(self, query: Query) -> _Reason | None:
        target = query.target
        if isinstance(target, PathTarget) and query.guard != builtin.COMMITTED:
            return self._unless_named(target, builtin.unreadable(target))
        return None

    def _always_asked(self, query: Query) -> _Reason | None:
        target = query.target
        if query.guard in (builtin.HARMLESS, builtin.COMMITTED):
            return None
        if isinstance(target, PathTarget) and target.relative and self._action is not Action.READ:
            return self._unless_named(target, query.guard or builtin.why_always_asked(target))
        return None

    def _unless_named(self, target: PathTarget, why: str | None) -> _Reason | None:
        if why is None or any(patterns.names(target) for patterns in self.allowed):
            return None
        return "built-in", why

    def _allow(self, query: Query) -> _Reason | None:
        allow, only = self.allowed
        return _reason(allow.find(query.target) or only.find(query.target))


@lru_cache(maxsize=1024)
def _enforce(
    subject: str, action: str, rows: tuple[_Row, ...], holding: tuple[str, ...]
) -> tuple[str, Basis, Verdict]:
    """Casbin's answer depends only on which tests hold, so it is asked once for each mix."""
    import casbin

    model = casbin.Model()
    model.load_model_from_text(Path(__file__).with_name("model.conf").read_text())
    enforcer = casbin.Enforcer(model)
    enforcer.add_function("holds", lambda test, facts: test in facts)
    for priority, basis, verdict in sorted(rows):
        test = f"{basis} {verdict}"
        enforcer.add_policy(str(priority), subject, action, test, basis, verdict.name)
    _, (*_, name, basis_name, verdict_name) = enforcer.enforce_ex(subject, action, holding)
    return name, Basis(basis_name), Verdict[verdict_name]


def _reason(pattern: Pattern | None) -> _Reason | None:
    return (pattern.origin, pattern.why) if pattern else None


def _exempt(target: Target) -> bool:
    """`only` and `lock` do not apply to the toolchain, or to a shell whose script is judged."""
    if isinstance(target, PathTarget):
        return target.toolchain
    return isinstance(target, Command) and target.runs_script

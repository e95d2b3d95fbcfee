"""Keeping a `read` deny from being got round through git's history.

Guarantees: a repository that has ever held a path which a rule hides from the chain is hidden
whole, unless a `read` allow names its `.git` literally; and only the team's own allow does that
for a path which the team's policy hides.
"""

import json
import os
from collections.abc import Iterator, Sequence

from fumehood.policy import Action, Basis, Chain, Layer, Policy, Verdict
from fumehood.policy.engine import Query, RuleEngine
from fumehood.policy.patterns.paths import PathTarget
from fumehood.runtime.state.state import StateFolder
from fumehood.sandbox import alternates, read_file, within
from fumehood.sandbox.git.history import denied_path
from fumehood.sandbox.git.layout import MAX_SETTINGS, working_trees

_BY_RULE = (Basis.DENY, Basis.ONLY, Basis.LOCK)


class _Rules:
    """One subject's `read` rules, as they hold in one folder."""

    def __init__(self, engine: RuleEngine, workspace: str, *, is_team: bool) -> None:
        self._engine, self._workspace, self.is_team = engine, workspace, is_team

    def _target(self, path: str, *, is_folder: bool = False) -> PathTarget:
        is_inside = path.startswith(self._workspace + "/")
        return PathTarget(path, path[len(self._workspace) + 1 :] if is_inside else None, is_folder)

    def accept(self, names: Sequence[str]) -> bool:
        targets = [self._target(name, is_folder=True) for name in names]
        return any(allowed.names(target) for allowed in self._engine.allowed for target in targets)

    def may_hide_in(self, top: str) -> bool:
        engine, folder = self._engine, self._target(top, is_folder=True)
        return bool(engine.only or engine.team_bounds) or any(
            not glob.is_absolute or glob.may_match_below(folder) for glob in engine.denied.globs
        )

    def denial(self, path: str) -> tuple[str, str] | None:
        """The subject and the rule that hide an absolute path."""
        engine, target = self._engine, self._target(path)
        has_allowlist = engine.only or engine.team_bounds
        if not has_allowlist and not engine.denied.find(target):
            return None
        decision = engine.decide(Query(target, path))
        if decision and decision.verdict is Verdict.DENY and decision.basis in _BY_RULE:
            return decision.subject, decision.origin
        return None


class HistoryGuard:
    """Decides, for one call, which git folders to hide."""

    def __init__(
        self, state: StateFolder, root: str, chain: Chain, policies: Sequence[Policy], key: str
    ) -> None:
        """`policies` are the workspace's, and those of the folders above it."""
        self._state, self._root, self._key = state, root, key
        self._rules = [rules for policy in policies for rules in _rules_of(policy, chain)]
        self._known: dict[str, bool] = {}
        self.notes: list[str] = []

    def hides(self, common: str, tops: Sequence[str]) -> bool:
        """`tops` are the working trees that are known to use this git folder."""
        if common not in self._known:
            self._known[common] = self._decide(common, tops)
        return self._known[common]

    def _decide(self, common: str, tops: Sequence[str]) -> bool:
        own = [*tops, *working_trees(common, read_file(f"{common}/config", MAX_SETTINGS))]
        holder = common.partition("/.git/")[0] + "/.git" if "/.git/" in common else common
        names = [*(f"{top}/.git" for top in own), common, holder]
        lenders = (os.path.dirname(objects) for objects in alternates(f"{common}/objects"))
        # A bare repository may well be a copy of the workspace's.
        every = [
            *(own or [self._root]),
            *(t for other in lenders for t in working_trees(other, b"")),
        ]
        tops = list(dict.fromkeys(every))
        binding = [rules for rules in self._rules if not rules.accept(names)]
        binding = [rules for rules in binding if any(map(rules.may_hide_in, tops))]
        if not binding:
            return False

        def denials(path: str) -> Iterator[tuple[_Rules, tuple[str, str]]]:
            for rules in binding:
                found = (rules.denial(os.path.normpath(f"{top}/{path}")) for top in tops)
                yield from ((rules, denial) for denial in found if denial)

        state, cache = self._state, self._state.folder / "cache"
        path = denied_path(
            state.git_index, common, tops, lambda p: any(denials(p)), self._key, cache
        )
        if path is None:
            return False
        name = os.path.relpath(names[0], self._root) if within(names[0], self._root) else names[0]
        self.notes.append(_note(name, list(denials(path)) if path else [], binding))
        return True


def _rules_of(policy: Policy, chain: Chain) -> Iterator[_Rules]:
    """The team's come first, and again by themselves, so that no other file's allow counts."""
    team = [file for file in policy.files if file.layer is Layer.TEAM]
    alone = [policy.cache("the team's", lambda: Policy(team, policy.context))] if team else []
    for each in (*alone, policy):
        for engine in each.engines(chain, Action.READ):
            if engine.has_rules:
                yield _Rules(engine, policy.context.workspace, is_team=each is not policy)


def _note(
    name: str, denials: Sequence[tuple[_Rules, tuple[str, str]]], binding: Sequence[_Rules]
) -> str:
    """It names the rule and not the path, since the path is hidden too."""
    rules, (subject, origin) = denials[0] if denials else (binding[0], ('"*"', ""))
    cause = (
        f"its history has a file that {origin} hides"
        if origin
        else "git could not search its history for the files that a rule hides"
    )
    rule = f"{{who: {subject}, allow: {{read: [{json.dumps(name, ensure_ascii=False)}]}}}}"
    where = "the team's policy needs" if rules.is_team else "give it a --policy with"
    accepting = f"To accept that it can be read there, {where} the rule {rule}"
    step = ": ask your administrator." if rules.is_team else ""
    return f"{name} was not shown, since {cause}. {accepting}{step}"

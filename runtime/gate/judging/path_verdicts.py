"""The verdicts on one change: under each name that its path has, and for where a link leads."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fumehood.policy import (
    Action,
    Basis,
    Chain,
    Decision,
    PathClasses,
    Policy,
    ReadAccess,
    Verdict,
    always_asked,
)
from fumehood.policy.builtin import COMMITTED
from fumehood.rollback import Change, Kind, ancestors_of, is_folder
from fumehood.sandbox import SYSTEM_FOLDERS, within

from .aliases import MAX_NAMES, Aliases, is_link
from .guards import Guards
from .harmless.exemptions import Exemptions

_ON_PURPOSE = (Basis.DENY, Basis.ASK, Basis.BUILT_IN)


class PathVerdicts:
    """Gives a chain's verdicts on the changes of one call."""

    def __init__(
        self,
        policy: Policy,
        chain: Chain,
        read_access: ReadAccess,
        guards: Guards,
        aliases: Aliases,
        exemptions: Exemptions,
        toolchain: Sequence[str],
    ) -> None:
        self.policy, self.chain, self.read_access = policy, chain, read_access
        self.guards, self.aliases, self.toolchain = guards, aliases, toolchain
        self._exemptions = exemptions
        self._classes = PathClasses(policy, chain)
        self._folders: dict[str, tuple[bool, bool]] = {}
        self._known: dict[Hashable, list[Decision]] = {}

    def key(self, change: Change) -> Hashable | None:
        """Equal for changes that get the same verdicts. None where anything else may matter."""
        path, before, after, _ = change
        folder, _, name = path.rpartition("/")
        is_plain, has_guards = self._folders.get(folder) or self._look_at(folder)
        if not is_plain or not self._classes.is_plain_name(name):
            return None
        old, new = before and before.kind, after and after.kind
        if old is Kind.LINK or new is Kind.LINK or (old and new and old is not new):
            return None
        if self.aliases.is_link_target(path) or (has_guards and self.guards.why(path)):
            return None
        rules = self._classes.of(path, (old or new) is Kind.FOLDER)
        return None if rules is None else (old, new, rules)

    def _look_at(self, folder: str) -> tuple[bool, bool]:
        """Whether its plain names are judged by the rules alone, and whether a guard may differ."""
        has_alias = any(map(self.aliases.is_link_target, (folder, *ancestors_of(folder), "")))
        has_guards = not folder or self.guards.lie_below(folder) or bool(self.guards.why(folder))
        self._folders[folder] = not has_alias and self._classes.is_plain_folder(folder), has_guards
        return self._folders[folder]

    def on(self, change: Change, deletions: int, *, has_content: bool) -> list[Decision]:
        if (key := self.key(change)) is None:
            return self.decide(change, deletions, has_content=has_content)
        if (key := (key, deletions, has_content)) not in self._known:
            self._known[key] = self.decide(change, deletions, has_content=has_content)
        return [replace(decision, target=change.path) for decision in self._known[key]]

    def decide(self, change: Change, deletions: int, *, has_content: bool) -> list[Decision]:
        before, after, root = change.before, change.after, self.policy.context.workspace
        names = [change.path, *self.aliases.of(change)]
        exempt = {name: self._exemptions.of(name, change) for name in names}
        for name in names if before and not is_folder(before) else ():
            if exempt[name] != COMMITTED and self.read_access.hides(
                f"{root}/{name}", is_folder=False, on_purpose=name != change.path
            ):
                read = self.read_access.decide(f"{root}/{name}")
                return [
                    _renamed(replace(read, action=Action.WRITE if after else Action.DELETE), change)
                ]

        leads_out = self._destination(change, after.content) if after and is_link(after) else None
        of_link = leads_out or self._link(change, names)
        if len(names) > MAX_NAMES:
            of_link = "So many links lead here that not all of its names can be judged."
        swapped = bool(before and after) and is_folder(before) != is_folder(after)
        sides = [(Action.DELETE, before)] if swapped or not after else []
        if after:
            sides.append((Action.WRITE, after))
        decisions = []
        for action, entry in sides:
            own, *others = (
                self.policy.decide_change(
                    self.chain,
                    action,
                    name,
                    is_folder=is_folder(entry),
                    guard=self.guards.why(name)
                    or (of_link if name == change.path else None)
                    or exempt[name],
                    deletions=deletions,
                )
                for name in names
            )
            # That another name is on no list of what is allowed says nothing about this file.
            others = [_renamed(d, change) for d in others if d.basis in _ON_PURPOSE]
            decision = max(own, *others, own, key=lambda d: (d.verdict, not d.grantable))
            decision = decision.on_terms_of([own, *others])
            if leads_out and action is Action.WRITE and decision.verdict is Verdict.ALLOW:
                # A rule that names the path has said nothing of where a link there may lead.
                decision = replace(
                    decision,
                    verdict=Verdict.ASK,
                    basis=Basis.BUILT_IN,
                    origin="built-in",
                    why=leads_out,
                )
            # A folder that comes or goes with its files takes their verdict.
            carried = is_folder(entry) and has_content and is_folder(before) != is_folder(after)
            if not carried or (decision.basis is Basis.BUILT_IN and change.path.endswith(".git")):
                decisions.append(decision)
        return decisions

    def _link(self, change: Change, names: Sequence[str]) -> str | None:
        """Why making or removing this link is asked about, wherever it leads."""
        if not is_link(change.before) and not is_link(change.after):
            return None
        for name in names:
            in_git = "/.git/" in f"/{name}"
            if in_git or self.guards.lie_below(name) or self.policy.looks_through(self.chain, name):
                return f"It is a link, and rules speak of what is reached through {name}."
        return None

    def _destination(self, change: Change, target: str) -> str | None:
        root, end = self.policy.context.workspace, self.aliases.leads_to(change)
        # With `a/..`, where it leads would change as soon as `a` became a link.
        steps = [step for step in target.split("/") if step not in ("", ".")]
        if end is None or ".." in steps[steps.count("..") :]:
            return f"It is a link to {target}, and where that leads cannot be pinned down."
        if not within(end, root):
            in_toolchain = any(within(end, top) for top in (*SYSTEM_FOLDERS, *self.toolchain))
            return None if in_toolchain else f"It is a link to {end}, outside the workspace."
        inside = end[len(root) + 1 :]
        if inside and self.read_access.hides(end, is_folder=False, on_purpose=True):
            return f"It is a link to {inside}, which the call may not read."
        why = always_asked(inside) or self.guards.why(inside)
        return why and f"It is a link to {inside}. {why}"


def _renamed(decision: Decision, change: Change) -> Decision:
    if decision.target == change.path or decision.verdict is Verdict.ALLOW:
        return decision
    why = f"It is also reached as {decision.target}. {decision.why}".strip()
    return replace(decision, target=change.path, why=why)

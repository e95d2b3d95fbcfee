"""What a chain may see: the `read` verdict, in the form that building a sandbox needs."""

import hashlib
import re

from . import builtin
from .paths import PathGlob, PathTarget
from .policy import Policy
from .subject import Chain
from .verdict import Action, Basis, Decision, Verdict

# Stand for "anything below this folder". No file has NUL in its name.
_BELOW = ("/\0\0\0", "/\0\0\0" * 9)


class Sight:
    def __init__(self, policy: Policy, chain: Chain) -> None:
        self._policy, self._chain = policy, chain
        engines = policy.engines(chain, Action.READ)
        self._workspace = policy.context.workspace
        self._has_rules = policy.restricts(chain, Action.READ)
        self._allowed = [g for e in engines for patterns in e.allowed for g in patterns.globs]
        self._listed = [g for e in engines for _, patterns in e.only for g in patterns.globs]
        self._denied = [glob for engine in engines for glob in engine.denied.globs]
        self._suspect = re.compile(builtin.MAYBE_UNREADABLE).search
        facts = (policy.digest, policy.context.home, policy.context.user, builtin.UNREADABLE)
        who = (chain, sorted(policy.context.groups)) if self._has_rules or self._allowed else ()
        self.key = hashlib.sha256(repr((facts, who)).encode()).hexdigest()
        """Equal keys mean equal answers."""

    @property
    def granted(self) -> list[PathGlob]:
        """The patterns that may make something outside the workspace visible."""
        return [glob for glob in self._allowed if glob.is_absolute]

    @property
    def denied_prefixes(self) -> list[str]:
        """The folders below which a rule may hide a part of the toolchain."""
        return [glob.prefix or "/" for glob in self._denied if glob.is_absolute]

    def decide(self, path: str, *, is_folder: bool = False, toolchain: bool = False) -> Decision:
        """The verdict on reading an absolute path."""
        target = self._target(path, is_folder, toolchain)
        return self._policy.decide_path(self._chain, Action.READ, target, target.relative or path)

    def hides_file(self, path: str) -> bool:
        return self.hides(path, is_folder=False, is_link=False)

    def hides(self, path: str, *, is_folder: bool, is_link: bool, toolchain: bool = False) -> bool:
        """Whether to hide a file, a whole folder, or whatever a link leads to."""
        if not self._has_rules and not self._suspect(path + "/"):
            return False
        if not is_folder:
            decision = self.decide(path, toolchain=toolchain)
            # A link that is merely off a list says nothing about the file it leads to.
            on_purpose = decision.basis in (Basis.DENY, Basis.BUILT_IN)
            return decision.verdict is Verdict.DENY and (on_purpose or not is_link)
        below = [self.decide(path + probe, toolchain=toolchain) for probe in _BELOW]
        if any(decision.verdict is not Verdict.DENY for decision in below):
            return False
        if all(decision.basis is Basis.DENY for decision in below):
            return True
        folder = self._target(path, True, toolchain)
        return not any(glob.may_match_below(folder) for glob in self._allowed + self._listed)

    def _target(self, path: str, is_folder: bool, toolchain: bool) -> PathTarget:
        inside = path.startswith(self._workspace + "/")
        relative = path[len(self._workspace) + 1 :] if inside else None
        return PathTarget(path, relative, is_folder, toolchain and not inside)

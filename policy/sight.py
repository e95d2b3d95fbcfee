"""What a chain may see: the `read` verdict, in the form that building a sandbox needs."""

import hashlib
import re

from . import builtin
from .paths import PathGlob, PathTarget
from .policy import Policy
from .subject import Chain
from .verdict import Action, Basis, Decision, Verdict

# Stand for "anything below this folder". No file has NUL in its name.
_BELOW = ("/\0\0\0", "/\0\0\0" * 9, "/bin/\0\0\0")  # The last tells a venv called .env.


class _Globs:
    """A chain's `read` patterns, sorted once by what they are needed for."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        engines, context = policy.engines(chain, Action.READ), policy.context
        allowed = [g for e in engines for patterns in e.allowed for g in patterns.globs]
        self.opening = allowed + [g for e in engines for _, found in e.only for g in found.globs]
        self.granted = [glob for glob in allowed if glob.is_absolute]
        denied = (glob for engine in engines for glob in engine.denied.globs if glob.is_absolute)
        self.denied_prefixes = tuple(dict.fromkeys(glob.prefix or "/" for glob in denied))
        self.has_rules = policy.restricts(chain, Action.READ)
        facts = (
            policy.digest,
            context.home,
            context.account_home,
            context.user,
            self.denied_prefixes,
        )
        who = (chain, sorted(context.groups)) if self.has_rules or allowed else ()
        self.key = hashlib.sha256(ascii((facts, builtin.UNREADABLE, who)).encode()).hexdigest()


class Sight:
    def __init__(self, policy: Policy, chain: Chain) -> None:
        self._policy, self._chain, self._workspace = policy, chain, policy.context.workspace
        globs = policy.memo(("sight", chain), lambda: _Globs(policy, chain))
        self._has_rules, self._opening = globs.has_rules, globs.opening
        self._suspect = re.compile(builtin.MAYBE_UNREADABLE).search
        self.key = globs.key
        """Equal keys mean equal answers."""
        self.granted: list[PathGlob] = globs.granted
        """The patterns that may make something outside the workspace visible."""
        self.denied_prefixes = globs.denied_prefixes
        """The folders below which a rule may hide a part of the toolchain."""

    def decide(self, path: str, *, is_folder: bool = False, toolchain: bool = False) -> Decision:
        """The verdict on reading an absolute path."""
        target = self._target(path, is_folder, toolchain)
        return self._policy.decide_path(self._chain, Action.READ, target, target.relative or path)

    def hides(
        self, path: str, *, is_folder: bool, on_purpose: bool = False, toolchain: bool = False
    ) -> bool:
        """Whether to hide a file, or a whole folder.

        `on_purpose` is for a link's name: that it is merely on no list of what is allowed says
        nothing about the file that it leads to.
        """
        if not self._has_rules and not self._suspect(path + "/"):
            return False
        paths = [path + probe for probe in _BELOW] if is_folder else [path]
        found = [self.decide(probed, toolchain=toolchain) for probed in paths]
        if any(decision.verdict is not Verdict.DENY for decision in found):
            return False
        bases = {decision.basis for decision in found}
        if on_purpose and not bases <= {Basis.DENY, Basis.BUILT_IN}:
            return False
        if not is_folder or bases == {Basis.DENY}:
            return True
        folder = self._target(path, True, toolchain)
        return not any(glob.may_match_below(folder) for glob in self._opening)

    def looks_through(self, link: str) -> bool:
        """Whether something reached through this link could be hidden by that name."""
        if not self._has_rules:
            return builtin.leads_on(link)
        return self._policy.looks_through(self._chain, link, (Action.READ,))

    def _target(self, path: str, is_folder: bool, toolchain: bool) -> PathTarget:
        inside = path.startswith(self._workspace + "/")
        relative = path[len(self._workspace) + 1 :] if inside else None
        return PathTarget(path, relative, is_folder, toolchain and not inside)

"""What a chain may see: the `read` verdict, in the form that building a sandbox needs.

Guarantees: a path is shown only if every deciding subject may read it; and no symlink shows what a
deny hides, or what lies outside the team's bounds.
"""

import hashlib
import os

from .. import builtin
from ..engine import Query, RuleEngine
from ..patterns.paths import PathGlob, PathTarget
from ..policy import Policy
from ..subject import Chain
from ..verdict import Action, Basis, Decision, Verdict

# Stand for "anything below this folder". No file has NUL in its name.
_BELOW = ("/\0\0\0", "/\0\0\0" * 9, "/bin/\0\0\0")  # The last tells a venv called .env.
_VERSION = 2  # Answers are stored under `key`, so it goes up whenever they may change.


class _Globs:
    """A chain's `read` patterns, sorted once by what they are needed for."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        engines, context = policy.engines(chain, Action.READ), policy.context
        allowed = [g for e in engines for patterns in e.allowed for g in patterns.globs]
        self.engines = [(engine, _allowing_globs(engine)) for engine in engines]
        self.granted = [glob for glob in allowed if glob.is_absolute]
        whole = (
            {f"{g.prefix}/" for g in allowing if g.is_absolute and g.glob == f"{g.prefix}/**"}
            for engine, allowing in self.engines
            if not engine.rules_only
        )
        self.open_folders = (f"{context.workspace}/", *set.intersection(*whole))
        """Where, with no rule that restricts, only the built-in list can hide anything."""
        denied = (g for e in engines for g in e.denied.globs if g.is_absolute and not g.confined)
        self.denied_prefixes = tuple(dict.fromkeys(glob.prefix or "/" for glob in denied))
        self.has_rules = policy.restricts(chain, Action.READ)
        facts = (
            _VERSION,
            policy.digest,
            context.home,
            context.account_home,
            context.user,
            context.tops if self.has_rules else (),
            self.denied_prefixes,
        )
        who = (chain, sorted(context.groups)) if self.has_rules or allowed else ()
        self.list_key = hashlib.sha256(ascii(builtin.UNREADABLE).encode()).hexdigest()
        self.key = hashlib.sha256(ascii((facts, self.list_key, who)).encode()).hexdigest()


def _allowing_globs(engine: RuleEngine) -> list[PathGlob]:
    listed = (patterns for _, patterns in engine.only)
    return [glob for patterns in (*engine.allowed, *listed) for glob in patterns.globs]


class ReadAccess:
    """Tells which paths to mount for a chain, and which to hide."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        self._policy, self._chain, self._workspace = policy, chain, policy.context.workspace
        globs = policy.cache(("read", chain), lambda: _Globs(policy, chain))
        self._engines = globs.engines
        self.has_rules = globs.has_rules
        """Whether any rule restricts reading."""
        self._open_folders = globs.open_folders
        self.key = globs.key
        """Equal keys mean equal answers."""
        self.list_key = globs.list_key
        """Equal keys mean equal answers of `is_listed`."""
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

        With `on_purpose`, only a deny or the built-in list counts. That is for a symlink's name,
        whose absence from an allowlist says nothing about its target.
        """
        is_open = toolchain or on_purpose or path.startswith(self._open_folders)
        if is_open and not self.has_rules and not builtin.may_be_unreadable(path):
            return False
        queries = [Query(t, path) for t in self._probes(path, is_folder, toolchain)]
        for engine, allowing in self._engines:
            bases = set()
            for query in queries:
                bases.add(engine.forbids(query) if on_purpose else _denial(engine, query))
                if None in bases:
                    break
            else:
                if not is_folder or bases == {Basis.DENY}:
                    return True
                folder = self._target(path, True, toolchain)
                if not any(glob.may_match_below(folder) for glob in allowing):
                    return True
        return False

    def forbids(self, path: str, *, is_folder: bool = False) -> bool:
        """Whether a path is denied for any reason besides being outside the workspace."""
        if self.hides(path, is_folder=is_folder, on_purpose=True):
            return True
        if not self.has_rules or is_folder:
            return False
        query = Query(self._target(path, False, False), path)
        return any(_denial(e, query) not in (None, Basis.DEFAULT) for e, _ in self._engines)

    def is_listed(self, path: str, *, is_folder: bool) -> bool:
        """Whether the built-in list names a path of the system, whatever the rules say."""
        return builtin.may_be_unreadable(path) and bool(
            builtin.unreadable(PathTarget(path, None, is_folder, True))
        )

    def denies(self, path: str, *, is_folder: bool) -> bool:
        """Whether a rule denies a file of the system, or all of a folder."""
        probes = self._probes(path, is_folder, True)
        return any(all(map(engine.denied.find, probes)) for engine, _ in self._engines)

    def is_only_built_in(self, path: str) -> bool:
        """Whether the built-in list is all that hides a file."""
        query = Query(self._target(path, False, False), path)
        bases = {  # The usual case, a plain `.env`, needs no priorities, and so no Casbin.
            Basis.BUILT_IN if engine.is_only_listed(query) else _denial(engine, query)
            for engine, _ in self._engines
        }
        return bases - {None} == {Basis.BUILT_IN}

    def shows(self, name: str, real: str, *, is_folder: bool) -> bool:
        """Whether to mount what a `granted` pattern has found as `name`.

        A folder is mounted only if every subject is allowed it whole. Where one is allowed a part,
        that one's pattern finds the part.
        """
        if self.hides(name, is_folder=is_folder):
            return False
        named, found = self._probes(name, is_folder), self._probes(real, is_folder)
        for engine, _ in self._engines:
            if not engine.rules_only and not all(
                self._allows(engine, *pair) for pair in zip(named, found, strict=True)
            ):
                return False
        if real == name:
            return True
        for engine, _ in self._engines:
            if all(map(engine.denied.find, found)) or not all(
                any(patterns.find(target) for patterns in bound)
                for bound in engine.team_bounds
                for target in found
            ):
                return False
        # A rule that names `~/.netrc` allows it even if it is a symlink into the user's dotfiles.
        is_meant = builtin.unreadable(self._target(name, is_folder, False)) is not None
        return is_meant or not self.hides(real, is_folder=is_folder, on_purpose=True)

    def shows_all(self, name: str, real: str, *, toolchain: bool) -> bool:
        """Whether a folder may be shown with no search for what a rule hides in it."""
        if not toolchain and not self.shows(name, real, is_folder=True):
            return False
        for path in {name, real} if self.has_rules else ():
            folder = self._target(path, True, toolchain)
            denied = (glob for engine, _ in self._engines for glob in engine.denied.globs)
            if any(glob.may_match_below(folder) for glob in denied):
                return False
        probes = self._probes(name, True, toolchain) if self.has_rules else ()
        return not any(_denial(e, Query(t, name)) for e, _ in self._engines for t in probes)

    def _allows(self, engine: RuleEngine, named: PathTarget, real: PathTarget) -> bool:
        """Symlinks are followed in a pattern's literal prefix, never below a wildcard."""
        if any(patterns.find(real) for patterns in engine.allowed):
            return True
        for glob in (g for patterns in engine.allowed for g in patterns.matching(named)):
            top = os.path.realpath(glob.prefix or "/") if glob.is_absolute else None
            if top and f"{real.absolute}/".startswith(f"{top}/"):
                as_written = glob.prefix + real.absolute.removeprefix(top)
                if glob.matches(self._target(as_written, False, False)):
                    return True
        return False

    def _probes(self, path: str, is_folder: bool, toolchain: bool = False) -> list[PathTarget]:
        below = _BELOW if is_folder else ("",)
        return [self._target(path + probe, False, toolchain) for probe in below]

    def looks_through(self, link: str) -> bool:
        """Whether a path reached through this symlink could be hidden under that name."""
        if not self.has_rules:
            return builtin.has_listed_paths_below(link)
        return self._policy.looks_through(self._chain, link, (Action.READ,))

    def _target(self, path: str, is_folder: bool, toolchain: bool) -> PathTarget:
        inside = path.startswith(self._workspace + "/")
        relative = path[len(self._workspace) + 1 :] if inside else None
        return PathTarget(path, relative, is_folder, toolchain and not inside)


def _denial(engine: RuleEngine, query: Query) -> Basis | None:
    decision = engine.decide(query)
    return decision.basis if decision and decision.verdict is Verdict.DENY else None

"""`Registry`: installing, updating, rolling back and locking skills and plugins.

    1. plan    fetch into a scratch folder, scan, and compare; nothing is installed
    2. build   each skill's packages, through the gate
    3. place   content and environments, under names that nothing refers to yet
    4. switch  in one transaction

Guarantees: none of a skill's code runs outside step 2's sandbox; what is installed is what the
plan showed; and whatever stops it before step 4 leaves all as it was.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from fumehood.policy import Layer, Subject, parse_policy
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.skills.catalog import load_skill
from fumehood.runtime.skills.discovery import learned_folder
from fumehood.runtime.skills.installed import environments, store
from fumehood.runtime.skills.installed.database import RegistryDb, Version, required_by
from fumehood.runtime.skills.scan import scan_folder
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import Closing, PathLike, open_state, workspace_at
from fumehood.sandbox import Scratch, sweep, within
from fumehood.sandbox.scratch import write_atomically

from . import lock
from .fetcher import ConfirmFetch, Fetcher
from .packages.environment import EnvironmentBuilder, Packages, StagedEnvironment, checked_packages
from .plan import Plan, make_plan
from .plugin_fetcher import PluginFetcher
from .scanning import scan_skill
from .sources import checked_origin, origin_of


class Registry(Closing):
    """Manages the installed skills, or plugins. A plan is valid until `close`."""

    def __init__(
        self,
        workspace: PathLike = ".",
        *,
        home: PathLike | None = None,
        ask: Ask | None = None,
        kind: str = "skill",
    ) -> None:
        """`ask` gets the questions that the policy raises about a build. `kind` may be `plugin`."""
        if kind not in ("skill", "plugin"):
            raise FumehoodError(f"a registry is of the kind skill or plugin, not {kind!r}")
        with explained(), ExitStack() as stack:
            self._root = workspace_at(workspace)
            self._state = stack.enter_context(closing(open_state(home, self._root)))
            self._folder = folder = self._state.folder
            self._db = stack.enter_context(closing(RegistryDb(folder, kind)))
            sweep(folder / "scratch")
            self._scratch = stack.enter_context(closing(Scratch(folder / "scratch"))).path
            self._builder = EnvironmentBuilder(self._db, folder, self._root, ask)
            self._stack = stack.pop_all()

    @explained()
    def close(self) -> None:
        self._stack.close()

    @explained()
    def plan_install(
        self,
        source: PathLike,
        *,
        ref: str = "",
        path: str = "",
        only: Sequence[str] = (),
        follow: ConfirmFetch | None = None,
    ) -> Plan:
        """Every skill of a folder, an archive or a git repository; or `only` those."""
        with self._fetcher(follow) as fetcher:
            origin = origin_of(os.fspath(source), ref=ref, path=path)
            fetcher.fetch_all(origin, [only] if isinstance(only, str) else only)
            fetcher.complete()
            return self._plan(fetcher)

    @explained()
    def plan_update(self, *names: str, ref: str = "", follow: ConfirmFetch | None = None) -> Plan:
        """Plan an update to what their sources hold now. `ref` replaces each one's own ref."""
        with self._fetcher(follow) as fetcher:
            for version in map(self._current, names):
                origin = replace(version.origin, ref=ref or version.origin.ref, commit="")
                fetcher.fetch(checked_origin(origin), version.name)
            fetcher.complete()
            return self._plan(fetcher)

    @explained()
    def plan_locked(self, file: PathLike | None = None) -> Plan:
        """Exactly what a lock file names."""
        with self._fetcher(None) as fetcher:
            for name, (origin, digest) in lock.read_lock(self._lock_file(file), self._root).items():
                if (found := fetcher.fetch(origin, name).version.digest) != digest:
                    message = f"{name} at {origin} is {found}, and was locked as {digest}"
                    raise FumehoodError(message, Outcome.REFUSED)
            return self._plan(fetcher)

    def _plan(self, fetcher: Fetcher) -> Plan:
        self._check_approved(found.version for found in fetcher.found.values())
        return make_plan(fetcher, self._db, self._builder, self._state)

    def _check_approved(self, versions: Iterable[Version]) -> None:
        policy = Policies(self._root, self._state.user_policy, {}, self._folder).current()
        subjects = (Subject(f"{v.kind}:{v.name}", v.origin.source, v.digest) for v in versions)
        check_approved(policy, subjects)

    def _fetcher(self, follow: ConfirmFetch | None) -> Fetcher:
        kind = PluginFetcher if self._db.kind == "plugin" else Fetcher
        return kind(self._db, self._scratch, self._folder, self._root, follow)

    @explained()
    def apply(
        self, plan: Plan, *, build: bool = True, add: Mapping[str, Sequence[str]] | None = None
    ) -> dict[str, FumehoodError]:
        """Install a plan atomically. `add` has the packages that the user confirmed, by skill.

        Returns why a new skill's packages were not built. An update whose packages cannot be
        built is an error instead, since the old version may work.
        """
        added = {name: checked_packages(texts) for name, texts in (add or {}).items()}
        if not all(step.skill.folder.is_dir() for step in plan.steps):
            raise FumehoodError("this plan has been applied, or its registry is closed")
        self._check_approved(step.version for step in plan.steps)
        built, failures = [], {}
        for step in plan.steps if build else ():
            try:
                with explained():
                    extra = added.get(step.name, ())
                    built.append(self._builder.build(step.skill, extra, self._scratch))
            except FumehoodError as error:
                if step.action == "update":
                    message = f"{str(error).rstrip('.')}. Nothing was updated."
                    fix = "to update without its packages, add --no-deps"
                    raise FumehoodError(message, error.outcome, fix) from None
                failures[step.name] = error
        with self._transaction(list(filter(None, built))):
            for step in plan.steps:
                if self._db.current(step.name) != step.previous:
                    message = f"{step.name} was changed by another process. Nothing was installed."
                    raise FumehoodError(message, Outcome.FAILED, "try again")
                self._db.put(step.version)
            self._check_required()
            absent = (s for s in plan.steps if not store.is_intact(s.version, self._folder))
            moves = [(s.skill.folder, s.version.folder(self._folder)) for s in absent]
            store.move_in(moves, self._folder)
            for step in plan.steps:
                if step.action != "keep":
                    self._log(step.action, step.version)
        return failures

    @explained()
    def versions(self, name: str) -> list[Version]:
        """The current one, then the others that are kept, the last to be installed first."""
        current = self._current(name)
        return [current, *(v for v in self._db.history(current.name) if v != current)]

    @explained()
    def rollback(self, name: str, *, to: str = "") -> Version:
        """Go back to the previous version, or to the kept one whose digest starts with `to`."""
        with self._transaction():
            current = self._current(name)
            kept = self._db.history(current.name)
            start = f"sha256:{to.lower().removeprefix('sha256:')}"
            earlier = kept[kept.index(current) + 1 :][:1]
            found = [v for v in kept if v.digest.startswith(start)] if to else earlier
            if len(found) != 1:
                which = f"one version that starts with {to}" if to else "earlier version"
                raise FumehoodError(
                    f"{name} has no {which}", fix=f"fumehood {current.kind} show {name}"
                )
            if not store.is_intact(found[0], self._folder):
                raise FumehoodError(f"the files of that version of {name} have been altered")
            self._check_approved(found)
            self._db.set_current(found[0])
            self._check_required()
            self._log("rollback", found[0])
        return found[0]

    @explained()
    def remove(self, *names: str) -> None:
        """Remove installed or learned skills, with all their kept versions and their packages."""
        with self._transaction():
            gone, kind = {name.lower() for name in names}, self._db.kind
            made = learned_folder(self._root, self._folder).glob("*")
            not_installed = {
                name for name in gone if kind == "skill" and not self._db.current(name)
            }
            learned = {folder.name: folder for folder in made if folder.name in not_installed}
            for version in [self._current(name) for name in names if name.lower() not in learned]:
                self._db.forget(version)
                environments.forget(self._db, version.skill_name, version.origin.source)
            if users := [v.name for v in self._db.installed() if gone.intersection(v.requires)]:
                message = f"{listed(sorted(gone))} cannot go without {listed(users, 10)}"
                raise FumehoodError(
                    f"{message}, by which it is required", fix="remove them together"
                )
            self._state.audit.append(f"{kind} remove", **{f"{kind}s": sorted(gone)})
            store.discard(list(learned.values()), self._folder)

    @explained()
    def accept(self, name: str, draft: str | None = None) -> str:
        """Put a draft policy in force for this version alone: by default, the one of its scan.

        Returns the file, which the user may edit or delete.
        """
        with store.locked(self._folder):
            version = self._current(name)
            skill = store.installed_skill(version, self._db, self._folder)
            draft = scan_skill(skill).draft if draft is None else draft
            if not draft:
                raise FumehoodError(f"{name} seems to need no host and no secret")
            file = version.draft(self._folder, (other.digest for other in skill.requires))
            parse_policy(draft.encode(), str(file), Layer.GIVEN)
            self._log("accept", version)
            write_atomically(file, draft.encode())
        return str(file)

    @explained()
    def lock(self, *names: str, file: PathLike | None = None) -> list[str]:
        """Write the lock file: for these skills and those that they require, or for all.

        Returns the names of those whose source is on this machine alone.
        """
        chosen = [self._current(name) for name in names] or self._db.installed()
        if not chosen:
            raise FumehoodError("no skill is installed", fix="fumehood skill install SOURCE")
        required = (other for v in chosen for other in required_by(v, self._db.current))
        return lock.write_lock(self._lock_file(file), {*chosen, *required}, self._root)

    def _lock_file(self, file: PathLike | None) -> Path:
        if self._db.kind != "skill":
            raise FumehoodError("a lock file is for skills alone")
        path = Path(os.path.abspath(file or f"{self._root}/{lock.DEFAULT}"))
        for step in (path, *path.parents):
            if step.is_symlink() and within(os.path.realpath(step.parent), self._root):
                raise FumehoodError(f"a lock file is not reached through a link: {step}")
        if path.exists() and not path.is_file():
            raise FumehoodError(f"{path} is not an ordinary file")
        return path.resolve()

    @explained()
    def packages(self, skill: PathLike) -> Packages:
        """The packages of any skill, by name or path."""
        loaded = self._loaded(skill)
        return self._builder.packages(loaded, scan_folder(loaded.folder, brief=True))

    @explained()
    def build(self, skill: PathLike, *, add: Sequence[str] = (), afresh: bool = False) -> bool:
        """Build its environment, unless it has one that fits. Returns whether it did."""
        loaded = self._loaded(skill)
        added = checked_packages([add] if isinstance(add, str) else add)
        if built := self._builder.build(loaded, added, self._scratch, afresh=afresh):
            with self._transaction([built]):
                return True
        return False

    def _loaded(self, skill: PathLike) -> Skill:
        """A plugin's parts share its packages."""
        if self._db.kind == "plugin":
            skill = self._current(os.fspath(skill)).skill_name
        loaded = load_skill(skill, self._root, home=self._folder)
        return loaded.plugin or loaded

    @contextmanager
    def _transaction(self, built: Collection[StagedEnvironment] = ()) -> Iterator[None]:
        folder, db = self._folder, self._db
        with store.locked(folder):
            with db.transaction():
                yield
                store.move_in([(b.staged, b.environment.place(folder)) for b in built], folder)
                for b in built:
                    environments.record(db, b.skill.name, b.skill.source, b.environment)
                environments.forget_orphans(db)
            with suppress(OSError):  # The change is committed; the next one prunes again.
                store.prune(db, folder)

    def _current(self, name: str) -> Version:
        if version := self._db.current(name.lower()):
            return version
        kind = self._db.kind
        message = f"no {kind} called {name!r} was installed by `fumehood {kind} install`"
        raise FumehoodError(message, fix=f"fumehood {kind} list")

    def _check_required(self) -> None:
        installed = {version.name: version for version in self._db.installed()}
        for version in installed.values():
            required_by(version, installed.get)

    def _log(self, action: str, version: Version) -> None:
        facts = {version.kind: version.name, "digest": version.digest, **asdict(version.origin)}
        self._state.audit.append(f"{version.kind} {action}", **facts)

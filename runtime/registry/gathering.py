"""Taking skills out of their sources into a scratch folder, with those that they require.

Guarantees: nothing is installed here; a name that is installed is never taken by another
source; and no source is fetched but those that the person named, or said yes to.
"""

import posixpath
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.skills.installed.ledger import MAX_REQUIRED, Ledger, Version
from fumehood.runtime.skills.installed.origin import Origin
from fumehood.runtime.skills.manifest import MAX_BYTES, parse_manifest
from fumehood.runtime.skills.skill import PLUGIN, Skill, load

from .requirement import NAME, requirements_of
from .sources import TooLargeError, Tree, opened, origin_of

Follow = Callable[[str, str, str], bool]
"""Is told that a skill requires another from a URL, and says whether that may be fetched."""


@frozen
class Gathered:
    version: Version
    skill: Skill


class Gathering(ExitStack):
    def __init__(
        self, ledger: Ledger, scratch: Path, state: Path, workspace: str, follow: Follow | None
    ) -> None:
        super().__init__()
        self._ledger, self._scratch, self._follow = ledger, scratch, follow
        self._state, self._workspace = state, workspace
        self._trees: dict[Origin, Tree] = {}
        self._offers: dict[Origin, tuple[dict[str, str], list[str]]] = {}
        self.found: dict[str, Gathered] = {}
        self.notes: list[str] = []

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _tree(self, origin: Origin) -> Tree:
        whole = replace(origin, path="")
        if whole not in self._trees:
            source = opened(whole, self._new_folder(), self._state, self._workspace)
            self._trees[whole] = self.enter_context(source)
        return self._trees[whole]

    def _offered(self, origin: Origin) -> tuple[dict[str, str], list[str]]:
        """The skills below its path, each name with its folder; and why others are not offered."""
        if origin not in self._offers:
            tree, offered, problems = self._tree(origin), dict[str, str](), []
            if (top := tree.resolve(origin.path)) is None or top not in tree.folders:
                return {}, [f"it has no folder {origin.path}"]
            # Collections keep copies for particular agents in dot folders.
            for manifest, folder in sorted(
                self._manifests(tree, top), key=lambda m: "/." in f"/{m[1]}"
            ):
                try:
                    name = self._name_in(tree, manifest)
                    if offered.setdefault(name, folder) != folder:
                        raise FumehoodError(f"{manifest}: {offered[name]} is called {name} too")
                except TooLargeError:
                    raise
                except FumehoodError as error:
                    problems.append(str(error))
            self._offers[origin] = offered, problems
        return self._offers[origin]

    def _manifests(self, tree: Tree, top: str) -> Iterator[tuple[str, str]]:
        """Each with the folder that it describes."""
        return ((manifest, posixpath.dirname(manifest)) for manifest in tree.manifests(top))

    def _name_in(self, tree: Tree, manifest: str) -> str:
        return _name_in(tree, manifest)

    def _load(self, folder: Path) -> Skill:
        return load(folder, installed=True)

    def take_all(self, origin: Origin, only: Sequence[str]) -> None:
        tree = self._tree(origin)
        offered, problems = self._offered(origin)
        for link in tree.leaving(origin.path):
            if origin.via != "folder":
                raise tree.stray(link)
            problems = [*problems, f"{link} is a link that leaves the folder"]
        wanted = [name.lower() for name in only] or list(offered)
        if absent := [name for name in wanted if name not in offered] or ["at all"] * (not wanted):
            why = f": {problems[0]}" if problems else ""
            fix = f"it has {listed(offered, 30)}" if offered else ""
            raise FumehoodError(
                f"{origin} has no {self._ledger.kind} {listed(absent)}{why}", fix=fix
            )
        for name in dict.fromkeys(wanted):
            self._take(replace(origin, path=offered[name]), name)
        self.notes += [f"left out: {problem}" for problem in problems if not only][:50]

    def take(self, origin: Origin, name: str) -> Gathered:
        """From where it was; or from wherever in that source it has moved to."""
        for place in (origin, replace(origin, path="")):
            if (path := self._offered(place)[0].get(name)) is not None:
                return self._take(replace(origin, path=path), name)
        why = "".join(f": {problem}" for problem in self._offered(origin)[1][:1])
        raise FumehoodError(f"{origin} has no {self._ledger.kind} {name}{why}")

    def _take(self, origin: Origin, name: str) -> Gathered:
        if (installed := self._ledger.current(name)) and installed.origin.source != origin.source:
            message = f"{name} is installed from {installed.origin.source}, not {origin.source}"
            fix = f"to replace it: fumehood {installed.kind} remove {name}"
            raise FumehoodError(message, fix=fix)
        tree, folder = self._tree(origin), self._new_folder() / name
        tree.copy(origin.path, folder)
        skill = self._load(folder)
        if skill.name.removeprefix(PLUGIN) != name:
            raise FumehoodError(f"{origin} changed while it was being read", Outcome.FAILED)
        inside = (p for p in tree.notes if p.startswith(f"{origin.path}/".lstrip("/")))
        self.notes += [f"{name}: {path} {tree.notes[path]}" for path in islice(inside, 20)]
        requires = tuple(requirements_of(name, skill.metadata))
        origin = replace(origin, commit=tree.commit)
        self._trees.setdefault(replace(origin, path=""), tree)
        version = Version(name, skill.description, skill.digest, origin, requires, time.time())
        version = replace(version, kind=self._ledger.kind, implicit=skill.implicit)
        self.found[name] = Gathered(version, replace(skill, source=origin.source))
        return self.found[name]

    def version_of(self, name: str) -> Version | None:
        """As it will be."""
        return self.found[name].version if name in self.found else self._ledger.current(name)

    def complete(self) -> None:
        """Add what is required and not installed."""
        pending, fetched = list(self.found.values()), 0
        while pending:
            by = pending.pop()
            for name, url in requirements_of(by.skill.name, by.skill.metadata).items():
                origin, known = self._required(by.version, name, url), self.version_of(name)
                if known and origin and known.origin.source != origin.source:
                    message = f"{by.skill.name} requires {name} from {origin.source}"
                    raise FumehoodError(f"{message}, and it is there from {known.origin.source}")
                if origin and not known:
                    fetched += bool(url)
                    if fetched > MAX_REQUIRED:
                        raise FumehoodError(f"more than {MAX_REQUIRED} sources are required")
                    if url and not (self._follow and self._follow(by.skill.name, name, url)):
                        message = (
                            f"{by.skill.name} requires {name} from {url}, which was not fetched"
                        )
                        raise FumehoodError(message, Outcome.REFUSED, "install that first")
                    pending.append(self.take(origin, name))

    def _required(self, by: Version, name: str, url: str) -> Origin | None:
        """None if it is just whichever skill is installed under that name."""
        if url:
            return origin_of(url)
        path = self._offered(replace(by.origin, path=""))[0].get(name)
        return None if path is None else replace(by.origin, path=path)


def _name_in(tree: Tree, manifest: str) -> str:
    if (file := tree.files.get(tree.resolve(manifest) or "")) is None:
        raise FumehoodError(
            f"{manifest}: this is not a file, or it is a link that leaves the source"
        )
    if file.size > MAX_BYTES:
        raise FumehoodError(f"{manifest}: a SKILL.md may be at most {MAX_BYTES >> 20} MiB")
    data = b"".join(tree.read(file))
    folder_name = posixpath.basename(posixpath.dirname(manifest)) or tree.name
    with explained():
        name = parse_manifest(data, PurePath(manifest), folder_name).name
    if not NAME.fullmatch(name) or len(name.encode()) > 128:
        raise FumehoodError(f"{manifest}: {name!r} cannot be the name of an installed skill")
    return name

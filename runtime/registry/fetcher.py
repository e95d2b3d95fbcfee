"""Fetching skills or plugins, and the skills that they require, into a scratch folder.

Guarantees: nothing is installed here; an installed name is never taken over by another source;
and only sources that the user named or confirmed are fetched.
"""

import posixpath
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.skills.content import list_files
from fumehood.runtime.skills.installed.database import MAX_REQUIRED, Origin, RegistryDb, Version
from fumehood.runtime.skills.manifest import MAX_BYTES, parse_manifest
from fumehood.runtime.skills.plugins.hook import Hook, front_matter_hooks
from fumehood.runtime.skills.skill import PLUGIN, Skill, load

from .sources import SourceTree, TooLargeError, open_source, origin_of

ConfirmFetch = Callable[[str, str, str], bool]
"""Given a skill, a skill that it requires and a URL, says whether that URL may be fetched."""
_KEY = "requires-skills"
_LFS_POINTER, _LFS_POINTER_SIZES = b"version https://git-lfs.github.com/spec/", range(100, 1024)
NAME = re.compile(r"\w[\w.-]{0,63}")
"""The names that can be installed: each is also the name of a folder."""


@frozen
class Fetched:
    """A skill in the scratch folder, and the version that it would be installed as."""

    version: Version
    skill: Skill


class Fetcher(ExitStack):
    """Fetches skills into `found`. Each source is opened once, and stays open until exit."""

    def __init__(
        self,
        db: RegistryDb,
        scratch: Path,
        state: Path,
        workspace: str,
        follow: ConfirmFetch | None,
    ) -> None:
        super().__init__()
        self._db, self._scratch, self._follow = db, scratch, follow
        self._state, self._workspace = state, workspace
        self._trees: dict[Origin, SourceTree] = {}
        self._availability: dict[Origin, tuple[dict[str, str], list[str]]] = {}
        self.found: dict[str, Fetched] = {}
        self.notes: list[str] = []

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _tree(self, origin: Origin) -> SourceTree:
        whole = replace(origin, path="")
        if whole not in self._trees:
            source = open_source(whole, self._new_folder(), self._state, self._workspace)
            self._trees[whole] = self.enter_context(source)
        return self._trees[whole]

    def _available(self, origin: Origin) -> tuple[dict[str, str], list[str]]:
        """The skills below the origin's path, as name to folder; and why others are left out."""
        if origin not in self._availability:
            tree = self._tree(origin)
            if (top := tree.resolve(origin.path)) is None or top not in tree.folders:
                return {}, [f"it has no folder {origin.path}"]
            self._availability[origin] = self._find(tree, top)
        return self._availability[origin]

    def _find(self, tree: SourceTree, top: str) -> tuple[dict[str, str], list[str]]:
        available, problems = dict[str, str](), list[str]()
        # Collections keep copies for particular agents in dot folders.
        for manifest, folder in sorted(
            self._manifests(tree, top), key=lambda m: "/." in f"/{m[1]}"
        ):
            try:
                name = self._name_in(tree, manifest)
                if available.setdefault(name, folder) != folder:
                    raise FumehoodError(f"{manifest}: {available[name]} is called {name} too")
            except TooLargeError:
                raise
            except FumehoodError as error:
                problems.append(str(error))
        return available, problems

    def _manifests(self, tree: SourceTree, top: str) -> Iterator[tuple[str, str]]:
        """Each manifest and its folder, shallowest first. A nested one is part of the outer one."""
        level = [top]
        while level:
            folders, level = level, []
            for folder in folders:
                if manifest := self._manifest_in(tree, folder):
                    yield manifest, folder
                else:
                    names = sorted(tree.folders[folder] - {"node_modules"})
                    below = (posixpath.join(folder, name) for name in names)
                    level += (path for path in below if path in tree.folders)

    def _manifest_in(self, tree: SourceTree, folder: str) -> str | None:
        names = (name for name in sorted(tree.folders[folder]) if name.lower() == "skill.md")
        return next((posixpath.join(folder, name) for name in names), None)

    def _name_in(self, tree: SourceTree, manifest: str) -> str:
        if (file := tree.files.get(tree.resolve(manifest) or "")) is None:
            message = "this is not a file, or it is a link that leaves the source"
            raise FumehoodError(f"{manifest}: {message}")
        if file.size > MAX_BYTES:
            raise FumehoodError(f"{manifest}: a SKILL.md may be at most {MAX_BYTES >> 20} MiB")
        data = b"".join(tree.read(file))
        folder_name = posixpath.basename(posixpath.dirname(manifest)) or tree.name
        with explained():
            name = parse_manifest(data, PurePath(manifest), folder_name).name
        if not NAME.fullmatch(name) or len(name.encode()) > 128:
            raise FumehoodError(f"{manifest}: {name!r} cannot be the name of an installed skill")
        return name

    def _load(self, folder: Path, tree: SourceTree, path: str) -> tuple[Skill, Sequence[str]]:
        """The copy of `path`, with notes as its warnings; and what of it cannot be obeyed."""
        skill = load(folder, installed=True)
        own, parsed = skill.restrictions, front_matter_hooks(skill.hooks)
        notes = [f"fumehood makes no use of its {key}" for key in own.unused]
        notes += [*map(described, parsed.hooks), *parsed.warnings]
        return replace(skill, warnings=(*skill.warnings, *notes)), (*own.unmet, *parsed.unmet)

    def _by_default(self, tree: SourceTree, available: Mapping[str, str]) -> list[str]:
        """What is installed if the user names nothing."""
        return list(available)

    def fetch_all(self, origin: Origin, only: Sequence[str]) -> None:
        tree = self._tree(origin)
        available, problems = self._available(origin)
        for link in tree.escaping_links(origin.path):
            if origin.via != "folder":
                raise tree.link_error(link)
            problems = [*problems, f"{link} is a link that leaves the folder"]
        wanted = [name.lower() for name in only] or self._by_default(tree, available)
        if absent := [name for name in wanted if name not in available] if wanted else ["at all"]:
            why = f": {problems[0]}" if problems else ""
            fix = f"it has {listed(available, 30)}" if available else ""
            raise FumehoodError(f"{origin} has no {self._db.kind} {listed(absent)}{why}", fix=fix)
        for name in dict.fromkeys(wanted):
            self._fetch(replace(origin, path=available[name]), name)
        self.notes += [f"left out: {problem}" for problem in problems if not only][:50]

    def fetch(self, origin: Origin, name: str) -> Fetched:
        """Fetch one skill from the origin's path, or from where in that source it has moved to."""
        for place in (origin, replace(origin, path="")):
            if (path := self._available(place)[0].get(name)) is not None:
                return self._fetch(replace(origin, path=path), name)
        why = "".join(f": {problem}" for problem in self._available(origin)[1][:1])
        raise FumehoodError(f"{origin} has no {self._db.kind} {name}{why}")

    def _fetch(self, origin: Origin, name: str) -> Fetched:
        if (installed := self._db.current(name)) and installed.origin.source != origin.source:
            message = f"{name} is installed from {installed.origin.source}, not {origin.source}"
            fix = f"to replace it: fumehood {installed.kind} remove {name}"
            raise FumehoodError(message, fix=fix)
        tree, folder = self._tree(origin), self._new_folder() / name
        tree.copy(origin.path, folder)
        skill, unmet = self._load(folder, tree, origin.path)
        if unmet and not (installed and installed.digest == skill.digest):
            message = f"{name} has a restriction that fumehood cannot obey: {listed(unmet, 5)}"
            fix = (
                "install a copy without it, and restrict it by a policy; or choose others by --only"
            )
            raise FumehoodError(message, fix=fix)
        if skill.name.removeprefix(PLUGIN) != name:
            raise FumehoodError(f"{origin} changed while it was being read", Outcome.FAILED)
        inside = (p for p in tree.notes if p.startswith(f"{origin.path}/".lstrip("/")))
        self.notes += [f"{name}: {path} {tree.notes[path]}" for path in islice(inside, 20)]
        if pointers := _lfs_pointers(folder):
            self.notes.append(f"{name}: Git LFS content was not fetched for {listed(pointers, 5)}")
        requires = tuple(requirements_of(name, skill.metadata))
        origin = replace(origin, commit=tree.commit)
        self._trees.setdefault(replace(origin, path=""), tree)
        version = Version(name, skill.description, skill.digest, origin, requires, time.time())
        version = replace(version, kind=self._db.kind, implicit=skill.implicit)
        self.found[name] = Fetched(version, replace(skill, source=origin.source))
        return self.found[name]

    def version_of(self, name: str) -> Version | None:
        """The version that will be current once the fetched skills are installed."""
        return self.found[name].version if name in self.found else self._db.current(name)

    def complete(self) -> None:
        """Fetch the required skills that are not installed."""
        pending, fetched = list(self.found.values()), 0
        while pending:
            by = pending.pop()
            for name, url in requirements_of(by.skill.name, by.skill.metadata).items():
                origin, known = self._required(by.version, name, url), self.version_of(name)
                if known and origin and known.origin.source != origin.source:
                    message = f"{by.skill.name} requires {name} from {origin.source}"
                    raise FumehoodError(f"{message}, and it is there from {known.origin.source}")
                if origin and not known:
                    fetched += 1 if url else 0
                    if fetched > MAX_REQUIRED:
                        raise FumehoodError(f"more than {MAX_REQUIRED} sources are required")
                    if url and not (self._follow and self._follow(by.skill.name, name, url)):
                        message = (
                            f"{by.skill.name} requires {name} from {url}, which was not fetched"
                        )
                        raise FumehoodError(message, Outcome.REFUSED, "install that first")
                    pending.append(self.fetch(origin, name))

    def _required(self, by: Version, name: str, url: str) -> Origin | None:
        """Where a required skill comes from. None if any installed skill of that name will do."""
        if url:
            return origin_of(url)
        path = self._available(replace(by.origin, path=""))[0].get(name)
        return None if path is None else replace(by.origin, path=path)


def requirements_of(name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Parse `requires-skills`: each name, with its URL if it is written `NAME=URL`."""
    value = metadata.get(_KEY) or []
    texts = value if isinstance(value, list) else [value]
    found = {}
    for word in (word for text in texts for word in str(text).replace(",", " ").split()):
        other, _, url = word.partition("=")
        if not NAME.fullmatch(other) or (url and not url.startswith("https://")):
            message = f"{name}: `{_KEY}` has {word[:100]!r}, and not NAME or NAME=https://URL"
            raise FumehoodError(message)
        found[other.lower()] = url
    found.pop(name, None)
    return found


def described(hook: Hook) -> str:
    when = " ".join(filter(None, (hook.event, shortened(hook.matcher, 80))))
    return f"on {when}: {' '.join([hook.command, *(hook.args or ())])}"


def _lfs_pointers(folder: Path) -> list[str]:
    return [
        path
        for path, mode, size, _ in list_files(folder)
        if stat.S_ISREG(mode) and size in _LFS_POINTER_SIZES
        if (folder / path).read_bytes().startswith(_LFS_POINTER)
    ]

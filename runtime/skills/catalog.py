"""Finding skills by name. Every command resolves a name here."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import FumehoodError, explained
from ..policies import user_home
from ..state import PathLike, places, workspace_at
from .manifest import manifest_in, read_manifest
from .skill import Skill, load

if TYPE_CHECKING:
    from .ledger import Ledger, Version

_AGENT_FOLDERS = (".agents/skills", ".claude/skills", ".codex/skills", ".hermes/skills")
_MAX_DEPTH = 4
_MAX_FOLDERS = 20_000


@dataclass(frozen=True, slots=True)
class Found:
    name: str
    description: str
    path: Path
    installed: bool
    warnings: tuple[str, ...] = ()
    error: str | None = None
    shadowed_by: Path | None = None
    source: str | None = None
    """These three are known of a skill that `install` put there; the commit, if it has one."""
    commit: str | None = None
    digest: str | None = None


@explained()
def list_skills(workspace: PathLike = ".", *, home: PathLike | None = None) -> list[Found]:
    """Every skill, the first of a name first. A workspace cannot take over the user's names."""
    from .ledger import Ledger

    state = places(home)[0]
    with closing(Ledger(state)) as ledger:
        found = [_entry(version, state) for version in ledger.installed()]
    found += loose_skills(workspace_at(workspace), state)
    first = {entry.name: entry for entry in reversed(found)}
    return [e if first[e.name] is e else replace(e, shadowed_by=first[e.name].path) for e in found]


@explained()
def search_skills(
    query: str, workspace: PathLike = ".", *, home: PathLike | None = None
) -> list[Found]:
    """Those whose name or description has every word. A word in the name counts for more."""
    if not (words := re.findall(r"[^\W_]+", query.casefold())):
        raise FumehoodError("there is no word to search for")
    found = [
        entry
        for entry in list_skills(workspace, home=home)
        if not entry.shadowed_by
        and all(word in f"{entry.name} {entry.description}".casefold() for word in words)
    ]
    return sorted(found, key=lambda e: (-sum(word in e.name for word in words), e.name))


def _entry(version: "Version", state: Path) -> Found:
    v, origin = version, version.origin
    entry = Found(v.name, v.description, v.folder(state), installed=True)
    return replace(entry, source=origin.source, commit=origin.commit or None, digest=v.digest)


def _roots(workspace: str, state: Path) -> list[Path]:
    roots = [Path(user_home(), name) for name in (*_AGENT_FOLDERS, ".openclaw/skills")]
    return [state / "skills", *roots, *(Path(workspace, name) for name in _AGENT_FOLDERS)]


def loose_skills(workspace: str, state: Path) -> list[Found]:
    """Those that are used where they lie: put in the state by hand, or in an agent's folder."""
    roots, seen = _roots(workspace, state), set[str]()
    return [entry for root in roots for entry in skills_below(root, root == roots[0], seen)]


def skills_below(root: Path, installed: bool, seen: set[str]) -> Iterator[Found]:
    pending = [(root, 0)]
    for _ in range(_MAX_FOLDERS):
        if not pending:
            return
        folder, depth = pending.pop()
        if not os.path.isdir(folder) or (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            with explained():
                if file := manifest_in(folder):
                    manifest = read_manifest(file, folder.name)
                    yield Found(
                        manifest.name, manifest.description, folder, installed, manifest.warnings
                    )
                elif depth < _MAX_DEPTH:
                    names = sorted(set(os.listdir(folder)) - {".git", "node_modules"}, reverse=True)
                    pending += [(folder / name, depth + 1) for name in names]
        except FumehoodError as error:
            yield Found(folder.name.lower(), "", folder, installed, error=str(error))
    yield Found(root.name, "", root, installed, error=f"{root}: more than {_MAX_FOLDERS:,} entries")


@explained()
def load_skill(
    wanted: PathLike, workspace: PathLike = ".", *, home: PathLike | None = None
) -> Skill:
    """A path, if it has a slash or no skill has that name; otherwise the skill of that name."""
    from .ledger import Ledger  # A call with no skill does not pay for these.
    from .readiness import made_ready

    if isinstance(wanted, Skill):
        return wanted
    if not os.fspath(wanted):
        raise FumehoodError("the skill's name is empty")
    state = places(home)[0]
    with closing(Ledger(state)) as ledger:
        return made_ready(_resolved(wanted, workspace, ledger, state), ledger, state)


def _resolved(wanted: PathLike, workspace: PathLike, ledger: "Ledger", state: Path) -> Skill:
    from .store import installed_skill

    text = os.fspath(wanted)
    if isinstance(wanted, str) and "/" not in text and text not in (".", ".."):
        root, name = workspace_at(workspace), text.lower()
        if version := ledger.current(name):  # No folder is searched, however many there are.
            skill = installed_skill(version, ledger, state)
            others = [top / name for top in _roots(root, state)]
            return _with_clashes(skill, [path for path in others if _has_manifest(path)], text)
        every = loose_skills(root, state)
        named = [entry for entry in every if entry.name == name]
        named = named or [entry for entry in every if entry.path.name.lower() == name]
        if named:
            skill = load(named[0].path, installed=named[0].installed)
            return _with_clashes(skill, [entry.path for entry in named[1:]], text)
        if not os.path.exists(text):
            raise FumehoodError(f"there is no skill called {text!r}", fix="fumehood skill list")
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if (version := ledger.current(path.name)) and version.folder(state) == path:
        return installed_skill(version, ledger, state)
    return load(Path(os.path.expanduser(text)), installed=path.is_relative_to(state / "skills"))


def _has_manifest(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and manifest_in(folder) is not None


def _with_clashes(skill: Skill, others: list[Path], text: str) -> Skill:
    others += [Path(text)] * _has_manifest(Path(text))
    clashes = (f"another skill has this name, and is not used: {path}" for path in others)
    return replace(skill, warnings=(*skill.warnings, *clashes))

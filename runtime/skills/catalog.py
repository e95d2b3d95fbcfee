"""Finding skills by name. Every command resolves a name here."""

import os
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import PathLike, places, workspace_at

from .manifest import manifest_in
from .skill import PLUGIN, Skill, load

if TYPE_CHECKING:
    from .discovery import SkillEntry
    from .installed.database import RegistryDb


@explained()
def list_skills(workspace: PathLike = ".", *, home: PathLike | None = None) -> list["SkillEntry"]:
    """Every skill, in order of precedence. A workspace cannot shadow the user's skills."""
    from .discovery import discover_skills
    from .installed.database import RegistryDb

    state = places(home)[0]
    with closing(RegistryDb(state)) as db:
        found = [version.entry(state) for version in db.installed()]
        found += plugin_parts(db, state)
    found += discover_skills(workspace_at(workspace), state)
    first = {entry.name: entry for entry in reversed(found)}
    return [e if first[e.name] is e else replace(e, shadowed_by=first[e.name].path) for e in found]


@explained()
def search_skills(
    query: str, workspace: PathLike = ".", *, home: PathLike | None = None
) -> list["SkillEntry"]:
    """The skills whose name or description has every word. Matches in the name rank higher."""
    if not (words := re.findall(r"[^\W_]+", query.casefold())):
        raise FumehoodError("there is no word to search for")
    found = [
        entry
        for entry in list_skills(workspace, home=home)
        if not entry.shadowed_by
        and all(word in f"{entry.name} {entry.description}".casefold() for word in words)
    ]
    return sorted(found, key=lambda e: (-sum(word in e.name for word in words), e.name))


def plugin_parts(db: "RegistryDb", state: Path) -> list["SkillEntry"]:
    if not (plugins := db.installed("plugin")):
        return []
    from .installed.plugins import parts_of

    return list(parts_of(plugins, state))


@explained()
def load_skill(
    wanted: PathLike, workspace: PathLike = ".", *, home: PathLike | None = None
) -> Skill:
    """Load a skill by name; or by path, if `wanted` has a slash or no skill has that name."""
    from .installed.database import RegistryDb  # Lazy: most calls have no skill.

    if isinstance(wanted, Skill):
        return wanted
    if not os.fspath(wanted):
        raise FumehoodError("the skill's name is empty")
    state = places(home)[0]
    with closing(RegistryDb(state)) as db:
        return _with_dependencies(_resolved(wanted, workspace, db, state), db, state)


@explained()
def skill_named(name: str, workspace: str, state: Path) -> Skill | None:
    """Load by name only, never by path: for names from a task, a bundle or the model."""
    from .installed.database import RegistryDb

    with closing(RegistryDb(state)) as db:
        skill = _by_name(name.lower(), workspace, db, state)
        return skill and _with_dependencies(skill, db, state)


def _with_dependencies(skill: Skill, db: "RegistryDb", state: Path) -> Skill:
    from .installed.environments import with_dependencies

    is_ready = skill.plugin or skill.name.startswith(PLUGIN)
    return skill if is_ready else with_dependencies(skill, db, state)


def _by_name(name: str, root: str, db: "RegistryDb", state: Path) -> Skill | None:
    from .discovery import WORKSPACE_ROOTS, discover_summaries, search_roots
    from .installed.store import installed_skill

    if ":" in name:  # Checked first, so that no folder can impersonate a plugin's skill.
        from .installed.plugins import plugin_skill

        if (skill := plugin_skill(name, db, state)) or db.current(name.split(":")[0], "plugin"):
            return skill
    if version := db.current(name):  # An installed skill needs no search of folders.
        others = (top / name for top in search_roots(root, state))
        return _with_clashes(installed_skill(version, db, state), filter(_has_manifest, others))
    every = list(discover_summaries(root, state))
    named = [pair for pair in every if pair[0].name == name]
    user_roots = tuple(f"{top}/" for top in search_roots(root, state)[:-WORKSPACE_ROOTS])
    if not any(summary.path.startswith(user_roots) for summary, _ in named):
        # The user's skills take precedence, even those that match only by folder name.
        by_folder = [pair for pair in every if pair[0].path.lower().endswith(f"/{name}")]
        own = [pair for pair in by_folder if pair[0].path.startswith(user_roots)]
        named = own + named or by_folder
    if not named:
        return None
    skill = load(Path(named[0][0].path), installed=named[0][1], state=state)
    return _with_clashes(skill, [Path(summary.path) for summary, _ in named[1:]])


def _resolved(wanted: PathLike, workspace: PathLike, db: "RegistryDb", state: Path) -> Skill:
    text = os.fspath(wanted)
    if isinstance(wanted, str) and "/" not in text and text not in (".", ".."):
        if skill := _by_name(text.lower(), workspace_at(workspace), db, state):
            return _with_clashes(skill, filter(_has_manifest, [Path(text)]))
        if not os.path.exists(text):
            raise FumehoodError(f"there is no skill called {text!r}", fix="fumehood skill list")
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if (version := db.current(path.name)) and version.folder(state) == path:
        from .installed.store import installed_skill

        return installed_skill(version, db, state)
    installed = path.is_relative_to(state / "skills")
    return load(Path(os.path.expanduser(text)), installed=installed, state=state)


def _has_manifest(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and manifest_in(folder) is not None


def _with_clashes(skill: Skill, others: Iterable[Path]) -> Skill:
    clashes = (f"another skill has this name, and is not used: {path}" for path in others)
    return replace(skill, warnings=(*skill.warnings, *clashes))

"""Finding skills by name. Every command resolves a name here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import FumehoodError, explained
from ..policies import user_home
from ..state import PathLike, places, workspace_at
from .manifest import manifest_in, read_manifest
from .skill import Skill, load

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


@explained()
def list_skills(workspace: PathLike = ".", *, home: PathLike | None = None) -> list[Found]:
    """Every skill, the first of a name first. A workspace cannot take over the user's names."""
    roots = [
        places(home)[0] / "skills",
        *(Path(user_home(), name) for name in (*_AGENT_FOLDERS, ".openclaw/skills")),
    ]
    roots += [Path(workspace_at(workspace), name) for name in _AGENT_FOLDERS]
    found: list[Found] = []
    first: dict[str, Found] = {}
    seen: set[str] = set()
    for root in roots:
        for entry in _below(root, root == roots[0], seen):
            winner = first.setdefault(entry.name, entry)
            found.append(entry if winner is entry else replace(entry, shadowed_by=winner.path))
    return found


def _below(root: Path, installed: bool, seen: set[str]) -> Iterator[Found]:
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
    text = os.fspath(wanted)
    if not text:
        raise FumehoodError("the skill's name is empty")
    if isinstance(wanted, str) and "/" not in text and text not in (".", ".."):
        every = list_skills(workspace, home=home)
        named = [entry for entry in every if entry.name == text.lower()]
        named = named or [entry for entry in every if entry.path.name.lower() == text.lower()]
        if named:
            skill = load(named[0].path, installed=named[0].installed)
            others = [entry.path for entry in named[1:]] + [Path(text)] * bool(
                manifest_in(Path(text))
            )
            clashes = (f"another skill has this name, and is not used: {path}" for path in others)
            return replace(skill, warnings=(*skill.warnings, *clashes))
        if not os.path.exists(text):
            raise FumehoodError(f"there is no skill called {text!r}", fix="fumehood skill list")
    path = Path(os.path.expanduser(text))
    return load(
        path, installed=Path(os.path.abspath(path)).is_relative_to(places(home)[0] / "skills")
    )

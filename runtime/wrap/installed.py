"""What fumehood itself has installed, which a wrapped program is given too."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.catalog import skill_named

if TYPE_CHECKING:
    from fumehood.runtime.skills.installed.database import Version


def _versions(state: Path, kind: str) -> "list[Version]":
    if not (state / "registry.db").exists():
        return []
    from fumehood.runtime.skills.installed.database import RegistryDb

    with closing(RegistryDb(state)) as db:
        return list(db.installed(kind))


def has_own_servers(state: Path) -> bool:
    """Whether fumehood's own settings may name an MCP server. It imports little."""
    return (state / "mcp.json").exists() or bool(_versions(state, "plugin"))


def installed_versions(gate: Gate, kind: str) -> "list[tuple[Version, Callable[[], Skill]]]":
    """Each skill or plugin, with what loads it, its packages and its accepted policy."""

    def load(version: "Version") -> Skill:
        skill = skill_named(version.skill_name, gate.root, gate.state.folder)
        if skill is None or skill.digest != version.digest:
            why = f"{version.skill_name} has been updated or removed since this run began"
            raise FumehoodError(why, fix="start again")
        return skill

    return [(version, partial(load, version)) for version in _versions(gate.state.folder, kind)]

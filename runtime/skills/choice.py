"""Parsing `/name` at the start of a task, by which the user chooses a skill or a bundle."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError

from .bundles import bundle_named
from .catalog import skill_named
from .index import SkillIndex
from .skill import Skill

_SLASH = re.compile(r"\s*/([^\W_][\w.:-]{0,256})(?:\s+|\Z)")


@frozen
class Choice:
    """The skills that a task's `/name` selects, if any."""

    arguments: str
    """The rest of the task."""
    skills: tuple[Skill, ...] = ()
    instruction: str = ""


def is_mcp_prompt(task: str) -> bool:
    return task.lstrip().lower().startswith("/mcp__")


def name_in(task: str) -> str | None:
    """The name of the `/name` that a task starts with. An existing path is not one."""
    found = None if is_mcp_prompt(task) else _SLASH.match(task)
    return found[1] if found and not os.path.lexists(f"/{found[1]}") else None


def choice_in(task: str, workspace: str, state: Path, note: Callable[[str], None]) -> Choice:
    if not (word := name_in(task)):
        return Choice(task)
    name, rest = word.lower(), task.partition(word)[2].strip()
    if bundle := bundle_named(name, state):
        if bundle.error:
            raise FumehoodError(bundle.error)
        members = {member: skill_named(member, workspace, state) for member in bundle.skills}
        for member in (member for member, skill in members.items() if skill is None):
            note(f"the bundle {name} goes without {member}: there is no such skill.")
        if not (skills := tuple(filter(None, members.values()))):
            raise FumehoodError(
                f"no skill of the bundle {name} is there", fix="fumehood skill list"
            )
        for local in (s for s in skills if not s.installed and s.folder.is_relative_to(workspace)):
            note(f"{local.name} of the bundle {name} is this workspace's own: {local.folder}")
        return Choice(rest, skills, bundle.instruction)
    if skill := skill_named(name, workspace, state):
        if not skill.restrictions.explicit:
            message = f"only the model may choose {name}: it has `user-invocable: false`"
            raise FumehoodError(message, fix=f"describe the task without /{name}")
        return Choice(rest, (skill,))
    why = SkillIndex.of(workspace, state).not_found_message(name)
    note(f"/{name} is taken as plain text: {why}.")
    return Choice(task)

"""Skills: loading one, finding one by name, and running its scripts as its text writes them."""

from .catalog import list_skills, load_skill, search_skills
from .mounts import mounts_and_env
from .scripts import resolve_scripts
from .skill import Skill, reloaded

__all__ = [
    "Skill",
    "list_skills",
    "load_skill",
    "mounts_and_env",
    "reloaded",
    "resolve_scripts",
    "search_skills",
]

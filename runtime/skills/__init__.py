"""Skills: loading one, finding one by name, and running its scripts as its text writes them."""

from .catalog import list_skills, load_skill, search_skills
from .outfit import outfit
from .scripts import in_skill
from .skill import Skill, reloaded

__all__ = ["Skill", "in_skill", "list_skills", "load_skill", "outfit", "reloaded", "search_skills"]

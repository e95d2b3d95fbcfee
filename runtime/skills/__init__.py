"""Loading skills, finding them by name, and preparing a sandbox to run their scripts."""

from .catalog import list_skills, load_skill, search_skills
from .mounts import mounts_and_env
from .scripts import resolve_scripts
from .skill import Skill, reloaded
